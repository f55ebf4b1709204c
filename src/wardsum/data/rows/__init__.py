"""Rows as they are stored and told apart."""

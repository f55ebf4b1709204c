"""Survival curves and Cox models."""

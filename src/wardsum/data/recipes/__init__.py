"""Recipes that make one row for each patient from a hospital system's export."""

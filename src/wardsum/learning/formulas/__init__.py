"""Derived columns and regression formulas, parsed into data and never run."""

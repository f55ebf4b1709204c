"""Whole studies on data that the user holds, through the sites' own sandbox and gate."""

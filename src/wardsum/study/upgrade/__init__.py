"""Reading the studies and models that Wardsum 0.1 stored. Its files are never rewritten."""

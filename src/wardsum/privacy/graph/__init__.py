"""A model and its loss on one row, as data that a site can check and run."""

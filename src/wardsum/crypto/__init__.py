"""Fixed point, masks, and the carriers that add vectors of integers."""

"""Clinical statistics that need only sums over sites."""

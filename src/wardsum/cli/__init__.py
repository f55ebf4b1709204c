"""Commands. The demo and the simulator compose the three roles."""

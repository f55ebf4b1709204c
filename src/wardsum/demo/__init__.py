"""A whole consortium on one machine: real processes, and HTTPS on loopback."""

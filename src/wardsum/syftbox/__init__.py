"""Every use of Syft: its dataset store, its job store and its permissions."""

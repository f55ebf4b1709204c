"""Syft's files: its dataset store, its job store and its permissions."""

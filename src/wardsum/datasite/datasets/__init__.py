"""The datasets that a site holds and offers."""

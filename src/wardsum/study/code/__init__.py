"""A study's own code: capturing it as source, and running it."""

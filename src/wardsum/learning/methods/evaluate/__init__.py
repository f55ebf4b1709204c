"""Methods that judge a model on held-out patients."""

"""Methods that get a model's inputs ready."""

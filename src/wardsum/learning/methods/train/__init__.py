"""Methods that move a model's weights."""

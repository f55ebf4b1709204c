"""The steps that a plan can have. docs/adding-a-method.md explains their interface."""

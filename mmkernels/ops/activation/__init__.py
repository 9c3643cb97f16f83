"""A bias and an activation in one pass."""

"""A residual add and the LayerNorm that follows it."""

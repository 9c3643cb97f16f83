"""The reference model, its data, and staged training."""

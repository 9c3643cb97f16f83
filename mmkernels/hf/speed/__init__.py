"""The same maths, faster, for any model."""

"""Windowed mean pooling of visual tokens."""

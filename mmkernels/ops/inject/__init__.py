"""Assembly of a vision tower's input sequence."""

"""A language model's attention on the CPU."""

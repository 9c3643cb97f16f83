"""Rotary position embedding, rotate-half as in Llama."""

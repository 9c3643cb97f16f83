"""Placeholder counts, and which tokens are prompt."""

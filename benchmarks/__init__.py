"""Benchmarks (`pytest benchmarks`) and experiments (`python -m benchmarks.<name>`)."""

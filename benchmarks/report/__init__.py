"""Turns benchmarks/results/ into docs/results.md, charts and the README's figures: `python -m benchmarks.report`."""

"""One folder an op: reference.py specifies it, op.py registers it, cpu.py and gpu.py implement it."""

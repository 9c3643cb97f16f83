"""Compile a patched tower as one graph: python examples/compile.py [TOWER]"""

import sys

import torch
from transformers import AutoModel

import mmkernels

tower = AutoModel.from_pretrained([*sys.argv[1:], "facebook/dinov2-small"][0])
pixels = torch.randn(2, 3, 224, 224)
with torch.no_grad():
    stock = tower(pixels).last_hidden_state
    mmkernels.patch(tower)
    compiled = torch.compile(tower, fullgraph=True)(pixels).last_hidden_state
print(f"Largest difference from stock: {(compiled - stock).abs().max():.1e}")

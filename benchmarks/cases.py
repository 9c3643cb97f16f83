"""The shapes of real models, and which of them each kind of device runs."""

from typing import NamedTuple

import torch

from benchmarks.machine import DEVICE

ON_GPU = DEVICE == "cuda"
DTYPES = {"bf16": torch.bfloat16} if ON_GPU else {"fp32": torch.float32, "bf16": torch.bfloat16}


class Tower(NamedTuple):
    side: int  # of the patch grid
    prefix: int
    heads: int
    head_dim: int

    @property
    def tokens(self) -> int:
        return self.prefix + self.side**2

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


class Llm(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_dim: int


TOWERS = {
    "CLIP-L/336": Tower(24, 1, 16, 64),
    "CLIP-L/224": Tower(16, 1, 16, 64),
    "ViT-B": Tower(14, 1, 12, 64),
    "DINOv2-L, registers": Tower(16, 5, 16, 64),
    "SigLIP-400M": Tower(27, 0, 16, 72),
    "InternViT-300M": Tower(32, 1, 16, 64),
    "InternViT-6B": Tower(32, 1, 25, 128),
    "CLIP-L/490": Tower(35, 1, 16, 64),
    "EVA-CLIP-g": Tower(16, 1, 16, 88),
    "tiny": Tower(4, 1, 4, 16),
}
LLMS = {
    "SmolLM2-135M": Llm(576, 9, 3, 64),
    "Qwen2-1.5B": Llm(1536, 12, 2, 128),
    "Llama-3-8B": Llm(4096, 32, 8, 128),
    "tiny": Llm(64, 4, 2, 16),
}
FORWARD, BACKWARD, BOTH = "forward", "backward", "forward + backward"

# tower, views, window, direction
MERGE = [("CLIP-L/336", views, 2, FORWARD) for views in ((1, 13, 30, 130, 256) if ON_GPU else (1, 13, 130))] + [
    *[("CLIP-L/336", views, 2, BACKWARD) for views in ((13, 256) if ON_GPU else (13,))],
    ("SigLIP-400M", 5, 3, FORWARD),
    ("tiny", 1, 2, FORWARD),
]
# tower, views, direction
ATTENTION = [(name, 13 if ON_GPU else 1 + (tower.tokens < 600), FORWARD) for name, tower in TOWERS.items()] + [
    ("CLIP-L/336", 1 if ON_GPU else 20, FORWARD),
    *[(name, 13 if ON_GPU else 1, BOTH) for name in ("CLIP-L/336", "CLIP-L/224", "SigLIP-400M")],
]
# LLM, tokens, mask, direction. Seven in eight tokens are visual; "decode" is one text token.
ROUTED = [
    ("SmolLM2-135M", 1152, "contiguous", FORWARD),
    ("SmolLM2-135M", 1152, "scattered", FORWARD),
    ("Qwen2-1.5B", 352, "contiguous", FORWARD),
    ("Llama-3-8B", 1024 if ON_GPU else 192, "contiguous", FORWARD),
    ("Llama-3-8B", 1, "decode", FORWARD),
    ("SmolLM2-135M", 1152 if ON_GPU else 320, "contiguous", BOTH),
    ("tiny", 24, "contiguous", FORWARD),
]
if ON_GPU:
    ROUTED += [
        ("Llama-3-8B", tokens, "contiguous", direction) for tokens in (8192, 32768) for direction in (FORWARD, BOTH)
    ]
    ROUTED += [("Llama-3-8B", 8192, "scattered", FORWARD)]
else:
    ROUTED += [("SmolLM2-135M", 11520, "contiguous", FORWARD)]
# LLM, new tokens, all tokens, direction
DECODER_ATTENTION = [
    ("SmolLM2-135M", 32, 32, FORWARD),
    ("SmolLM2-135M", 1152, 1152, FORWARD),
    ("Llama-3-8B", 640, 640, FORWARD),
    ("Qwen2-1.5B", 64, 2000, FORWARD),
    ("Llama-3-8B", 1, 4096, FORWARD),
    ("SmolLM2-135M", 176, 176, BOTH),
    ("Qwen2-1.5B", 640, 640, BOTH),
]
DECODE_CONTEXTS = (512, 4096, 32768) if ON_GPU else (4096,)


def name_of(case: tuple) -> str:
    return ", ".join(map(str, case))

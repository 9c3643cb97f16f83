from typing import Any

import torch
from torch import Tensor, nn


class PromptAdapter(nn.Sequential):
    """PIP-MM's adapter from a prompt vector to the tower's CLS: `depth` linear layers with GELU between.

    The last layer starts at zero, so a new adapter gives its bias whatever the prompt.
    """

    def __init__(self, llm_width: int, vision_width: int, depth: int = 4, **factory: Any) -> None:
        if depth < 1:
            raise ValueError(f"depth must be at least 1, got {depth}")
        layers: list[nn.Module] = []
        for _ in range(depth - 1):
            hidden = nn.Linear(llm_width, llm_width, **factory)
            nn.init.kaiming_uniform_(hidden.weight)  # torch's default shrinks the prompt threefold in each layer
            layers += [hidden, nn.GELU()]
        last = nn.Linear(llm_width, vision_width, **factory)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        super().__init__(*layers, last)

    @classmethod
    def from_cls(cls, cls_token: Tensor, llm_width: int, depth: int = 4) -> "PromptAdapter":
        """An adapter whose output starts as a copy of `cls_token`, so adding it changes nothing before training."""
        adapter = cls(llm_width, cls_token.numel(), depth, device=cls_token.device, dtype=cls_token.dtype)
        with torch.no_grad():
            adapter.get_parameter(f"{len(adapter) - 1}.bias").copy_(cls_token.flatten())
        return adapter

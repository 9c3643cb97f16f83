"""What is computed once for an image or a question. It lies on disk, so memory does not grow with the data."""

from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mmkernels.training.files import atomically, writing

_SAMPLED_VALUES = 64  # of each tensor


def digest(*parts: object) -> str:
    """Of values whose repr is the same in every process, or of bytes."""
    hashed = blake2b(digest_size=16)
    for part in parts:
        hashed.update(part if isinstance(part, bytes) else ascii(part).encode())
    return hashed.hexdigest()


def weights_digest(model: nn.Module) -> str:
    """Tells checkpoints apart by values from all over each tensor, which is quick at any size."""
    flat = (weight.detach().flatten() for weight in model.parameters())
    return digest(*[values[:: max(len(values) // _SAMPLED_VALUES, 1)].tolist() for values in flat])


class Store:
    """Dicts of tensors by key, in a folder named after all else that they depend on. Each file is whole or absent."""

    def __init__(self, cache: Path, kind: str, *depends_on: object) -> None:
        self.folder = cache / f"{kind}-{digest(*depends_on)}"

    def __contains__(self, key: str) -> bool:
        return (self.folder / key).exists()

    def __getitem__(self, key: str) -> dict[str, Any]:
        return torch.load(self.folder / key, map_location="cpu", weights_only=True)

    def __setitem__(self, key: str, value: dict[str, Any]) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        with atomically(self.folder / key) as file:
            torch.save(value, file)

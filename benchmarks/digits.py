"""A small form of PIP-MM's confusion mode: a grid of handwritten digits, and a question about one cell.

The digits are scikit-learn's copy of the UCI Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak).
Held-out grids use only digits that training never sees.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor

SIDE = 4  # cells; each is 8 x 8 pixels
CELLS = "abcdefghijklmnop"


@cache
def _digits(held_out: bool) -> tuple[Tensor, Tensor]:
    data = load_digits()
    chosen = (torch.arange(len(data.target)) % 5 == 0) == held_out
    return (torch.tensor(data.images) * (255 / 16)).to(torch.uint8)[chosen], torch.tensor(data.target)[chosen]


def batches(processor: Any, size: int, seed: int, held_out: bool = False) -> Iterator[dict[str, Tensor]]:
    """Endless model inputs: the image, a letter for the cell, then the digit, which is the one labelled token."""
    (images, digits), generator = _digits(held_out), torch.Generator().manual_seed(seed)
    while True:
        picks = torch.randint(len(digits), (size, SIDE * SIDE), generator=generator)
        cells = torch.randint(SIDE * SIDE, (size,), generator=generator)
        if not held_out:
            # With 16 unrelated digits no cell helps until attention is right, and training stalls at chance. So in each
            # training grid a random share of the cells repeat the digit that is asked for.
            repeats = torch.rand(size, SIDE * SIDE, generator=generator) < torch.rand(size, 1, generator=generator) ** 3
            picks = torch.where(repeats, picks[range(size), cells, None], picks)
        grids = images[picks].view(size, SIDE, SIDE, 8, 8).transpose(2, 3).reshape(size, 1, 8 * SIDE, 8 * SIDE)
        answers = digits[picks[range(size), cells]].tolist()
        texts = [f"<image>{CELLS[cell]}{answer}" for cell, answer in zip(cells.tolist(), answers, strict=True)]
        inputs = processor(text=texts, images=list(grids), return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[:, -1] = inputs["input_ids"][:, -1]
        yield {"input_ids": inputs["input_ids"], "pixel_values": inputs["pixel_values"], "labels": labels}

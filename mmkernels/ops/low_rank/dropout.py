"""Dropout's mask, with the very draws that torch would make. Its own loop takes longer than an adapter's products."""

from functools import cache

import torch
from torch import Tensor

from mmkernels.runtime import backends, direct, native


def draw_kept(like: Tensor, chance: float) -> Tensor:
    """Ones, each with this `chance`, and zeros, in the shape and dtype of `like`, which is on the CPU."""
    kept, generator = like.new_empty(like.shape), torch.default_generator
    if direct.is_unobserved() and backends.use_kernels(like) and kernel_draws_as_torch():
        before = generator.get_state()
        native.call("draw_kept", after := before.clone(), chance, kept.view(-1))
        if torch.equal(generator.get_state(), before):  # or another thread has used those numbers meanwhile
            generator.set_state(after)
            return kept
    return kept.bernoulli_(chance)


@cache
def kernel_draws_as_torch() -> bool:
    """Some builds of torch draw through MKL instead, and a later one may lay its state out in another way."""
    generator = torch.Generator().manual_seed(0)
    ours, theirs = torch.empty(2, 1000, dtype=torch.float32, device="cpu")
    for chance in (0.9, 0.3):
        try:
            native.call("draw_kept", state := generator.get_state(), chance, ours)
        except ValueError:
            return False
        theirs.bernoulli_(chance, generator=generator)
        if not (torch.equal(ours, theirs) and torch.equal(state, generator.get_state())):
            return False
    return True

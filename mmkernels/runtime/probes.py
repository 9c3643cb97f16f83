"""What the first-use check needs of an op: small calls like the user's, and its outputs by plain PyTorch.

Each package of ops has a module `probes` with one `Probe` for each of its ops, under the op's name.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SHORTEST = 256  # tokens


class Noise(NamedTuple):
    """In a sample, stands for a random float tensor. One of the user's own float tensors stands for noise too."""

    shape: Sequence[int]
    scale: float = 1.0


class Probe(NamedTuple):
    samples: Callable[..., Iterable[Sequence[Any]]]  # given the user's arguments, smaller ones, cheapest first
    plain: Callable[..., Any]  # the op's outputs on any device, in the arguments' precision, with no reading back
    prepare: Callable[..., Sequence[Any]] | None = None  # for arguments that must agree with each other


def weights(weight: Tensor) -> Noise:
    """Of a size at which a product's bias still matters."""
    return Noise(weight.shape, weight.shape[1] ** -0.5)


def rows(tensor: Tensor | None) -> Noise | None:
    """For an op on the last dimension: enough rows for several programs, and a last one that is not full."""
    return None if tensor is None else Noise(((1,) * tensor.dim() + (67, tensor.shape[-1]))[-tensor.dim() :])


def lengths(length: int) -> Iterator[int]:
    """Growing token counts that end as `length` does within a tile. The first makes every loop repeat."""
    candidate = _SHORTEST + length % 128
    yield candidate
    while (candidate := candidate + 128 * (1 + candidate // 4096)) < length:
        yield candidate
    yield length


def generator() -> torch.Generator:
    """The same draws everywhere, and none from the user's random state."""
    return torch.Generator("cpu").manual_seed(0)


def mask(*shape: int) -> Tensor:
    return torch.rand(shape, generator=generator(), device="cpu") < 0.7


def pull_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `inputs`, also from inside a kernel, where autograd is off, and unseen by the user's hooks."""
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        return torch.autograd.grad(output, leaves, grad.to(output.dtype), materialize_grads=True)

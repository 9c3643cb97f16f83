"""The classes of shape by which the tables hold a matrix kernel's tiles. Each goes from coarse to fine."""

import torch
from torch import Tensor

from mmkernels.runtime import gpu, tuning

ShapeClass = tuple[object, ...]
LEAD = 16  # attention peels up to this many tokens off the front
_WINDOW = 64  # packed sequences that are this short on average get one program each


def key_of(kernel: str, dtype: torch.dtype, shape_class: ShapeClass) -> str:
    return "/".join(map(str, (kernel, gpu.arithmetic(dtype), *shape_class)))


def lookup(kernel: str, tensor: Tensor, shape_class: ShapeClass) -> tuning.Config:
    """The tile sizes and launch options, as keyword arguments that the caller may change."""
    key, device = key_of(kernel, tensor.dtype, shape_class), tensor.device
    config = tuning.lookup(gpu.architecture(device), key, tuning.card_name(device))
    return {**config, "PRECISION": "ieee" if gpu.arithmetic(tensor.dtype) == "ieee" else "tf32"}


def packed_sequences(cu_seqlens: Tensor | None) -> int | None:
    """How many there are. A single one, as of one image, needs no packed kernel."""
    return None if cu_seqlens is None or len(cu_seqlens) == 2 else len(cu_seqlens) - 1


def peeled_tokens(length: int, sequences: int | None) -> int:
    """The few tokens by which an unpacked sequence exceeds whole tiles, such as a CLS."""
    return length % 64 if sequences is None and length > 64 and length % 64 <= LEAD else 0


def are_windows(length: int, sequences: int | None) -> bool:
    return sequences is not None and length <= _WINDOW * sequences


def attention_class(length: int, head_dim: int, masked: bool, sequences: int | None) -> ShapeClass:
    """`sequences` is their number in a packed batch. A length is "long" if tiles of 128 fit it as well as 64."""
    lead = peeled_tokens(length, sequences)
    is_long = gpu.ceil_div(length - lead, 64) % 2 == 0 or length - lead > 1024
    return (
        "d64" if head_dim <= 64 else "d96" if head_dim <= 96 else "d128",
        "windows" if are_windows(length, sequences) else "long" if is_long else "short",
        head_dim,
        "peeled" if lead else "whole",
        "packed" if sequences is not None else "masked" if masked else "plain",
        f"tokens{gpu.power_of_two(length)}",
    )


def product_class(rows: int, depth: int, width: int) -> ShapeClass:
    """Small tiles keep every multiprocessor busy when rows are "few"."""
    return "many" if rows > 512 else "few", f"{depth}x{width}", f"tokens{gpu.power_of_two(rows)}"


def wave_class(device: torch.device, rows: int, depth: int, width: int, experts: int) -> ShapeClass:
    """For a product whose tiles cover `rows` by `width`, where each of the `experts` starts a row of tiles.

    Many rows are "uneven" if the last wave of 128 x 256 tiles is so empty that half tiles would end a tenth sooner.
    """
    row_tiles, per_wave = gpu.ceil_div(rows, 128) + experts - 1, gpu.multiprocessors(device)
    whole, halves = (gpu.ceil_div(row_tiles * gpu.ceil_div(width, columns), per_wave) for columns in (256, 128))
    size, *finer = product_class(rows, depth, width)
    return (size, *finer) if size == "few" else (size, "uneven" if halves / 2 < 0.9 * whole else "even", *finer)

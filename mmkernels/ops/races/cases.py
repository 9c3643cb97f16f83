"""What is raced: a case is one call's shapes, from which any process can build the call, ours and the vendor's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from mmkernels.ops import routes, tiles
from mmkernels.ops.attention.op import prefix_attention
from mmkernels.ops.dense.op import dense_qkv
from mmkernels.ops.routed.arguments import Projection
from mmkernels.ops.routed.op import finish_qkv, routed_linear, routed_qkv
from mmkernels.ops.routed.plan import route
from mmkernels.ops.routed.runs import Runs, project_runs
from mmkernels.runtime import tuning

Call = Callable[[], Sequence[Tensor]]
_NONE, _FIRST, _OTHERS, _ALL = slice(0), slice(1), slice(1, None), slice(None)


class Calls(NamedTuple):
    inputs: list[Tensor]
    ours: Call
    vendor: Call


class Race(NamedTuple):
    key: str
    case: "Case"
    trained: slice  # the inputs whose gradients are part of the call
    is_route: bool = False  # ours against the vendor's, and not tiles against tiles

    @property
    def has_backward(self) -> bool:
        return self.trained != _NONE


def _random(device: torch.device, dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype).mul_(scale)


@dataclass(frozen=True)
class Attention:
    shape: tuple[int, ...]  # [B, heads, S, D]
    dtype: torch.dtype = torch.bfloat16
    masked: bool = False
    sequences: int | None = None  # of a packed batch; they are made equally long, and have no rival

    def races(self, device: torch.device) -> Iterator[Race]:
        shape_class = tiles.attention_class(self.shape[2], self.shape[3], self.masked, self.sequences)
        for kernel, trained in (("forward", _NONE), ("grad_q", _ALL), ("grad_kv", _ALL)):
            yield Race(tiles.key_of(f"attention_{kernel}", self.dtype, shape_class), self, trained)
        for trained in (_NONE, _ALL) if self.sequences is None else ():
            name = routes.attention_route(self.masked, trained == _ALL)
            yield Race(routes.key_of(name, self.shape, self.dtype, ()), self, trained, is_route=True)

    def route_entry(self, ours_wins: bool, vendor_wins: bool) -> tuning.Config:
        return {"library": not ours_wins}

    def build(self, device: torch.device) -> Calls:
        batch, heads, length, head_dim = self.shape
        qkv = [_random(device, self.dtype, batch, length, heads, head_dim).transpose(1, 2) for _ in range(3)]
        q, k, v = qkv
        mask = (torch.arange(length, device=device) <= length * 7 // 8).repeat(batch, 1) if self.masked else None
        full_mask, bounds = None if mask is None else mask[:, None, None], None
        if self.sequences is not None:
            bounds = (torch.arange(self.sequences + 1) * length // self.sequences).to(device, torch.int32)
        return Calls(
            qkv,
            lambda: [prefix_attention(q, k, v, prefix=0, key_mask=mask, cu_seqlens=bounds)],
            lambda: [scaled_dot_product_attention(q, k, v, full_mask)],
        )


@dataclass(frozen=True)
class Dense:
    shape: tuple[int, ...]  # [B, T, K]
    widths: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    def races(self, device: torch.device) -> Iterator[Race]:
        batch, length, depth = self.shape
        shape_class = tiles.wave_class(device, batch * length, depth, sum(self.widths), 1)
        yield Race(tiles.key_of("dense_forward", self.dtype, shape_class), self, _NONE)
        for name, trained in (("dense_qkv", _NONE), ("dense_qkv_training", _ALL)):
            yield Race(routes.key_of(name, self.shape, self.dtype, self.widths), self, trained, is_route=True)

    def route_entry(self, ours_wins: bool, vendor_wins: bool) -> tuning.Config:
        return {"library": not ours_wins}

    def build(self, device: torch.device) -> Calls:
        random, depth = partial(_random, device, self.dtype), self.shape[2]
        x, biases = random(*self.shape), [random(width) for width in self.widths]
        weights = [random(width, depth, scale=depth**-0.5) for width in self.widths]
        return Calls(
            [x, *weights, *biases],
            partial(dense_qkv, x, weights, biases),
            lambda: [linear(x, *layer) for layer in zip(weights, biases, strict=True)],
        )


@dataclass(frozen=True)
class Routed:
    shape: tuple[int, ...]  # [B, T, K]
    widths: tuple[int, ...]  # one, or q's, k's and v's
    runs: Runs
    dtype: torch.dtype = torch.bfloat16
    head_dim: int = 128
    has_rope: bool = True
    has_bias: bool = False

    def races(self, device: torch.device) -> Iterator[Race]:
        rows, depth, width = self.shape[0] * self.shape[1], self.shape[2], sum(self.widths)
        for kernel, shape_class, trained in (
            ("routed_forward", tiles.wave_class(device, rows, depth, width, 2), _NONE),
            ("routed_input_grad", tiles.wave_class(device, rows, width, depth, 2), _FIRST),
            ("routed_weight_grad", tiles.product_class(rows, depth, width), _OTHERS),
        ):
            yield Race(tiles.key_of(kernel, self.dtype, shape_class), self, trained)
        for name, trained in (("routed_runs", _NONE), ("routed_runs_training", _ALL)):
            yield Race(routes.key_of(name, self.shape, self.dtype, self.widths), self, trained, is_route=True)

    def route_entry(self, ours_wins: bool, vendor_wins: bool) -> tuning.Config:
        """Here the kernel is the default. More runs are more calls, so a win holds for no more than were timed."""
        return {"library": vendor_wins, "runs": len(self.runs)}

    def build(self, device: torch.device) -> Calls:
        random, (batch, length, depth) = partial(_random, device, self.dtype), self.shape
        x, is_visual = random(*self.shape), torch.arange(len(self.runs)) % 2 == 1
        plan = route(is_visual.repeat_interleave(torch.tensor(self.runs)).view(batch, length).to(device))
        text, visual = ([random(width, depth, scale=depth**-0.5) for width in self.widths] for _ in range(2))
        biases = [[random(width) if self.has_bias else None for width in self.widths] for _ in range(2)]
        layers = [Projection(*parts) for parts in zip(text, visual, *biases, strict=True)]
        inputs = [x, *[tensor for layer in layers for tensor in layer if tensor is not None]]
        if len(layers) == 1:
            return Calls(
                inputs, lambda: [routed_linear(x, plan, *layers[0])], lambda: [project_runs(x, self.runs, layers[0])]
            )
        rope = (random(batch, length, self.head_dim), random(batch, length, self.head_dim)) if self.has_rope else None
        ours = partial(routed_qkv, x, plan, text, visual, head_dim=self.head_dim, rope=rope)
        return Calls(
            inputs,
            partial(ours, text_biases=biases[0], visual_biases=biases[1]),
            lambda: finish_qkv([project_runs(x, self.runs, layer) for layer in layers], self.head_dim, rope, None),
        )


Case = Attention | Dense | Routed

# heads, tokens, head size: the numbers of views
_TOWERS = {
    (16, 577, 64): (1, 2, 4, 7, 13),  # CLIP-L/336
    (16, 257, 64): (1, 4, 13),  # CLIP-L/224, DINOv2-L
    (16, 1025, 64): (1, 4, 13),  # InternViT-300M
    (12, 197, 64): (1, 16, 64),  # ViT-B
    (12, 1024, 64): (1, 4, 16),  # SmolVLM
    (6, 1370, 64): (1, 16),  # DINOv2-small
    (16, 729, 72): (1, 4, 13),  # SigLIP-400M
    (16, 4096, 72): (1,),  # Gemma 3
    (16, 4096, 80): (1,),  # Qwen-VL
    (16, 577, 80): (13,),  # ViT-H/14-336
    (16, 257, 88): (13,),  # EVA-CLIP-g
    (16, 257, 112): (13,),  # EVA-CLIP-E
    (25, 577, 128): (13,),  # InternViT-6B at 336 pixels
    (25, 1025, 128): (1, 13),  # InternViT-6B
}

# What `mmkernels tune` races when it is given no model.
COMMON: list[Case] = [
    *[Attention((views, *sizes)) for sizes, counts in _TOWERS.items() for views in counts],
    *[Attention((1, 16, 4096, 80), sequences=sequences) for sequences in (4, 64)],  # Qwen-VL's images, and its windows
    *[Dense((views, 577, 1024), (1024,) * 3) for views in (1, 3, 5, 13)],
    *[Dense((views, 729, 1152), (1152,) * 3) for views in (1, 5, 16)],
    *[Dense((views, 1024, 768), (768,) * 3) for views in (1, 4, 16)],
    Dense((1, 257, 1024), (1024,) * 3),
    Routed((1, 8192, 4096), (4096, 1024, 1024), (512, 7168, 512)),  # Llama 3 8B
    Routed((1, 2048, 3584), (3584, 512, 512), (64, 1792, 192), has_bias=True),  # Qwen2-7B
    Routed((1, 384, 4096), (4096, 1024, 1024), (48, 288, 48)),
]

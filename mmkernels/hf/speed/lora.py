"""A fused forward for PEFT's LoRA layers on a CPU, whether they were added before `patch` or after it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import has_instance_forward, is_overridden_by, override
from mmkernels.hf.core.probe import Unrecognised, agree, is_idle, probing
from mmkernels.nn.plain import fast_linear, has_torch_forward, is_unhooked, plain_weights
from mmkernels.ops.dense.op import takes_kernel
from mmkernels.ops.low_rank.dropout import draw_kept
from mmkernels.ops.low_rank.op import low_rank_linear
from mmkernels.runtime import backends
from mmkernels.runtime.casts import autocast_dtype

_HOME = "peft.tuners.lora.layer"


def is_lora(module: nn.Module) -> bool:
    return type(module) is getattr(sys.modules.get(_HOME), "Linear", None)


def install(layer: nn.Module) -> None:
    if has_instance_forward(layer) or not _is_as_fused(type(layer).forward):
        raise Unrecognised("its forward is not PEFT's own, or has another form")
    override(layer, "forward", forward, type(layer).forward)


def follow(wrapper: nn.Module, base_layer: nn.Module) -> None:
    """For a module that is being built around `base_layer`, which may be a patched one."""
    if is_lora(wrapper) and is_overridden_by(base_layer, fast_linear) and not is_overridden_by(wrapper, forward):
        with suppress(Unrecognised):
            install(wrapper)


def forward(layer: nn.Module, stock: Callable[..., Tensor], checked: object, /, *args: Any, **kwargs: Any) -> Tensor:
    x = args[0] if len(args) == 1 and not kwargs else None
    if type(x) is Tensor and x.is_cpu and not torch.compiler.is_compiling():  # Inductor fuses the adapter's passes
        can_fuse = backends.use_kernels(x) and type(layer).forward is checked
        if can_fuse and (result := _fused(layer, x, takes_kernel)) is not None:
            return result
    return stock(*args, **kwargs)


def _only_adapter(layer: Any) -> str | None:
    """The name of the one plain LoRA that this call would add, if that is all that it would do."""
    if layer.disable_adapters or layer.merged:
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    return names[0] if len(names) == 1 and names[0] not in layer.lora_variant else None


def _dropout_rate(dropout: nn.Module) -> float | None:
    """None if the module must be called."""
    if type(dropout) in (nn.Identity, nn.Dropout) and has_torch_forward(dropout):
        if is_idle(dropout):
            return 0.0
        if is_unhooked(dropout) and isinstance(dropout, nn.Dropout) and 0 < dropout.p < 1 and not dropout.inplace:
            return dropout.p
    return None


def _fused(layer: Any, x: Tensor, is_faster: Callable[[Tensor, Tensor], bool]) -> Tensor | None:
    """None if the stock forward must run."""
    if (name := _only_adapter(layer)) is None or x.layout is not torch.strided or x.is_nested or not x.numel():
        return None
    base, down, up = map(plain_weights, (layer.base_layer, layer.lora_A[name], layer.lora_B[name]))
    rate, scale = _dropout_rate(layer.lora_dropout[name]), layer.scaling[name]
    if base is None or down is None or up is None or down[1] is not None or up[1] is not None:
        return None
    if rate is None or not isinstance(scale, (int, float)) or not _suits(layer, x, base[0], down[0], up[0]):
        return None
    if (rate and not x.is_contiguous()) or not is_faster(x, base[0]):
        return None
    kept = draw_kept(x, 1 - rate) if rate else None
    return low_rank_linear(x, *base, down[0], up[0], kept, scale / (1 - rate))


def _suits(layer: nn.Module, x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> bool:
    """Whether the stock forward would take these tensors, and compute in no more than fp32."""
    if not (weight.is_cpu and down.is_cpu and up.is_cpu and x.shape[-1:] == weight.shape[1:]):
        return False
    if down.dtype is not up.dtype or down.dtype not in backends.KERNEL_DTYPES:
        return False
    casts_input = getattr(layer, "cast_input_dtype_enabled", True)
    return (x.dtype is weight.dtype and (casts_input or x.dtype is down.dtype)) or autocast_dtype(x) is not None


@cache
def _is_as_fused(class_forward: Callable[..., Tensor]) -> bool:
    """Holds `_fused` against PEFT's forward on a small layer of its own, with and without dropout."""
    from peft import LoraConfig, inject_adapter_in_model

    if getattr(class_forward, "__globals__", {}).get("__name__") != _HOME:
        return False
    try:
        with probing():
            config = LoraConfig(r=3, lora_alpha=5, lora_dropout=0.3, target_modules=["0"])
            (layer,) = inject_adapter_in_model(config, nn.Sequential(nn.Linear(8, 6)))
            for weight in layer.to_empty(device="cpu").float().parameters():  # PEFT may be building empty adapters
                weight.normal_()
            x = torch.randn(2, 5, 8, dtype=torch.float32)
            for is_training in (True, False):
                with torch.random.fork_rng(devices=[]):
                    expected = class_forward(layer.train(is_training), x)
                if not agree(_fused(layer, x, lambda *_: True), expected):
                    return False
    except Unrecognised:
        return False
    return True

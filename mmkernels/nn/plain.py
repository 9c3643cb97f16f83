"""When a layer's weights may be read directly.

Reading `.weight` would skip LoRA, quantisation, offloading and sharding, which all live in a subclass, a hook or a
replaced forward. So the question is asked at every call, and any other layer is simply called.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from mmkernels.ops.dense.op import dense_qkv, linear


def fast_linear(layer: nn.Linear, stock: Any, input: Tensor) -> Tensor:
    """A forward for nn.Linear that takes the fastest CPU GEMM. A layer with this forward is still plain."""
    own = layer._parameters  # a third of the cost of attribute access, which pays for this extra call when decoding
    weight = own.get("weight")
    return linear(input, weight, own["bias"]) if type(weight) is nn.Parameter and "bias" in own else stock(input)


def is_unhooked(layer: nn.Module) -> bool:
    return not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
    ) and ("forward" not in layer.__dict__ or getattr(layer.forward, "func", None) is fast_linear)


def is_plain(layer: Any, kind: type[nn.Module] = nn.Linear) -> bool:
    return type(layer) is kind and type(layer._parameters.get("weight")) is nn.Parameter and is_unhooked(layer)


def call_linear(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias) if is_plain(layer) else layer(x)


def project_qkv(x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    if all([is_plain(layer) for layer in layers]):  # noqa: C419 (torch.compile takes a list)
        return dense_qkv(x, [layer.weight for layer in layers], [layer.bias for layer in layers])
    return [layer(x) for layer in layers]


def linear_from(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A Linear around these tensors. Parameters are shared, not copied."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    for name, tensor in (("weight", weight), ("bias", bias)):
        layer.register_parameter(
            name, tensor if tensor is None or isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)
        )
    return layer


@torch.no_grad()
def copy_linear(layer: Any, like: Tensor | None = None) -> nn.Linear:
    """A plain, trainable Linear that computes what `layer` does, whatever adapters or quantisation it has.

    `like` gives the dtype and device that `layer` computes in, if its own parameters do not.
    """
    if is_plain(layer):
        return linear_from(layer.weight.clone(), None if layer.bias is None else layer.bias.clone())
    like = next(p for p in layer.parameters() if p.is_floating_point()) if like is None else like
    # The rows of a scaled identity read the weight off the layer; the scale keeps the bias from drowning it.
    scale, width = 256, layer.in_features
    probe = torch.eye(width + 1, width, dtype=like.dtype, device=like.device) * scale
    modes = {module: module.training for module in layer.modules()}
    try:
        outputs = layer.eval()(probe[None])[0].float()
    finally:
        for module, training in modes.items():
            module.training = training
    weight, bias = ((outputs[:-1] - outputs[-1]) / scale).T.contiguous(), outputs[-1].clone()
    has_bias = getattr(layer, "bias", None) is not None or bool(bias.any())
    return linear_from(weight.to(like.dtype), bias.to(like.dtype) if has_bias else None)

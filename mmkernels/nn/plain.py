"""When a layer's weights may be read directly.

Reading `.weight` would skip LoRA, quantisation, offloading and sharding, which all live in a subclass, a hook or a
replaced forward. So the question is asked at every call, and any other layer is simply called.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from mmkernels.ops import routes
from mmkernels.ops.dense.op import dense_qkv, is_for_inductor, linear
from mmkernels.runtime.casts import autocast_dtype
from mmkernels.runtime.private_torch import has_hooks

LinearWeights = tuple[Tensor, Tensor | None]  # and the bias


def _torch_forward(kind: type[nn.Module]) -> object:
    """None if the class was changed before this import."""
    return kind.forward if getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__ else None


_KINDS = (nn.Linear, nn.LayerNorm, nn.Conv2d, nn.Conv3d, nn.Dropout, nn.Identity)
_FORWARDS: dict[type, object] = {kind: _torch_forward(kind) for kind in _KINDS}


def has_torch_forward(layer: nn.Module) -> bool:
    """Whether the layer is of one of torch's own classes above, and nobody has changed that class's forward."""
    kind = type(layer)
    return kind.forward is _FORWARDS.get(kind)


def fast_linear(layer: nn.Linear, stock: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """A forward for nn.Linear that takes the fastest CPU GEMM. A layer with this forward is still plain."""
    if is_compiling() and is_for_inductor(input, layer.weight):
        return type(layer).forward(layer, input)  # as `stock` would, but each thing read here costs every call a guard
    own = layer._parameters  # a third of the cost of attribute access, which pays for this extra call when decoding
    weight = own.get("weight")
    if type(weight) is nn.Parameter and "bias" in own and has_torch_forward(layer):
        return (linear if input.is_cpu else nn.functional.linear)(input, weight, own["bias"])
    return stock(input)


def is_unhooked(layer: nn.Module) -> bool:
    """Whether calling the layer runs only its class's forward, or `fast_linear`."""
    forward = layer.__dict__.get("forward")
    return (forward is None or getattr(forward, "func", None) is fast_linear) and not has_hooks(layer)


def plain_weights(layer: nn.Module, kind: type[nn.Module] = nn.Linear) -> LinearWeights | None:
    """The weight and the bias, or None if the layer must be called."""
    if type(layer) is kind and kind.forward is _FORWARDS[kind] and is_unhooked(layer):
        own = layer._parameters
        weight = own.get("weight")
        if type(weight) is nn.Parameter and "bias" in own:
            return weight, own["bias"]
    return None


def is_plain(layer: Any, kind: type[nn.Module] = nn.Linear) -> bool:
    return plain_weights(layer, kind) is not None


def call_linear(layer: Any, x: Tensor) -> Tensor:
    weights = plain_weights(layer)
    return layer(x) if weights is None else linear(x, *weights)


def project_qkv(x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    """Three layers on one ``[B, T, K]`` input."""
    q, k, v = plain_weights(layers[0]), plain_weights(layers[1]), plain_weights(layers[2])
    if q is None or k is None or v is None:
        return [layer(x) for layer in layers]
    return project_by_weights(x, (q[0], k[0], v[0]), (q[1], k[1], v[1]))


def project_by_weights(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], in_rows: bool = False
) -> Sequence[Tensor]:
    """As `project_qkv`. On a GPU the products stay with cuBLAS unless a tuned table says otherwise.

    With `in_rows` the results may be ``[B * T, N]``, which saves autograd two views for each.
    """
    q, k, v = weights
    trains = torch.is_grad_enabled() and (x.requires_grad or q.requires_grad)
    if x.is_cpu or routes.dense_qkv_wins(x, (q.shape[0], k.shape[0], v.shape[0]), trains):
        return dense_qkv(x, weights, biases)
    if in_rows:
        x = x.flatten(0, 1)
    if x.dtype is torch.float32 and (dtype := autocast_dtype(x)) is not None:
        x = x.to(dtype)  # once, not in each product
    product = nn.functional.linear
    return product(x, q, biases[0]), product(x, k, biases[1]), product(x, v, biases[2])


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

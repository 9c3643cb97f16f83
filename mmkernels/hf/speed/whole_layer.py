"""Runs a tower layer on its weights, without calling its parts. With few images, this is most of the host's time.

Whether that is allowed is worked out once, and again only after something in the layer has changed.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mmkernels.hf.core.probe import still_holds
from mmkernels.hf.core.snapshot import Snapshot
from mmkernels.hf.speed import mlps, tower_attention
from mmkernels.hf.speed.layer_check import LayerWiring, Scale, attend, is_as_checked
from mmkernels.nn.plain import is_plain, is_unhooked, plain_weights
from mmkernels.ops.layer_tail import Settings, layer_tail

Place = tuple[nn.Module | None, str]  # of a weight: its module, if there is one, and its name
_NO_WEIGHTS = (None, None)


def _weight_and_bias(module: nn.Module | None) -> list[Place]:
    return [(module, "weight"), (module, "bias")]


def _scale_place(layer: nn.Module, scale: Scale | None) -> Place | None:
    """None if the scale must be called."""
    if scale is None:
        return None, ""
    owner = layer if scale.child is None else layer.get_submodule(scale.child)
    is_readable = scale.checked is None or (is_unhooked(owner) and still_holds(owner, scale.checked))
    return (owner, scale.parameter) if is_readable else None


class Plan:
    """Where the weights of one layer are. `is_whole` is False if one of its parts must be called."""

    def __init__(self, layer: nn.Module, wiring: LayerWiring) -> None:
        self.snapshot, self.wiring = Snapshot(layer.modules()), wiring
        self.can_fuse = is_as_checked(layer, wiring)
        self.is_whole = self.can_fuse and self._find_parts(layer)

    def _find_parts(self, layer: nn.Module) -> bool:
        first, second = self.wiring.first, self.wiring.second
        norm, mlp = layer.get_submodule(second.norm), mlps.plain_parts(layer.get_submodule(second.body))
        attention_scale, mlp_scale = _scale_place(layer, first.scale), _scale_place(layer, second.scale)
        if mlp is None or attention_scale is None or mlp_scale is None or not is_plain(norm, nn.LayerNorm):
            return False
        self.attention = tower_attention.plain_parts(layer.get_submodule(first.body))
        self.settings = Settings(norm.eps, mlp.activation)  # type: ignore[arg-type]
        places = [
            *_weight_and_bias(None if self.attention is None else self.attention.output),
            attention_scale,
            *_weight_and_bias(norm),
            *_weight_and_bias(mlp.first),
            *_weight_and_bias(mlp.last),
            mlp_scale,
        ]
        self.tail_count = len(places)
        for projection in () if self.attention is None else self.attention.projections:
            places += _weight_and_bias(projection)
        self.tables = [{} if module is None else module._parameters for module, _ in places]
        self.names = [name for _, name in places]
        self.types = list(map(type, map(dict.get, self.tables, self.names)))
        return set(self.types) <= {nn.Parameter, type(None)}

    def weights(self, x: Tensor) -> list[Any] | None:
        """They are read at each call, since they may be swapped for sharded or quantised ones."""
        if not self.is_whole:
            return None
        weights: list[Any] = list(map(dict.get, self.tables, self.names))
        if list(map(type, weights)) != self.types:
            return None
        if x.is_cpu:  # where the kernels take one dtype
            dtypes = {weight.dtype for weight in weights if weight is not None}
            return None if dtypes != {x.dtype} or torch.is_autocast_enabled("cpu") else weights
        return weights

    def attend(
        self, layer: nn.Module, weights: list[Any], normed: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor:
        """If the attention module had to be called, its output projection is done, and is taken out of `weights`."""
        if self.attention is not None:
            named = dict(zip(self.wiring.names, args, strict=False), **kwargs)
            attended = tower_attention.attend_on_weights(self.attention, weights[self.tail_count :], normed, named)
            if attended is not None:
                return attended
        weights[:2] = _NO_WEIGHTS
        return attend(layer, self.wiring, normed, args, kwargs)

    def finish(self, weights: list[Any], x: Tensor, attended: Tensor, next_norm: Any) -> tuple[Tensor, Tensor | None]:
        """The layer's output and, if that could be fused, `next_norm` of it."""
        next_weights = None if next_norm is None else plain_weights(next_norm, nn.LayerNorm)
        if next_weights is None or next_weights[0].dtype is not x.dtype or next_weights[0].shape != x.shape[-1:]:
            return layer_tail(x, attended, (*weights[: self.tail_count], *_NO_WEIGHTS), self.settings, 0.0)
        return layer_tail(x, attended, (*weights[: self.tail_count], *next_weights), self.settings, next_norm.eps)


class Plans:
    """Holds one layer's present plan."""

    def __init__(self) -> None:
        self.plan: Plan | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Plans, ()

    def current(self, layer: nn.Module, wiring: LayerWiring) -> Plan:
        plan = self.plan
        if plan is None or not plan.snapshot.is_current():
            plan = self.plan = Plan(layer, wiring)
        return plan

"""Where a decoder's weights are. That is worked out once, and again only after something in its layers has changed."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from torch import Tensor, nn

from mmkernels.hf.core.hooks import has_foreign_hooks
from mmkernels.hf.core.overrides import has_only_overrides
from mmkernels.hf.core.probe import still_holds
from mmkernels.hf.core.snapshot import Snapshot
from mmkernels.hf.speed import mlps, norms
from mmkernels.hf.speed.attention import are_plain
from mmkernels.hf.speed.decoder_check import LayerWiring
from mmkernels.hf.speed.rotary_attention import Form
from mmkernels.nn.plain import is_plain
from mmkernels.ops.activation.reference import KINDS
from mmkernels.ops.decoder_step.layer import Settings, Weights, shapes
from mmkernels.runtime import private_torch

Place = tuple[nn.Module | None, str]  # of a weight: its module, if there is one, and its name
SLOTS = len(Weights._fields)


class Sizes(NamedTuple):
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int


class Parts(NamedTuple):
    """Of a layer that need not be called."""

    attention: nn.Module
    form: Form
    cache_index: int
    sizes: Sizes
    settings: Settings
    layer: nn.Module
    places: list[Place]  # of its `Weights`
    modules: list[nn.Module]  # all that a call of it would run


def _is_as_checked(module: nn.Module, checked: object) -> bool:
    return not has_foreign_hooks(module) and has_only_overrides(module) and still_holds(module, checked)  # type: ignore[arg-type]


def _find_parts(layer: nn.Module, wiring: LayerWiring) -> Parts | None:
    attention_norm, attention, mlp_norm, mlp = map(layer._modules.get, wiring[:4])
    if attention is None or not _is_as_checked(layer, wiring.checked) or not _is_as_checked(attention, wiring.form.checked):
        return None
    q, k, v, output = linears = [attention._modules.get(f"{name}_proj") for name in "qkvo"]
    if not all(map(is_plain, linears)) or (gated := mlps.gated_wiring(mlp)) is None:
        return None
    gate, up, down = mlp_linears = [mlp._modules[name] for name in (gated.first, gated.up, gated.last)]
    q_norm, k_norm = attention._modules.get("q_norm"), attention._modules.get("k_norm")
    all_norms = attention_norm, q_norm, k_norm, mlp_norm
    epsilons = [0.0 if norm is None else norms.plain_epsilon(norm) for norm in all_norms]
    options = wiring.form.options[attention.training]
    if None in epsilons or not all(map(is_plain, mlp_linears)) or not are_plain(options):
        return None
    if layer.training and getattr(layer, "gradient_checkpointing", False):
        return None

    def both(*layers: nn.Module) -> list[Place]:
        return [(linear, name) for linear in layers for name in ("weight", "bias")]

    head_dim = attention.head_dim
    return Parts(
        attention,
        wiring.form,
        attention.layer_idx,
        Sizes(q.in_features, gate.out_features, q.out_features // head_dim, k.out_features // head_dim, head_dim),
        Settings(*epsilons, options.get("scaling") or head_dim**-0.5, KINDS.index(gated.kind)),
        layer,
        [
            (attention_norm, "weight"),
            *both(q, k, v),
            (q_norm, "weight"),
            (k_norm, "weight"),
            *both(output),
            (mlp_norm, "weight"),
            *both(gate, up, down),
        ],
        [layer, attention, *linears, *mlp.modules(), *(norm for norm in all_norms if norm is not None)],
    )


class Run:
    """Layers in a row that have one size and the same settings."""

    def __init__(self, parts: list[Parts]) -> None:
        self.parts, self.sizes, self.settings = parts, parts[0].sizes, parts[0].settings
        self.cache_indices = [part.cache_index for part in parts]
        places = [place for part in parts for place in part.places]
        self._tables = [{} if module is None else module._parameters for module, _ in places]
        self._names = [name for _, name in places]
        self._types: list[type] = []
        self._is_unchanged: Callable[..., bool] | None = None

    def weights(self, x: Tensor) -> list[Tensor | None] | None:
        """Each layer's `Weights` in turn, or None if they don't fit `x`. They are read at each step, since they may be
        swapped, moved or sharded."""
        weights = list(map(dict.get, self._tables, self._names))
        present = [weight for weight in weights if weight is not None]
        if self._is_unchanged is None or not self._is_unchanged(*present) or list(map(type, weights)) != self._types:
            if not self._are_plain(weights):
                return None
            self._is_unchanged, self._types = private_torch.guard(present), list(map(type, weights))
        first = present[0]
        return weights if (x.dtype, x.device, x.shape[2]) == (first.dtype, first.device, self.sizes.width) else None

    def _are_plain(self, weights: list[Tensor | None]) -> bool:
        first, sizes = weights[0], self.sizes
        if first is None or sizes.head_dim % 2 or not sizes.kv_heads or sizes.heads % sizes.kv_heads:
            return False
        for weight, name, table, shape in zip(weights, self._names, self._tables, shapes(*sizes) * len(self.parts), strict=True):
            if weight is None:
                if name == "weight" and table:
                    return False
            elif (type(weight), weight.shape, weight.dtype, weight.device) != (nn.Parameter, shape, first.dtype, first.device) or not weight.is_contiguous():
                return False
        return True


class Plan:
    def __init__(self, layers: nn.Module, wirings: dict[nn.Module, LayerWiring]) -> None:
        known = {layer: wirings[layer] for layer in layers.children() if layer in wirings}
        found = {layer: _find_parts(layer, wiring) for layer, wiring in known.items()}
        self.parts = {layer: parts for layer, parts in found.items() if parts is not None}
        self._refused = next(((layer, known[layer]) for layer in known if layer not in self.parts), None)
        self._layers = layers
        self._snapshot = Snapshot([layers, *(module for parts in self.parts.values() for module in parts.modules)])
        self._runs: dict[tuple[nn.Module, ...], list[Run | nn.Module]] = {}

    def is_current(self, layers: nn.Module) -> bool:
        """Layers that must be called, as with LoRA, are not watched. The first of them is only tried again."""
        is_same = layers is self._layers and self._snapshot.is_current()
        return is_same and (self._refused is None or _find_parts(*self._refused) is None)

    def runs(self, layers: tuple[nn.Module, ...]) -> list[Run | nn.Module]:
        """These layers, with those that need not be called gathered into runs."""
        if layers not in self._runs:
            runs: list[Run | nn.Module] = []
            for likeness, group in groupby(layers, self._likeness):
                runs += group if likeness is None else [Run([self.parts[layer] for layer in group])]
            self._runs[layers] = runs
        return self._runs[layers]

    def _likeness(self, layer: nn.Module) -> object:
        parts = self.parts.get(layer)
        return None if parts is None else (parts.sizes, parts.settings, id(parts.attention.config))


class Plans:
    """Holds one decoder's present plan."""

    def __init__(self, wirings: dict[nn.Module, LayerWiring]) -> None:
        self.wirings = wirings
        self.plan: Plan | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"wirings": self.wirings, "plan": None}

    def current(self, layers: nn.Module) -> Plan:
        plan = self.plan
        if plan is None or not plan.is_current(layers):
            plan = self.plan = Plan(layers, self.wirings)
        return plan

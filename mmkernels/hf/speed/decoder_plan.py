"""Where a decoder's weights are. That is worked out once, and again only after something in its layers has changed."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple, cast

from torch import Tensor, nn

from mmkernels.hf.core.hooks import has_foreign_hooks
from mmkernels.hf.core.overrides import has_only_overrides
from mmkernels.hf.core.probe import Checked, still_holds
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

    layer: nn.Module
    attention: nn.Module
    form: Form
    cache_index: int
    sizes: Sizes
    settings: Settings
    places: list[Place]  # of its `Weights`
    modules: list[nn.Module]  # all that a call of it would run


def _is_as_checked(module: nn.Module, checked: Checked) -> bool:
    return not has_foreign_hooks(module) and has_only_overrides(module) and still_holds(module, checked)


def _weights_and_biases(*linears: nn.Module) -> list[Place]:
    return [(linear, name) for linear in linears for name in ("weight", "bias")]


def _find_parts(layer: nn.Module, wiring: LayerWiring) -> Parts | None:
    if not _is_as_checked(layer, wiring.checked) or (
        layer.training and getattr(layer, "gradient_checkpointing", False)
    ):
        return None
    attention, mlp = layer.get_submodule(wiring.attention), layer.get_submodule(wiring.mlp)
    if not _is_as_checked(attention, wiring.form.checked):
        return None
    q, k, v, output = projections = [attention.get_submodule(f"{name}_proj") for name in "qkvo"]
    if not all(map(is_plain, projections)) or (gated := mlps.gated_wiring(mlp)) is None or gated.up is None:
        return None
    gate, up, down = map(mlp.get_submodule, (gated.first, gated.up, gated.last))
    options = wiring.form.options[attention.training]
    if not all(map(is_plain, (gate, up, down))) or not are_plain(options):
        return None

    attention_norm, mlp_norm = layer.get_submodule(wiring.attention_norm), layer.get_submodule(wiring.mlp_norm)
    q_norm, k_norm = attention._modules.get("q_norm"), attention._modules.get("k_norm")
    all_norms = attention_norm, q_norm, k_norm, mlp_norm
    first, of_q, of_k, second = [0.0 if norm is None else norms.plain_epsilon(norm) for norm in all_norms]
    if first is None or of_q is None or of_k is None or second is None or (q_norm is None) != (k_norm is None):
        return None

    head_dim, cache_index = vars(attention)["head_dim"], vars(attention)["layer_idx"]
    scale = cast("float | None", options.get("scaling")) or head_dim**-0.5
    widths = [cast("nn.Linear", linear).out_features for linear in (down, gate, q, k)]
    places = [
        (attention_norm, "weight"),
        *_weights_and_biases(q, k, v),
        (q_norm, "weight"),
        (k_norm, "weight"),
        *_weights_and_biases(output),
        (mlp_norm, "weight"),
        *_weights_and_biases(gate, up, down),
    ]
    return Parts(
        layer,
        attention,
        wiring.form,
        cache_index,
        Sizes(widths[0], widths[1], widths[2] // head_dim, widths[3] // head_dim, head_dim),
        Settings(first, of_q, of_k, second, scale, KINDS.index(gated.kind)),
        places,
        [layer, attention, *projections, *mlp.modules(), *(norm for norm in all_norms if norm is not None)],
    )


class Run:
    """Layers in a row that have one size and the same settings."""

    def __init__(self, parts: list[Parts]) -> None:
        self.parts, self.sizes, self.settings = parts, parts[0].sizes, parts[0].settings
        self.cache_indices = [part.cache_index for part in parts]
        places = [place for part in parts for place in part.places]
        self._tables = [{} if module is None else module._parameters for module, _ in places]
        self._names = ["" if module is None else name for module, name in places]
        self._types: list[type] = []
        self._is_unchanged: Callable[..., bool] | None = None

    def weights(self, x: Tensor) -> list[Tensor | None] | None:
        """Each layer's `Weights` in turn, or None if they don't fit `x`. They are read at each step, since they may be
        swapped, moved or sharded."""
        weights: list[Tensor | None] = list(map(dict.get, self._tables, self._names))
        present = [weight for weight in weights if weight is not None]
        if self._is_unchanged is None or list(map(type, weights)) != self._types or not self._is_unchanged(*present):
            if not self._are_plain(weights):
                return None
            self._is_unchanged, self._types = private_torch.guard(present), list(map(type, weights))
        first = present[0]
        return weights if (x.dtype, x.device, x.shape[2]) == (first.dtype, first.device, self.sizes.width) else None

    def _are_plain(self, weights: list[Tensor | None]) -> bool:
        first, sizes = weights[0], self.sizes
        if first is None or sizes.head_dim % 2 or not sizes.kv_heads or sizes.heads % sizes.kv_heads:
            return False
        expected = shapes(*sizes) * len(self.parts)
        for weight, name, shape in zip(weights, self._names, expected, strict=True):
            if weight is None and name != "weight":  # a bias, or a norm that the layer lacks
                continue
            if type(weight) is not nn.Parameter or weight.shape != shape or not weight.is_contiguous():
                return False
            if (weight.dtype, weight.device) != (first.dtype, first.device):
                return False
        return True


class Plan:
    def __init__(self, layers: nn.Module, wirings: dict[nn.Module, LayerWiring]) -> None:
        known = {layer: wirings[layer] for layer in layers.children() if layer in wirings}
        found = {layer: _find_parts(layer, wiring) for layer, wiring in known.items()}
        self.parts = {layer: parts for layer, parts in found.items() if parts is not None}
        alike = {(type(layer), layer in self.parts): layer for layer in known}
        self._samples = [(layer, known[layer], is_fused) for (_, is_fused), layer in alike.items()]
        self._layers = layers
        self._snapshot = Snapshot([layers, *(module for parts in self.parts.values() for module in parts.modules)])
        self._runs: dict[tuple[nn.Module, ...], list[Run | nn.Module]] = {}

    def is_current(self, layers: nn.Module) -> bool:
        """The snapshot sees neither transformers' functions nor the layers that must be called, as with LoRA. For
        those, one layer of each kind is looked at again."""
        if layers is not self._layers or not self._snapshot.is_current():
            return False
        return all((_find_parts(layer, wiring) is not None) == is_fused for layer, wiring, is_fused in self._samples)

    def runs(self, layers: tuple[nn.Module, ...]) -> list[Run | nn.Module]:
        """These layers, with those that need not be called gathered into runs."""
        if layers not in self._runs:
            runs: list[Run | nn.Module] = []
            for likeness, members in groupby(layers, self._likeness):
                group = list(members)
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

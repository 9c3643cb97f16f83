"""Finds what can be sped up in any model, checks it against the stock forward, and overrides it."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from mmkernels.hf.core.overrides import has_stock_forward, override
from mmkernels.hf.core.private_transformers import attention_name
from mmkernels.hf.core.probe import Unrecognised, probing
from mmkernels.hf.report import Report
from mmkernels.hf.speed import (
    attention,
    decoder_check,
    decoder_plan,
    decoding,
    layer_check,
    layers,
    linear,
    lora,
    mlps,
    norms,
    replay,
    tower_attention,
)
from mmkernels.hf.speed.whole_layer import Plans
from mmkernels.nn.plain import fast_linear
from mmkernels.runtime import backends, gemm

Wiring = TypeVar("Wiring")
KINDS = ("attention", "norm", "mlp", "linear")


@dataclass(frozen=True)
class Speed:
    """Which speed-ups a model gets. They belong to a machine, so checkpoints don't store them."""

    kernels: frozenset[str] = frozenset(KINDS)
    cuda_graphs: bool | int = False  # an int is the budget in bytes

    def changed(self, kernels: Collection[str] | None, cuda_graphs: bool | int | None) -> "Speed":
        """With `patch`'s arguments applied, where None keeps a value."""
        chosen = self.kernels if kernels is None else {kernels} if isinstance(kernels, str) else kernels
        if not isinstance(chosen, Iterable):
            raise TypeError(f"kernels must be a collection of {', '.join(KINDS)}, got {kernels!r}")
        if unknown := sorted(map(repr, (chosen := frozenset(chosen)) - set(KINDS))):
            raise ValueError(f"kernels takes {', '.join(KINDS)}, got {', '.join(unknown)}")
        if cuda_graphs is not None and not (isinstance(cuda_graphs, int) and cuda_graphs >= 0):
            raise TypeError(f"cuda_graphs must be True, False or a budget in bytes, got {cuda_graphs!r}")
        return Speed(chosen, self.cuda_graphs if cuda_graphs is None else cuda_graphs)


def _likeness(module: nn.Module) -> object:
    """Equal for modules that one check serves."""
    own = {name: value for name, value in vars(module).items() if name != "forward"}
    settings = [(name, repr(value)) for name, value in own.items() if isinstance(value, (int, float, str, tuple))]
    shared = [id(value) for name, value in own.items() if name == "config" or callable(value)]
    children = [(name, _likeness(child)) for name, child in module.named_children()]
    shapes = [weight.shape for weight in module.parameters(recurse=False)]
    return type(module), has_stock_forward(module), *settings, *shared, *children, *shapes


class _Installer:
    def __init__(self, model: nn.Module, report: Report) -> None:
        self.modules, self.report = list(model.modules()), report
        self.outcomes: dict[object, object] = {}

    def find(self, is_wanted: Callable[[nn.Module], bool]) -> list[nn.Module]:
        return list(filter(is_wanted, self.modules))

    def recognise(self, check: Callable[[nn.Module], Wiring], module: nn.Module) -> Wiring:
        key = check, _likeness(module)
        if key not in self.outcomes:
            try:
                with probing():
                    self.outcomes[key] = check(module)
            except Unrecognised as reason:
                self.outcomes[key] = reason
        if isinstance(outcome := self.outcomes[key], Unrecognised):
            raise Unrecognised(*outcome.args)
        return outcome  # type: ignore[return-value]

    def each(
        self, summary: str, modules: list[nn.Module], speed_up: Callable[[nn.Module], object], fate: str = "left stock"
    ) -> None:
        """`summary` has a place for the number of modules that are sped up, and one for the number found."""
        left: Counter[tuple[str, str]] = Counter()
        for module in modules:
            try:
                speed_up(module)
            except Unrecognised as reason:
                left[type(module).__name__, str(reason)] += 1
        if modules:
            self.report.changes.append(summary.format(len(modules) - left.total(), len(modules)))
        self.report.notes += [f"{count} x {name} {fate}: {reason}" for (name, reason), count in left.items()]

    def replace(
        self,
        summary: str,
        found: list[nn.Module],
        check: Callable[[nn.Module], object],
        forward: Callable[..., object],
    ) -> None:
        self.each(summary, found, lambda module: override(module, "forward", forward, self.recognise(check, module)))

    def attention(self, module: nn.Module) -> None:
        if not attention.uses_interface(module):
            raise Unrecognised("it computes attention itself, not through transformers' AttentionInterface")
        attention.check_redirect(module)
        is_packed = "cu_seqlens" in inspect.signature(type(module).forward).parameters
        # From the leanest form to the one that fits every module.
        forms: list[tuple[Callable[[nn.Module], object], Callable[..., object]]] = (
            [
                (tower_attention.recognise_packed, tower_attention.forward),
                (tower_attention.check_packed_route, attention.redirected_forward),
            ]
            if is_packed
            else [(tower_attention.recognise_plain, tower_attention.forward)]
        )
        for check, forward in forms:
            try:
                override(module, "forward", forward, self.recognise(check, module))
                break
            except Unrecognised:
                continue
        else:
            override(module, "forward", attention.redirected_forward, attention.PLAIN)
        if (name := attention_name(module.config)) != "sdpa":  # the override serves if that is changed later
            raise Unrecognised(f"the model's attention is {name!r}, and only 'sdpa' is replaced")

    def layer(self, module: nn.Module) -> None:
        override(module, "forward", layers.forward, self.recognise(layer_check.recognise, module), Plans())

    def decoders(self) -> None:
        for owner in self.modules:
            for name, child in owner.named_children():
                if isinstance(child, nn.ModuleList) and (found := list(filter(decoder_check.is_layer, child))):
                    self._decoder(owner, name, found)

    def _decoder(self, owner: nn.Module, name: str, found: list[nn.Module]) -> None:
        wirings: dict[nn.Module, decoder_check.LayerWiring] = {}
        loop = decoder_check.recognise_loop(owner, name)

        def add(layer: nn.Module) -> None:
            if loop is None:
                raise Unrecognised(f"{type(owner).__name__} does more than pass one layer's output to the next")
            wirings[layer] = self.recognise(decoder_check.recognise, layer)

        self.each("fused inference in {} of {} decoder layers", found, add, "run part by part")
        if wirings:
            override(owner, "forward", decoding.forward, loop, decoder_plan.Plans(wirings))

    def loops(self) -> None:
        for owner in self.modules:
            for name, child in owner.named_children():
                if isinstance(child, nn.ModuleList) and len(child) > 1 and layer_check.is_layer(child[0]):
                    try:
                        override(owner, "forward", layers.loop_forward, name, layers.check_loop(owner))
                    except Unrecognised:  # its layers are still fused, one by one
                        break


def _is_attention(module: nn.Module) -> bool:
    """By name only so that the report can list attention that is out of reach."""
    if attention.uses_interface(module):
        return True
    inner = list(module.modules())
    if isinstance(module, nn.MultiheadAttention):  # a pooling head, with a query or a few
        return False
    return type(module).__name__.endswith("Attention") and not any(
        type(child).__name__.endswith("Attention") or attention.uses_interface(child) for child in inner[1:]
    )


def _own_forward_only(forward: Callable[..., object]) -> Callable[[nn.Module], None]:
    def speed_up(module: nn.Module) -> None:
        if not has_stock_forward(module):
            raise Unrecognised("its forward is not torch's own")
        override(module, "forward", forward)

    return speed_up


def install(model: nn.Module, speed: Speed, report: Report) -> None:
    """Adds the speed-ups to a model that has no overrides, and says in `report` what runs and why the rest doesn't."""
    installer = _Installer(model, report)
    if "attention" in speed.kernels:
        installer.each("fused attention in {} of {} layers", installer.find(_is_attention), installer.attention)
    if "mlp" in speed.kernels:
        # Heads and projectors run once, on few tokens.
        stacks = installer.find(lambda module: isinstance(module, nn.ModuleList))
        in_layers = {module for stack in stacks for module in stack.modules()}
        found = installer.find(lambda module: module in in_layers and mlps.is_mlp(module))
        installer.replace("fused activations in {} of {} MLPs", found, mlps.recognise, mlps.forward)
    if "norm" in speed.kernels:
        installer.replace("fused {} of {} RMSNorms", installer.find(norms.is_rms_norm), norms.recognise, norms.forward)
        summary = "fused residual adds and LayerNorms in {} of {} layers"
        installer.each(summary, installer.find(layer_check.is_layer), installer.layer)
        installer.loops()
    if "linear" in speed.kernels:
        found = installer.find(lambda module: type(module) is nn.Linear)
        installer.each("a measured choice of CPU GEMM in {} of {} linear layers", found, _own_forward_only(fast_linear))
        installer.each("{} of {} LoRA layers fused on a CPU", installer.find(lora.is_lora), lora.install)
        found = installer.find(linear.is_patch_embedding)
        installer.each("{} of {} patch embeddings as CPU GEMMs", found, _own_forward_only(linear.embed_patches))
    if speed.kernels == set(KINDS):
        installer.decoders()
    if speed.cuda_graphs:
        replay.install(model, speed.cuda_graphs, report)
    report.notes += _device_notes(model, speed)


def _device_notes(model: nn.Module, speed: Speed) -> list[str]:
    notes = []
    for device in sorted({weight.device for weight in model.parameters() if not weight.is_meta}, key=str):
        if (obstacle := backends.obstacle(device)) is not None:
            notes.append(f"on {device} the stock forwards run, because {obstacle}")
        elif device.type == "cuda":
            notes.append(f"on {device}, SDPA and cuBLAS stay unless mmkernels.tune has measured ours to be faster")
        elif "linear" in speed.kernels:
            dtypes = {weight.dtype for weight in model.parameters() if weight.is_cpu and weight.dim() == 2}
            in_use = [dtype for dtype in backends.KERNEL_DTYPES if dtype in dtypes]
            notes += [f"on cpu, products in {dtype} run on {gemm.describe(dtype)}" for dtype in in_use]
    return notes

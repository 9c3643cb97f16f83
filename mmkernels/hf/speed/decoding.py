"""Inference through a language model, with next to no Python between its layers.

The model's own forward runs, on a view of it whose layers only note their calls. They are all carried out when their
result is needed, by the last norm. For one new token on a CPU, layers in a row are then one call of one kernel.
Otherwise they run on their weights, op by op. A layer with hooks, LoRA or the like is called as ever.
"""

from collections.abc import Callable, Mapping
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import is_class_method
from mmkernels.hf.core.private_transformers import is_recording_outputs
from mmkernels.hf.core.probe import still_holds
from mmkernels.hf.core.state import current
from mmkernels.hf.core.structure import view_with
from mmkernels.hf.speed import cache as growing
from mmkernels.hf.speed.attention import are_plain, is_stock_sdpa
from mmkernels.hf.speed.decoder_check import LoopWiring
from mmkernels.hf.speed.decoder_plan import SLOTS, Parts, Plan, Plans, Run
from mmkernels.hf.speed.rotary_attention import CACHE_NAMES, attend_heads, function_of
from mmkernels.ops.decoder_step import cpu
from mmkernels.ops.decoder_step.layer import Weights, run_layer
from mmkernels.runtime import backends, native, private_torch
from mmkernels.runtime.private_torch import pass_through

Arguments = Mapping[str, Any]
_OUTPUTS = ("output_hidden_states", "output_attentions")


@pass_through
def forward(
    model: nn.Module, stock: Callable[..., Any], wiring: LoopWiring, plans: Plans, /, *args: Any, **kwargs: Any
) -> Any:
    if (
        torch.compiler.is_compiling()
        or args
        or not (is_class_method(stock) and _is_plain_inference(model, wiring, kwargs))
    ):
        return stock(*args, **kwargs)
    layers = model._modules[wiring.layers]
    if type(layers) is not nn.ModuleList or not (plan := plans.current(layers)).parts:
        return stock(**kwargs)
    calls = _Calls(plan, getattr(model, wiring.last))
    noting = [partial(calls.note, layer) for layer in layers._modules.values()]
    return type(model).forward(view_with(model, {wiring.layers: noting, wiring.last: calls.finish}), **kwargs)


def _is_plain_inference(model: nn.Module, wiring: LoopWiring, inputs: Arguments) -> bool:
    """Whether this is inference that nothing watches, on tokens that no experts route."""
    tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    if torch.is_grad_enabled() or type(tokens) is not Tensor or not tokens.numel():
        return False
    if current.call.routing is not None or not backends.use_kernels(tokens) or private_torch.is_any_autocast_enabled():
        return False
    if private_torch.has_observers() or private_torch.is_profiling() or not private_torch.CAN_REPLAY:
        return False
    for name in wiring.other_arguments.union(_OUTPUTS):
        value = inputs.get(name)
        if value is not None and value is not False:
            return False
    return not any(getattr(model.config, name, False) for name in _OUTPUTS) and still_holds(model, wiring.checked)


class _Calls:
    """The calls of layers in one step, in groups that have the same arguments."""

    def __init__(self, plan: Plan, last: Callable[[Tensor], Tensor]) -> None:
        self.plan, self.last = plan, last
        self.groups: list[tuple[list[nn.Module], dict[str, Any]]] = []
        self.x: Tensor

    def note(self, layer: nn.Module, x: "Tensor | _Calls", /, **arguments: Any) -> "_Calls":
        """Returns itself for the layer's output, so that nothing can be computed from that unnoticed."""
        if not self.groups and isinstance(x, Tensor):
            self.x = x
        elif x is not self:
            raise RuntimeError("a layer of the patched decoder got something else than the last one's output")
        if self.groups and _are_same(arguments, self.groups[-1][1]):
            self.groups[-1][0].append(layer)
        else:
            self.groups.append(([layer], arguments))
        return self

    def finish(self, x: "Tensor | _Calls") -> Tensor:
        return self.last(x if isinstance(x, Tensor) else self._carry_out())

    def _carry_out(self) -> Tensor:
        x = self.x
        for layers, arguments in self.groups:
            for run in self.plan.runs(tuple(layers)):
                x = _run(run, x, arguments) if isinstance(run, Run) else run(x, **arguments)
        return x


def _are_same(first: Arguments, second: Arguments) -> bool:
    return first.keys() == second.keys() and all(map(is_, first.values(), second.values()))


def _run(run: Run, x: Tensor, arguments: Arguments) -> Tensor:
    rope, sizes = arguments.get("position_embeddings", ()), run.sizes
    is_plain = type(x) is Tensor and x.dim() == 3 and backends.use_kernels(x) and _fits(rope, x, sizes.head_dim)
    if not is_plain or is_recording_outputs() or (weights := run.weights(x)) is None:
        for parts in run.parts:
            x = parts.layer(x, **arguments)
        return x

    first, name = run.parts[0], next((name for name in CACHE_NAMES if name in arguments), "")
    may_grow = x.shape[1] == 1 and is_stock_sdpa(first.attention)
    cache, mask = arguments.get(name), arguments.get("attention_mask")
    if may_grow and (cached := growing.growable_layers(cache, run.cache_indices, x, sizes.kv_heads, sizes.head_dim)):
        if cpu.serves(x) and are_plain(arguments) and _hides_keys(mask, x, cached[0].keys.shape[2] + 1):
            return cpu.run_layers(x, rope, mask, weights, growing.lengthen(cached), run.settings)
        arguments = {**arguments, name: growing.Appender(dict(zip(run.cache_indices, cached, strict=True)))}

    function = function_of(first.attention, first.form, x)
    for index, parts in enumerate(run.parts):
        own = Weights._make(weights[index * SLOTS : (index + 1) * SLOTS])
        x = run_layer(x, rope, own, run.settings, partial(_attend, parts, function, arguments))
    backends.record("decoder_layers", f"cpu/{native.instruction_set}" if x.is_cpu else "gpu")
    return x


def _attend(parts: Parts, function: Callable[..., Any], arguments: Arguments, *heads: Tensor) -> Tensor:
    return attend_heads(parts.attention, parts.form, function, heads, arguments)[0]


def _fits(rope: object, x: Tensor, head_dim: int) -> bool:
    """Whether these are a cosine and a sine for all channels of a head."""
    if not isinstance(rope, (tuple, list)) or list(map(type, rope)) != [Tensor, Tensor]:
        return False
    cos, sin = rope
    is_alike = (cos.dtype, cos.device) == (sin.dtype, sin.device) == (x.dtype, x.device)
    return is_alike and cos.shape == sin.shape and cos.shape in ((1, x.shape[1], head_dim), (*x.shape[:2], head_dim))


def _hides_keys(mask: object, x: Tensor, length: int) -> bool:
    """Whether the mask is absent, or says only which of `length` keys each sequence sees."""
    if type(mask) is not Tensor:
        return mask is None
    return mask.dtype is torch.bool and mask.is_cpu and mask.shape in ((1, 1, 1, length), (len(x), 1, 1, length))

"""Recognises Llama-style decoder layers, and a loop that does nothing but run them in turn."""

import dis
import inspect
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmkernels.hf.core.overrides import has_stock_forward, wiring_of
from mmkernels.hf.core.private_transformers import CHECKPOINTING
from mmkernels.hf.core.probe import Checked, Probe, Unrecognised, probing
from mmkernels.hf.core.structure import view_with
from mmkernels.hf.speed import mlps, norms, rotary_attention
from mmkernels.hf.speed.rotary_attention import PASSED_ON, USED, Form

_LOOP_ARGUMENTS = {"input_ids", "inputs_embeds", *USED, *PASSED_ON} - {"output_attentions"}


class LayerWiring(NamedTuple):
    """The names of the children, in the order of their use."""

    attention_norm: str
    attention: str
    mlp_norm: str
    mlp: str
    form: Form
    checked: Checked


class LoopWiring(NamedTuple):
    layers: str
    last: str  # the child that gets the last layer's output
    other_arguments: frozenset[str]  # the check has seen these only unset
    checked: Checked


def is_layer(module: nn.Module) -> bool:
    """RMSNorms beside a causal attention."""
    children = list(module.children())
    return any(map(norms.is_rms_norm, children)) and any(getattr(child, "is_causal", False) for child in children)


def recognise(layer: nn.Module) -> LayerWiring:
    children = dict(layer.named_children())
    if sum(wiring_of(child, norms.forward) is not None for child in children.values()) != 2 or len(children) != 4:
        raise Unrecognised("it is not two of Llama's RMSNorms, an attention and an MLP")
    (attention,) = [name for name, child in children.items() if getattr(child, "is_causal", False)]
    if (form := rotary_attention.recognise(children[attention])) is None:
        raise Unrecognised("its attention is not Q, K and V with rotate-half RoPE")
    if not {"head_dim", "layer_idx"} <= vars(children[attention]).keys():
        raise Unrecognised("its attention does not say its head size and its place in the cache")
    names = list(inspect.signature(type(layer).forward).parameters)[2:]
    if set(names) - {*USED, *PASSED_ON}:
        raise Unrecognised("its forward has other arguments")

    probe, received = Probe(layer), []
    mix = probe.mixer()

    def attend(hidden_states: Tensor, **others: object) -> tuple[Tensor, None]:
        received.append(others)
        return mix(hidden_states), None

    probe.stub(attention, attend)
    marks = {name: object() for name in names}  # the one named "kwargs" stands for any further argument
    x = probe.rows(16)
    probe.run_stock(x, **marks)
    attention_norm, _, mlp_norm, mlp = [call.child for call in probe.calls]
    if received != [marks]:
        raise Unrecognised("its forward passes other arguments to its attention")
    if (wiring := wiring_of(children[mlp], mlps.forward)) is None or wiring.up is None:
        raise Unrecognised("its MLP is not a gated one")

    def wired(stand_in: nn.Module, x: Tensor, **_: object) -> Tensor:
        x = x + mix(stand_in.get_submodule(attention_norm)(x))
        return x + stand_in.get_submodule(mlp)(stand_in.get_submodule(mlp_norm)(x))

    for given in (marks, dict.fromkeys(marks)):
        probe.compare(wired, x, **given)
    if "dtype" in probe.names():  # the probe has seen only one
        raise Unrecognised("its forward depends on the dtype")
    probe.settings.pop((CHECKPOINTING,), None)  # which acts only in training
    return LayerWiring(attention_norm, attention, mlp_norm, mlp, form, probe.checked())


def recognise_loop(owner: nn.Module, name: str) -> LoopWiring | None:
    """None unless the owner's forward never looks at a layer or at its output, but for handing that on."""
    try:
        with probing():
            return _recognise_loop(owner, name)
    except Unrecognised:
        return None


def _recognise_loop(owner: nn.Module, name: str) -> LoopWiring:
    forward = type(owner).forward
    if not has_stock_forward(owner) or any(
        step.opname == "STORE_ATTR" for step in dis.get_instructions(inspect.unwrap(forward))
    ):
        raise Unrecognised("its forward can't run on a copy of the module")
    x = torch.zeros(1, 1, 8)
    outputs: list[object] = []  # nothing can be computed from these
    takers: list[str] = []

    def layer(hidden_states: object, /, **_: object) -> object:
        if outputs and hidden_states is not outputs[-1]:
            raise Unrecognised("a layer gets something else than the last one's output")
        outputs.append(object())
        return outputs[-1]

    def other_child(child: str) -> object:
        def call(*args: object, **kwargs: object) -> object:
            if outputs:
                takers.append(child if args == (outputs[-1],) and not kwargs else "")
            return x if outputs else (x, x)

        return call

    stubs = {child: other_child(child) for child in owner._modules} | {name: [layer] * len(getattr(owner, name))}
    result = forward(
        view_with(owner, stubs), inputs_embeds=x, attention_mask=x[None, ..., :1], use_cache=False, return_dict=True
    )
    if len(takers) != 1 or not takers[0] or any(value is not x for value in result.values()):
        raise Unrecognised("the layers' outputs go elsewhere too")
    others = frozenset(inspect.signature(forward).parameters) - _LOOP_ARGUMENTS
    return LoopWiring(name, takers[0], others, Checked((("forward", forward),), (), ()))

"""Recognises a language model's attention: Q, K and V, optional norms of each head, RoPE, the cache, and an output."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mmkernels.hf.core.private_transformers import attention_name
from mmkernels.hf.core.probe import Checked, Probe, Unrecognised, agree, probing
from mmkernels.hf.speed.attention import config_for
from mmkernels.ops.routed.op import finish_qkv

AttentionFunction = Callable[..., tuple[Tensor, Tensor | None]]

_RECORDED = "mmkernels_rotary_probe"
CACHE_NAMES = ("cache", "past_key_values")
USED = ("hidden_states", "position_embeddings", "attention_mask", *CACHE_NAMES)
PASSED_ON = ("self", "kwargs", "position_ids", "use_cache", "output_attentions")


class Form(NamedTuple):
    eager: AttentionFunction
    cache_takes_options: bool
    options: tuple[dict[str, object], ...]  # what the attention function is told, in evaluation and in training
    checked: Checked


def function_of(attention: nn.Module, form: Form, x: Tensor) -> AttentionFunction:
    config = config_for(attention) if x.is_cpu else attention.config  # only a CPU has a kernel of ours for it
    return ALL_ATTENTION_FUNCTIONS.get_interface(attention_name(config), form.eager)


def attend_heads(
    attention: Any, form: Form, function: AttentionFunction, heads: tuple[Tensor, ...], inputs: Mapping[str, Any]
) -> tuple[Tensor, Any]:
    (q, k, v), others = heads, {name: inputs[name] for name in inputs if name not in USED}
    for name in CACHE_NAMES:
        if (cache := inputs.get(name)) is not None:
            k, v = cache.update(k, v, attention.layer_idx, **({"kwargs": others} if form.cache_takes_options else {}))
    options = form.options[attention.training]
    out, weights = function(attention, q, k, v, inputs.get("attention_mask"), **options, **others)
    return out.reshape(q.shape[0], q.shape[2], -1).contiguous(), weights


def recognise(attention: nn.Module) -> Form | None:
    """None if the module's own forward does anything else than that."""
    try:
        with probing():
            return _recognise(attention)
    except Unrecognised:
        return None


class _Witness:
    """Is the cache and the attention function of one run, and notes what each is given."""

    def __init__(self) -> None:
        self.cached: tuple[object, ...] = ()
        self.tensors: tuple[Tensor, ...] = ()
        self.options: dict[str, object] = {}

    def update(self, k: Tensor, v: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        self.cached = (*args, *kwargs)
        return 2 * k, 3 * v


def _record(module: nn.Module, *tensors: Tensor, witness: _Witness, **options: object) -> tuple[Tensor, Tensor]:
    witness.tensors, witness.options = tensors, options
    return tensors[0].transpose(1, 2).flip(1), tensors[3]


ALL_ATTENTION_FUNCTIONS.register(_RECORDED, _record)


def _recognise(attention: Any) -> Form:
    forward = inspect.unwrap(type(attention).forward)
    parameters = inspect.signature(forward).parameters
    if parameters.keys() - {*USED, *PASSED_ON}:
        raise Unrecognised("its forward has other arguments")
    probe = Probe(attention)
    probe.attention_name = _RECORDED
    x = probe.rows(attention.q_proj.in_features)
    given = {
        "hidden_states": x,
        "position_embeddings": probe.randn(2, *x.shape[:2], attention.head_dim).unbind(),
        "attention_mask": probe.randn(2, 1, x.shape[1], x.shape[1]),
        "position_ids": torch.full(x.shape[:2], 2**20),
    }
    (cache_name,) = parameters.keys() & CACHE_NAMES

    def run(function: Callable[..., Any]) -> tuple[_Witness, Any]:
        witness = _Witness()
        return witness, function(**given, **{cache_name: witness}, witness=witness)

    eager, options = sys.modules[forward.__module__].eager_attention_forward, []
    for probe.stand_in.training in (False, True):
        stock, expected = run(probe.run_stock)
        options.append({name: value for name, value in stock.options.items() if name != "position_ids"})
        if not all(isinstance(value, (int, float, type(None))) for value in options[-1].values()):
            raise Unrecognised("it gives the attention function more tensors")
        form = Form(eager, "kwargs" in stock.cached, (options[0], options[-1]), probe.checked())
        ours, actual = run(partial(_attend_plainly, probe.stand_in, form))
        is_told_the_same = stock.cached == ours.cached and stock.options.keys() == ours.options.keys()
        if not (is_told_the_same and agree(ours.tensors, stock.tensors) and agree(actual, expected)):
            raise Unrecognised("its forward gives other values")
    return form


def _attend_plainly(stand_in: Any, form: Form, **inputs: Any) -> tuple[Tensor, Any]:
    x, norms = inputs["hidden_states"], None
    if getattr(stand_in, "q_norm", None) is not None:
        norms = stand_in.q_norm, stand_in.k_norm
    projected = stand_in.q_proj(x), stand_in.k_proj(x), stand_in.v_proj(x)
    heads = finish_qkv(projected, stand_in.head_dim, inputs["position_embeddings"], norms)
    out, weights = attend_heads(stand_in, form, _record, heads, inputs)
    return stand_in.o_proj(out), weights

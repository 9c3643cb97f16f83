"""Fusions that reach across modules must step aside for whatever comes between them, and must save what they claim."""

import copy

import pytest
import torch
import transformers as hf
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

import mmkernels
from mmkernels.runtime import gemm
from tests.support import models
from tests.support.models import TOWERS, assert_same


def tower_pair():
    stock = models.randomize(hf.AutoModel.from_config(TOWERS["clip"]()))
    model = copy.deepcopy(stock)
    mmkernels.patch(model)
    return model, stock


def llm_pair(kind="llama"):
    stock = models.randomize(hf.AutoModelForCausalLM.from_config(models.text_config(kind), attn_implementation="eager"))
    model = copy.deepcopy(stock)
    mmkernels.patch(model)
    return model, stock


def count(ran, name):
    return sum(calls for (op, where), calls in ran.items() if op == name and where != "reference")


def wrap(layers, kind):
    layers[1] = checkpoint_wrapper(layers[1], kind)


def shift_in_place(module, args, output):
    output[..., :4] += 1


BETWEEN_LAYERS = {
    "a hook on a layer": lambda layers: layers[0].register_forward_hook(lambda module, args, output: output * 2),
    "a hook on a norm": lambda layers: layers[1].layer_norm1.register_forward_hook(shift_in_place),
    "a reentrant checkpoint": lambda layers: wrap(layers, CheckpointImpl.REENTRANT),
    "a checkpoint": lambda layers: wrap(layers, CheckpointImpl.NO_REENTRANT),
    "a removed layer": lambda layers: layers.pop(1),
    "a repeated layer": lambda layers: layers.append(layers[0]),
}


@pytest.mark.parametrize("change", BETWEEN_LAYERS)
def test_what_comes_between_tower_layers_is_honoured(change):
    pixels, results = torch.randn(2, 3, 24, 24), []
    for model in tower_pair():
        weights = list(model.encoder.layers[1].parameters()) + list(model.encoder.layers[0].parameters())
        BETWEEN_LAYERS[change](model.encoder.layers)
        out = model(pixels).last_hidden_state
        out.square().sum().backward()
        results.append((out, torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None])))
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected)


@torch.no_grad()
def test_a_hook_that_edits_a_layers_output_in_place():
    pixels, outputs = torch.randn(2, 3, 24, 24), []
    for model in tower_pair():
        model.encoder.layers[0].register_forward_hook(shift_in_place)
        outputs.append(model(pixels).last_hidden_state)
    assert_same(*outputs)


@pytest.mark.parametrize(
    ("kind", "norms"), [("llama", 5), ("mistral", 5), ("qwen2", 5), ("qwen3", 9), ("gemma3_text", 0)]
)
def test_language_models_run_the_fused_mlp_and_norm(kind, norms):
    (model, stock), ids = llm_pair(kind), torch.randint(5, 50, (2, 9))
    with mmkernels.trace() as ran, torch.no_grad():
        assert_same(model(ids).logits, stock(ids).logits)
    assert (count(ran, "gated_activation"), count(ran, "rms_norm")) == (2, norms)


@torch.no_grad()
def test_what_a_hook_keeps_is_not_overwritten():
    ids, kept = torch.randint(5, 50, (2, 9)), []
    for model in llm_pair():
        model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda module, args, output: kept.append(output))
        model(ids)
    assert_same(*kept)


@pytest.mark.parametrize("first", [True, False], ids=["before patch", "after patch"])
def test_another_librarys_forward_wins(first):
    """Liger-Kernel sets its forwards on the instances."""
    model, ids = llm_pair()[1], torch.randint(5, 50, (2, 9))
    if not first:
        mmkernels.patch(model)
    for layer in model.model.layers:
        layer.mlp.forward, layer.input_layernorm.forward = torch.sin, torch.cos
    mmkernels.patch(model)
    with mmkernels.trace() as ran:
        logits = model(ids).logits
    assert (count(ran, "gated_activation"), count(ran, "rms_norm")) == (0, 3)
    mmkernels.unpatch(model)
    assert_same(logits, model(ids).logits)


def test_a_language_model_still_has_second_derivatives():
    ids, results = torch.randint(5, 50, (2, 9)), []
    for model in llm_pair():
        weights = list(model.parameters())
        grads = torch.autograd.grad(model(ids, labels=ids).loss, weights, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in grads), weights)
        results.append(torch.cat([grad.flatten() for grad in second]))
    assert_same(*results)


@pytest.mark.parametrize("trained", [True, False], ids=["trained", "frozen"])
def test_an_mlp_keeps_only_what_goes_into_its_activation(trained):
    for mlp, wide in ((llm_pair()[0].model.layers[0].mlp, 2), (tower_pair()[0].encoder.layers[0].mlp, 1)):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.setdefault(t.data_ptr(), t), lambda t: t
        ):
            mlp.requires_grad_(trained)(torch.randn(1, 7, 32, requires_grad=True))
        assert sum(tensor.shape[:2] == (1, 7) and tensor.shape[2] > 32 for tensor in saved.values()) == wide


@pytest.mark.parametrize("route", ["kernel", "library"])
def test_a_compiled_tower_keeps_the_ops_unless_it_is_tiny(route, monkeypatch):
    monkeypatch.setattr(gemm, "takes_kernel", lambda *_: route == "kernel")
    monkeypatch.setattr(gemm, "NATIVE_DTYPES", set())
    model, stock = tower_pair()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=False, backend="aot_eager")
    for views, fused in ((16, 3), (1, 0)):
        pixels = torch.randn(views, 3, 24, 24, requires_grad=True)
        with mmkernels.trace() as ran:
            grads = [torch.autograd.grad(each(pixels)[0].square().sum(), pixels)[0] for each in (compiled, stock)]
        assert_same(*grads)
        assert [count(ran, op) for op in ("prefix_attention", "add_layer_norm", "bias_activation")] == [fused] * 3

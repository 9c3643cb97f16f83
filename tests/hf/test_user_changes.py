"""Whatever a user does to a model, before or after `patch`, has the effect that it has on the stock model."""

import copy
import functools
import inspect
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.clip import modeling_clip
from transformers.models.llama import modeling_llama
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

import mmkernels
from tests.support import models
from tests.support.models import TOWERS, assert_differs, assert_same, build, sample_batch


def tower_layers(model):
    return model.model.vision_tower.encoder.layers


def own_attention(model, monkeypatch):
    def sharper(module, q, *args, **kwargs):
        return sdpa_attention_forward(module, 3 * q, *args, **kwargs)

    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "sharper", sharper)
    model.model.vision_tower.set_attn_implementation("sharper")


def scaled(kind):
    def change(model, monkeypatch):
        stock = kind.forward

        @functools.wraps(stock)
        def forward(*args, **kwargs):
            out = stock(*args, **kwargs)
            return (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2

        monkeypatch.setattr(kind, "forward", forward)

    return change


def setting(path, value):
    def change(model, monkeypatch):
        owner, _, name = path.rpartition(".")
        setattr(model.model.get_submodule(owner), name, copy.deepcopy(value))

    return change


def other_rope(model, monkeypatch):
    monkeypatch.setattr(modeling_qwen2_5_vl, "apply_rotary_pos_emb_vision", lambda q, k, cos, sin: (q, k))


def reverse_layers(model, monkeypatch):
    model.model.vision_tower.encoder.layers = tower_layers(model)[::-1]


def remove_layer(model, monkeypatch):
    tower_layers(model).pop(0)
    model.config.vision_config.num_hidden_layers -= 1


def hook_on(path):
    def change(model, monkeypatch):
        def negate(module, args, out):
            return (-out[0], *out[1:]) if isinstance(out, tuple) else -out

        tower_layers(model)[0].get_submodule(path).register_forward_hook(negate)

    return change


def parametrize(model, monkeypatch):
    nn.utils.parametrize.register_parametrization(tower_layers(model)[0].mlp.fc1, "weight", nn.Tanhshrink())


LAYER = "vision_tower.encoder.layers.0"
CHANGES = {
    "an attention function of their own": own_attention,
    "the attention's scale": setting(f"{LAYER}.self_attn.scale", 0.02),
    "causal attention in the tower": setting(f"{LAYER}.self_attn.is_causal", True),
    "a LayerNorm's epsilon": setting(f"{LAYER}.layer_norm2.eps", 5.0),
    "the next layer's epsilon": setting("vision_tower.encoder.layers.1.layer_norm1.eps", 5.0),
    "an RMSNorm's epsilon": setting("language_model.layers.0.input_layernorm.variance_epsilon", 5.0),
    "the tower's activation": setting(f"{LAYER}.mlp.activation_fn", nn.Tanh()),
    "the gate's activation": setting("language_model.layers.0.mlp.act_fn", nn.Tanh()),
    "no norm": setting(f"{LAYER}.layer_norm2", nn.Identity()),
    "a new weight": setting(f"{LAYER}.self_attn.v_proj.weight", nn.Parameter(torch.eye(32))),
    "no bias": setting(f"{LAYER}.mlp.fc2.bias", None),
    "a parametrized weight": parametrize,
    "layers in another order": reverse_layers,
    "a layer removed": remove_layer,
    **{f"a hook on {path}": hook_on(path) for path in ("self_attn", "self_attn.k_proj", "mlp", "mlp.activation_fn")},
    **{
        f"another {kind.__name__}.forward": scaled(kind)
        for kind in (
            modeling_llama.LlamaRMSNorm,
            modeling_llama.LlamaMLP,
            modeling_llama.LlamaAttention,
            modeling_clip.CLIPAttention,
            modeling_clip.CLIPMLP,
            modeling_clip.CLIPEncoderLayer,
            hf.activations.QuickGELUActivation,
            nn.Linear,
            nn.LayerNorm,
            nn.Conv2d,
        )
    },
    "another RoPE in Qwen's tower": other_rope,
}


@torch.no_grad()
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_has_its_stock_effect(name, when, monkeypatch):
    family = "qwen2_5_vl" if "Qwen" in name else "llava"
    (stock, processor), (model, _) = build(family), build(family)
    inputs = sample_batch(processor)
    unchanged = stock(**inputs).logits
    if when == "after":
        mmkernels.patch(model)
        model(**inputs)  # so that whatever is remembered between calls is there
    for each in (stock, model):
        CHANGES[name](each, monkeypatch)
    if when == "before":
        mmkernels.patch(model)
    expected = stock(**inputs).logits
    assert_differs(expected, unchanged)
    assert_same(model(**inputs).logits, expected)


def test_a_wrapper_that_changes_no_value_still_runs(monkeypatch):
    calls, stock = [], modeling_llama.LlamaRMSNorm.forward
    counting = functools.wraps(stock)(lambda *args: calls.append(1) or stock(*args))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", counting)
    model, processor = build("llava")
    assert "5 x LlamaRMSNorm left stock: its forward is not transformers' own" in str(mmkernels.patch(model))
    model(**sample_batch(processor))
    assert len(calls) == 5


def test_the_towers_whole_output_is_stock():
    (stock, processor), (model, _) = build("llava"), build("llava")
    mmkernels.patch(model)
    seen = []
    for each in (model, stock):
        each.model.vision_tower.register_forward_hook(lambda module, args, out: seen.append(out))
        each(**sample_batch(processor))
    assert seen[0].keys() == seen[1].keys()
    assert_same(seen[0]["last_hidden_state"], seen[1]["last_hidden_state"])
    assert [state is None for state in seen[0].hidden_states] == [state is None for state in seen[1].hidden_states]


@pytest.mark.parametrize("tower", ["dinov2", "vit"])
def test_signatures_and_annotations_are_stock(tower):
    stock = hf.AutoModel.from_config(TOWERS[tower]())
    model = copy.deepcopy(stock)
    mmkernels.patch(model, cuda_graphs=True)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
        assert ours.forward.__annotations__ == theirs.forward.__annotations__


def test_a_trip_to_another_process():
    model, processor = build("llava")
    stock_names, inputs = [set(vars(module)) for module in model.modules()], sample_batch(processor, "left")
    expected = copy.deepcopy(model).generate(**inputs)
    mmkernels.patch(model, cuda_graphs=True)
    arrived = pickle.loads(ForkingPickler.dumps(model))
    with mmkernels.trace() as ran:
        assert torch.equal(copy.deepcopy(arrived).generate(**inputs), expected)
    assert {"prefix_attention", "add_layer_norm", "rms_norm", "gated_activation"} <= {op for op, _ in ran}
    mmkernels.unpatch(arrived)
    assert [set(vars(module)) for module in arrived.modules()] == stock_names


OPS = {
    "attention": {"prefix_attention"},
    "norm": {"add_layer_norm", "rms_norm"},
    "mlp": {"bias_activation", "gated_activation"},
    "linear": set(),
}


@pytest.mark.parametrize("kinds", [(), *[(kind,) for kind in OPS], ("norm", "mlp")], ids=str)
def test_kernels_chooses_the_kinds(kinds):
    model, processor = build("llava")
    expected = model(**sample_batch(processor)).logits
    mmkernels.patch(model, kernels=set(kinds))
    with mmkernels.trace() as ran:
        assert_same(model(**sample_batch(processor)).logits, expected)
    assert {op for op, _ in ran} & set().union(*OPS.values()) == set().union(*[OPS[kind] for kind in kinds])
    assert ("forward" in vars(model.lm_head)) == ("linear" in kinds)
    assert kinds or not ran


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kernels": ["norms"]}, "takes attention, norm, mlp, linear, got 'norms'"), ({"cuda_graphs": "on"}, "budget")],
)
def test_bad_speed_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mmkernels.patch(build("llava")[0], **options)


def test_patching_leaves_weights_and_random_state_alone():
    model, _ = build("llava")
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    mmkernels.patch(model.train(), labelled_loss=True)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_the_report_says_why_a_part_stays_stock():
    model = hf.AutoModelForCausalLM.from_config(models.text_config("gemma3_text"), attn_implementation="eager")
    report = str(mmkernels.patch(model))
    assert "fused attention in 0 of 2 layers" in report
    assert "the model's attention is 'eager'" in report
    assert "Gemma3RMSNorm left stock: it computes another formula" in report


def squared_loss(logits, labels, **kwargs):
    return logits.square().mean()


@pytest.mark.parametrize("setting", ["loss_function", "ignore_index", "shift_labels", "evaluation"])
def test_labelled_loss_is_stocks_under_every_setting(setting):
    stock = models.randomize(hf.AutoModelForCausalLM.from_config(models.text_config("llama")))
    model, ids = copy.deepcopy(stock), torch.randint(5, 9, (2, 12))
    mmkernels.patch(model, labelled_loss=True)
    options = {"ignore_index": {"ignore_index": 7}, "shift_labels": {"shift_labels": ids.flip(1)}}.get(setting, {})
    if setting == "loss_function":
        model.loss_function = stock.loss_function = squared_loss
    with torch.set_grad_enabled(setting != "evaluation"):
        actual, expected = [each(ids, labels=ids, **options) for each in (model, stock)]
    assert_same(actual.loss, expected.loss)
    assert (actual.logits is None) == bool(options)

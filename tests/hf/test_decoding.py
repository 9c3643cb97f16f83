"""A language model's layers, run on their weights, give what the stock model gives."""

import copy
import io
from itertools import pairwise

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.cache_utils import DynamicLayer
from transformers.models.llama import modeling_llama

import mmkernels
from mmkernels.runtime import native
from tests.support import models
from tests.support.models import assert_differs, assert_same

KERNEL, OPS = [(name, f"cpu/{native.instruction_set}") for name in ("decoder_step", "decoder_layers")]
STEPS = 5


def pair(kind="llama", **config):
    stock = models.randomize(hf.AutoModelForCausalLM.from_config(models.text_config(kind, **config))).eval()
    model = copy.deepcopy(stock)
    mmkernels.patch(model)
    return model, stock


def prompt(batch=2, length=40):
    ids = torch.randint(5, 30, (batch, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": (torch.arange(length) >= torch.arange(batch)[:, None]).long()}


def generate(model, inputs=None, **options):
    lengths = {"max_new_tokens": STEPS + 1, "min_new_tokens": STEPS + 1}
    out = model.generate(**(inputs or prompt()), **lengths, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(out.logits)


def compare(model, stock, inputs=None, **options):
    with mmkernels.trace() as ran:
        actual = generate(model, inputs, **options)
    assert_same(actual, generate(stock, inputs, **options))
    return ran[KERNEL], ran[OPS]


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "granite"])
@pytest.mark.parametrize("batch", [1, 3])
def test_each_step_is_one_call_of_the_kernel(kind, batch):
    assert compare(*pair(kind), prompt(batch)) == (STEPS, 1)


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_5_vl", "qwen3_vl"])
def test_with_images_and_experts(family):
    model, processor = models.build(family)
    mmkernels.patch(model, processor, **models.all_methods(family))
    models.train_new_weights(model)
    stock = copy.deepcopy(model)
    mmkernels.patch(stock, kernels=())
    assert compare(model, stock, models.sample_batch(processor, "left")) == (STEPS, 1)  # the prompt CLS's pass


def test_beams_take_the_kernel_too():
    assert compare(*pair(), num_beams=3) == (STEPS, 1)


@pytest.mark.parametrize(
    ("kind", "config", "batch", "options"),
    [
        ("llama", {}, 13, {}),
        ("llama", {}, 2, {"cache_implementation": "static"}),
        ("llama", {}, 2, {"use_cache": False}),
        ("llama", {"attn_implementation": "eager"}, 2, {}),
        ("mistral", {"sliding_window": 8}, 2, {}),
    ],
    ids=["a large batch", "a static cache", "no cache", "eager attention", "a sliding window"],
)
def test_the_rest_runs_op_by_op(kind, config, batch, options):
    assert compare(*pair(kind, **config), prompt(batch), **options) == (0, STEPS + 1)


def test_full_and_sliding_layers_in_one_model():
    config = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}
    assert compare(*pair("qwen2", **config)) == (STEPS, STEPS + 2)


def test_a_layer_of_another_formula_is_called():
    model = hf.AutoModelForCausalLM.from_config(models.text_config("granite", residual_multiplier=0.5))
    assert "2 x GraniteDecoderLayer run part by part: it computes another formula" in str(mmkernels.patch(model))
    assert compare(*pair("granite", residual_multiplier=0.5)) == (0, 0)


def set_on(path, name, value):
    return lambda model, _: setattr(model.model.get_submodule(path), name, copy.deepcopy(value))


def hook_on(path):
    def halve(module, args, out):
        return (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2

    return lambda model, _: model.model.get_submodule(path).register_forward_hook(halve)


def halve_keys(model, monkeypatch):
    update = DynamicLayer.update
    monkeypatch.setattr(DynamicLayer, "update", lambda self, k, *args, **kwargs: update(self, k / 2, *args, **kwargs))


def add_lora(model, _):
    torch.manual_seed(0)
    get_peft_model(model, LoraConfig(target_modules=["v_proj"], layers_to_transform=[1], init_lora_weights=False))


def swap_data(model, _):
    weight = model.model.layers[1].self_attn.v_proj.weight
    weight.data = weight.data.T


CHANGES = {
    "the scale": set_on("layers.1.self_attn", "scaling", 2.0),
    "an epsilon": set_on("layers.1.post_attention_layernorm", "variance_epsilon", 5.0),
    "the activation": set_on("layers.1.mlp", "act_fn", nn.Tanh()),
    "a new bias": set_on("layers.1.self_attn.v_proj", "bias", nn.Parameter(torch.ones(32))),
    "a weight's values": lambda model, _: model.model.layers[1].mlp.down_proj.weight.data.mul_(3),
    "a weight's strides": swap_data,
    "fewer layers": lambda model, _: setattr(model.config, "num_hidden_layers", 1),
    "layers in another order": lambda model, _: setattr(model.model, "layers", model.model.layers[::-1]),
    "LoRA in one layer": add_lora,
    "another RoPE": lambda _, patch: patch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
    "another cache update": halve_keys,
    **{
        f"a hook on {path}": hook_on(path)
        for path in ("norm", "layers.0", "layers.1.self_attn", "layers.1.input_layernorm", "layers.1.mlp.up_proj")
    },
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_has_its_stock_effect(name, monkeypatch):
    model, stock = pair()
    unchanged = generate(model)
    for each in (model, stock):
        CHANGES[name](each, monkeypatch)
    assert_differs(generate(stock), unchanged)
    compare(model, stock)


def test_the_kernel_returns_when_a_hook_is_gone_or_the_dtype_is_new():
    model, stock = pair()
    hooks = []
    for layer, counts in zip(model.model.layers, [(STEPS, 1), (0, 0)], strict=True):
        hooks.append(layer.mlp.register_forward_hook(lambda *_: None))
        assert compare(model, stock) == counts
    for hook in hooks:
        hook.remove()
    assert compare(model.half().float(), stock.half().float()) == (STEPS, 1)
    with mmkernels.trace() as ran:
        assert generate(model.bfloat16()).isfinite().all()
    assert ran[KERNEL] == STEPS


@torch.no_grad()
def test_hidden_states_are_stocks_before_and_after_fused_steps():
    model, stock = pair()
    for _ in range(2):
        actual, expected = [each(**prompt(), output_hidden_states=True).hidden_states for each in (model, stock)]
        assert_same(torch.stack(actual), torch.stack(expected))
        assert compare(model, stock) == (STEPS, 1)


def step(model, cache, token=7):
    return model(input_ids=torch.full((2, 1), token), past_key_values=cache).logits


def started(model, steps=1):
    cache = hf.DynamicCache()
    model(input_ids=prompt(length=200)["input_ids"], past_key_values=cache)
    for _ in range(steps):
        step(model, cache)
    return cache


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_cache_is_seldom_copied(mode):
    model, stock = pair()
    with mode():
        cache, addresses = started(model), []
        for _ in range(30):
            step(model, cache)
            addresses.append(cache.layers[1].values.data_ptr())
        expected = started(stock, 31)
    assert sum(before != after for before, after in pairwise(addresses)) == 2
    for ours, theirs in zip(cache.layers, expected.layers, strict=True):
        assert_same(torch.stack((ours.keys, ours.values)), torch.stack((theirs.keys, theirs.values)))
        assert ours.keys.untyped_storage().nbytes() <= theirs.keys.nbytes * 17 / 16


KEEPERS = {
    "the tensor": lambda keys: keys,
    "a view": lambda keys: keys[:, :, -2:],
    "an alias": torch.Tensor.detach,
    "an array": lambda keys: torch.from_numpy(keys.numpy()),
    "DLPack": torch.from_dlpack,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kept", KEEPERS)
def test_keys_that_were_kept_never_change(kept, mode):
    model, _ = pair()
    with mode():
        cache = started(model, 2)
        keys = KEEPERS[kept](cache.layers[0].keys)
        before = keys.clone()
        step(model, cache)
        cache.crop(-2)
        step(model, cache, token=9)
        cache.layers[0].keys.zero_()
    assert torch.equal(keys, before)


@torch.no_grad()
def test_branches_of_one_cache_are_independent():
    def branch(model):
        first = started(model)
        second = copy.copy(first)
        second.layers = list(map(copy.copy, first.layers))
        caches = [first, second, copy.deepcopy(first)]
        return torch.stack([step(model, cache, 5 + index) for _ in range(2) for index, cache in enumerate(caches)])

    assert_same(*map(branch, pair()))


def test_a_cache_goes_on_in_other_modes_and_saves_only_its_tokens():
    def continued(model):
        with torch.inference_mode():
            cache = started(model)
        with torch.no_grad():
            step(model, cache)
        torch.save(cache, file := io.BytesIO())
        assert b"mmkernels" not in file.getvalue()
        keys = cache.layers[0].keys
        assert torch.empty(0).set_(keys.untyped_storage()).count_nonzero() == keys.count_nonzero()
        return step(model, cache)

    assert_same(*map(continued, pair()))


@torch.no_grad()
def test_a_cache_or_mask_of_another_size_raises_as_on_stock():
    model, _ = pair()
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(input_ids=torch.full((3, 1), 7), past_key_values=started(model))
    with pytest.raises((RuntimeError, ValueError), match=r"size|shape"):
        model(torch.full((2, 1), 7), torch.ones(2, 1, 1, 5, dtype=torch.bool), past_key_values=started(model))

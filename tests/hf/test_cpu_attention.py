"""The language model's attention on the CPU kernel gives SDPA's results, and steps aside for all else."""

import copy

import pytest
import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import mmkernels
from mmkernels.hf.speed import attention as attention_module
from mmkernels.runtime import gemm, native
from tests.support import models
from tests.support.models import FAMILIES, assert_same, build, sample_batch


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(gemm, "kernels_lead", lambda: True)
    monkeypatch.setattr(attention_module, "_FEW_TOKENS", 0)
    pair()  # a process's first patch runs the kernel for its check, which no test should count


def pair(kind="llama", **extra):
    config = models.text_config(kind, **extra)
    stock = models.randomize(hf.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa"))
    model = copy.deepcopy(stock)
    mmkernels.patch(model)
    return model, stock


def calls(ran):
    return sum(count for (op, where), count in ran.items() if op == "decoder_attention" and where != "reference")


def inputs(kind):
    ids, place = torch.randint(3, 50, (2, 70)), torch.arange(70)
    return {"input_ids": ids, "use_cache": False} | {
        "no mask": {},
        "left": {"attention_mask": torch.stack([place >= 0, place >= 23]).long()},
        "right": {"attention_mask": torch.stack([place < 9, place >= 0]).long()},
        "packed": {"position_ids": (place % 30).expand(2, -1)},
    }[kind]


@pytest.mark.parametrize("padding", ["no mask", "left", "right", "packed"])
@pytest.mark.parametrize(("kind", "extra"), [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 11})])
def test_logits_and_gradients(kind, extra, padding):
    batch, results = inputs(padding), []
    with mmkernels.trace() as ran:
        for model in pair(kind, **extra):
            logits = model(**batch).logits
            grads = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
            results.append((logits, torch.cat([grad.flatten() for grad in grads])))
    assert calls(ran) == model.config.num_hidden_layers
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["no mask", "left"])
def test_generation(cache, padding):
    batch = inputs(padding) | {"use_cache": True, "cache_implementation": cache, "do_sample": False}
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with mmkernels.trace() as ran:
        logits = [torch.stack(model.generate(**batch, **options).logits) for model in pair()]
    whole_steps = ran["decoder_step", f"cpu/{native.instruction_set}"]  # which have an attention of their own
    assert whole_steps == (3 if cache == "dynamic" else 0)
    assert calls(ran) == (4 - whole_steps) * models.text_config("llama").num_hidden_layers
    assert_same(*logits)


def test_decoding_under_autocast_to_another_type():
    """RoPE then gives q and k in fp32, beside v in fp16."""
    ids, logits = inputs("no mask")["input_ids"], []
    with mmkernels.trace() as ran, torch.no_grad(), torch.autocast("cpu", torch.float16):
        for model in pair():
            cache = model.bfloat16()(ids[:, :-1]).past_key_values
            logits.append(model(ids[:, -1:], past_key_values=cache).logits.float())
    assert calls(ran) == 2 * model.config.num_hidden_layers
    assert (logits[0] - logits[1]).norm() < 2e-2 * logits[1].norm()


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, experts):
    model, processor = build(family)
    batch = sample_batch(processor, "left")
    expected = model(**batch).logits
    mmkernels.patch(model, visual_experts=experts)
    with mmkernels.trace() as ran:
        assert_same(model(**batch).logits, expected)
    assert calls(ran)


def test_the_config_is_stock_outside_a_call_and_after_a_failure():
    model, _ = pair()
    attention = model.model.layers[0].self_attn
    attention.o_proj.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(**inputs("no mask"))
    assert attention.config is model.config
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("case", ["eager", "dropout", "float mask", "math back end", "another sdpa"])
def test_what_the_kernel_does_not_do_stays_stock(case, monkeypatch):
    batch, results = inputs("no mask"), []
    if case == "float mask":
        batch["attention_mask"] = torch.randn(2, 1, 70, 70)
    if case == "another sdpa":
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda _, q, *a, **k: (q.mT, None))
    chosen = [SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (case != "math back end")
    with mmkernels.trace() as ran, sdpa_kernel(chosen):
        for model in pair(attention_dropout=0.5):
            model.set_attn_implementation("eager" if case == "eager" else "sdpa")
            torch.manual_seed(1)
            results.append(model.train(case == "dropout")(**batch).logits)
    assert not calls(ran)
    assert_same(*results)

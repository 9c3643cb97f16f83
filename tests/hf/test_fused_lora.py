"""PEFT's LoRA layers on the CPU's fused op, against PEFT's own forward."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.runtime import gemm
from tests.support import models

peft = pytest.importorskip("peft")
LAYERS = 14  # seven in each of two decoder layers


def adapted(patches=None, dtype=torch.float32, **options):
    """`patches` is "before" or "after" PEFT wraps the model."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(models.text_config("qwen2", num_hidden_layers=2), dtype=dtype)
    if patches == "before":
        mmkernels.patch(model)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config).train()
    if patches == "after":
        assert f"{LAYERS} of {LAYERS} LoRA layers fused" in str(mmkernels.patch(model))
    return model


def step(model):
    """The logits and all gradients, and how many layers were fused."""
    torch.manual_seed(1)
    ids = torch.randint(5, 50, (2, 21))
    with mmkernels.trace() as ran:
        output = model(input_ids=ids, labels=ids, use_cache=False)
        if output.loss.requires_grad:
            output.loss.backward()
    grads = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    fused = sum(count for (op, where), count in ran.items() if op == "low_rank_linear" and where != "reference")
    return (output.logits.detach(), torch.cat([torch.zeros(1), *grads])), fused


def assert_as_stock(model, stock, fused):
    (actual, count), (expected, _) = step(model), step(stock)
    assert count == fused
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("patches", ["before", "after"])
@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.3, "use_rslora": True}, {"bias": "all"}], ids=str)
def test_a_step_is_stocks_down_to_dropouts_draws(patches, options):
    assert_as_stock(adapted(patches, **options), adapted(**options), LAYERS)


@pytest.mark.parametrize("autocasts", [False, True])
def test_bf16_is_as_close_to_fp32_as_stock_is(autocasts):
    stock = adapted(dtype=torch.float32 if autocasts else torch.bfloat16)
    mmkernels.patch(ours := copy.deepcopy(stock), kernels={"linear"})
    exact, _ = step(copy.deepcopy(stock).float())
    with torch.autocast("cpu", torch.bfloat16) if autocasts else nullcontext():
        (actual, fused), (baseline, _) = step(ours), step(stock)
    assert fused == LAYERS
    for mine, theirs, truth in zip(actual, baseline, exact, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine - truth).norm() <= 2 * (theirs - truth).norm()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_redraws_the_same_dropout(is_reentrant):
    ours, stock = adapted("before", lora_dropout=0.3), adapted(lora_dropout=0.3)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_as_stock(ours, stock, 2 * LAYERS)


def first_layer(model):
    return model.base_model.model.model.layers[0].self_attn.q_proj


def add_second_adapter(model):
    torch.manual_seed(2)
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])


CHANGES = {
    "merged": (lambda model: model.merge_adapter(), 0),
    "disabled": (lambda model: model.base_model.disable_adapter_layers(), 0),
    "two adapters": (add_second_adapter, LAYERS - 2),
    "rescaled": (lambda model: first_layer(model).set_scale("default", 0.1), LAYERS),
    "hook on a factor": (lambda m: first_layer(m).lora_A.default.register_forward_hook(lambda *a: -a[2]), LAYERS - 1),
    "hook on the base": (lambda m: first_layer(m).base_layer.register_forward_hook(lambda *a: -a[2]), LAYERS - 1),
    "another dropout": (lambda m: first_layer(m).lora_dropout.update({"default": torch.nn.Tanh()}), LAYERS - 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_later_changes_count(name):
    (change, fused), ours, stock = CHANGES[name], adapted("before"), adapted()
    change(ours), change(stock)
    assert_as_stock(ours, stock, fused)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_forms_stay_with_peft(options):
    assert_as_stock(adapted("before", **options), adapted(**options), 0)


def test_a_changed_class_or_an_unmeasured_machine_stays_with_peft(monkeypatch):
    ours, stock, own = adapted("before"), adapted(), peft.tuners.lora.Linear.forward
    with monkeypatch.context() as changed:
        changed.setattr(peft.tuners.lora.Linear, "forward", lambda layer, x: own(layer, x) * 2)
        assert_as_stock(ours, stock, 0)
        assert f"0 of {LAYERS} LoRA layers" in str(mmkernels.patch(copy.deepcopy(stock)))
    monkeypatch.setattr(gemm, "takes_kernel", lambda *_: False)
    assert_as_stock(ours, stock, 0)


def test_copies_are_fused_and_unpatch_leaves_nothing():
    model = copy.deepcopy(adapted("before"))
    assert_as_stock(model, adapted(), LAYERS)
    mmkernels.unpatch(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_models_still_compile_whole():
    """Dynamo traces the hook that sees adapters arrive, since a language model slices its list of layers."""
    ours, stock, ids = adapted("before").eval(), adapted().eval(), torch.randint(5, 50, (1, 9))
    torch.compiler.reset()
    with torch.no_grad():
        logits = [
            torch.compile(model.get_base_model(), fullgraph=True, backend="eager")(ids, use_cache=False).logits
            for model in (ours, stock)
        ]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)

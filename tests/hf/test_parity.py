"""With unchanged maths, a patched model gives the stock model's values and gradients."""

import copy

import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.runtime import gemm
from mmkernels.runtime.accuracy import excess_errors
from tests.support import models
from tests.support.models import FAMILIES, TOWERS, assert_same, build, conversation, encode, picture, sample_batch


def run(model, inputs):
    model.zero_grad()
    logits = model(**inputs).logits[inputs["attention_mask"].bool()]
    logits.square().mean().backward()
    return logits.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    scale = max(grad.abs().max() for grad in expected.values())
    for name, grad in expected.items():
        assert (actual[name] - grad).abs().max() <= 1e-4 * grad.abs().max() + 1e-6 * scale, name


def fold_new_gradients(grads, cls_name=None):
    """Text + visual expert is the stock weight's gradient, and the adapter's last bias is the CLS's."""
    for name in [name for name in grads if "_expert" in name]:
        grads[name.replace("_expert", "_proj")] += grads.pop(name)
    adapter = [grads.pop(name) for name in list(grads) if "prompt_adapter" in name]
    if adapter:
        (cls,) = [name for name in grads if name.endswith(cls_name)]
        assert not grads[cls].any()
        grads[cls] = adapter[-1].view_as(grads[cls])
    return grads


@pytest.mark.parametrize("options", [{}, {"visual_experts": True, "expert_output": True}], ids=["defaults", "experts"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, options, device):
    model, processor = build(family)
    inputs, model = sample_batch(processor).to(device), model.to(device)
    expected, expected_grads = run(model, inputs)
    mmkernels.patch(model, processor, **options)
    assert torch.equal(sample_batch(processor)["input_ids"], inputs["input_ids"].cpu())
    with mmkernels.trace() as ran:
        logits, grads = run(model, inputs)
    ops = {op for op, where in ran if where != "reference"}
    assert ops >= {
        "prefix_attention",
        "prefix_attention_backward",
        *(["routed_qkv", "routed_linear"] if options else []),
    }
    assert_same(logits, expected)
    assert_same_gradients(fold_new_gradients(grads), expected_grads)


@pytest.mark.parametrize("tower", [name for name in TOWERS if name != "siglip"])
def test_fresh_prompt_cls_changes_nothing(tower):
    model, processor = build("llava", tower)
    expected, expected_grads = run(model, sample_batch(processor))
    mmkernels.patch(model, processor, prompt_cls=True)
    with mmkernels.trace() as ran:
        logits, grads = run(model, sample_batch(processor))
    assert any(op == "inject_prefix" for op, _ in ran)
    assert_same(logits, expected)
    assert_same_gradients(fold_new_gradients(grads, ("class_embedding", "cls_token")), expected_grads)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text"])
def test_bare_language_models(kind, implementation):
    model = models.randomize(
        hf.AutoModelForCausalLM.from_config(models.text_config(kind), attn_implementation=implementation)
    )
    inputs = {"inputs_embeds": torch.randn(2, 9, 32), "attention_mask": torch.ones(2, 9)}
    expected, expected_grads = run(model, inputs)
    mmkernels.patch(model, visual_experts=True)
    logits, grads = run(model, inputs | {"visual_mask": torch.rand(2, 9) < 0.5})
    assert all(grad.any() for name, grad in grads.items() if "v_expert" in name)
    assert_same(logits, expected)
    assert_same_gradients(fold_new_gradients(grads), expected_grads)


@pytest.mark.parametrize("tower", TOWERS)
def test_bare_towers(tower, device):
    model = models.randomize(hf.AutoModel.from_config(TOWERS[tower]())).to(device)
    patched, pixels = copy.deepcopy(model), torch.randn(2, 3, 24, 24, device=device)
    assert "fused attention in 3 of 3 layers" in str(mmkernels.patch(patched))
    with mmkernels.trace() as ran:
        outputs = [each(pixels, output_hidden_states=True) for each in (patched, model)]
    counts = {op: count for (op, _), count in ran.items() if op not in ("dense_qkv", "linear")}
    assert counts.pop("rms_norm", 0) == (6 if tower == "internvit" else 0)  # of its queries and keys
    assert counts == {"prefix_attention": 3, "add_layer_norm": 5, "bias_activation": 3}
    for actual, expected in zip(*[(out.last_hidden_state, *out.hidden_states) for out in outputs], strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("tower", ["clip", "siglip", "dinov2"])
def test_towers_in_bf16_on_a_cpu_without_it(tower, monkeypatch):
    monkeypatch.setattr(gemm, "NATIVE_DTYPES", {torch.float32})
    stock = models.randomize(hf.AutoModel.from_config(TOWERS[tower]())).bfloat16()
    model, exact, pixels = copy.deepcopy(stock), copy.deepcopy(stock).double(), torch.randn(4, 3, 24, 24).bfloat16()
    mmkernels.patch(model)
    outputs = [each(pixels.to(each.dtype)).last_hidden_state for each in (model, stock, exact)]
    assert not list(excess_errors("the output", *outputs, 2))


def test_attention_weights_and_dropout_take_the_stock_path():
    config = hf.CLIPVisionConfig(**models.TOWER, **models.PIXELS, attention_dropout=0.5)
    model, pixels = hf.AutoModel.from_config(config, attn_implementation="eager").eval(), torch.randn(1, 3, 24, 24)
    expected = model(pixels, output_attentions=True).attentions
    mmkernels.patch(model)
    assert_same(torch.stack(model(pixels, output_attentions=True).attentions), torch.stack(expected))
    models.assert_differs(model.train()(pixels).last_hidden_state, model(pixels).last_hidden_state)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padded_patches_stay_hidden(implementation):
    model, processor = build("idefics3")
    model.set_attn_implementation(implementation)
    inputs = sample_batch(processor)
    inputs["pixel_attention_mask"][..., 12:, :] = 0
    expected, _ = run(model, inputs)
    mmkernels.patch(model)
    with mmkernels.trace() as ran:
        assert_same(run(model, inputs)[0], expected)
    assert implementation == "eager" or any(op == "prefix_attention" for op, _ in ran)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_alone_gives_stock_logits(family):
    model, processor = build(family)
    inputs = encode(processor, conversation("Only text."))
    expected = model(**inputs).logits
    mmkernels.patch(model, processor, **models.all_methods(family))
    models.train_new_weights(model)
    logits, grads = run(model, encode(processor, conversation("Only text.")))
    assert_same(logits, expected[0])
    assert [bool(grad.any()) for name, grad in grads.items() if name.endswith("_expert.weight")] == [False] * 6


@pytest.mark.download
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_real_towers(name):
    model, pixels = hf.AutoModel.from_pretrained(name), torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        stock, exact = model(pixels)[0], copy.deepcopy(model).double()(pixels.double())[0]
        mmkernels.patch(model)
        error = (model(pixels)[0] - exact).abs().max()
    assert error <= 2 * (stock - exact).abs().max()


@pytest.mark.download
def test_real_smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = hf.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    inputs = encode(processor, conversation([picture(300, 200), "What is this?"]))
    expected, expected_grads = run(model, inputs)
    mmkernels.patch(model, processor, visual_experts=True)
    logits, grads = run(model, inputs)
    assert (logits - expected).abs().max() <= 1e-4 * expected.abs().max()
    grads = fold_new_gradients(grads)
    error = torch.stack([(grads[name] - grad).norm() for name, grad in expected_grads.items()]).norm()
    assert error <= 1e-3 * torch.stack([grad.norm() for grad in expected_grads.values()]).norm()

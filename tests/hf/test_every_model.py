"""Every image-text type and every ViT-like tower of the installed transformers gives stock's results when patched."""

import inspect
from pathlib import Path

import pytest
import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, MODEL_MAPPING_NAMES

import mmkernels
from mmkernels.runtime import gemm
from tests.hf.test_parity import assert_same_gradients
from tests.support import shrunken, shrunken_inputs
from tests.support.models import assert_same
from tests.support.shrunken_exceptions import NO_TOWER, STOCK_TEXT, STOCK_TOWER, types_in

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
IS_LISTED_RELEASE = hf.__version__ in ("5.17.0", "5.27.1")  # the tables are complete for these


def is_vit_like(kind):
    """Whether the type cuts pixels into patches for one stack of attention layers."""
    config = hf.CONFIG_MAPPING[kind]
    heads = [getattr(config, name, None) for name in ("num_attention_heads", "num_heads", "attention_heads")]
    if not hasattr(config, "patch_size") or not any(type(count) is int for count in heads):
        return False
    names = inspect.signature(getattr(hf, MODEL_MAPPING_NAMES[kind]).forward).parameters
    return "input_ids" not in names and any(name.startswith("pixel_values") or name == "grid_thw" for name in names)


IMAGE_TEXT_TYPES = list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
TOWER_TYPES = [kind for kind in MODEL_MAPPING_NAMES if is_vit_like(kind)]


@pytest.fixture(autouse=True)
def kernels_lead(monkeypatch):
    monkeypatch.setattr(gemm, "kernels_lead", lambda: True)


def tensors(output):
    """The floating-point tensors of an output. A forbidden token's logit, which would dwarf the rest, becomes zero."""
    if torch.is_tensor(output):
        return [output.masked_fill(output < -1e30, 0)] if output.is_floating_point() and output.numel() else []
    if isinstance(output, dict):
        output = list(output.values())
    return [tensor for part in output for tensor in tensors(part)] if isinstance(output, (list, tuple)) else []


def run(model, call):
    """The outputs with and without grad, every parameter's gradient, and whether our attention ran both times."""
    model.zero_grad()
    with mmkernels.trace() as training:
        outputs = tensors(call())
    sum((output * torch.randn(output.shape)).mean() for output in outputs).backward()
    with torch.no_grad(), mmkernels.trace() as inference:
        outputs += tensors(call())
    grads = {
        name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None and weight.numel()
    }
    return [output.detach() for output in outputs], grads, has_our_attention(training) and has_our_attention(inference)


def has_our_attention(ran):
    return any(op in ("prefix_attention", "decoder_attention") and where != "reference" for op, where in ran)


def assert_patch_changes_nothing(model, calls):
    """Returns the names of the calls in which attention ran on our kernel."""
    stock = {name: run(model, call) for name, call in calls.items()}
    mmkernels.patch(model)
    on_our_kernel = set()
    for name, call in calls.items():
        (outputs, grads, is_ours), (expected, expected_grads, _) = run(model, call), stock[name]
        for output, expected_output in zip(outputs, expected, strict=True):
            assert_same(output, expected_output)
        assert_same_gradients(grads, expected_grads)
        if is_ours:
            on_our_kernel.add(name)
    return on_our_kernel


def prepare(kind, class_names, find_calls, needed):
    """The stock model and its calls. Another release of transformers may have types that don't shrink by our rules."""
    try:
        model = shrunken.build(kind, class_names)
        calls = find_calls(model)
        assert calls.keys() >= needed, f"no input was found for {needed - calls.keys()}"
    except Exception as error:
        if IS_LISTED_RELEASE:
            raise
        pytest.skip(f"the shrunken stock model does not run: {error!r}")
    return model, calls


def parts_of(kind):
    """The parts of a type that are run, and those of them whose attention is on our kernel."""
    parts = {"tower"} if kind in TOWER_TYPES else {"text", "tower"}
    if kind in types_in(NO_TOWER):
        parts.remove("tower")
    return parts, {part for part in parts if kind not in types_in(STOCK_TEXT if part == "text" else STOCK_TOWER)}


def check(kind, class_names, find_calls):
    parts, expected = parts_of(kind)
    on_our_kernel = assert_patch_changes_nothing(*prepare(kind, class_names, find_calls, parts))
    assert on_our_kernel >= expected
    if IS_LISTED_RELEASE:
        assert on_our_kernel - {"both"} == expected, "an exception is out of date"


@pytest.mark.parametrize("kind", IMAGE_TEXT_TYPES)
def test_image_text_type(kind):
    check(kind, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, shrunken_inputs.image_text_calls)


@pytest.mark.parametrize("kind", TOWER_TYPES)
def test_tower(kind):
    check(kind, MODEL_MAPPING_NAMES, shrunken_inputs.tower_calls)


def count_on_our_kernel(kinds, part=None):
    """The number of types with attention on our kernel in this part, or in any."""
    ours = [parts_of(kind)[1] for kind in kinds]
    return sum(bool(parts) if part is None else part in parts for parts in ours)


def test_the_rule_finds_the_well_known_towers():
    assert {"vit", "dinov2", "dinov3_vit", "clip_vision_model", "siglip2_vision_model", "pixtral"} <= set(TOWER_TYPES)


@pytest.mark.skipif(len(IMAGE_TEXT_TYPES) < 100, reason="the goal is for releases with over 100 image-text types")
def test_at_least_80_image_text_types_have_attention_on_our_kernel():
    assert count_on_our_kernel(IMAGE_TEXT_TYPES) >= 80


def exception_rows(table):
    return [f"| {reason} | {', '.join(f'`{kind}`' for kind in kinds.split())} |" for reason, kinds in table.items()]


def test_the_page_lists_the_exceptions():
    listed = [line for line in PAGE.read_text(encoding="utf-8").splitlines() if line.endswith("` |")]
    assert listed == [row for table in (STOCK_TEXT, STOCK_TOWER, NO_TOWER) for row in exception_rows(table)]


def counts_row():
    counts = [len(IMAGE_TEXT_TYPES), *(count_on_our_kernel(IMAGE_TEXT_TYPES, part) for part in (None, "text", "tower"))]
    counts += [len(TOWER_TYPES), count_on_our_kernel(TOWER_TYPES)]
    return f"| {hf.__version__} | {' | '.join(map(str, counts))} |"


@pytest.mark.skipif(not IS_LISTED_RELEASE, reason="the page has no counts for this release of transformers")
def test_the_page_has_the_counts():
    assert counts_row() in PAGE.read_text(encoding="utf-8").splitlines()

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map

import mmkernels
from mmkernels.runtime import gemm, gpu, tuning
from mmkernels.runtime.accuracy import excess_errors
from tests.support import oracles
from tests.support.accuracy import LAYOUTS, check_op, relayout

BACKWARD = ("routed_input_grad", "routed_weight_grad")


def make_mask(back_end, batch, length, visual=None):
    visual = batch * length * 2 // 3 if visual is None else visual
    return (torch.randperm(batch * length) < visual).view(batch, length).to(back_end.device)


def linear_inputs(back_end, mask, depth, width, dtype=torch.float32, biases=(True, True)):
    weights = [back_end.randn(width, depth, dtype=dtype, scale=depth**-0.5) for _ in range(2)]
    bias_values = [back_end.randn(width, dtype=dtype) if present else None for present in biases]
    return [back_end.randn(*mask.shape, depth, dtype=dtype), mask, *weights, *bias_values]


def check_linear(back_end, inputs, cotangents=()):
    def fused(x, mask, *rest):
        return mmkernels.routed_linear(x, mmkernels.route(mask), *rest)

    return check_op(back_end, fused, oracles.routed_linear, inputs, ("routed_linear", "route", *BACKWARD), cotangents)


def qkv_inputs(back_end, shape, depth, heads, head_dim, dtype, bias=True):
    widths = [count * head_dim for count in (heads[0], heads[1], heads[1])]
    weights = [[back_end.randn(n, depth, dtype=dtype, scale=depth**-0.5) for n in widths] for _ in range(2)]
    biases = [[back_end.randn(n, dtype=dtype) for n in widths] if bias else None for _ in range(2)]
    return back_end.randn(*shape, depth, dtype=dtype), *weights, *biases


def check_qkv(back_end, inputs, mask, head_dim, rope, ops=("routed_qkv", *BACKWARD), planned=True):
    def fused(x, text, visual, text_biases, visual_biases):
        plan = mmkernels.route(mask) if planned else None
        return mmkernels.routed_qkv(
            x, plan, text, visual, head_dim=head_dim, text_biases=text_biases, visual_biases=visual_biases, rope=rope
        )

    def oracle(x, text, visual, *biases):
        return oracles.routed_qkv(x, mask, text, visual, head_dim, *biases, rope)

    return check_op(back_end, fused, oracle, inputs, ops)


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (2, 4500)])
def test_route(back_end, shape):
    mask = relayout(make_mask(back_end, *shape), "transposed")
    with mmkernels.trace() as ran:
        plan = mmkernels.route(mask)
    assert ran == {("route", back_end.name): 1}
    flat = mask.flatten()
    assert torch.equal(plan.order.flatten().long(), torch.cat(((~flat).nonzero(), flat.nonzero()))[:, 0])
    assert plan.text_count.item() == (~flat).sum()
    assert torch.equal(plan.visual_mask, mask)


@pytest.mark.parametrize(
    ("shape", "depth", "width", "biases"),
    [
        ((2, 70), 64, 128, (True, True)),
        ((1, 33), 37, 21, (False, True)),
        ((3, 180), 72, 264, (False, False)),
        ((1, 900), 300, 50, (True, False)),
    ],
)
def test_linear(back_end, dtype, shape, depth, width, biases):
    check_linear(back_end, linear_inputs(back_end, make_mask(back_end, *shape), depth, width, dtype, biases))


@pytest.mark.parametrize("visual", [0, 1, 64, 129, 130])
def test_an_unused_expert_gets_a_zero_gradient(back_end, visual):
    _, grads = check_linear(back_end, linear_inputs(back_end, make_mask(back_end, 1, 130, visual), 32, 48))
    for unused, expert in ((visual == 130, grads[1::2]), (visual == 0, grads[2::2])):
        assert all((grad == 0).all() == unused for grad in expert)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(back_end, layout):
    inputs = linear_inputs(back_end, make_mask(back_end, 2, 19), 32, 24, torch.bfloat16)
    grad = relayout(back_end.randn(2, 19, 24, dtype=torch.bfloat16), layout)
    check_linear(back_end, [relayout(tensor, layout) for tensor in inputs], [grad])


@pytest.mark.parametrize(
    ("image", "depth", "layout", "by_tma"),
    [
        ((70, 230), 128, "contiguous", True),  # runs, and text tiles on both sides of them
        ((0, 300), 64, "padded", True),
        (None, 64, "contiguous", True),
        ((70, 230), 72, "contiguous", False),
        ((70, 230), 64, "misaligned", False),
    ],
    ids=str,
)
def test_tiles_loaded_by_tma(back_end, image, depth, layout, by_tma, monkeypatch):
    if back_end.name != "gpu":
        pytest.skip("only the GPU has it")
    tiles, launch, launched = (
        {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 64, "TMA": True},
        gpu.launch_with_descriptors,
        [],
    )
    monkeypatch.setattr(tuning, "trial", {f"routed_{name}/half/few": tiles for name in ("forward", "input_grad")})
    monkeypatch.setattr(
        gpu,
        "launch_with_descriptors",
        lambda kernel, *a, **k: launched.append(kernel.__name__) or launch(kernel, *a, **k),
    )
    places = torch.arange(300, device=back_end.device)[None]
    mask = make_mask(back_end, 1, 300) if image is None else (image[0] <= places) & (places < image[1])
    x, *rest = qkv_inputs(back_end, (1, 300), depth, (3, 1), 64, torch.bfloat16)
    rope = [back_end.randn(1, 300, 64, dtype=torch.bfloat16) for _ in range(2)]
    check_qkv(back_end, (relayout(x, layout), *rest), mask, 64, rope)
    assert launched == ["routed_forward"] * by_tma + ["routed_input_grad"]


@pytest.mark.parametrize("route", ["kernel", "library", "library in fp32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_cpu_route(back_end, dtype, route, layout, monkeypatch):
    if not back_end.name.startswith("cpu"):
        pytest.skip("only the CPU has several")
    monkeypatch.setattr(gemm, "takes_kernel", lambda *_: route == "kernel")
    monkeypatch.setattr(gemm, "NATIVE_DTYPES", {torch.float32, dtype} if route == "library" else {torch.float32})
    inputs = tree_map(lambda x: relayout(x, layout), qkv_inputs(back_end, (2, 30), 40, (5, 2), 24, dtype))
    rope = [relayout(back_end.randn(1, 30, 24, dtype=dtype), layout) for _ in range(2)]
    check_qkv(back_end, inputs, make_mask(back_end, 2, 30), 24, rope)


@pytest.mark.parametrize(
    ("shape", "heads", "head_dim", "bias", "rope_batch"),
    [
        ((2, 45), (3, 1), 64, True, 2),
        ((2, 300), (3, 1), 128, False, 1),
        ((1, 20), (5, 5), 80, True, 1),
        ((2, 9), (4, 2), 6, False, 2),
        ((1, 20), (2, 1), 256, False, 1),
        ((1, 9), (1, 1), 320, False, 1),
        ((2, 40), (4, 2), 24, True, None),
    ],
)
def test_qkv(back_end, dtype, shape, heads, head_dim, bias, rope_batch):
    # Random tables, since real ones repeat across the halves and would hide a mix-up between them.
    rope = rope_batch and tuple(back_end.randn(rope_batch, shape[1], head_dim, dtype=dtype) for _ in range(2))
    inputs = qkv_inputs(back_end, shape, 48, heads, head_dim, dtype, bias)
    check_qkv(back_end, inputs, make_mask(back_end, *shape), head_dim, rope)


def test_no_plan_means_all_text(back_end, dtype):
    rope = oracles.angles(torch.arange(5, device=back_end.device)[None], 16)
    inputs = qkv_inputs(back_end, (2, 5), 32, (2, 1), 16, dtype)
    _, grads = check_qkv(back_end, inputs, make_mask(back_end, 2, 5, 0), 16, rope, ("apply_rope",), planned=False)
    assert all((grad == 0).all() for grad in (*grads[4:7], *grads[10:]))


def test_fp32_angles_keep_their_precision_in_bf16(back_end):
    x = back_end.randn(1, 3, 64, dtype=torch.bfloat16)
    identity = [torch.eye(64).to(x)] * 3
    rope = oracles.angles(torch.tensor([[256, 257, 8191]], device=back_end.device), 64)
    q, _, _ = mmkernels.routed_qkv(
        x, mmkernels.route(make_mask(back_end, 1, 3)), identity, identity, head_dim=64, rope=rope
    )
    torch.testing.assert_close(q.double(), oracles.rope(x[:, None].double(), *rope), rtol=2**-8, atol=1e-6)


def test_qk_norm_comes_before_rope(back_end, dtype):
    mask, rope = make_mask(back_end, 2, 21), oracles.angles(torch.arange(21, device=back_end.device)[None], 32)
    x, text, visual, *_ = qkv_inputs(back_end, (2, 21), 40, (4, 2), 32, dtype)

    def norms(gains):
        return [partial(torch.nn.functional.rms_norm, normalized_shape=(32,), weight=g, eps=1e-6) for g in gains]

    check_op(
        back_end,
        lambda x, text, visual, gains: mmkernels.routed_qkv(
            x, mmkernels.route(mask), text, visual, head_dim=32, rope=rope, qk_norm=norms(gains)
        ),
        lambda x, text, visual, gains: oracles.routed_qkv(x, mask, text, visual, 32, cos_sin=rope, norms=norms(gains)),
        (x, text, visual, [back_end.randn(32, dtype=dtype) for _ in range(2)]),
        ("routed_qkv", "apply_rope", *BACKWARD),
    )


def test_learned_angles_get_their_gradient(back_end):
    mask = make_mask(back_end, 2, 9)
    x, text, visual, *_ = qkv_inputs(back_end, (2, 9), 32, (2, 1), 16, torch.float32)
    check_op(
        back_end,
        lambda x, text, visual, rope: mmkernels.routed_qkv(
            x, mmkernels.route(mask), text, visual, head_dim=16, rope=rope
        ),
        lambda x, text, visual, rope: oracles.routed_qkv(x, mask, text, visual, 16, cos_sin=rope),
        (x, text, visual, (back_end.randn(1, 9, 16), back_end.randn(1, 9, 16))),
        ("routed_qkv",),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_apply_rope(back_end, dtype, layout):
    x = relayout(back_end.randn(2, 3, 7, 20, dtype=dtype), layout)
    rope = [relayout(back_end.randn(2, 7, 20), layout) for _ in range(2)]
    check_op(
        back_end, lambda x: mmkernels.apply_rope(x, *rope), lambda x: oracles.rope(x, *rope), (x,), ("apply_rope",)
    )


def test_frozen_weights_cost_nothing(back_end):
    x, mask, text, visual, *_ = linear_inputs(back_end, make_mask(back_end, 1, 20), 16, 16)
    visual.requires_grad_()
    with mmkernels.trace() as ran:
        mmkernels.routed_linear(x, mmkernels.route(mask), text, visual).sum().backward()
    assert ran["routed_input_grad", back_end.name] == 0
    assert ran["routed_weight_grad", back_end.name] == (back_end.name != "reference")
    baseline, exact = (x[mask].to(dtype).sum(0).expand(16, 16) for dtype in (torch.float32, torch.float64))
    assert not list(excess_errors("gradient", visual.grad, baseline, exact, 3))


def test_any_size(back_end, draw):
    batch, length, depth, width = draw.randint(1, 3), draw.randint(8, 90), draw.randint(8, 80), draw.randint(8, 80)
    mask = make_mask(back_end, batch, length, draw.randint(0, batch * length))
    check_linear(back_end, linear_inputs(back_end, mask, depth, width, torch.float16))


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty(back_end, shape):
    mask, rope = make_mask(back_end, *shape), [back_end.randn(1, shape[1], 8)] * 2
    _, grads = check_qkv(back_end, qkv_inputs(back_end, shape, 16, (2, 1), 8, torch.float32), mask, 8, rope, ())
    assert all((grad == 0).all() for grad in grads)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda a: {"plan": mmkernels.route(a["x"].new_ones(3, 2, dtype=torch.bool))},
            ValueError,
            r"\[3, 2\].*\[2, 3\]",
        ),
        (lambda a: {"plan": a["x"][..., 0] > 0}, TypeError, "mmkernels.route"),
        (lambda a: {"x": a["x"][..., :8]}, ValueError, r"q text weight must have shape \[N, 8\]"),
        (lambda a: {"x": a["x"].half()}, TypeError, "dtype torch.float16, got torch.float32"),
        (lambda a: {"x": a["x"].half(), "plan": None}, TypeError, "dtype torch.float16, got torch.float32"),
        (lambda a: {"visual_weights": a["visual_weights"][::-1]}, ValueError, "q visual weight must have shape"),
        (lambda a: {"text_weights": a["text_weights"][:2]}, ValueError, "three separate tensors"),
        (lambda a: {"text_biases": [a["x"][0, 0, :3]] * 3}, ValueError, "q text bias must have shape"),
        (lambda a: {"head_dim": 5}, ValueError, "not a multiple of head_dim 5"),
        (lambda a: {"rope": [a["x"].new_ones(1, 4, 8)] * 2}, ValueError, "cos must have shape"),
        (lambda a: {"rope": [a["x"].new_ones(3, 3, 8)] * 2}, ValueError, "batch size 2 or 1"),
    ],
)
def test_errors(back_end, change, error, message):
    x, text, visual, *_ = qkv_inputs(back_end, (2, 3), 16, (2, 1), 8, torch.float32)
    plan = mmkernels.route(make_mask(back_end, 2, 3))
    arguments = {"x": x, "plan": plan, "text_weights": text, "visual_weights": visual, "head_dim": 8}
    with pytest.raises(error, match=message):
        mmkernels.routed_qkv(**arguments | change(arguments))


def test_mask_must_be_bool(back_end):
    with pytest.raises(TypeError, match=r"visual_mask must have dtype torch\.bool"):
        mmkernels.route(back_end.randn(2, 3))

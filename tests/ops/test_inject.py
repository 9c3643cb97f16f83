import pytest
import torch

import mmkernels
from tests.support.accuracy import LAYOUTS, check_op, relayout

OPS = ("inject_prefix", "inject_prefix_backward")  # without a norm, backward needs no kernel


def oracle(patches, prefix, position, view_index, registers, weight, bias):
    views = []
    for view, tokens in enumerate(patches):
        row = prefix[view % len(prefix) if view_index is None else view_index[view]]
        middle = [] if registers is None else [registers]
        views.append(torch.cat([row + position[: len(row)], *middle, tokens + position[len(row) :]]))
    tokens = torch.stack(views)
    return tokens if weight is None else torch.nn.functional.layer_norm(tokens, weight.shape, weight, bias, 1e-6)


def fused(patches, prefix, position, view_index, registers, weight, bias):
    options = {"view_index": view_index, "registers": registers, "norm_weight": weight, "norm_bias": bias}
    return mmkernels.inject_prefix(patches, prefix, position, eps=1e-6, **options)


def make_inputs(back_end, dtype, channels, rows=1, count=1, index=None, registers=0, norm=0):
    def randn(*shape):
        return back_end.randn(*shape, channels, dtype=dtype)

    return [
        randn(3, 7),
        randn(rows, count),
        randn(count + 7),
        None if index is None else torch.tensor(index, device=back_end.device),
        randn(registers) if registers else None,
        randn() if norm else None,
        randn() if norm == 2 else None,
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"channels": 64},
        {"channels": 37, "rows": 3, "count": 2, "norm": 1},
        {"channels": 1152, "rows": 4, "index": [3, 0, 3], "registers": 4, "norm": 2},
        {"channels": 24, "rows": 1, "index": [0, 0, 0], "registers": 1},
        {"channels": 48, "count": 0, "norm": 2},
    ],
    ids=str,
)
def test_values_and_gradients(back_end, dtype, options):
    check_op(back_end, fused, oracle, make_inputs(back_end, dtype, **options), OPS[: 1 + ("norm" in options)])


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(back_end, layout):
    inputs = make_inputs(back_end, torch.float16, 40, rows=2, count=2, index=[1, 1, 0], registers=2, norm=2)
    grad = relayout(back_end.randn(3, 11, 40, dtype=torch.float16), layout)
    check_op(back_end, fused, oracle, [relayout(tensor, layout) for tensor in inputs], OPS, [grad])


def test_norm_of_values_far_from_zero(back_end):
    inputs = make_inputs(back_end, torch.float32, 256, norm=2)
    inputs[2] += 1000
    check_op(back_end, fused, oracle, inputs, OPS)


def test_any_size(back_end, draw):
    channels, rows, norm = draw.randint(8, 100), draw.choice([1, 3]), draw.randint(0, 2)
    count, registers = draw.randint(0, 3), draw.randint(0, 3)
    inputs = make_inputs(back_end, torch.bfloat16, channels, rows, count, None, registers, norm)
    check_op(back_end, fused, oracle, inputs, OPS[: 1 + bool(norm)])


def test_short_forms_of_the_prefix_and_tables(back_end):
    patches, prefix, position, _, registers, *_ = make_inputs(back_end, torch.float32, 8, rows=3, registers=2)
    for short, full in ((prefix[:, 0], prefix), (prefix[0, 0], prefix[:1])):
        out = mmkernels.inject_prefix(patches, short, position[None], registers=registers[None])
        assert torch.equal(out, oracle(patches, full, position, None, registers, None, None))


@pytest.mark.parametrize("views", [0, 3])
def test_only_the_patches_are_trained(back_end, views):
    patches, *rest = make_inputs(back_end, torch.float32, 8, registers=2)
    patches = patches[:views].requires_grad_()
    fused(patches, *rest).sum().backward()
    assert torch.equal(patches.grad, torch.ones_like(patches))


def test_empty(back_end):
    patches, prefix, position, *rest = make_inputs(back_end, torch.float32, 8, norm=2)
    out = fused(patches[:0], prefix.requires_grad_(), position.requires_grad_(), *rest)
    out.sum().backward()
    assert out.shape == (0, 8, 8)
    assert not prefix.grad.any()
    assert not position.grad.any()


@pytest.mark.parametrize(
    ("slot", "shape", "message"),
    [
        (1, (2, 1, 8), "2 rows for 3 views"),
        (1, (1, 1, 9), "prefix must have shape"),
        (2, (7, 8), r"position_embedding must have shape \[8, 8\], got \[7, 8\]"),
        (3, (2,), "view_index must have shape"),
        (5, (9,), "norm_weight must have shape"),
        (6, (8,), "norm_bias needs a norm_weight"),
    ],
)
def test_errors(back_end, slot, shape, message):
    inputs = make_inputs(back_end, torch.float32, 8)
    inputs[slot] = back_end.randn(*shape)
    with pytest.raises(ValueError, match=message):
        fused(*inputs)


@pytest.mark.parametrize("index", [[0, 2, 1], [0, -1, 1]])
def test_view_index_out_of_range(index):
    inputs = [torch.randn(3, 7, 8), torch.randn(2, 8), torch.randn(8, 8)]
    with pytest.raises(ValueError, match=r"view_index must be in \[0, 2\)"):
        mmkernels.inject_prefix(*inputs, view_index=torch.tensor(index))

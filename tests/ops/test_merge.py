import pytest
import torch

import mmkernels
from tests.support import oracles
from tests.support.accuracy import LAYOUTS, check_op, relayout

OPS = ("window_merge", "window_merge_backward")
PACKED_OPS = ("window_merge_packed", "window_merge_backward")


def check_merge(back_end, x, grid, window, prefix, cotangents=()):
    (out,), _ = check_op(
        back_end,
        lambda x: mmkernels.window_merge(x, grid, window, prefix=prefix),
        lambda x: oracles.merge(x, grid, window, prefix),
        (x,),
        OPS,
        cotangents,
    )
    assert out.is_contiguous()


def check_packed(back_end, x, grids, window):
    def oracle(x):
        images = x.split([height * width for height, width in grids])
        return torch.cat([oracles.merge(im[None], grid, window)[0] for im, grid in zip(images, grids, strict=True)])

    check_op(back_end, lambda x: mmkernels.window_merge_packed(x, grids, window), oracle, (x,), PACKED_OPS)


@pytest.mark.parametrize(
    ("grid", "window", "prefix", "channels"),
    [
        ((24, 24), 2, 1, 256),
        ((7, 5), 3, 0, 139),
        ((5, 9), (1, 2), 5, 8),
        ((4, 3), 1, 1, 1),
        ((3, 4), 2**40, 0, 40),
        ((2, 2), 2, 1, 2056),
    ],
)
def test_values_and_gradients(back_end, dtype, grid, window, prefix, channels):
    x = back_end.randn(3, prefix + grid[0] * grid[1], channels, dtype=dtype)
    check_merge(back_end, x, grid, window, prefix)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(back_end, layout):
    x, grad = (relayout(back_end.randn(2, n, 24, dtype=torch.bfloat16), layout) for n in (36, 12))
    check_merge(back_end, x, (5, 7), 2, 1, [grad])


def test_broadcast_input_and_gradient(back_end):
    x, grad = back_end.randn(1, 1, 16).expand(2, 9, 16), back_end.randn(1, 1, 1).expand(2, 4, 16)
    check_merge(back_end, x, (3, 3), 2, 0, [grad])


@pytest.mark.parametrize(
    "grids",
    [[(4, 6), (4, 6), (1, 1), (5, 3), (4, 6)], [(1 + i % 3, 2 + i % 2) for i in range(330)]],
    ids=["few", "more than one launch holds"],
)
def test_packed(back_end, dtype, grids):
    check_packed(back_end, back_end.randn(sum(h * w for h, w in grids), 24, dtype=dtype), grids, (2, 3))


def test_any_geometry(back_end, draw):
    window, *grids = [(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(draw.randint(2, 5))]
    prefix, channels = draw.randint(0, 3), draw.randint(1, 70)
    check_merge(back_end, back_end.randn(2, prefix + grids[0][0] * grids[0][1], channels), grids[0], window, prefix)
    check_packed(back_end, back_end.randn(sum(h * w for h, w in grids), channels), grids, window)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_rounds_as_in_torch(back_end, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    x = torch.stack((values, values.roll(1)))[None].to(back_end.device)
    expected = (x.float().sum(1, keepdim=True) / 2).to(dtype)
    torch.testing.assert_close(mmkernels.window_merge(x, (1, 2), 2), expected, rtol=0, atol=0, equal_nan=True)


def test_empty(back_end):
    x = back_end.randn(0, 10, 8).requires_grad_()
    out = mmkernels.window_merge(x, (3, 3), 2, prefix=1)
    out.sum().backward()
    assert (out.shape, x.grad.shape) == ((0, 4, 8), x.shape)
    assert mmkernels.window_merge_packed(back_end.randn(0, 8), [], 2).shape == (0, 8)


def test_grids_may_be_a_tensor():
    x, grids = torch.randn(10, 4), [(2, 3), (2, 2)]
    assert torch.equal(*[mmkernels.window_merge_packed(x, form, 2) for form in (grids, torch.tensor(grids))])


@pytest.mark.parametrize(
    ("shape", "grid", "window", "prefix", "error", "message"),
    [
        ((1, 577, 8), (24, 24), 2, 0, ValueError, "577 tokens.*24 x 24.*576"),
        ((16, 8), (4, 4), 2, 0, ValueError, "x must have shape"),
        ((1, 16, 8), (4, 4), 0, 0, ValueError, "window must be at least 1"),
        ((1, 16, 8), (4, 4), 1.5, 0, TypeError, "window must be an integer"),
        ((1, 16, 8), (-4, -4), 2, 0, ValueError, "at least 1 x 1"),
        ((1, 16, 8), 4, 2, 0, ValueError, "grid must be a pair"),
        ((1, 15, 8), (4, 4), 2, -1, ValueError, "prefix must be at least 0"),
    ],
)
def test_errors(back_end, shape, grid, window, prefix, error, message):
    with pytest.raises(error, match=message):
        mmkernels.window_merge(back_end.randn(*shape), grid, window, prefix=prefix)


def test_packed_and_dtype_errors(back_end):
    with pytest.raises(ValueError, match=r"9 tokens.*need 10"):
        mmkernels.window_merge_packed(back_end.randn(9, 4), [(2, 3), (2, 2)], 2)
    with pytest.raises(TypeError, match=r"torch\.int64"):
        mmkernels.window_merge(back_end.randn(1, 4, 4, dtype=torch.int64), (2, 2), 2)

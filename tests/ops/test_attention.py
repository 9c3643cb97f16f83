from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch

import mmkernels
from tests.support import oracles
from tests.support.accuracy import LAYOUTS, check_op, relayout

OPS = ("prefix_attention", "prefix_attention_backward")


def make_qkv(back_end, *shape, dtype=torch.float32):
    return [back_end.randn(*shape, dtype=dtype) for _ in range(3)]


def bounds(back_end, lengths):
    return torch.tensor(list(accumulate(lengths, initial=0)), device=back_end.device, dtype=torch.int32)


def check_attention(back_end, qkv, lengths=None, cotangents=(), **options):
    fused = partial(mmkernels.prefix_attention, cu_seqlens=lengths and bounds(back_end, lengths), **options)
    return check_op(back_end, fused, partial(oracles.attention, lengths=lengths, **options), qkv, OPS, cotangents)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 577, 64), (1, 2, 257, 64), (2, 2, 128, 32), (1, 2, 100, 72), (2, 1, 69, 112), (3, 2, 17, 8)],
    ids=str,
)
def test_values_and_gradients(back_end, dtype, shape):
    check_attention(back_end, make_qkv(back_end, *shape, dtype=dtype))


@pytest.mark.parametrize("head_dim", range(8, 129, 8))
def test_every_head_size(back_end, head_dim):
    check_attention(back_end, make_qkv(back_end, 1, 2, 67, head_dim, dtype=torch.bfloat16))


@pytest.mark.parametrize("length", [65, 101])
def test_key_mask(back_end, dtype, length):
    mask = torch.rand(4, length) < 0.6
    mask[1], mask[2, :-3], mask[2, -3:], mask[3, 0] = False, False, True, False
    mask = relayout(mask.to(back_end.device), "transposed")
    (out,), grads = check_attention(back_end, make_qkv(back_end, 4, 2, length, 32, dtype=dtype), key_mask=mask)
    assert not any(tensor[1].any() for tensor in (out, *grads))
    assert not any(grad.transpose(1, 2)[~mask].any() for grad in grads[1:])


@pytest.mark.parametrize("masked", [False, True])
def test_packed(back_end, dtype, masked):
    lengths = [5, 0, 130, 64, 1, 37, 0]
    mask = (torch.rand(1, 237) < 0.7).to(back_end.device) if masked else None
    check_attention(back_end, make_qkv(back_end, 1, 2, 237, 40, dtype=dtype), lengths, key_mask=mask)


@pytest.mark.parametrize(
    "lengths",
    [[64, 64, 64], [64, 16, 0, 48, 4], [3, 130, 2], [1, 0, 0, 128], [128, 0, 0, 1]],
    ids=str,
)
def test_windows(back_end, lengths):
    """They are at most 64 tokens long on average, which does not stop one of them from being longer."""
    check_attention(back_end, make_qkv(back_end, 1, 1, sum(lengths), 32, dtype=torch.bfloat16), lengths)


@pytest.mark.parametrize("scale", [1.0, -0.3, 0.0])
def test_scale(back_end, scale):
    check_attention(back_end, make_qkv(back_end, 1, 2, 70, 16), scale=scale)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(back_end, layout):
    *qkv, grad = (relayout(back_end.randn(2, 2, 33, 24, dtype=torch.bfloat16), layout) for _ in range(4))
    check_attention(back_end, qkv, cotangents=[grad])


def test_packed_projection_in_and_token_major_out(back_end):
    qkv = back_end.randn(2, 33, 3, 2, 16, dtype=torch.float16).permute(2, 0, 3, 1, 4).unbind()
    (out,), _ = check_attention(back_end, qkv, cotangents=[back_end.randn(1).expand(2, 2, 33, 16)])
    assert out.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("offset", [-3e4, 300.0, 3e4])
def test_equal_logits_far_from_zero(back_end, dtype, offset):
    """Every logit is up to 4e9, and the weights are uniform. A saved log-sum-exp would round away their sum."""
    if back_end.name == "reference":
        pytest.skip("SDPA's backward has this fault")
    q = torch.full((1, 1, 70, 16), 2.0**15, device=back_end.device, dtype=dtype)
    v = back_end.randn(*q.shape, dtype=dtype).requires_grad_()
    out = mmkernels.prefix_attention(q, torch.full_like(q, offset // 256 * 256), v)
    out.sum().backward()
    torch.testing.assert_close(out, v.mean(2, keepdim=True).expand_as(v))
    torch.testing.assert_close(v.grad, torch.ones_like(v))


def test_sharp_attention(back_end, dtype):
    if back_end.name == "reference":
        pytest.skip("SDPA's own fp32 gradient is 7 times less accurate here than the plain formula's")
    q, k, v = make_qkv(back_end, 2, 2, 81, 32, dtype=dtype)
    check_attention(back_end, (q * 4, k * 4, v))


def test_nan_spreads_as_in_torch(back_end):
    q, k, v = make_qkv(back_end, 1, 2, 20, 8, dtype=torch.bfloat16)
    q[0, 0, 3, 0] = k[0, 1, 5, 0] = torch.nan
    assert torch.equal(mmkernels.prefix_attention(q, k, v).isnan(), oracles.attention(q, k, v).isnan())


@pytest.mark.parametrize("lengths", [None, [20, 2, 0, 11]], ids=["dense", "packed"])
@pytest.mark.parametrize("prefix", [0, 3])
def test_prefix_scores(back_end, dtype, lengths, prefix):
    mask = (torch.rand(1, 33) < 0.8).to(back_end.device)

    def oracle(q, k, v):
        weights = oracles.attention_weights(q, k, key_mask=mask, lengths=lengths)
        blocks = [rows[:, :, :prefix] for rows in weights.split(lengths or 33, dim=2)]
        return weights @ v, sum(torch.nn.functional.pad(rows, (0, 0, 0, prefix - rows.shape[2])) for rows in blocks)

    options = {"prefix": prefix, "key_mask": mask, "cu_seqlens": lengths and bounds(back_end, lengths)}
    fused = partial(mmkernels.prefix_attention, return_prefix_scores=True, **options)
    check_op(back_end, fused, oracle, make_qkv(back_end, 1, 4, 33, 16, dtype=dtype), OPS)


def test_any_size(back_end, draw):
    lengths, eighths = [draw.randint(4, 70) for _ in range(draw.randint(1, 3))], draw.randint(1, 16)
    packed, masked = draw.random() < 0.5, draw.random() < 0.5
    mask = (torch.rand(1, sum(lengths)) < 0.8).to(back_end.device) if masked else None
    qkv = make_qkv(back_end, 1, 2, sum(lengths), 8 * eighths, dtype=torch.bfloat16)
    check_attention(back_end, qkv, lengths if packed else None, key_mask=mask)


def test_one_token(back_end):
    q, k, v = make_qkv(back_end, 2, 2, 1, 8)
    assert torch.equal(mmkernels.prefix_attention(q, k, v), v)


@pytest.mark.parametrize("shape", [(0, 2, 5, 8), (2, 2, 0, 8)])
def test_empty(back_end, shape):
    q, k, v = (tensor.requires_grad_() for tensor in make_qkv(back_end, *shape))
    out = mmkernels.prefix_attention(q, k, v)
    out.sum().backward()
    assert out.shape == k.grad.shape == shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: {"k": q[:, :, 1:]}, ValueError, r"k must have shape \[2, 2, 9, 16\]"),
        (lambda q: {"v": q.half()}, TypeError, "v must have dtype"),
        (lambda q: {"v": q.to("meta")}, (ValueError, RuntimeError), "device"),
        (lambda q: dict.fromkeys("qkv", q[..., :12]), ValueError, "multiple of 8 up to 128, got 12"),
        (lambda q: dict.fromkeys("qkv", q.repeat(1, 1, 1, 9)), ValueError, "up to 128, got 144"),
        (lambda q: {"prefix": 17}, ValueError, "from 0 to 16"),
        (lambda q: {"prefix": 10}, ValueError, "only 9 tokens"),
        (lambda q: {"scale": float("nan")}, ValueError, "finite"),
        (lambda q: {"key_mask": q[:, 0, :, 0]}, TypeError, "key_mask must have dtype torch.bool"),
        (lambda q: {"key_mask": q[:1, 0, :, 0] > 0}, ValueError, "key_mask must have shape"),
        (lambda q: {"cu_seqlens": torch.tensor([0, 9])}, ValueError, "batch size 2"),
    ],
)
def test_errors(back_end, change, error, message):
    q = back_end.randn(2, 2, 9, 16)
    with pytest.raises(error, match=message):
        mmkernels.prefix_attention(**dict.fromkeys("qkv", q) | change(q))


@pytest.mark.parametrize("values", [[1, 9], [0, 8], [0, 7, 3, 9], [0, 2**32 + 9]])
def test_bad_cu_seqlens(values):
    q = torch.randn(1, 1, 9, 8)
    with pytest.raises(ValueError, match="cu_seqlens must start at 0, never decrease, and end at the token count 9"):
        mmkernels.prefix_attention(q, q, q, cu_seqlens=torch.tensor(values))


@pytest.mark.parametrize(
    "values", [[1, 9], [0, 8], [0, 7, 3, 9], [0], [*[0] * 1023, 5, 4, 9]], ids=lambda v: str(v[-4:])
)
def test_the_gpu_asserts_on_bad_cu_seqlens(back_end, values, monkeypatch):
    if (back_end.name, back_end.device) != ("gpu", "cpu"):
        pytest.skip("on a real GPU, a failed assertion ends the CUDA context")
    from triton.runtime.interpreter import interpreter_builder as builder

    q = torch.randn(1, 1, 9, 8)
    monkeypatch.setattr(builder, "options", replace(builder.options, debug=True, sanitize_overflow=False))
    mmkernels.prefix_attention(q, q, q, cu_seqlens=torch.tensor([0, 4, 4, 9]))
    with pytest.raises(Exception, match="cu_seqlens must start at 0, never decrease, and end at the token count"):
        mmkernels.prefix_attention(q, q, q, cu_seqlens=torch.tensor(values))

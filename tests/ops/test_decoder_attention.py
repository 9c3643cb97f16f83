from functools import partial

import pytest
import torch

from mmkernels.ops.decoder_attention.op import decoder_attention
from tests.support import oracles
from tests.support.accuracy import LAYOUTS, check_op, relayout

OPS = ("decoder_attention", "decoder_attention_backward")


@pytest.fixture
def cpu(back_end):
    if back_end.name == "gpu":
        pytest.skip("this op has no GPU kernel")
    return back_end


def make_qkv(cpu, dtype, batch, heads, queries, keys, head_dim):
    shapes = [(heads[0], queries), (heads[1], keys), (heads[1], keys)]
    return [cpu.randn(batch, *shape, head_dim, dtype=dtype) for shape in shapes]


def check(cpu, qkv, mask=None, causal=False, scale=0.17):
    options = {"mask": mask, "causal": causal, "scale": scale}
    return check_op(cpu, partial(decoder_attention, **options), partial(oracles.decoder_attention, **options), qkv, OPS)


@pytest.mark.parametrize(("queries", "keys"), [(2, 2), (49, 49), (203, 203), (60, 131), (131, 60)])
def test_causal(cpu, dtype, queries, keys):
    check(cpu, make_qkv(cpu, dtype, 2, (6, 2), queries, keys, 40), causal=True)


@pytest.mark.parametrize("heads", [(9, 3), (2, 2), (50, 1)], ids=str)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])  # fp32 decoding stays on SDPA
def test_one_token(cpu, dtype, heads, padded):
    mask = torch.arange(301) >= torch.tensor([0, 113])[:, None, None] if padded else None
    qkv = make_qkv(cpu, dtype, 2, heads, 1, 301, 64)
    (expected,), _ = check(cpu, qkv, mask)
    with torch.no_grad():  # where a group's heads are worked on together
        torch.testing.assert_close(decoder_attention(*qkv, mask, False, 0.17), expected)


def masks():
    key, query = torch.arange(230), torch.arange(230)[:, None]
    causal, image = key <= query, (key > 20) & (key < 170)
    return {
        "left padding": torch.stack([causal, causal & (key >= 101)]),
        "right padding": torch.stack([causal & (key < 7), causal]),
        "sliding window": (causal & (query - key < 19))[None],
        "packed": (causal & (key // 77 == query // 77))[None],
        "bidirectional image": (causal | (image & image[:, None]))[None],
        "padding between turns": torch.stack([causal, causal & (key // 30 != 2)])[:, 120:],
        "scattered": torch.rand(2, 230, 230) < 0.02,
        "nothing": torch.zeros(1, 50, 230, dtype=torch.bool),
    }


@pytest.mark.parametrize("kind", masks())
def test_masks(cpu, dtype, kind):
    mask = masks()[kind]
    (out,), (grad_q, *others) = check(cpu, make_qkv(cpu, dtype, 2, (2, 1), *mask.shape[1:], 24), mask)
    mask = mask.expand(2, -1, -1)
    assert not any(x.transpose(1, 2)[~mask.any(2)].any() for x in (out, grad_q))
    assert not any(x.transpose(1, 2)[~mask.any(1)].any() for x in others)


def test_any_size_layout_and_runs_of_keys(cpu, draw):
    batch, queries, keys, kv_heads = draw.randint(1, 3), draw.randint(1, 150), draw.randint(1, 250), draw.randint(1, 3)
    heads, head_dim = (kv_heads * draw.randint(1, 3), kv_heads), 8 * draw.randint(1, 16)
    qkv = make_qkv(cpu, torch.bfloat16, batch, heads, queries, keys, head_dim)
    first, end = torch.randint(0, keys + 1, (2, draw.choice([1, batch]), queries, 1)).sort(0)[0]
    mask = (first <= torch.arange(keys)) & (torch.arange(keys) < end)
    *qkv, mask = (relayout(x, draw.choice(LAYOUTS)) for x in (*qkv, mask))
    check(cpu, qkv, mask, scale=head_dim**-0.5)


def test_a_huge_hidden_logit_changes_nothing(cpu):
    q, k, v = make_qkv(cpu, torch.float32, 1, (1, 1), 70, 70, 16)
    expected = decoder_attention(q, k, v, None, True, 0.25)[:, :, :-1]
    k[:, :, -1] = 1e30
    assert torch.equal(decoder_attention(q, k, v, None, True, 0.25)[:, :, :-1], expected)


@pytest.mark.parametrize(
    ("kv_heads", "mask_shape", "causal", "message"),
    [
        (3, None, True, "divide"),
        (2, (3, 5, 7), False, "1 or 2"),
        (2, (1, 7, 5), False, "mask"),
        (2, (1, 5, 7), True, "both"),
    ],
)
def test_refusals(kv_heads, mask_shape, causal, message):
    q, k, mask = torch.randn(2, 4, 5, 8), torch.randn(2, kv_heads, 7, 8), mask_shape and torch.ones(mask_shape).bool()
    with pytest.raises(ValueError, match=message):
        decoder_attention(q, k, k, mask, causal, 1.0)

"""The CUDA forward kernel of sm_90, in every shape that the tuner offers. Triton's backward reads its statistics."""

from functools import partial

import pytest
import torch

import mmkernels
from mmkernels.ops.races import candidates
from mmkernels.runtime import gpu, nvrtc, tuning
from tests.support import oracles
from tests.support.accuracy import check_op

BF16 = torch.bfloat16
HEAD_SIZES = {"d64": 64, "d96": 72, "d128": 128}


def shapes(head_class):
    return [
        config for config in candidates.for_key(f"attention_forward/half/{head_class}/plain", 90) if "GROUPS" in config
    ]


@pytest.fixture
def launched(back_end, monkeypatch):
    """The name of each CUDA kernel that is launched, with the first of the shapes in force."""
    if back_end.name != "gpu" or gpu.architecture(torch.device(back_end.device)) != 90:
        pytest.skip("the kernel is for sm_90")
    names, launch = [], nvrtc.launch

    def note(source, defines, name, *args, **options):
        names.append(name)
        launch(source, defines, name, *args, **options)

    monkeypatch.setattr(nvrtc, "launch", note)
    with tuning.trying({"attention_forward": shapes("d64")[0]}):
        yield names


def check_forward(back_end, qkv, **options):
    with torch.no_grad():
        actual = mmkernels.prefix_attention(*qkv, **options)
    exact = oracles.attention(*[x.double() for x in qkv])
    error, allowed = ((x.double() - exact).abs().max() for x in (actual, oracles.attention(*qkv)))
    assert error <= 2 * allowed


def token_major(back_end, batch, heads, length, head_dim, dtype=BF16):
    return back_end.randn(batch, length, 3, heads, head_dim, dtype=dtype).permute(2, 0, 3, 1, 4).unbind()


@pytest.mark.parametrize(
    ("head_class", "config"),
    [
        pytest.param(name, config, id=f"{name}-{index}", marks=pytest.mark.slow if index else ())
        for name in HEAD_SIZES
        for index, config in enumerate(shapes(name))
    ],
)
def test_every_shape(back_end, launched, head_class, config):
    """Each block takes several items, and in some of them a warpgroup has no tile."""
    heads = 150 if back_end.device == "cuda" else 2
    with tuning.trying({"attention_forward": config}):
        check_forward(back_end, token_major(back_end, 2, heads, 401, HEAD_SIZES[head_class]))
    assert launched == ["hopper_attention_forward"]


@pytest.mark.parametrize(("length", "head_dim", "dtype"), [(257, 40, torch.float16), (17, 8, BF16), (192, 64, BF16)])
def test_values_and_gradients(back_end, launched, length, head_dim, dtype):
    qkv = [back_end.randn(1, 2, length, head_dim, dtype=dtype) for _ in range(3)]
    check_op(back_end, mmkernels.prefix_attention, oracles.attention, qkv, ["prefix_attention_backward"])
    assert set(launched) == {"hopper_attention_forward"}


def test_equal_logits_far_from_zero(back_end, launched):
    q = torch.full((1, 1, 257, 40), 2.0**15, device=back_end.device, dtype=torch.float16)
    v = back_end.randn(*q.shape, dtype=torch.float16)
    torch.testing.assert_close(mmkernels.prefix_attention(q, -q, v), v.mean(2, keepdim=True).expand_as(v))
    assert launched


def test_nan_stays_in_its_row_or_head(back_end, launched):
    q, k, v = (x.clone() for x in token_major(back_end, 2, 2, 17, 8))
    q[0, 0, 3, 0] = k[0, 1, 5, 0] = v[1, 0, 0, 2] = torch.nan
    assert torch.equal(mmkernels.prefix_attention(q, k, v).isnan(), oracles.attention(q, k, v).isnan())
    assert launched


def test_it_takes_one_packed_sequence_and_leaves_the_rest_to_triton(back_end, launched):
    qkv, bounds = token_major(back_end, 1, 2, 17, 8), partial(torch.tensor, device=back_end.device)
    mmkernels.prefix_attention(*qkv, cu_seqlens=bounds([0, 9, 17]))
    mmkernels.prefix_attention(*qkv, key_mask=bounds([[True] * 17]))
    check_forward(back_end, [x[:, :1].expand_as(x) for x in qkv])
    assert not launched
    check_forward(back_end, qkv, cu_seqlens=bounds([0, 17]))
    assert launched

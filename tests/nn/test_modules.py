import copy

import pytest
import timm
import torch
from torch import nn

import mmkernels
from mmkernels.nn import PrefixAttention, PromptAdapter, RoutedLinear, RoutedQKV, VisualMerger
from tests.support import oracles
from tests.support.models import assert_differs, assert_same, randomize

MASK = torch.arange(18).view(2, 9) % 3 > 0
ROPE = oracles.angles(torch.arange(9)[None], 8)


def shares_parameters(module, *sources):
    return {weight for source in sources for weight in source.parameters()} <= set(module.parameters())


def test_visual_merger():
    x, projector, norm = torch.randn(2, 26, 8), nn.Linear(8, 5), nn.LayerNorm(8)
    merger = VisualMerger.from_projector(projector, norm=norm)
    assert shares_parameters(merger, projector, norm)
    for window in (2, (1, 3)):
        merger.window = window
        expected = projector(norm(oracles.merge(x, (5, 5), window, 1)))
        assert_same(merger(x, (5, 5), prefix=1), expected)
        assert_same(merger(x[:, 1:].flatten(0, 1), [(5, 5)] * 2), expected.flatten(0, 1))


@pytest.mark.parametrize("rank", [None, 2])
def test_routed_linear(rank):
    x, plan, layer = torch.randn(2, 9, 8), mmkernels.route(MASK), nn.Linear(8, 5)
    routed = RoutedLinear.from_linear(layer, rank=rank)
    assert shares_parameters(routed, layer)
    assert_same(routed(x, plan), layer(x))
    visual = randomize(routed.visual)(x) + (layer(x) if rank else 0)
    assert_same(routed(x, plan), torch.where(MASK[..., None], visual, layer(x)))
    routed(x, None).sum().backward()
    assert all(not weight.grad.any() for weight in routed.visual.parameters())


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_routed_qkv(packed, hooked):
    x, layers, widths = torch.randn(2, 9, 24), [nn.Linear(24, 40), nn.Linear(24, 40)], [24, 8, 8]
    weights, biases = [layer.weight.split(widths) for layer in layers], [layer.bias.split(widths) for layer in layers]
    routed = RoutedQKV.from_packed(*layers, head_dim=8, kv_heads=1) if packed else RoutedQKV(24, 3, 1, bias=True)
    if packed:
        assert shares_parameters(routed, *layers)
    else:
        names = [[f"{letter}_{kind}" for letter in "qkv"] for kind in ("proj", "expert")]
        for key, parts in (("weight", weights), ("bias", biases)):
            routed.load_state_dict(
                {f"{names[i][j]}.{key}": parts[i][j] for i in range(2) for j in range(3)}, strict=False
            )
    calls = []
    if hooked:
        next(routed.children()).register_forward_hook(lambda *_: calls.append(1))
    with mmkernels.trace() as ran:
        actual = routed(x, mmkernels.route(MASK), ROPE)
    assert (len(calls), any(op == "routed_qkv" for op, _ in ran)) == (hooked, not hooked)
    for pair in zip(actual, oracles.routed_qkv(x, MASK, *weights, 8, *biases, ROPE), strict=True):
        assert_same(*pair)


def test_routed_qkv_from_linears_with_norms():
    x, layers, norms = (
        torch.randn(2, 9, 16),
        [nn.Linear(16, 16, bias=False) for _ in range(3)],
        (nn.RMSNorm(8), nn.RMSNorm(8)),
    )
    routed, weights = RoutedQKV.from_linears(*layers, head_dim=8, qk_norm=norms), [layer.weight for layer in layers]
    assert shares_parameters(routed, *layers, *norms)
    expected = oracles.routed_qkv(x, MASK, weights, weights, 8, cos_sin=ROPE, norms=norms)
    assert_same(torch.stack(routed(x, mmkernels.route(MASK), ROPE)), torch.stack(expected))


@pytest.mark.parametrize("qk_norm", [False, True])
def test_prefix_attention_replaces_timm_attention(qk_norm):
    model = timm.models.VisionTransformer(
        img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2, qk_norm=qk_norm
    )
    stock, pixels = copy.deepcopy(randomize(model)), torch.randn(2, 3, 32, 32)
    for block in model.blocks:
        block.attn = PrefixAttention.from_timm(block.attn)
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert_same(model(pixels), stock(pixels))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("vit_small_patch16_dinov3", {}),
        ("vit_small_patch16_dinov3_qkvb", {}),
        ("eva02_tiny_patch14_224", {}),
        ("eva02_base_patch14_224", {}),  # separate projections, and a norm after attention
        ("eva02_tiny_patch14_224", {"patch_drop_rate": 0.3}),  # angles for each sample
        ("vit_pe_core_tiny_patch16_384", {"attn_pool_num_heads": 2}),
        ("vit_small_patch16_rope_mixed_224", {}),  # learned angles for each head
    ],
)
def test_prefix_attention_replaces_timm_attention_with_rope(name, changes):
    model = timm.create_model(name, img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2, **changes)
    stock, pixels = copy.deepcopy(randomize(model)), torch.randn(2, 3, 32, 32)
    for block in model.blocks:
        block.attn = PrefixAttention.from_timm(block.attn)
    assert model.state_dict().keys() == stock.state_dict().keys()
    outputs = []
    with mmkernels.trace() as ran:
        for each in (model, stock):
            torch.manual_seed(0)
            outputs.append(each.forward_features(pixels))
            outputs[-1].cos().sum().backward()
    assert {"prefix_attention", "prefix_attention_backward"} <= {op for op, _ in ran}
    assert_same(*outputs)
    assert_same(
        *[torch.cat([p.grad.flatten() for _, p in sorted(m.blocks.named_parameters())]) for m in (model, stock)]
    )


def test_prefix_attention_from_timm_with_a_gate_and_grouped_heads():
    source = randomize(timm.layers.AttentionRope(32, 4, qkv_fused=False, num_kv_heads=2, gated=True))
    x, rope = torch.randn(2, 9, 32), torch.randn(8, 16)
    assert_same(PrefixAttention.from_timm(source)(x, rope=rope), source(x, rope=rope))


@pytest.mark.parametrize("batch_first", [False, True])
def test_prefix_attention_from_multihead_attention(batch_first):
    source = randomize(nn.MultiheadAttention(32, 2, batch_first=batch_first))
    module, x = PrefixAttention.from_multihead_attention(source), torch.randn((2, 9, 32) if batch_first else (9, 2, 32))
    assert shares_parameters(module, source)
    expected, weights = source(x, x, x, key_padding_mask=~MASK, average_attn_weights=False)
    actual, scores = module(x, MASK, return_prefix_scores=True)
    assert_same(actual, expected)
    assert_same(scores, weights[:, :, :1])


def test_what_prefix_attention_cannot_do_is_refused():
    with pytest.raises(ValueError, match="dropout"):
        PrefixAttention.from_multihead_attention(nn.MultiheadAttention(32, 2, dropout=0.1))(torch.randn(9, 2, 32))
    with pytest.raises(ValueError, match="add_bias_kv"):
        PrefixAttention.from_multihead_attention(nn.MultiheadAttention(32, 2, add_bias_kv=True))
    with pytest.raises(ValueError, match="non-causal"):
        PrefixAttention(32, 2)(torch.randn(2, 9, 32), is_causal=True)


def test_prompt_adapter_has_the_papers_sizes():
    adapters = [PromptAdapter(4096, 1024, depth, device="meta") for depth in range(1, 6)]
    assert [round(sum(p.numel() for p in adapter.parameters()) / 1e6) for adapter in adapters] == [4, 21, 38, 55, 71]


def test_prompt_adapter_starts_as_the_cls():
    cls, prompts = torch.randn(1, 1, 6), torch.randn(2, 8)
    adapter = PromptAdapter.from_cls(cls, 8)
    assert torch.equal(adapter(prompts), cls[0].expand(2, 6))
    assert_differs(*randomize(adapter)(prompts))


def test_frame_position_ids():
    frames = torch.tensor([[-1, 0, 0, 1, 1, -1], [0, 0, -1, -1, 0, 0]])
    assert mmkernels.frame_position_ids(frames).tolist() == [[0, 1, 1, 2, 2, 3], [0, 0, 1, 2, 3, 3]]
    assert mmkernels.frame_position_ids(frames[:, :0]).shape == (2, 0)

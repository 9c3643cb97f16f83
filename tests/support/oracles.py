"""Each op as users write it in eager PyTorch. Shares no code with the package's references."""

import torch
import torch.nn.functional as F


def merge(x, grid, window, prefix=0):
    (height, width), (rows, cols) = grid, (window, window) if isinstance(window, int) else window
    image = x[:, prefix:].reshape(len(x), height, width, x.shape[2])
    corners = [(top, left) for top in range(0, height, rows) for left in range(0, width, cols)]
    return torch.stack([image[:, top : top + rows, left : left + cols].mean((1, 2)) for top, left in corners], 1)


def routed_linear(x, mask, text_weight, visual_weight, text_bias=None, visual_bias=None):
    text, visual = F.linear(x[~mask], text_weight, text_bias), F.linear(x[mask], visual_weight, visual_bias)
    return text.new_zeros(*mask.shape, len(text_weight)).index_put((~mask,), text).index_put((mask,), visual)


def angles(positions, head_dim):
    frequencies = 10000.0 ** (-torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    turns = (positions[..., None] * frequencies).repeat(1, 1, 2)
    return turns.cos(), turns.sin()


def rope(x, cos, sin):
    half = x.shape[-1] // 2
    return (x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None]).to(x.dtype)


def routed_qkv(x, mask, text, visual, head_dim, text_biases=None, visual_biases=None, cos_sin=None, norms=None):
    parts = zip(text, visual, text_biases or [None] * 3, visual_biases or [None] * 3, strict=True)
    q, k, v = (routed_linear(x, mask, *part).unflatten(2, (-1, head_dim)).transpose(1, 2) for part in parts)
    if norms:
        q, k = norms[0](q), norms[1](k)
    return (rope(q, *cos_sin), rope(k, *cos_sin), v) if cos_sin else (q, k, v)


def attention_weights(q, k, scale=None, key_mask=None, lengths=None):
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    allowed = torch.ones_like(logits, dtype=torch.bool)
    if key_mask is not None:
        allowed = allowed & key_mask[:, None, None]
    if lengths is not None:
        allowed = allowed & torch.block_diag(*[allowed.new_ones(n, n) for n in lengths])
    return _softmax(logits, allowed)


def _softmax(logits, allowed):
    return logits.masked_fill(~allowed, torch.finfo(logits.dtype).min).softmax(-1) * allowed


def decoder_attention(q, k, v, mask, causal, scale):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    logits = q @ k.mT * scale
    allowed = torch.ones_like(logits, dtype=torch.bool) if mask is None else mask[:, None]
    return _softmax(logits, allowed.tril() if causal else allowed) @ v


def attention(q, k, v, **options):
    return attention_weights(q, k, **options) @ v


def decoder_layer(x, cos, sin, mask, weights, keys, values, settings):
    """One token, `x` [B, 1, C], after the cached `keys` and `values`. Returns the output and the longer cache."""

    def norm(x, weight, epsilon):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return x if weight is None else weight * (wide / (wide.square().mean(-1, True) + epsilon).sqrt()).to(x.dtype)

    def linear(x, name):
        return torch.nn.functional.linear(x, getattr(weights, name), getattr(weights, f"{name}_bias"))

    normed = norm(x, weights.attention_norm, settings.attention_epsilon)
    q, k, v = [linear(normed, name).view(len(x), -1, 1, keys.shape[3]) for name in "qkv"]
    q = rope(norm(q, weights.q_norm, settings.q_epsilon), cos, sin)
    keys = torch.cat((keys, rope(norm(k, weights.k_norm, settings.k_epsilon), cos, sin)), 2)
    values = torch.cat((values, v), 2)
    attended = decoder_attention(q, keys, values, None if mask is None else mask[:, 0], False, settings.scale)
    x = x + linear(attended.reshape(len(x), 1, -1), "output")
    normed = norm(x, weights.mlp_norm, settings.mlp_epsilon)
    activation = [
        torch.nn.functional.gelu,
        lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        lambda x: x * torch.sigmoid(1.702 * x),
        torch.nn.functional.silu,
    ][settings.activation]
    return x + linear(activation(linear(normed, "gate")) * linear(normed, "up"), "down"), keys, values

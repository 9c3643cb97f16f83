"""One call of each public op, at any sequence length, with transposed inputs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mmkernels as mm
from mmkernels.ops.decoder_attention.op import decoder_attention
from mmkernels.ops.dense.op import fused_linear, fused_qkv
from mmkernels.ops.low_rank.op import low_rank_linear
from mmkernels.runtime import backends


def _qkv(x, mask, cos, sin, *weights):
    options = {"head_dim": 16, "rope": (cos.detach(), sin.detach()), "text_biases": (weights[6], None, None)}
    return mm.routed_qkv(x, mm.route(mask), weights[:3], weights[3:6], **options)


def _inject(patches, prefix, position, index, registers, weight, bias):
    return mm.inject_prefix(
        patches, prefix, position, view_index=index, registers=registers, norm_weight=weight, norm_bias=bias
    )


def _heads(n):
    return [(2, 3, n, 24)] * 3


# name: (function, the inputs for length n). A tuple is a float tensor's shape; anything else is used as it is.
CALLS = {
    "merge": (lambda x: mm.window_merge(x, (3, (x.shape[1] - 1) // 3), 2, prefix=1), lambda n: [(2, 3 * n + 1, 24)]),
    "merge_packed": (lambda x: mm.window_merge_packed(x, [(2, 3), (1, x.shape[0] - 6)], 2), lambda n: [(n, 24)]),
    "routed_linear": (
        lambda x, mask, *rest: mm.routed_linear(x, mm.route(mask), *rest),
        lambda n: [(2, n, 24), torch.rand(2, n) < 0.6, (40, 24), (40, 24), (40,), (40,)],
    ),
    "routed_qkv": (
        _qkv,
        lambda n: [
            (2, n, 24),
            torch.rand(2, n) < 0.6,
            *torch.randn(2, 1, n, 16),
            *[(48, 24), (16, 24), (16, 24)] * 2,
            (48,),
        ],
    ),
    "rope": (mm.apply_rope, lambda n: [(2, 3, n, 16), *torch.randn(2, 2, n, 16)]),
    "inject": (_inject, lambda n: [(3, n, 24), (2, 24), (n + 1, 24), torch.tensor([1, 0, 1]), (4, 24), (24,), (24,)]),
    "attention": (mm.prefix_attention, _heads),
    "attention_masked": (
        lambda q, k, v, mask: mm.prefix_attention(q, k, v, key_mask=mask, scale=0.3, return_prefix_scores=True),
        lambda n: [*_heads(n), torch.rand(2, n) < 0.8],
    ),
    "attention_packed": (
        lambda q, k, v, bounds: mm.prefix_attention(q, k, v, cu_seqlens=bounds),
        lambda n: [*[(1, 3, n, 24)] * 3, torch.tensor([0, torch.randint(1, 9, ()), 11, n], dtype=torch.int32)],
    ),
    "attention_causal": (
        lambda *qkv: decoder_attention(*qkv, None, True, 0.3),
        lambda n: [(2, 6, n, 24), *_heads(n)[1:]],
    ),
    "attention_decoder": (
        lambda *args: decoder_attention(*args, False, 0.3),
        lambda n: [(2, 6, 11, 24), *_heads(n)[1:], torch.rand(2, 11, n) < 0.8],
    ),
    "add_norm": (mm.add_layer_norm, lambda n: [(2, n, 24), (2, n, 24), (24,), (24,)]),
    "activation": (lambda x, bias: mm.bias_activation(x, bias, "gelu"), lambda n: [(2, n, 24), (24,)]),
    "rms_norm": (mm.rms_norm, lambda n: [(2, n, 24), (24,)]),
    "gated": (lambda x, up: mm.gated_activation(x, up, "silu"), lambda n: [(2, n, 24)] * 2),
    "dense_linear": (fused_linear, lambda n: [(2, n, 24), (40, 24), (40,)]),
    "dense_low_rank": (
        lambda *args: low_rank_linear(*args, 0.25),
        lambda n: [(2, n, 24), (40, 24), (40,), (5, 24), (40, 5), torch.rand(2, n, 24).round()],
    ),
    "dense_qkv": (fused_qkv, lambda n: [(2, n, 24), *[(40, 24), (40,)] * 3]),
}
CPU_ONLY = ("attention_causal", "attention_decoder", "dense_low_rank")


def make_inputs(name, device, length, dtype=torch.float32):
    if name in CPU_ONLY and (device.startswith("cuda") or backends.MODULES["cpu"] == "gpu"):
        pytest.skip("this op has no GPU kernel")

    def make(item):
        if torch.is_tensor(item):
            return item.to(device, dtype if item.is_floating_point() else None, copy=True)
        values = torch.randn(item).to(device, dtype)
        return (values.transpose(-3, -2).contiguous().transpose(-3, -2) if len(item) > 2 else values).requires_grad_()

    return tuple(map(make, CALLS[name][1](length)))


def differentiate(function, inputs):
    outputs = tree_leaves(function(*inputs))
    grads = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], [out.detach() for out in outputs])
    return [out.detach() for out in outputs], grads


def record_ops(name, device, length=33):
    """Each of mmkernels' ops that the call runs, forward and backward, with its arguments."""
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "mmkernels":
                calls.append((function, args))
            return function(*args, **(kwargs or {}))

    with Record():
        differentiate(CALLS[name][0], make_inputs(name, device, length))
    return calls

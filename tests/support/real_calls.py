"""Calls of the GPU ops at the shapes of real models, so that the shipped tiles run and persistent loops repeat.

`python -m tests.support.real_calls` runs each once, forward and backward, for a sanitizer to watch.
"""

from functools import partial

import torch

import mmkernels
from mmkernels.ops.dense.op import dense_qkv
from tests.support.calls import differentiate


def noise(*shape, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape, device="cuda") * scale).to(dtype).requires_grad_()


def _weights(depth, *widths):
    return [noise(width, depth, scale=depth**-0.5) for width in widths]


def _attention(batch, length, heads, head_dim, masked=False, bounds=None):
    key_mask = (torch.rand(batch, length) < 0.8).cuda() if masked else None
    cu_seqlens = None if bounds is None else torch.tensor([*bounds, length], dtype=torch.int32).cuda()

    def call(packed):
        return mmkernels.prefix_attention(*packed.permute(2, 0, 3, 1, 4), key_mask=key_mask, cu_seqlens=cu_seqlens)

    return call, [noise(batch, length, 3, heads, head_dim)]


def _experts(batch, length, depth, widths, scattered=False, biases=False):
    visual = torch.rand(batch, length) < 0.7 if scattered else (torch.arange(length) >= length // 8).expand(batch, -1)
    mask, rope = visual.cuda(), [noise(1, length, 128).detach() for _ in range(2)]

    def call(x, *parts):
        both = {"text_biases": parts[6:9], "visual_biases": parts[9:]} if biases else {}
        return mmkernels.routed_qkv(x, mmkernels.route(mask), parts[:3], parts[3:6], head_dim=128, rope=rope, **both)

    return call, [noise(batch, length, depth), *_weights(depth, *widths * 2), *map(noise, widths * 2 * biases)]


def _dense(views):
    inputs = [noise(views, 577, 1024), *_weights(1024, 1024, 1024, 1024), *[noise(1024) for _ in range(3)]]
    return lambda x, *parts: dense_qkv(x, parts[:3], parts[3:]), inputs


def _on_noise(function, *shapes):
    return lambda: (function, [noise(*shape) for shape in shapes])


_QWEN, _LLAMA, _VIEWS = (3584, (3584, 512, 512)), (4096, (4096, 1024, 1024)), (13, 577, 1024)
# name: what makes the function and its inputs
REAL_CALLS = {
    "Llama-8B experts, 8k tokens": partial(_experts, 2, 4096, *_LLAMA),
    "Qwen2-7B experts, 2k scattered tokens": partial(_experts, 3, 683, *_QWEN, scattered=True, biases=True),
    "Qwen2-7B experts, 300 tokens": partial(_experts, 1, 300, *_QWEN, biases=True),
    "CLIP-L attention": partial(_attention, 13, 577, 16, 64),
    "SigLIP attention": partial(_attention, 5, 729, 16, 72),
    "InternViT-6B attention": partial(_attention, 2, 1025, 25, 128),
    "SmolVLM attention": partial(_attention, 5, 1024, 12, 64, masked=True),
    "Qwen-VL windows": partial(_attention, 1, 6000, 16, 80, bounds=range(0, 6000, 64)),
    "Qwen-VL images": partial(_attention, 1, 6000, 16, 80, bounds=(0, 1024, 3500)),
    "CLIP-L projections": partial(_dense, 13),
    "merge": _on_noise(partial(mmkernels.window_merge, grid=(24, 24), window=2, prefix=1), _VIEWS),
    "packed merge": _on_noise(
        partial(mmkernels.window_merge_packed, grids=[(37, 28), (16, 50)], window=2), (1836, 1280)
    ),
    "inject": _on_noise(
        lambda x, *parts: mmkernels.inject_prefix(x.mT, *parts[:2], norm_weight=parts[2]),
        *((13, 1024, 576), (1024,), (577, 1024), (1024,)),
    ),
    "add_layer_norm": _on_noise(mmkernels.add_layer_norm, _VIEWS, _VIEWS, (1024,), (1024,)),
    "rms_norm": _on_noise(mmkernels.rms_norm, (1, 2000, 3584), (3584,)),
    "misaligned rms_norm": _on_noise(lambda x, w: mmkernels.rms_norm(x[1:].view(-1, 1000), w), (2000001,), (1000,)),
    "bias_activation": _on_noise(partial(mmkernels.bias_activation, kind="gelu_tanh"), (5, 729, 4304), (4304,)),
    "gated_activation": _on_noise(partial(mmkernels.gated_activation, kind="silu"), *[(1, 600, 18944)] * 2),
    "rope": lambda: (
        partial(mmkernels.apply_rope, cos=noise(1, 900, 128).detach(), sin=noise(1, 900, 128).detach()),
        [noise(2, 32, 900, 128)],
    ),
}

if __name__ == "__main__":
    for name, make in REAL_CALLS.items():
        differentiate(*make())
        torch.cuda.synchronize()
        print(name, flush=True)

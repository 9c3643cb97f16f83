"""What users run today, and the fastest other ways to compute the same thing."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.cases import ON_GPU


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def avg_pool(x: Tensor, side: int, window: int, prefix: int) -> Tensor:
    """As Gemma 3's projector and most MLLM code write it."""
    image = x[:, prefix:].transpose(1, 2).reshape(len(x), -1, side, side).contiguous()
    return F.avg_pool2d(image, window).flatten(2).transpose(1, 2).contiguous()


def avg_pool_channels_last(x: Tensor, side: int, window: int, prefix: int) -> Tensor:
    """Eager without the transposes."""
    image = x[:, prefix:].contiguous().view(len(x), side, side, -1).permute(0, 3, 1, 2)
    return F.avg_pool2d(image, window).flatten(2).transpose(1, 2)


def window_mean(x: Tensor, side: int, window: int, prefix: int) -> Tensor:
    """The form that torch.compile does best."""
    cells = x[:, prefix:].unflatten(1, (side // window, window, side // window, window))
    return cells.mean((2, 4)).flatten(1, 2)


def _sdpa(back_end: SDPBackend, *qkv: Tensor) -> Tensor:
    with sdpa_kernel(back_end):
        return F.scaled_dot_product_attention(*qkv)


def attention_peers(forward_only: bool, with_flex: bool) -> dict[str, Callable[..., Tensor]]:
    peers: dict[str, Callable[..., Tensor]] = {"SDPA": F.scaled_dot_product_attention}
    if ON_GPU:
        kinds = {
            "cuDNN": SDPBackend.CUDNN_ATTENTION,
            "flash": SDPBackend.FLASH_ATTENTION,
            "efficient": SDPBackend.EFFICIENT_ATTENTION,
        }
        peers |= {name: partial(_sdpa, kind) for name, kind in kinds.items()}
    elif forward_only:
        peers["OpenVINO"] = openvino_attention()
    if with_flex and (ON_GPU or forward_only):
        peers["FlexAttention"] = compiled(flex_attention)
    return peers


def openvino_attention() -> Callable[..., Tensor]:
    """Inputs are converted once, outside the timing."""

    @cache
    def prepare(*qkv: Tensor) -> Any:
        import openvino
        import openvino.opset13 as ops

        from benchmarks.engines.openvino_engine import cpu_options

        inputs = [ops.parameter(list(x.shape), np.float32) for x in qkv]
        model = openvino.Model([ops.scaled_dot_product_attention(*inputs)], inputs)
        options = cpu_options("bf16" if qkv[0].dtype == torch.bfloat16 else "fp32", torch.get_num_threads())
        request = openvino.compile_model(model, "CPU", options).create_infer_request()
        for index, x in enumerate(qkv):
            request.set_input_tensor(index, openvino.Tensor(x.float().contiguous().numpy()))
        return request

    return lambda *qkv: torch.from_numpy(prepare(*qkv).infer(share_outputs=True)[0])


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat((-high, low), dim=-1) * sin[:, None]


def finish(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    q, k, v = (rows.unflatten(2, (-1, cos.shape[2])).transpose(1, 2) for rows in (q, k, v))
    return rope(q, cos, sin), rope(k, cos, sin), v


def gather_scatter(x: Tensor, mask: Tensor, text: Tensor, visual: Tensor) -> Tensor:
    """As CogVLM writes it."""
    out = x.new_empty(*x.shape[:2], len(text))
    out[mask], out[~mask] = F.linear(x[mask], visual), F.linear(x[~mask], text)
    return out


def grouped_mm(x: Tensor, order: Tensor, ends: Tensor, stacked: Tensor) -> Tensor:
    """`stacked` is both experts' packed QKV, [2, N, K]."""
    rows = torch._grouped_mm(x.flatten(0, 1)[order], stacked.mT, ends)
    return torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, x.shape[:2])


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def add_layer_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return (total := x + update), F.layer_norm(total, weight.shape, weight, bias)


def llama_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def quick_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return (shifted := x + bias) * torch.sigmoid(1.702 * shifted)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def inject(patches: Tensor, prefix: Tensor, position: Tensor) -> Tensor:
    return torch.cat((prefix[:, None], patches), 1) + position


def pil_split(image: Image.Image, size: tuple[int, int], tile: int = 336) -> Tensor:
    rows, cols = -(-size[0] // tile), -(-size[1] // tile)
    canvas = Image.new("RGB", (cols * tile, rows * tile))
    canvas.paste(image.resize(size[::-1], Image.Resampling.BICUBIC))
    corners = [(col * tile, row * tile) for row in range(rows) for col in range(cols)]
    views = [
        image.resize((tile, tile), Image.Resampling.BICUBIC),
        *(canvas.crop((x, y, x + tile, y + tile)) for x, y in corners),
    ]
    return torch.from_numpy(np.stack(views)).permute(0, 3, 1, 2).contiguous()

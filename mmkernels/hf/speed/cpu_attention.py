"""A language model's SDPA calls, on the CPU kernel.

The attention module's own forward still runs. For the length of that call, its config names the function here. The
model's config goes on saying "sdpa", so masks are built as ever and nothing else sees a change.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mmkernels.hf.core.overrides import has_stock_forward, override
from mmkernels.ops.attention.op import supports_head_dim
from mmkernels.ops.decoder_attention.op import decoder_attention
from mmkernels.runtime import backends, gemm

_NAME = "mmkernels_cpu"
_FEW_TOKENS = 32  # in fp32, SDPA is as fast below this


class _Redirected:
    _attn_implementation = _NAME

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, Any]:
    stock, scale = ALL_ATTENTION_FUNCTIONS["sdpa"], options.get("scaling")
    is_plain = (
        stock is sdpa_attention_forward
        and torch.backends.cuda.flash_sdp_enabled()  # or the caller chose another of SDPA's back ends
        and not (options.get("dropout") or options.get("output_attentions"))
        and options.get("softcap") is options.get("position_bias") is None
        and type(q) is type(k) is type(v) is Tensor
        and (mask is None or (mask.dtype is torch.bool and mask.shape[1:] == (1, q.shape[2], k.shape[2])))
    )
    if not is_plain or scale is None or scale <= 0:
        return stock(module, q, k, v, mask, **options)
    causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    if causal := bool(causal and mask is None and q.shape[2] > 1):
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]  # a static cache's rest is empty
    out = decoder_attention(q, k, v, None if mask is None else mask[:, 0], causal, scale)
    return out.transpose(1, 2).contiguous(), None


ALL_ATTENTION_FUNCTIONS.register(_NAME, _attend)


def _forward(attention: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    config, x = attention.config, args[0] if args else kwargs["hidden_states"]
    if torch.compiler.is_compiling() or not x.is_cpu or (x.dtype is torch.float32 and x.shape[1] < _FEW_TOKENS):
        return stock(*args, **kwargs)
    if config._attn_implementation != "sdpa" or not (gemm.kernels_lead() and backends.use_kernels(x)):
        return stock(*args, **kwargs)
    vars(attention)["config"] = _Redirected(config)
    try:
        return stock(*args, **kwargs)
    finally:
        vars(attention)["config"] = config


def redirect(language_model: Any) -> None:
    for layer in language_model.layers:
        if has_stock_forward(layer.self_attn) and supports_head_dim(layer.self_attn.head_dim):
            override(layer.self_attn, "forward", _forward)

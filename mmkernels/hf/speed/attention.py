"""SDPA calls of any model, on our kernels.

The attention module's own forward runs, on a view of the module whose config names a function here. The model's config
goes on saying "sdpa", so masks are built as ever, and no other thread or model sees a change. Any other choice of
attention is left alone.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mmkernels.hf.core.overrides import has_stock_forward, is_overridden_by
from mmkernels.hf.core.private_transformers import ATTENTION_NAME, attention_name
from mmkernels.hf.core.probe import Unrecognised, agree, probing
from mmkernels.ops import routes
from mmkernels.ops.attention.op import prefix_attention, supports_head_dim
from mmkernels.ops.decoder_attention.op import decoder_attention
from mmkernels.runtime import backends, gemm
from mmkernels.runtime.private_torch import pass_through


class _SdpaAlias(str):
    """Looks our function up, but also equals "sdpa", so that code which branches on the name takes SDPA's branch."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other == "sdpa" or str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


_NAME = "mmkernels_sdpa"
PLAIN = _SdpaAlias(_NAME)
PACKED = "mmkernels_flash"  # a packed tower hands over its whole sequence only to a name that has "flash" in it
_FEW_TOKENS = 32  # in fp32, SDPA is as fast as the decoder kernel below this
_CHECKED_TOKENS = _FEW_TOKENS  # enough for the patch-time check to reach the kernel
_KNOWN_OPTIONS = {"module", "query", "key", "value", "attention_mask", "scaling", "is_causal", "kwargs"}
# Whatever else transformers' function acts on must be unset.
_OTHER_OPTIONS = (*inspect.signature(sdpa_attention_forward).parameters.keys() - _KNOWN_OPTIONS, "softcap", "s_aux")


class _Collector(threading.local):
    def __init__(self) -> None:
        self.scores: list[Tensor] | None = None


collector = _Collector()


@contextmanager
def collect_prefix_scores() -> Iterator[list[Tensor]]:
    """Gathers the first token's attention, ``[B, heads, 1, S]``, in each tower layer that this thread runs."""
    scores: list[Tensor] = []
    previous, collector.scores = collector.scores, scores
    try:
        yield scores
    finally:
        collector.scores = previous


def is_sdpa_unchanged() -> bool:
    """Whether "sdpa" means transformers' own function, with torch's own choice of back end."""
    return ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward and (
        torch.compiler.is_compiling() or torch.backends.cuda.flash_sdp_enabled()
    )


def is_stock_sdpa(module: nn.Module) -> bool:
    return attention_name(module.config) == "sdpa" and is_sdpa_unchanged()


def _hides_only_keys(mask: Tensor) -> bool:
    if mask.shape[2] == 1 or mask.stride(2) == 0:
        return True
    return mask.is_cpu and not torch.compiler.is_compiling() and torch.equal(mask[:, :, 1:], mask[:, :, :-1])


def _is_boolean(mask: object, q: Tensor, k: Tensor) -> bool:
    """Whether this is a boolean mask that all heads share."""
    if type(mask) is not Tensor or mask.dtype is not torch.bool or mask.dim() != 4:
        return False
    return mask.shape[1] == 1 and mask.shape[2] in (1, q.shape[2]) and mask.shape[3] == k.shape[2]


def tower_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor | None:
    """Non-causal attention of a sequence on itself, ``[B, heads, S, D]``, or None where SDPA should do it."""
    scores = collector.scores
    trains = q.requires_grad or k.requires_grad or v.requires_grad
    if not q.is_cpu and scores is None and not routes.attention_wins(q, mask is not None, trains):
        return None
    if not supports_head_dim(q.shape[3]) or not (mask is None or _is_boolean(mask, q, k)):
        return None
    if mask is not None and not _hides_only_keys(mask):
        return _decoder_attention(q, k, v, mask, False, scale)
    key_mask = None if mask is None else mask[:, 0, 0].expand(q.shape[0], -1)
    if scores is None:
        return prefix_attention(q, k, v, scale=scale, key_mask=key_mask)
    out, first_rows = prefix_attention(q, k, v, scale=scale, key_mask=key_mask, return_prefix_scores=True)
    scores.append(first_rows)
    return out


def _has_decoder_kernel(x: Tensor, tokens: int) -> bool:
    is_short = tokens < _FEW_TOKENS and x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and not is_short and gemm.kernels_lead()


def _decoder_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor | None:
    """Any other attention. Only a CPU has a kernel for it."""
    if not _has_decoder_kernel(q, q.shape[2]):
        return None
    if not supports_head_dim(q.shape[3]) or not (mask is None or _is_boolean(mask, q, k)):
        return None
    if causal := causal and mask is None and q.shape[2] > 1:
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]  # a static cache's rest is empty
    rows = None if mask is None else mask[:, 0].expand(-1, q.shape[2], -1)
    return decoder_attention(q, k, v, rows, causal, q.shape[3] ** -0.5 if scale is None else scale)


def _as_boolean(mask: Any) -> Any:
    """Some towers hide keys by adding the lowest float. That is a boolean mask, unless a row has no key left."""
    if type(mask) is not Tensor or not mask.is_cpu or not mask.is_floating_point() or mask.requires_grad:
        return mask
    kept = mask == 0
    return kept if (kept | (mask <= torch.finfo(mask.dtype).min)).all() and kept.any(-1).all() else mask


def are_plain(options: Mapping[str, object]) -> bool:
    """Whether these keyword arguments ask SDPA for nothing but a scale."""
    for name in _OTHER_OPTIONS:
        if (value := options.get(name)) is not None and (isinstance(value, Tensor) or value != 0):
            return False
    scale = options.get("scaling")
    return scale is None or (isinstance(scale, (int, float)) and scale > 0)


def _is_ordinary(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    return (
        are_plain(options)
        and type(q) is type(k) is type(v) is Tensor
        and q.dim() == k.dim() == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and k.numel() > 0
        and backends.use_kernels(q)
    )


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *more: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    out = None
    if not more and _is_ordinary(query, key, value, options):
        causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        mask = _as_boolean(attention_mask) if query.shape[2] >= _FEW_TOKENS else attention_mask
        if not causal and query.shape == key.shape:
            out = tower_attention(query, key, value, mask, options.get("scaling"))
        else:
            out = _decoder_attention(query, key, value, mask, bool(causal), options.get("scaling"))
    if out is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, *more, **options)
    return out.transpose(1, 2).contiguous(), None


def _attend_packed(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """One launch for all of a tower's images or windows, where the stock code would call SDPA for each."""
    bounds = options["cu_seq_lens_q"]
    if supports_head_dim(query.shape[3]) and _is_ordinary(query, key, value, options):
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        out = prefix_attention(query, key, value, prefix=0, scale=options.get("scaling"), cu_seqlens=bounds)
        return out.transpose(1, 2), None
    pieces = [
        sdpa_attention_forward(module, *[x[:, :, start:end] for x in (query, key, value)], None, **options)[0]
        for start, end in pairwise(bounds.tolist())
    ]
    return torch.cat(pieces, dim=1), None


ALL_ATTENTION_FUNCTIONS.register(_NAME, _attend)
ALL_MASK_ATTENTION_FUNCTIONS.register(_NAME, sdpa_mask)  # a name without one would get no mask
ALL_ATTENTION_FUNCTIONS.register(PACKED, _attend_packed)


class _RedirectedConfig:
    def __init__(self, config: object, name: str) -> None:
        vars(self).update({"_config": config, ATTENTION_NAME: name})

    def __getattr__(self, name: str) -> object:
        return getattr(self._config, name)


@cache
def _view_class(kind: type[nn.Module], name: str) -> type[nn.Module]:
    config = property(lambda view: _RedirectedConfig(vars(view)["config"], name))
    return type(kind.__name__, (kind,), {"config": config, "__module__": kind.__module__})


def _may_gain(module: nn.Module, name: str, x: object) -> bool:
    """Spares the view to a causal model that is sure to stay with SDPA, as in most decoding."""
    if not isinstance(x, Tensor):
        return False
    is_causal = getattr(module, "is_causal", False) and x.dim() == 3
    if is_causal and name != PACKED and not _has_decoder_kernel(x, x.shape[1]):
        return False
    return is_stock_sdpa(module)


@pass_through
def redirected_forward(module: nn.Module, stock: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))
    if torch.compiler.is_compiling() or not _may_gain(module, name, x) or not backends.use_kernels(x):  # type: ignore[arg-type]
        return stock(*args, **kwargs)
    view = object.__new__(_view_class(type(module), name))  # type: ignore[arg-type]
    object.__setattr__(view, "__dict__", module.__dict__)  # shared, so that the forward's own changes last
    return type(module).forward(view, *args, **kwargs)


def config_for(module: nn.Module) -> object:
    """The config to show the module's own forward when it is run on another stand-in for `self`."""
    if not torch.compiler.is_compiling() and is_stock_sdpa(module) and is_overridden_by(module, redirected_forward):
        return _RedirectedConfig(module.config, PLAIN)
    return module.config


def uses_interface(module: nn.Module) -> bool:
    """Whether the module's forward looks its attention function up by name."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and "config" in vars(module)


def check_redirect(module: nn.Module) -> None:
    if not has_stock_forward(module):
        raise Unrecognised("its forward is not transformers' own")
    names = inspect.unwrap(type(module).forward).__code__.co_names
    if "getattr" in names and "get_interface" not in names:  # the table has no attributes, so that finds the default
        raise Unrecognised("its forward always takes eager attention")
    if not _gives_what_sdpa_gives():
        raise Unrecognised("this release of transformers calls SDPA in another way")


@cache
def _gives_what_sdpa_gives() -> bool:
    """Holds `_attend` against the function whose place it takes: causal, masked and neither, with grouped heads."""
    with probing(), backends.backend("fused"):
        generator = torch.Generator().manual_seed(0)
        q, k, v = torch.randn(3, 1, 2, _CHECKED_TOKENS, 8, generator=generator, dtype=torch.float32)
        mask = torch.rand(1, 1, _CHECKED_TOKENS, _CHECKED_TOKENS, generator=generator) < 0.7
        for causal, heads, given in ((True, 1, None), (True, 2, mask), (False, 2, None)):
            module = nn.Module()
            vars(module).update(is_causal=causal, num_key_value_groups=2 // heads)
            arguments = (module, q, k[:, :heads], v[:, :heads], given)
            if not agree(_attend(*arguments, scaling=0.3), sdpa_attention_forward(*arguments, scaling=0.3)):
                return False
    return True

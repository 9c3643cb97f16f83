"""Puts the prompt token in the place of a tower's CLS.

The embeddings' own forward runs, on a view of the module that has one CLS for each image. Where a check shows that
`inject_prefix` gives the same, that one pass takes its place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mmkernels.hf.core.overrides import has_stock_forward, override_by_keyword
from mmkernels.hf.core.probe import Unrecognised, agree, probing
from mmkernels.hf.core.state import current_prefix
from mmkernels.hf.core.structure import view_with
from mmkernels.hf.families.base import Inputs
from mmkernels.hf.methods.prompt_tokens import NEEDS_PROMPT
from mmkernels.ops.inject.op import inject_prefix

_INJECTED_WITH = ("pixel_values", "interpolate_pos_encoding")


def install(embeddings: nn.Module, cls_name: str, config: PreTrainedConfig | None) -> None:
    override_by_keyword(embeddings, "forward", _embed, cls_name, _can_inject(type(embeddings), cls_name, config))


def _embed(embeddings: nn.Module, stock: Callable[..., Tensor], cls_name: str, can_inject: bool, inputs: Inputs) -> Any:
    cls, prefix = getattr(embeddings, cls_name), current_prefix()
    if prefix is None:
        raise ValueError(NEEDS_PROMPT)
    prefix = prefix.to(cls) + cls[:0].sum()  # the empty sum gives the replaced CLS a zero gradient, which DDP needs
    is_plain = all([inputs[name] is None for name in inputs if name not in _INJECTED_WITH])  # noqa: C419
    if can_inject and is_plain and (torch.compiler.is_compiling() or has_stock_forward(embeddings)):
        return _inject(embeddings, prefix, inputs["pixel_values"], inputs.get("interpolate_pos_encoding", True))
    return type(embeddings).forward(view_with(embeddings, {cls_name: prefix[:, None]}), **inputs)


def _inject(embeddings: Any, prefix: Tensor, pixel_values: Tensor, interpolates: bool | None) -> Tensor:
    pixel_values = pixel_values.to(prefix.dtype)
    if hasattr(embeddings, "patch_embedding"):  # CLIP
        patches = embeddings.patch_embedding(pixel_values).flatten(2).transpose(1, 2)
        position = embeddings.position_embedding(embeddings.position_ids)
    else:
        patches, position = embeddings.patch_embeddings(pixel_values), embeddings.position_embeddings
    shape_of_tokens = patches.new_empty(()).expand(1, 1 + patches.shape[1], patches.shape[2])
    if position is None:
        position = torch.zeros_like(shape_of_tokens)
    elif interpolates:
        position = embeddings.interpolate_pos_encoding(shape_of_tokens, *pixel_values.shape[2:])
    tokens = inject_prefix(patches, prefix, position, registers=getattr(embeddings, "register_tokens", None))
    return embeddings.dropout(tokens) if hasattr(embeddings, "dropout") else tokens


def _can_inject(kind: type[nn.Module], cls_name: str, config: Any) -> bool:
    """Checked on new embeddings of the same class and config, with random weights."""
    try:
        with probing():
            twin = kind(config).float().eval()
            for weight in twin.parameters():
                weight.normal_()
            size = config.image_size
            pixels = torch.randn(1, 3, *((size, size) if isinstance(size, int) else size))
            return agree(_inject(twin, getattr(twin, cls_name).view(1, -1), pixels, True), twin(pixels))
    except Unrecognised:
        return False

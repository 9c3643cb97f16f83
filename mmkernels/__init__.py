"""Fused kernels for multimodal LLMs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmkernels import nn
from mmkernels.images.decode import load_image
from mmkernels.images.split import split_image
from mmkernels.images.video import load_video
from mmkernels.ops.activation.op import bias_activation, gated_activation
from mmkernels.ops.add_norm.op import add_layer_norm, rms_norm
from mmkernels.ops.attention.op import prefix_attention
from mmkernels.ops.inject.op import inject_prefix
from mmkernels.ops.merge.op import window_merge, window_merge_packed
from mmkernels.ops.positions import frame_position_ids
from mmkernels.ops.rope.op import apply_rope
from mmkernels.ops.routed.op import routed_linear, routed_qkv
from mmkernels.ops.routed.plan import RoutingPlan, route
from mmkernels.runtime.backends import backend, trace

if TYPE_CHECKING:
    from mmkernels.hf import from_pretrained, patch, tune, unpatch

__version__ = "0.1.0"
__all__ = [
    "RoutingPlan",
    "add_layer_norm",
    "apply_rope",
    "backend",
    "bias_activation",
    "frame_position_ids",
    "from_pretrained",
    "gated_activation",
    "inject_prefix",
    "load_image",
    "load_video",
    "nn",
    "patch",
    "prefix_attention",
    "rms_norm",
    "route",
    "routed_linear",
    "routed_qkv",
    "split_image",
    "trace",
    "tune",
    "unpatch",
    "window_merge",
    "window_merge_packed",
]


def __getattr__(name: str) -> Any:
    """The functions that need transformers load it on first use."""
    if name not in ("patch", "unpatch", "from_pretrained", "tune"):
        raise AttributeError(f"module 'mmkernels' has no attribute {name!r}")
    import_module("mmkernels.training.model")  # registers the reference model, so that its checkpoints load
    return getattr(import_module("mmkernels.hf"), name)

"""Fused kernels for multimodal LLMs."""

from mmkernels.ops.attention.op import prefix_attention
from mmkernels.ops.inject.op import inject_prefix
from mmkernels.ops.merge.op import window_merge, window_merge_packed
from mmkernels.ops.rope.op import apply_rope
from mmkernels.ops.routed.op import routed_linear, routed_qkv
from mmkernels.ops.routed.plan import RoutingPlan, route
from mmkernels.runtime.backends import backend, trace

"""What mmkernels needs of transformers that has no public name."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import output_capturing

ATTENTION_NAME = "_attn_implementation"  # the config's attribute
HUB_FUNCTIONS = "_kernel_funcs"  # where a module keeps its own copies of the functions that the kernels hub may replace
CHECKPOINTING = "gradient_checkpointing"  # a module's flag
_CHECKPOINTS_IN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)  # older releases do it around the forward


def checkpoint_of(layer: nn.Module) -> Callable[..., Tensor] | None:
    """The function by which the layer's class's forward would checkpoint this call. A replacement must do the same."""
    is_on = _CHECKPOINTS_IN_FORWARD and layer.training and getattr(layer, CHECKPOINTING, False)
    return vars(layer).get("_gradient_checkpointing_func") if is_on and torch.is_grad_enabled() else None


def attention_name(config: object) -> str | None:
    """The attention implementation that the user chose, or that transformers chose for them."""
    return getattr(config, ATTENTION_NAME, None)


def is_output_recorder(hook: object) -> bool:
    """Whether this is a hook by which transformers collects hidden states or attentions. Those change nothing."""
    return getattr(hook, "__module__", "") == output_capturing.__name__


def is_recording_outputs() -> bool:
    """Whether those hooks are collecting for a call that is running. If that can't be told, they may be."""
    collector = getattr(output_capturing, "_active_collector", None)
    return collector is None or bool(collector.get())


def with_new_weights(kind: type[PreTrainedModel], config: PreTrainedConfig, **options: object) -> PreTrainedModel:
    """What an Auto class's `from_config` does, for a concrete class."""
    return kind._from_config(config, **options)


def source_name(config: PreTrainedConfig) -> str:
    """The name or folder from which other libraries would load the model again."""
    return getattr(config, "_name_or_path", "")


def set_source_name(config: PreTrainedConfig, name: str) -> None:
    config._name_or_path = name


def parallel_plan(model: PreTrainedModel) -> dict[str, str]:
    """The tensor-parallel style of each pattern of module paths."""
    return getattr(model, "_tp_plan", None) or {}


def extend_parallel_plan(model: PreTrainedModel, styles: dict[str, str]) -> None:
    if styles:
        model._tp_plan = parallel_plan(model) | styles


def shard_like(layer: nn.Module, style: str, mesh: DeviceMesh) -> nn.Module:
    """Give a layer whose weights are already sharded the forward of that style."""
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    return ALL_PARALLEL_STYLES[style].install_forward(layer, mesh)

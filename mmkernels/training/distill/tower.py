"""Runs a frozen tower once an image, and replays its output from then on.

What is kept is the tower's output and not the image's tokens, so the model's own code still selects, merges, projects
and stitches. The same record therefore serves the teacher, and a student at any window.
"""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from mmkernels.hf.core.overrides import override
from mmkernels.hf.core.state import Call, current, family_in, run_in
from mmkernels.hf.families.varying import VaryingGrids

Record = dict[str, Any]  # "arguments" of get_image_features, and the "output" of the tower


@dataclass
class _TowerOutput(BaseModelOutputWithPooling):
    deepstack_features: list[Tensor | list[Tensor]] | None = None


@contextmanager
def _overridden(owner: nn.Module, name: str, function: Callable[..., Any], *extra: object) -> Iterator[None]:
    before = vars(owner).get(name)
    override(owner, name, function, *extra)
    try:
        yield
    finally:
        del vars(owner)[name]
        if before is not None:
            vars(owner)[name] = before


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def to_model(model: PreTrainedModel, value: Any) -> Any:
    """All tensors in `value` on the model's device, and the floating ones in its dtype."""
    dtype = model.get_input_embeddings().weight.dtype
    return _map_tensors(lambda item: item.to(model.device, dtype if item.is_floating_point() else None), value)


@torch.no_grad()
def record(model: PreTrainedModel, inputs: Mapping[str, Any]) -> Record:
    """Run the tower on the images in `inputs`, the processor's output for one sample."""
    base, family = model.base_model, family_in(model)
    names = inspect.signature(base.get_image_features).parameters
    arguments = {name: value for name, value in inputs.items() if name in names}
    outputs: list[dict[str, Any]] = []

    def run_tower(tower: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _TowerOutput:
        with ExitStack() as stack:
            for projector in _inner_projectors(model):
                stack.enter_context(_overridden(projector, "forward", _give_cells, family))
            outputs.append(_parts_read(model, stock(*args, **kwargs)))
        return _replayed(model, outputs[-1])

    with _overridden(family.tower(base), "forward", run_tower):
        base.get_image_features(**to_model(model, arguments), return_dict=True)
    if len(outputs) != 1:
        raise ValueError(f"{family.name} calls its tower {len(outputs)} times for one sample, but distilling needs 1")
    # Only the shape of the pixels is read again, and their mask is often all ones: a constant takes no room.
    for name, value in arguments.items():
        if name == family.inputs["image"] or ("mask" in name and value.all()):
            arguments[name] = value.new_ones(()).expand(value.shape)
    return {"arguments": arguments, "output": _map_tensors(Tensor.cpu, outputs[0])}


def _inner_projectors(model: PreTrainedModel) -> list[nn.Module]:
    return [model.base_model.get_submodule(path) for path in family_in(model).inner_projector_paths(model.base_model)]


def _give_cells(projector: nn.Module, stock: object, family: VaryingGrids, /, *args: Any) -> Tensor:
    return family.to_cells(projector, *args)


def _parts_read(model: PreTrainedModel, output: Mapping[str, Any]) -> dict[str, Any]:
    """Those that get_image_features goes on with."""
    if _inner_projectors(model):
        return {name: output[name] for name in ("pooler_output", "deepstack_features") if name in output}
    layers, states = getattr(model.config, "vision_feature_layer", None), output.get("hidden_states")
    if layers is None or states is None:
        return {"last_hidden_state": output["last_hidden_state"], "hidden_states": states}
    read = {layer % len(states) for layer in ([layers] if isinstance(layers, int) else layers)}
    return {
        "last_hidden_state": output["last_hidden_state"] if layers == -1 else None,
        "hidden_states": [state if layer in read else None for layer, state in enumerate(states)],
    }


def _replayed(model: PreTrainedModel, parts: Mapping[str, Any]) -> _TowerOutput:
    """A tower that holds the projectors was recorded without them, since they train."""
    output, family = _TowerOutput(), family_in(model)
    projectors = _inner_projectors(model)
    if projectors and isinstance(family, VaryingGrids) and not current.call.skips_projector:
        cells = [parts["pooler_output"], *parts.get("deepstack_features", ())]
        tokens = [family.project(projector, part) for projector, part in zip(projectors, cells, strict=True)]
        parts = {"pooler_output": tokens[0], "deepstack_features": tokens[1:]}
    for name, value in parts.items():
        setattr(output, name, value)
    return output


def shifted(model: PreTrainedModel, record: Record, rng: random.Random) -> Record:
    """The record with its patches rolled by up to half a merged token each way, so that other patches share a window.

    Views of any size are packed in a way of their family's own, and stay as they are.
    """
    family = family_in(model)
    if isinstance(family, VaryingGrids):
        return record
    grid = family.patch_grid()
    sides = zip(grid, family.grid(), family.merger.window, strict=True)
    reaches = [patches // tokens * window // 2 for patches, tokens, window in sides]
    offsets = [rng.randint(-reach, reach) for reach in reaches]

    def roll(states: Tensor) -> Tensor:  # [views, a CLS or the like and then the patches, width]
        leading, patches = states.tensor_split([-grid[0] * grid[1]], dim=1)
        return torch.cat((leading, patches.unflatten(1, grid).roll(offsets, (1, 2)).flatten(1, 2)), dim=1)

    return record | {"output": _map_tensors(roll, record["output"])}


def stand_in_inputs(model: PreTrainedModel, records: Sequence[Record]) -> dict[str, Tensor]:
    """What a forward under `replaying` takes for the images: their sizes, and a token of their pixels."""
    sizes = [name for name in records[0]["arguments"] if "pixel" not in name]
    inputs = {name: torch.cat([torch.as_tensor(each["arguments"][name]) for each in records]) for name in sizes}
    return inputs | {family_in(model).inputs["image"]: torch.zeros(len(records), 1)}


def encode(model: PreTrainedModel, record: Record) -> Any:
    """What get_image_features gives for the recorded images."""
    base, record = model.base_model, to_model(model, record)
    with _overridden(family_in(model).tower(base), "forward", _replay_tower, model, record["output"]):
        return run_in(Call(), base.get_image_features, **record["arguments"], return_dict=True)


@contextmanager
def replaying(model: PreTrainedModel, records: Sequence[Record]) -> Iterator[None]:
    """Within the block, the model takes its images from these records, if there are any, and not from its inputs."""
    if not records:
        yield
        return
    base, outputs = model.base_model, [encode(model, record) for record in records]
    joined = _TowerOutput()
    joined.pooler_output = _join([output.pooler_output for output in outputs])
    layers = zip(*[output.deepstack_features or () for output in outputs], strict=True)
    joined.deepstack_features = [_join(layer) for layer in layers]
    with _overridden(base, "get_image_features", lambda *args, **kwargs: joined):
        yield


def _replay_tower(
    tower: nn.Module, stock: object, model: PreTrainedModel, parts: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> _TowerOutput:
    return _replayed(model, parts)


def _join(samples: Sequence[Tensor | Sequence[Tensor]]) -> Tensor | list[Tensor]:
    """An encoder gives one tensor, or one for each image."""
    tensors = [sample for sample in samples if isinstance(sample, Tensor)]
    return torch.cat(tensors) if tensors else [image for sample in samples for image in sample]

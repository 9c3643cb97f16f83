"""`tune`: learns a model's shapes from one run, has them raced, and then races graph replay on the model itself."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from mmkernels.hf.core.parts import find_tower
from mmkernels.hf.core.state import state_of
from mmkernels.hf.patching import patch, unpatch
from mmkernels.ops import routes
from mmkernels.ops.races import products, shapes, tuner
from mmkernels.ops.races.tuner import Outcome, TuningReport
from mmkernels.runtime import cpu, tuning
from mmkernels.runtime.private_torch import tree_flatten

Inputs = Mapping[str, object]
_WARM_UP = 10  # forward passes, by which a graph is captured and every launch has its shortcut


def tune(
    model: nn.Module,
    inputs: Inputs | Tensor | Sequence[Inputs | Tensor],
    *,
    backward: bool = True,
    only: str = "",
    output: str | PathLike[str] | None = None,
    progress: bool = True,
) -> TuningReport:
    """Race our kernels' candidates, the vendor's kernels and graph replay at this model's shapes, on its device.

    On a CPU, the race is our matrix products against torch's. The winners are stored for this kind of card, or of CPU
    and its thread count, and these versions of torch and Triton. They serve every patched model from then on. The
    model, its gradients and the random state are left as they were. Call it under the autocast that you run the model
    in. In a process group all ranks must call it: rank 0 measures, and all store its winners.

    Args:
        model: patched or not. Patch it first if it is to have a method, since those change the shapes.
        inputs: the keywords of one forward pass or its only tensor, on the model's device; or a list of such inputs.
        backward: race the training step too.
        only: race only the keys that start so, such as "attention_forward".
        output: the table to add the winners to; by default the one that mmkernels reads first.
        progress: show progress on standard error.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}")
    forwards = [_forward(model, each) for each in (inputs if isinstance(inputs, (list, tuple)) else [inputs])]
    if not forwards:
        raise ValueError("inputs is an empty list; give the keywords of at least one forward pass")
    devices = sorted(
        {weight.device for weight in model.parameters()}, key=lambda each: (each.type != "cuda", str(each))
    )
    device = devices[0] if devices else torch.device("cpu")
    if (obstacle := tuner.obstacle(device)) is not None:
        if progress:
            print(f"mmkernels.tune: {obstacle}", file=sys.stderr)
        return TuningReport(notes=[obstacle])
    path = tuner.table_path(device) if output is None else Path(output)

    with _untouched(model, devices), _patched(model) as patched:
        if device.type == "cpu":
            races = tuner.select(products.learn_races(forwards, backward), only)
            report = _from_rank_zero(partial(products.run, races, path, progress), device, path)
        else:
            report = _tune_gpu(forwards, patched, device, path, backward, only, progress)
    if not report.outcomes:
        report.notes.append("there is nothing to tune: this input reaches no kernel that has candidates or a rival")
    return report


def _tune_gpu(
    forwards: Sequence[Callable[[], object]],
    patched: Sequence[PreTrainedModel],
    device: torch.device,
    path: Path,
    backward: bool,
    only: str,
    progress: bool,
) -> TuningReport:
    races = tuner.list_races(shapes.learn(forwards), device, backward)
    with_towers = [part for part in patched if find_tower(part) is not None]
    replays = bool(with_towers) and "replay".startswith(only[: len("replay")])
    chosen = [race for race in races if race.key.startswith(only)] if replays else tuner.select(races, only)
    report = _from_rank_zero(partial(tuner.run, chosen, device, path, progress), device, path)
    if replays:
        with tuning.trying(report.winners), _with_graphs(with_towers):  # on every rank, as a model may communicate
            outcomes = [each for forward in forwards for each in _race_replay(forward) if each.key.startswith(only)]
        report.outcomes += _from_rank_zero(partial(TuningReport, path, outcomes), device, path).outcomes
    return report


def _from_rank_zero(measure: Callable[[], TuningReport], device: torch.device, path: Path) -> TuningReport:
    """Every rank with rank 0's kind of card or CPU stores its winners, so that they all take the same kernels."""
    card = cpu.name() if device.type == "cpu" else tuning.card_name(device)
    is_grouped = dist.is_available() and dist.is_initialized()
    result: TuningReport | Exception | None = None
    if not is_grouped or dist.get_rank() == 0:
        try:
            result = measure()
        except Exception as error:  # the other ranks must not wait for ever
            result = error
    measured_on = card
    if is_grouped:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            dist.broadcast_object_list(message := [result, card], src=0)
        result, measured_on = message  # type: ignore[assignment]
    if isinstance(result, Exception):
        raise result
    assert result is not None
    if measured_on != card:
        return TuningReport(notes=[f"nothing is stored on this rank: it has a {card}, and rank 0 a {measured_on}"])
    if result.winners:
        tuning.store(path, result.winners, card)
    return replace(result, path=path)


def _forward(model: nn.Module, inputs: object) -> Callable[[], object]:
    if isinstance(inputs, Tensor):
        return partial(model, inputs)
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs must be a forward pass's keywords, a tensor or a list of such, got {type(inputs).__name__}"
        )
    return partial(model, **inputs)


@contextmanager
def _untouched(model: nn.Module, devices: Sequence[torch.device]) -> Iterator[None]:
    """Forward passes in here are not compiled, and change no statistics, no gradients and no random state."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        gpus = [device for device in devices if device.type == "cuda"]
        with torch.random.fork_rng(gpus), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _patchable(module: nn.Module) -> list[PreTrainedModel]:
    """The transformers models in `module` that are patched, and the outermost of those that have no patched part."""
    if isinstance(module, PreTrainedModel) and (state_of(module) or not any(map(state_of, module.modules()))):
        return [module]
    return list(dict.fromkeys(part for child in module.children() for part in _patchable(child)))


@contextmanager
def _patched(model: nn.Module) -> Iterator[list[PreTrainedModel]]:
    """What is not patched yet is, for the time being."""
    with ExitStack() as undo:
        for part in (parts := _patchable(model)):
            if state_of(part) is None:
                patch(part)
                undo.callback(unpatch, part)
        yield parts


@contextmanager
def _with_graphs(models: Sequence[PreTrainedModel]) -> Iterator[None]:
    with ExitStack() as undo:
        for model in models:
            before = (state := state_of(model)) is not None and state.speed.cuda_graphs
            patch(model, cuda_graphs=before or True)
            undo.callback(patch, model, cuda_graphs=before)  # which also frees the race's graphs
        yield


def _race_replay(forward: Callable[[], object]) -> list[Outcome]:
    """Times whole forward passes, since what the tower saves the host counts only where the GPU would have waited."""
    seconds, outputs, keys = [], [], set()
    for is_eager in (True, False):
        with tuning.trying({"replay": {"library": is_eager}}):
            with routes.listen() as questions:
                for _ in range(_WARM_UP):
                    leaves = tree_flatten(forward())[0]
            # Where the tower is not replayed whole, its layers are asked about too.
            keys |= {question.key for question in questions if question.route.startswith("replay")}
            outputs.append([leaf.clone() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()])
            seconds += tuner.referee.wall_seconds([forward], 3)
    eager, replayed = seconds
    summary = f"a forward pass takes {replayed * 1e3:.2f} ms with cuda_graphs=True, and {eager * 1e3:.2f} ms without"
    if not (agrees := tuner.referee.agrees(outputs[1], outputs[0])):
        summary = "replay is off, as its values differ from the eager call's"
    return [Outcome(key, {"library": not agrees or eager < tuner.NOISE * replayed}, summary) for key in sorted(keys)]

"""Compare a model, stock and patched, on this machine: speed, peak memory and logit error."""

import argparse
import copy
import json
import math
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import mmkernels
from mmkernels.cli import common, workload
from mmkernels.cli.measure import Provider, measure, spread
from mmkernels.runtime import native

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TIMES = {
    "first_token_seconds": "first token, ms",
    "forward_seconds": "forward pass, ms",
    "tokens_per_second": "tokens a second",
    "training_step_seconds": "training step, ms",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub name or a folder")
    workload.add_arguments(parser)
    parser.add_argument(
        "--max-new-tokens", type=common.positive, default=32, help="to generate, and to label in the training step"
    )
    parser.add_argument("--rounds", type=common.positive, help="default: 10 on a GPU, 3 on a CPU")
    parser.add_argument("--no-training", action="store_true", help="leave out the training step")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample to this file")
    common.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    if (target := arguments.json) and (target.is_dir() or not os.access(target.parent, os.W_OK)):
        raise ValueError(f"--json needs a file in a folder that exists and can be written, got {target}")
    progress = common.console(stderr=True).print
    speed, methods = workload.patch_options(arguments)
    progress(f"Loading {arguments.model}")
    stock, processor = workload.load(arguments)
    rows = {"stock": None, "patched": speed} | ({"with methods": speed | methods} if methods else {})
    providers, reports = [], {}
    for name, options in rows.items():
        model, own_processor = (stock, processor) if options is None else (common.twin(stock), copy.deepcopy(processor))
        if options is not None:
            linked = own_processor if hasattr(own_processor, "tokenizer") else None
            reports[name] = str(mmkernels.patch(model, linked, **options))
        inputs = workload.example_inputs(model, own_processor, arguments)
        training = workload.training_inputs(model, inputs, arguments.max_new_tokens)
        providers.append(Provider(name, model, inputs, training, arguments.max_new_tokens))

    rounds, notes = arguments.rounds or (3 if arguments.device.type == "cpu" else 10), []
    try:
        measure(providers, "inference", rounds, progress)
    except torch.OutOfMemoryError as error:
        raise ValueError(f"this input does not fit in memory; try a smaller --batch-size ({error})") from error
    results = _compare_outputs(providers)
    if not arguments.no_training:
        try:
            measure(providers, "training", rounds, progress)
        except torch.OutOfMemoryError:
            notes.append("The training step does not fit in this device's memory.")
    for provider, result in zip(providers, results, strict=True):
        result |= {"options": rows[provider.name], "report": reports.get(provider.name)}
        result |= {figure: spread(samples) for figure, samples in provider.samples.items()}
        result |= {f"{job}_peak_bytes": size for job, size in provider.peak_bytes.items()}

    setup = _setup(arguments, stock, rounds)
    _print(setup, results, notes)
    if target:
        target.write_text(json.dumps({**setup, "results": results, "notes": notes}, indent=1) + "\n")


def _compare_outputs(providers: list[Provider]) -> list[dict[str, Any]]:
    outputs, results = [], []
    for provider in providers:
        with mmkernels.trace() as ran:
            output = provider.output()
        outputs.append(provider.output() if provider.graph_bytes else output)  # no graph is replayed under a trace
        output, stock, ids = outputs[-1], outputs[0], provider.inputs.get("input_ids")
        error = float((output - stock).abs().max()) if output.shape == stock.shape else math.nan
        results.append(
            {
                "name": provider.name,
                "changes_maths": provider.name == "with methods",
                "prompt_tokens": None if ids is None else ids.shape[1],
                "logit_error": error if math.isfinite(error) else None,
                "kernels": {f"{op} ({where})": count for (op, where), count in ran.items()},
            }
        )
    return results


def _setup(arguments: argparse.Namespace, model: "PreTrainedModel", rounds: int) -> dict[str, Any]:
    import transformers

    device = arguments.device
    cpu = f"{platform.machine()} CPU, {native.instruction_set or 'no'} kernels, {torch.get_num_threads()} threads"
    return {
        "model": arguments.model,
        "random_weights": arguments.random_weights,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else cpu
        if device.type == "cpu"
        else str(device),
        "batch_size": arguments.batch_size,
        "new_tokens": arguments.max_new_tokens,
        "rounds": rounds,
        "versions": {module.__name__: str(module.__version__) for module in (mmkernels, torch, transformers)},
    }


def _timing(figure: str, result: dict[str, Any], stock: dict[str, Any]) -> str:
    if figure not in result:
        return ""
    is_time = figure.endswith("_seconds")
    median, low, high = (f"{result[figure][part] * (1000 if is_time else 1):,.1f}" for part in ("median", "min", "max"))
    if result is stock or figure not in stock:
        return f"{median} ({low} to {high})"
    ratio = result[figure]["median"] / stock[figure]["median"]
    return f"{median} ({low} to {high}), {1 / ratio if is_time else ratio:.2f}x"


def _print(setup: dict[str, Any], results: list[dict[str, Any]], notes: list[str]) -> None:
    stock = results[0]
    rows = [
        [label, *[_timing(figure, result, stock) for result in results]]
        for figure, label in _TIMES.items()
        if figure in stock
    ]
    for job in ("inference", "training"):
        if all((key := f"{job}_peak_bytes") in result for result in results):
            rows.append([f"peak memory in {job}, MB", *[f"{result[key] / 1e6:,.0f}" for result in results]])
    errors = [result["logit_error"] for result in results[1:]]
    label = "logit error" if "first_token_seconds" in stock else "output error"
    rows.append([label, "", *["not comparable" if error is None else f"{error:.1e}" for error in errors]])
    if stock["prompt_tokens"]:
        rows.append(["prompt tokens", *[str(result["prompt_tokens"]) for result in results]])

    for result in results[1:]:
        print(f"{result['name']}: {result['report']}")
    weights = ", random weights" * setup["random_weights"]
    print(f"\n{setup['model']}{weights}, {setup['dtype']}, batch of {setup['batch_size']}, on {setup['device']}")
    common.print_table(["", *[result["name"] for result in results]], rows)
    print(f"Each time is the median of {setup['rounds']} rounds, then the range, then the speed against stock.")
    if results[-1]["changes_maths"]:
        print("The last column is another model: its methods change the maths or add weights, and are untrained here.")
    for note in notes:
        print(note)

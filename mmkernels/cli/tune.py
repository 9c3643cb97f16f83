"""Race our kernels' candidates, the vendor's kernels and graph replay on this GPU or CPU, and store the winners."""

import argparse
from pathlib import Path

import mmkernels
from mmkernels.cli import common, workload
from mmkernels.ops.races import cases, products, tuner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a Hub name or a folder; default: the shapes of common models")
    parser.add_argument(
        "--only", default="", metavar="PREFIX", help="race only keys that start so, e.g. attention_forward"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: the table that mmkernels reads first")
    parser.add_argument("--no-training", action="store_true", help="leave out the backward pass")
    workload.add_arguments(parser)
    common.add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    if (obstacle := tuner.obstacle(arguments.device)) is not None:
        raise ValueError(obstacle)
    report = _tune_common_shapes(arguments) if arguments.model is None else _tune_model(arguments)
    print(report)
    return int(any(outcome.winner is None for outcome in report.outcomes))


def _tune_common_shapes(arguments: argparse.Namespace) -> tuner.TuningReport:
    workload.add_arguments(defaults := argparse.ArgumentParser())
    for name, default in vars(defaults.parse_args([])).items():
        if getattr(arguments, name) != default:
            raise ValueError(f"--{name.replace('_', '-')} needs a MODEL")
    device, backward = arguments.device, not arguments.no_training
    path = arguments.output or tuner.table_path(device)
    if device.type == "cpu":
        return products.run(tuner.select(products.common_races(backward), arguments.only), path)
    races = tuner.list_races(cases.COMMON, device, backward, general=True)
    return tuner.run(tuner.select(races, arguments.only), device, path)


def _tune_model(arguments: argparse.Namespace) -> tuner.TuningReport:
    from mmkernels.hf.tuning import tune

    speed, methods = workload.patch_options(arguments)
    common.console(stderr=True).print(f"Loading {arguments.model}")
    model, processor = workload.load(arguments)
    mmkernels.patch(model, processor if hasattr(processor, "tokenizer") else None, **speed, **methods)
    inputs = workload.example_inputs(model, processor, arguments)
    return tune(model, inputs, backward=not arguments.no_training, only=arguments.only, output=arguments.output)

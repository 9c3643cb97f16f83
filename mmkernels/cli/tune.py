"""Race tile sizes and the cuDNN and cuBLAS routes on this GPU, and store the winners."""

import argparse
from functools import partial
from pathlib import Path

import torch

from mmkernels.cli import common
from mmkernels.ops.races import races, run_race
from mmkernels.runtime import backends, gpu, tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", default="", metavar="PREFIX", help="race only keys that start so, e.g. attention_forward"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: the table that mmkernels reads first")
    common.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    device = arguments.device
    if device.type != "cuda" or not backends.has_kernels(device):
        raise ValueError("tuning needs a GPU with active kernels, and the CPU kernels need none; see `mmkernels info`")
    from triton.testing import do_bench

    chosen = [race for race in races(device) if race.key.startswith(arguments.only)]
    if not chosen:
        raise ValueError(
            f"no key starts with {arguments.only!r}; they are {', '.join(race.key for race in races(device))}"
        )
    path = arguments.output or tuning.paths(gpu.architecture(device))[0]
    with torch.cuda.device(device):
        for number, race in enumerate(chosen, 1):
            (milliseconds, winner), *_ = run_race(race, device, partial(do_bench, return_mode="median"))
            tuning.store(path, {race.key: winner}, torch.cuda.get_device_name(device))
            print(f"[{number}/{len(chosen)}] {race.key}: {milliseconds * 1000:.1f} us with {winner}", flush=True)
    print(f"Stored in {path}")

"""Say which back ends are active, and why."""

import argparse
from importlib import metadata

import torch

from mmkernels import __version__
from mmkernels.runtime import backends, cpu, gemm, gpu, native, tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def run(arguments: argparse.Namespace) -> None:
    packages = ("torch", "triton", "cuda-bindings", "transformers")
    print(f"mmkernels {__version__}; " + ", ".join(f"{package} {_version(package)}" for package in packages))
    if obstacle := backends.obstacle(torch.device("cpu")):
        print(f"CPU: reference, because {obstacle}")
    else:
        runnable = ", ".join(native.instruction_sets())
        threads = torch.get_num_threads()
        print(f"CPU: {native.instruction_set} kernels on {threads} threads ({cpu.name()} runs {runnable})")
        for dtype in backends.KERNEL_DTYPES:
            print(f"CPU linear layers in {dtype}: {gemm.describe(dtype)}")
    if not torch.cuda.is_available():
        print(f"GPU: none, because {backends.obstacle(torch.device('cuda')) or 'torch finds no CUDA device'}")
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        architecture = gpu.architecture(device)
        if obstacle := backends.obstacle(device):
            state = f"reference, because {obstacle}"
        else:
            table = next(path for path in tuning.paths(architecture, tuning.card_name(device)) if path.exists())
            state = f"Triton and CUDA kernels, tiles from {table}"
        print(f"GPU {index}, {torch.cuda.get_device_name(device)} (sm_{architecture}): {state}")

"""Where a result was measured, and where it is kept."""

import json
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from mmkernels.runtime import gemm, native

DEVICE = os.environ.get("MMKERNELS_BENCH_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
EMULATES_BF16 = DEVICE == "cpu" and torch.bfloat16 not in gemm.NATIVE_DTYPES
RESULTS = Path(__file__).with_name("results")


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name, family = (re.search(rf"{key}\s*: (.*)", info) for key in ("model name", "cpu family"))
    return f"{name[1]} (family {family[1]})" if name and family else platform.machine()


def kind() -> str:
    """The name of this kind of machine's results file."""
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{_cpu_name()} {native.instruction_set}"
    return "-".join(re.findall(r"[a-z0-9]+", name.lower()))


def describe() -> dict[str, Any]:
    head = subprocess.run("git rev-parse --short HEAD", shell=True, capture_output=True, text=True).stdout.strip()
    cpu = f"{_cpu_name()}, {native.instruction_set}, {torch.get_num_threads()} threads"
    return {
        "hardware": torch.cuda.get_device_name() if DEVICE == "cuda" else cpu,
        "device": DEVICE,
        "emulates_bf16": EMULATES_BF16,
        "products": gemm.describe(torch.float32) if DEVICE == "cpu" else "cuBLAS",
        "versions": {
            name: metadata.version(name) for name in ("torch", "transformers", *["triton"] * (DEVICE == "cuda"))
        },
        "commit": head or os.environ.get("MMKERNELS_COMMIT", ""),  # a GPU host may get the files without git's own
    }


def save(name: str, content: dict[str, Any]) -> None:
    path = RESULTS / f"{name}.json"
    path.write_text(json.dumps({"machine": describe(), **content}) + "\n")
    print(f"Wrote {path}; `python -m benchmarks.report` updates the docs")

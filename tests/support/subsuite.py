"""Runs part of the suite in a process of its own, and builds the CPU kernels in other ways for it."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_tests(*arguments, cwd=ROOT, **environment):
    """The exit code is 5, not 0, if nothing was selected."""
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)


def build_kernels(folder, name, flags, sources=ROOT / "csrc", compiler="c++"):
    folder.mkdir(exist_ok=True)
    whole = folder / f"{name}.cpp"
    whole.write_text("".join(f'#include "{path}"\n' for path in sorted((sources / "cpu").glob("*.cpp"))))
    common = [
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        "-ffp-contract=fast",
        "-w",
    ]
    subprocess.run([compiler, *common, *flags, whole, "-o", folder / f"libkernels_{name}.so"], check=True)
    return str(folder)

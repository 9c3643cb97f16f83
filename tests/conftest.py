import os
import random
from contextlib import nullcontext

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads starve the other test processes

import pytest
import torch

import mmkernels
from mmkernels.runtime import gemm, native, tuning
from tests import null_gpu
from tests.support.accuracy import BackEnd

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("MMKERNELS_VERIFY", "0")  # or the reference would stand in for a wrong kernel
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# A folder of kernel libraries built another way (sanitized, emulated, with a planted bug), and which of them to test.
OTHER_BUILD = os.environ.get("MMKERNELS_TEST_BUILD")
collect_ignore = [] if null_gpu.IS_ACTIVE else ["null_gpu"]


def back_ends():
    if INTERPRETED:
        return ["simulated"]
    if OTHER_BUILD:
        return [f"cpu/{name[11:-3]}" for name in sorted(os.listdir(OTHER_BUILD)) if name.startswith("libkernels_")]
    cpu = [f"cpu/{name}" for name in native.instruction_sets()]
    return ["reference", *cpu, pytest.param("cuda", marks=pytest.mark.cuda)]


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cpu_products(request, monkeypatch):
    """CPU products take the kernel on any machine, whatever was tuned there, unless a test is about that choice."""
    if not getattr(request.module, "CHOOSES_PRODUCTS", False):
        monkeypatch.setattr(gemm, "is_shipped_machine", lambda: True)
        monkeypatch.setattr(tuning, "cpu_routes", list)
    monkeypatch.setattr(gemm, "_by_threads", {})


@pytest.fixture(params=range(6 if INTERPRETED else 20))
def draw(request):
    """Makes a property test: it runs once for each of several seeds, and draws its sizes from this generator."""
    torch.manual_seed(request.param)
    return random.Random(request.param)


@pytest.fixture(params=back_ends())
def back_end(request, monkeypatch):
    """Runs a test on each implementation. Deterministic mode also fills fresh buffers with NaN."""
    name, default = request.param, native.instruction_set
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if name == "simulated":
        from tests.support import simulator

        simulator.install(monkeypatch)
    elif name.startswith("cpu/"):
        native.load(name[4:], native.FOLDER / (OTHER_BUILD or ""))
    torch.use_deterministic_algorithms(True, warn_only=True)
    with mmkernels.backend("reference") if name == "reference" else nullcontext():  # which keeps backward on one thread
        yield BackEnd("gpu" if name in ("cuda", "simulated") else name, "cuda" if name == "cuda" else "cpu")
    torch.use_deterministic_algorithms(False)
    native.load(default)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param

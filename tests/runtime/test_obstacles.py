"""Why no kernel can run on a device. Old cards and a missing compiler are tested on the null GPU."""

import pytest
import torch

from mmkernels.runtime import backends, native

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _unasked(monkeypatch):
    monkeypatch.setattr(backends, "_gpu_obstacles", {})


def test_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in backends.obstacle(CUDA)
    assert not backends.has_kernels(CUDA)


def test_no_triton(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(backends, "find_spec", lambda module: None)
    assert backends.obstacle(CUDA) == "triton is not installed"


def test_other_devices(monkeypatch):
    assert backends.obstacle(torch.device("cpu")) is None
    assert "mps" in backends.obstacle(torch.device("mps"))
    monkeypatch.setattr(native, "instruction_set", None)
    assert "extension did not load" in backends.obstacle(torch.device("cpu"))

"""The first-use check with the real launchers. Kernels that do nothing must fail it."""

import subprocess
import sys
from itertools import product
from os import environ

import pytest
import torch

import mmkernels
from mmkernels.runtime import verify
from mmkernels.runtime.gpu_calls import KernelRefused
from mmkernels.runtime.launches import Watch, first_tensor, listed
from tests import null_gpu
from tests.runtime.test_first_use import start_afresh
from tests.support.accuracy import LAYOUTS, relayout
from tests.support.calls import CALLS, CPU_ONLY, differentiate, make_inputs
from tests.support.real_calls import REAL_CALLS

pytestmark = pytest.mark.filterwarnings("error::mmkernels.runtime.gpu_calls.KernelRefused")


@pytest.fixture(autouse=True)
def _checked(monkeypatch, tmp_path):
    monkeypatch.setenv("MMKERNELS_VERIFY", "1")
    monkeypatch.setenv("MMKERNELS_TABLES", str(tmp_path))
    start_afresh()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=dtype.is_floating_point)


def test_an_idle_kernel_is_refused_and_never_sees_the_users_tensors():
    x, weight = empty(33, 24), empty(24)
    before = torch.cuda.memory_allocated()
    with pytest.warns(KernelRefused, match="wrong values") as caught, null_gpu.count() as counts:
        for _ in range(12):
            mmkernels.rms_norm(x, weight)
    assert len(caught) == 1
    assert [launch.first_word == x.data_ptr() for launch in counts.kernels] == [False]
    assert torch.cuda.memory_allocated() == before


def test_capture_takes_the_reference_until_there_is_a_verdict(monkeypatch, tmp_path):
    x = empty(33, 24)

    def capture():
        with null_gpu.count() as counts, torch.cuda.graph(torch.cuda.CUDAGraph()):
            mmkernels.bias_activation(x, None, "gelu")
        assert counts.illegal_in_capture == 0
        return counts.names

    assert capture() == []
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(verify, "_problems", lambda *_: [])
    mmkernels.bias_activation(x, None, "gelu")
    start_afresh()
    assert capture() == ["activate"]


@pytest.fixture
def samples(monkeypatch):
    """Asserts that each check's sample takes the call's variants, and lists its first tensor. Nothing is built."""
    found = []

    def judge(subject, args, variants):
        trial = verify._each(verify._on_device, args, verify._sample_for(subject, args, variants))
        taken = subject.variants(trial, listed(subject.allocate(*trial)))
        assert [each.description for each in taken] == [each.description for each in variants]
        found.append(first_tensor(trial))
        return verify.Verdict(None)

    monkeypatch.setattr(Watch, "admits", lambda *_: False)
    monkeypatch.setattr(verify, "judge", judge)
    return found


@pytest.mark.parametrize("case", REAL_CALLS)
def test_a_small_sample_takes_the_variants_of_a_real_call(case, samples):
    differentiate(*REAL_CALLS[case]())
    assert 0 < max(sample.shape[-2] for sample in samples) < 4096  # tokens


@pytest.mark.parametrize("name", [name for name in CALLS if name not in (*CPU_ONLY, "dense_linear")])
def test_a_sample_takes_the_variants_of_any_layout(name, samples):
    for length, layout in product((12, 64, 65, 600), LAYOUTS):
        start_afresh()
        inputs = make_inputs(name, "cuda", length, torch.bfloat16)
        differentiate(CALLS[name][0], [relayout(x.detach(), layout).requires_grad_(x.requires_grad) for x in inputs])
    assert samples


@pytest.mark.parametrize(
    ("setting", "reason"), [({"NULL_SM": "75"}, "sm_80 or later"), ({"CC": "absent"}, "C compiler")]
)
def test_where_no_kernel_can_run_the_reference_does(setting, reason):
    code = """import torch, mmkernels, mmkernels.cli
with mmkernels.trace() as ran:
    mmkernels.rms_norm(torch.empty(2, 8, device="cuda"), torch.empty(8, device="cuda"))
print(ran, mmkernels.cli.main(["info"]))"""
    result = subprocess.run([sys.executable, "-c", code], env=environ | setting, capture_output=True, text=True)
    assert "('rms_norm', 'reference'): 1" in result.stdout, result.stderr
    assert reason in result.stdout
    assert not result.stderr

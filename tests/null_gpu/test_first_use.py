"""The first-use check with the real launchers. Kernels that do nothing must fail it."""

import subprocess
import sys
from os import environ

import pytest
import torch

import mmkernels
from mmkernels.runtime import verify
from mmkernels.runtime.gpu_calls import KernelRefused
from mmkernels.runtime.launches import Watch, first_tensor, listed
from tests import null_gpu
from tests.runtime.test_first_use import start_afresh
from tests.support.calls import differentiate
from tests.support.real_calls import REAL_CALLS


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


@pytest.mark.parametrize("case", REAL_CALLS)
def test_a_small_sample_takes_the_variants_of_a_real_call(case, monkeypatch):
    judged = []

    def judge(subject, args, variants):
        trial = verify._each(verify._on_device, args, verify._sample_for(subject, args, variants))
        assert subject.variants(trial, listed(subject.allocate(*trial))) == variants
        judged.append(first_tensor(trial).shape[-2])  # its tokens, or for a plan its batch size
        monkeypatch.setattr(Watch, "admits", lambda *_: False)  # nothing needs building
        return verify.Verdict(None)

    monkeypatch.setattr(verify, "judge", judge)
    differentiate(*REAL_CALLS[case]())
    assert 0 < max(judged) < 4096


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

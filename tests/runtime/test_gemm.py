"""Which CPU products take our kernel: only those for which that was measured."""

import json
import platform

import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.cli import main
from mmkernels.ops.dense.op import linear
from mmkernels.ops.races import products
from mmkernels.runtime import cpu, gemm, native, tuning

CHOOSES_PRODUCTS = True
needs_simd = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has a shipped measurement")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Nothing is tuned yet. Gives a function that makes this another machine, at first one that nobody measured."""
    threads = torch.get_num_threads()

    def become(threads, is_amd=False, family="6"):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": is_amd, "cpu_name": "Some CPU"})
        monkeypatch.setattr(cpu, "_field", {"cpu family": family}.get)
        torch.set_num_threads(threads)
        tuning.reload()

    monkeypatch.setenv("MMKERNELS_TABLES", str(tmp_path))
    monkeypatch.setattr(cpu, "cache_bytes", lambda: 2**18)
    monkeypatch.setattr(products, "_COMMON_WEIGHTS", ((256, 256), (512, 256)))
    become(1)
    yield become
    torch.set_num_threads(threads)
    tuning.reload()


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, *args: (calls.append(name), call(name, *args))[1])
    return calls


@pytest.fixture
def clock(monkeypatch, kernel_calls):
    """Sets the kernel's seconds by the number of rows. torch's always takes one."""

    def set_to(ours):
        def seconds(x, weights):
            kernel_calls.clear()
            linear(x, next(weights))
            return ours(len(x)) if "project" in kernel_calls else 1.0

        monkeypatch.setattr(products, "seconds_per_call", seconds)

    return set_to


def ran_on_kernel(calls, rows, dtype=torch.float32):
    calls.clear()
    linear(torch.ones(rows, 256, dtype=dtype), torch.ones(256, 256, dtype=dtype))
    return "project" in calls


def language_model():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 256}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=1))


@pytest.mark.parametrize(
    ("threads", "is_amd", "family", "is_measured"),
    [
        pytest.param(2, True, "25", True, marks=needs_simd),
        pytest.param(1, True, "26", True, marks=needs_simd),
        (3, True, "25", False),
        (2, True, "23", False),
        (2, False, "6", False),
    ],
)
def test_only_a_measured_machine_takes_the_kernel(machine, kernel_calls, dtype, threads, is_amd, family, is_measured):
    machine(threads, is_amd, family)
    assert [ran_on_kernel(kernel_calls, rows, dtype) for rows in (1, 4, 40)] == [is_measured] * 3
    assert gemm.serves_few_rows(dtype) == gemm.kernels_lead() == is_measured
    assert ("nothing was measured" in gemm.describe(dtype)) != is_measured


def test_tuning_a_model_holds_for_its_cpu_threads_and_dtype(machine, clock, kernel_calls):
    clock(lambda rows: 0.5)
    model = language_model()
    assert "nothing was measured" in str(mmkernels.patch(model))
    state = torch.get_rng_state()
    report = mmkernels.tune(model, {"input_ids": torch.ones(1, 40, dtype=torch.long)}, progress=False)
    assert torch.equal(torch.get_rng_state(), state)
    assert report.winners["cpu_linear/float32/threads1/rows64/weights65536"] == {"library": False}
    assert "cpu_linear_grad/float32/threads1/rows64/weights131072" in report.winners
    assert json.loads(report.path.read_text()) == {"format": 1, "measured_on": cpu.name(), "entries": report.winners}
    assert str(report.path) in str(mmkernels.patch(model))

    assert [ran_on_kernel(kernel_calls, rows) for rows in (1, 10, 50, 100)] == [True, False, True, False]
    assert gemm.kernels_lead()
    assert [gemm.serves_few_rows(dtype) for dtype in (torch.float32, torch.bfloat16)] == [True, False]
    for other in ({"threads": 2}, {"threads": 1, "family": "7"}):
        machine(**other)
        assert not ran_on_kernel(kernel_calls, 50)
        assert not gemm.serves_few_rows(torch.float32)


@pytest.mark.parametrize("is_shipped", [False, pytest.param(True, marks=needs_simd)])
def test_the_default_gives_way_only_to_a_clear_winner(machine, clock, kernel_calls, is_shipped, capsys):
    machine(1, is_shipped, "25")
    clock(lambda rows: {1: 0.5, 4: 0.98, 16: 1.02}.get(rows, 2.0))
    assert main(["tune", "--device", "cpu", "--only", "cpu_linear/float32"]) == 0
    assert [ran_on_kernel(kernel_calls, rows) for rows in (1, 3, 9, 2000)] == [True, is_shipped, is_shipped, False]
    capsys.readouterr()
    assert main(["info"]) == 0
    assert f"float32: mmkernels' kernel in {1 + 2 * is_shipped} and torch's GEMM in" in capsys.readouterr().out


def test_a_kernel_with_other_values_never_wins(clock, monkeypatch):
    clock(lambda rows: 0.1)
    monkeypatch.setattr(native, "call", lambda name, *args: args[-1][0].zero_())
    (outcome,) = products.run(products.common_races(False)[:1], tuning.cpu_path(), progress=False).outcomes
    assert outcome.winner == {"library": True}
    assert "values differ" in outcome.summary


def test_one_row_is_timed_on_weights_that_overflow_the_cache(monkeypatch):
    read = {}
    monkeypatch.setattr(products, "linear", lambda x, weight: linear(x, read.setdefault(weight.data_ptr(), weight)))
    monkeypatch.setattr(products, "_ROUND_SECONDS", 0.002)
    monkeypatch.setattr(products, "_COMMON_WEIGHTS", ((256, 256),))
    (outcome,) = products.run(products.common_races(False)[:1], tuning.cpu_path(), progress=False).outcomes
    assert outcome.key == "cpu_linear/bfloat16/threads1/rows1"
    assert sum(weight.nbytes for weight in read.values()) >= 4 * cpu.cache_bytes()


def test_a_broken_table_is_named():
    tuning.cpu_path().write_text("{")
    with pytest.raises(ValueError, match=r"Some-CPU.*delete it"):
        gemm.kernels_lead()

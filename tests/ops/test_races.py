"""The parts of the tuner that need no GPU: its rivals' values, its judgement and its choice of races."""

from pathlib import Path

import pytest
import torch

import mmkernels
from mmkernels.ops.races import cases, tuner
from mmkernels.ops.races.referee import Referee
from mmkernels.ops.races.trials import Times
from mmkernels.ops.routed.arguments import Projection
from mmkernels.ops.routed.runs import project_runs, runs_of
from mmkernels.runtime import gpu, tuning
from mmkernels.runtime.accuracy import compare
from tests.support import oracles


@pytest.mark.parametrize(
    "case",
    [
        cases.Attention((2, 2, 70, 32)),
        cases.Attention((2, 2, 70, 32), masked=True),
        cases.Attention((1, 2, 100, 32), sequences=1),
        cases.Dense((2, 30, 64), (64, 32, 32), torch.float32),
        cases.Routed((2, 30, 64), (64, 32, 32), (0, 20, 15, 25), head_dim=32, has_bias=True),
        cases.Routed((1, 30, 64), (48,), (30, 0), torch.float16),
    ],
    ids=str,
)
def test_a_cases_two_calls_agree(case, device):
    inputs, *calls = case.build(torch.device(device))
    for tensor in inputs:
        tensor.requires_grad_()
    results = [call() for call in calls]
    cotangents = [torch.randn_like(out) for out in results[0]]
    ours, vendor = ([*outputs, *torch.autograd.grad(outputs, inputs, cotangents)] for outputs in results)
    assert Referee().agrees(ours, vendor)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.index_fill(0, torch.tensor(7), 0),
        lambda x: x.index_put((torch.tensor(7), torch.tensor(3)), x.new_tensor(torch.nan)),
        lambda x: x * 1.025,
    ],
    ids=["one row", "one NaN", "all by a little"],
)
def test_the_referee_notices(fault):
    exact = torch.randn(5000, 64)
    rounded = exact.bfloat16()
    assert Referee().agrees([(exact * 1.002).bfloat16()], [rounded])
    assert not Referee().agrees([fault(rounded)], [rounded])


@pytest.mark.parametrize("pattern", ["ttvvvtvv", "vvvttttt", "tttttttt", "vvvvvvvv"])
def test_cublas_on_runs(pattern, device):
    mask = torch.tensor([letter == "v" for letter in pattern], device=device).view(2, 4)
    inputs = [torch.randn(shape, device=device) for shape in ((2, 4, 16), (24, 16), (24, 16), (24,))]

    def by_runs(x, text, visual, bias):
        return project_runs(x, runs_of(mask), Projection(text, visual, None, bias))

    def oracle(x, text, visual, bias):
        return oracles.routed_linear(x, mask, text, visual, None, bias)

    assert not compare(by_runs, oracle, inputs)[1]
    with torch.no_grad():
        torch.testing.assert_close(by_runs(*inputs), oracle(*inputs))


@pytest.mark.parametrize(("wall", "on_gpu", "wins"), [(0.94, 1.0, True), (0.96, 0.5, False), (0.5, 1.1, False)])
def test_a_route_must_win_by_a_twentieth_and_not_lose_on_the_gpu(wall, on_gpu, wins):
    assert tuner._beats(Times(wall, on_gpu), Times(1.0, 1.0)) == wins


def test_only_takes_every_key_of_format_1(monkeypatch):
    monkeypatch.setattr(gpu, "multiprocessors", lambda device: 132)
    races = tuner.list_races(cases.COMMON, torch.device("meta"), backward=True, general=True)
    assert all(tuner.select(races, key) for key in tuning.read(Path(__file__).with_name("format_1_sm_90.json")).entries)
    assert all(tuning.stored(90, race.key) for race in races if not race.is_route)


def test_on_a_device_without_kernels_there_is_nothing_to_tune(tmp_path, capsys):
    layer = mmkernels.nn.RoutedLinear(8, 8, device="meta")
    report = mmkernels.tune(layer, torch.ones(1, 2, 8, device="meta"), output=tmp_path / "table.json")
    assert str(report).startswith("there is nothing to tune on meta")
    assert str(report) in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("inputs", "error"), [("a prompt", TypeError), ([], ValueError)])
def test_bad_inputs(inputs, error):
    with pytest.raises(error, match="inputs"):
        mmkernels.tune(mmkernels.nn.RoutedLinear(8, 8), inputs)

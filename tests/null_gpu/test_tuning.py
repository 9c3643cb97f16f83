"""The tuner from end to end, with real child processes and compiles, a few candidates and a stand-in clock."""

import json
import os
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
import transformers

import mmkernels
from mmkernels.cli import main
from mmkernels.ops import routes
from mmkernels.ops.races import candidates, cases, shapes, trials, tuner, worker
from mmkernels.runtime import gpu, tuning
from tests import null_gpu
from tests.support.referee import CRASHES, FASTEST, WRONG, StandIn

GPU = torch.device("cuda", 0)
TILES = {"BLOCK_OWN": 64, "BLOCK_SWEPT": 64, "num_warps": 4}
FORWARD = "attention_forward/half/d64/short/32/peeled/plain/tokens128"
CONFIG = transformers.CLIPVisionConfig(
    hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=4
)


@pytest.fixture(autouse=True)
def tables(monkeypatch, tmp_path):
    monkeypatch.setenv("MMKERNELS_TABLES", str(tmp_path / "tables"))
    monkeypatch.setattr(tuner, "referee", StandIn())
    monkeypatch.setattr(tuner, "_MAX_WORKERS", 1)
    offer(monkeypatch, FASTEST)
    tuning.reload()
    yield tmp_path / "tables"
    tuning.reload()


def offer(monkeypatch, *stages):
    configs = [TILES | {"num_stages": count} for count in stages]
    monkeypatch.setattr(candidates, "for_key", lambda key, _: configs if key.startswith("attention_forward") else [])


def tower():
    return transformers.CLIPVisionModel(CONFIG).to(GPU, torch.bfloat16)


def pixels(views=2):
    return torch.empty(views, 3, 32, 32, device=GPU, dtype=torch.bfloat16)


def launched(model, views=2):
    with null_gpu.count() as counts, torch.no_grad():
        model(pixels(views))
    return counts


def test_tune_races_a_models_shapes_and_its_winners_then_run(monkeypatch, tables, capsys):
    offer(monkeypatch, CRASHES, WRONG, FASTEST)
    model = tower().train()
    [*model.modules()][-1].eval()

    def state():
        modules = [(module.training, sorted(vars(module))) for module in model.modules()]
        return modules, torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()

    before = state()
    report = mmkernels.tune(model, {"pixel_values": pixels()}, backward=False)
    assert state() == before
    assert all(weight.grad is None for weight in model.parameters())
    assert "Compiling and checking" in capsys.readouterr().err

    (path,) = tables.iterdir()
    assert path == report.path
    assert all(part in path.name for part in ("H100", f"torch-{torch.__version__}", "triton-3."))
    assert json.loads(path.read_text())["entries"] == report.winners
    routes_raced = {key.split("/")[0]: entry["library"] for key, entry in report.winners.items() if "library" in entry}
    assert routes_raced == {"attention_inference": False, "dense_qkv": False, "replay": False}
    assert report.winners[FORWARD] == TILES | {"num_stages": FASTEST}
    crashed, wrong = (reason for _, reason in report.outcomes[0].dropped)
    assert crashed == "its process died: an illegal memory access was encountered"
    assert "values differ" in wrong

    mmkernels.patch(model.eval())
    assert launched(model).names.count("attention_forward") == 2
    assert "attention_forward" not in launched(model, views=16).names  # which was not measured


def test_a_child_outlives_an_error_and_is_ended_when_it_hangs(monkeypatch):
    child = worker.Worker(GPU)
    try:
        first = child.call(os.getpid)
        assert child.call(int, "x").reason.startswith("ValueError: invalid literal")
        assert child.call(os.getpid) == first != os.getpid()
        monkeypatch.setattr(worker, "PATIENCE", 0.1)
        assert child.call(time.sleep, 600) == worker.Failure("it took over 0.1 s", is_fatal=True)
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
    finally:
        child.close()


def experts(device=GPU):
    layer = mmkernels.nn.RoutedQKV(128, 2, 1, device=device, dtype=torch.bfloat16)
    order = torch.tensor([[*range(8), *range(32, 40), *range(8, 32)]], dtype=torch.int32)
    plan = mmkernels.RoutingPlan(order, torch.tensor([16], dtype=torch.int32))
    return layer, torch.empty(1, 40, 128, device=device, dtype=torch.bfloat16), plan.to(device)


def test_shapes_are_learned_from_ops_and_under_autocast(monkeypatch):
    monkeypatch.setattr(gpu, "launch", lambda *_, **__: None)
    monkeypatch.setattr(shapes, "runs_of", lambda mask: (8, 24, 8))  # no kernel has computed the mask
    model, (layer, x, plan) = tower().float(), experts()
    mmkernels.patch(model)
    q, bounds = x.view(1, 2, 40, 64), torch.tensor([0, 10, 40], device=GPU, dtype=torch.int32)
    packed = partial(mmkernels.prefix_attention, q, q, q, cu_seqlens=bounds)
    with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
        found = shapes.learn([partial(model, pixels().float()), partial(layer, x, plan), packed])
    assert set(found) == {
        cases.Attention((2, 2, 65, 32)),
        cases.Dense((2, 65, 64), (64, 64, 64)),
        cases.Routed((1, 40, 128), (128, 64, 64), (8, 24, 8), head_dim=64, has_rope=False),
        cases.Attention((1, 2, 40, 64), sequences=2),
    }


@pytest.mark.parametrize("case", cases.COMMON, ids=str)
def test_each_race_has_the_key_that_its_kernel_looks_up(case, monkeypatch):
    asked, lookup = set(), tuning.lookup
    monkeypatch.setattr(gpu, "launch", lambda *_, **__: None)
    monkeypatch.setattr(tuning, "lookup", lambda *args: asked.add(args[1]) or lookup(*args))
    for race in (race for race in case.races(GPU) if not race.is_route):
        asked.clear()
        with tuning.trying({}):
            trials._calls(race)[0]()
        assert race.key in asked


@pytest.mark.slow
def test_cublas_on_runs_takes_over_where_it_won(monkeypatch):
    monkeypatch.setattr(tuner, "referee", StandIn(ours=1.2))
    for module in (shapes, mmkernels.ops.routed.runs):
        monkeypatch.setattr(module, "runs_of", lambda mask, read=module.runs_of: read(mask) and (8, 24, 8))
    layer, x, plan = experts()
    report = mmkernels.tune(layer, {"x": x, "plan": plan}, progress=False)
    assert [outcome.key.split("/")[0] for outcome in report.outcomes if outcome.winner] == [
        *("routed_forward", "routed_input_grad", "routed_weight_grad", "routed_runs", "routed_runs_training")
    ]
    with null_gpu.count() as counts, torch.no_grad():
        for _ in range(4):
            layer(x, plan)
    assert (counts.names, counts.products, counts.synchronisations) == ([], 4 * 9, 1)


@pytest.mark.slow
def test_the_command_on_a_model_keeps_what_does_not_win(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(tuner, "referee", StandIn(ours=0.96, replay=1.1))
    monkeypatch.setattr(tuner, "_MAX_WORKERS", 2)
    transformers.CLIPVisionModel(CONFIG).save_pretrained(tmp_path / "clip")
    assert main(["tune", str(tmp_path / "clip"), "--random-weights", "--batch-size", "2"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("attention_grad_kv", "attention_training", "replay", "Stored in"))
    model = tower().eval()
    mmkernels.patch(model, cuda_graphs=True)
    for counts in [launched(model) for _ in range(3)]:
        assert "attention_forward" not in counts.names
        assert counts.captures == 0


@pytest.mark.slow
def test_the_command_without_a_model_takes_only_and_output(tmp_path, tables):
    output = tmp_path / "sm_90.json"
    assert main(["tune", "--only", "attention_forward/half/d64/short", "--output", str(output)]) == 0
    assert tuning.read(output).entries == {
        f"attention_forward/half/d64/short/64/peeled/plain/tokens{tokens}": TILES | {"num_stages": 1}
        for tokens in (256, 1024)
    }
    assert not tables.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "atention"], "no key starts with 'atention'; they are attention_forward/"),
        (["--batch-size", "4"], "--batch-size needs a MODEL"),
        (["--output", __file__], "can't be used"),
    ],
)
def test_the_command_refuses_at_once(arguments, message, capsys):
    assert main(["tune", *arguments]) == 2
    assert message in capsys.readouterr().err


def run_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    tuner.referee, tuner._MAX_WORKERS = StandIn(ours=0.5 + rank), 1  # on its own, rank 1 would keep SDPA
    mmkernels.tune(tower(), pixels(), backward=False, only="attention_inference", progress=False)
    assert routes.attention_wins(torch.empty(2, 2, 65, 32, device=GPU, dtype=torch.bfloat16), False, False)


@pytest.mark.slow
def test_all_ranks_get_rank_zeros_table(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", f"from tests.null_gpu.test_tuning import run_rank; run_rank({rank}, '{tmp_path}')"],
            env=os.environ | {"MMKERNELS_TABLES": str(tmp_path / str(rank)), "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    first, second = (next((tmp_path / str(rank)).iterdir()).read_text() for rank in range(2))
    assert first == second

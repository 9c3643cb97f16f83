"""Which route the tables give. Meta tensors stand in for those of an sm_90 card."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import mmkernels
from mmkernels.ops import routes
from mmkernels.runtime import backends, gpu, tuning

OURS, VENDOR = {"library": False}, {"library": True}
WIDTHS = (1024, 1024, 1024)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="meta", dtype=dtype)


@pytest.fixture(autouse=True)
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("MMKERNELS_TABLES", str(tmp_path))
    monkeypatch.setattr(gpu, "architecture", lambda device: 90)
    monkeypatch.setattr(backends, "has_kernels", lambda device: True)
    monkeypatch.setattr(tuning, "card_name", lambda device: "NVIDIA H100")
    tuning.reload()
    yield
    tuning.reload()


def measure(ask, entry, card="NVIDIA H100"):
    with routes.listen() as questions:
        ask()
    tuning.store(tuning.paths(90, card)[0], {questions[0].key: entry}, card)


def test_without_a_measurement_the_defaults_hold():
    for _ in range(2):
        assert not routes.attention_wins(meta(1, 16, 577, 64), False, False)
        assert not routes.dense_qkv_wins(meta(1, 577, 1024), WIDTHS, True)
        assert routes.runs_for_cublas(meta(1, 577, 1024), WIDTHS, False) == 0
        assert routes.replay_wins("CLIPVisionModel", meta(1, 3, 336, 336))


def test_a_measurement_holds_for_about_its_shape_only():
    measure(lambda: routes.attention_wins(meta(4, 16, 577, 64), False, False), OURS)
    assert routes.attention_wins(meta(3, 16, 581, 64), False, False)
    for shape in [(16, 16, 577, 64), (4, 16, 600, 64), (4, 16, 257, 64), (4, 16, 577, 72)]:
        assert not routes.attention_wins(meta(*shape), False, False)
    assert not routes.attention_wins(meta(4, 16, 577, 64), True, False)
    assert not routes.attention_wins(meta(4, 16, 577, 64), False, True)
    assert not routes.attention_wins(meta(4, 16, 577, 64, dtype=torch.float32), False, False)
    with mmkernels.backend("reference"):
        assert not routes.attention_wins(meta(4, 16, 577, 64), False, False)


def test_replay_stops_where_it_lost():
    measure(lambda: routes.replay_wins("CLIPVisionModel", meta(16, 3, 336, 336)), VENDOR)
    assert not routes.replay_wins("CLIPVisionModel", meta(16, 3, 336, 336))
    assert routes.replay_wins("CLIPVisionModel", meta(1, 3, 336, 336))
    assert routes.replay_wins("SiglipVisionModel", meta(16, 3, 336, 336))


def test_autocast_asks_for_the_type_that_it_computes_in(monkeypatch):
    measure(lambda: routes.dense_qkv_wins(meta(1, 577, 1024), WIDTHS, False), OURS)
    x = meta(1, 577, 1024, dtype=torch.float32)
    assert not routes.dense_qkv_wins(x, WIDTHS, False)
    monkeypatch.setattr(routes, "autocast_dtype", lambda x: torch.bfloat16)  # meta tensors have no autocast
    assert routes.dense_qkv_wins(x, WIDTHS, False)


def test_other_cards_versions_and_unmeasured_tables_do_not_count(monkeypatch):
    def ask():
        return routes.attention_wins(meta(4, 16, 577, 64), False, False)

    measure(ask, OURS, card="NVIDIA H20")
    with monkeypatch.context() as older:
        older.setattr(torch, "__version__", "2.10.0")
        measure(ask, OURS)
    unmeasured = {"format": 1, "measured_on": None, "entries": {"attention_inference": OURS}}
    tuning.paths(90)[0].write_text(json.dumps(unmeasured))
    tuning.reload()
    assert not ask()


def test_a_trial_ends_and_each_change_is_a_new_generation():
    generations = [tuning.generation]
    with tuning.trying({"attention_inference": OURS}):
        generations.append(tuning.generation)
        assert routes.attention_wins(meta(1, 16, 577, 64), False, False)
    assert not routes.attention_wins(meta(1, 16, 577, 64), False, False)
    assert generations[0] < generations[1] < tuning.generation


def test_every_key_of_a_format_1_table_is_used():
    shutil.copy(Path(__file__).with_name("format_1_sm_90.json"), tuning.paths(90)[0])
    for key, config in tuning.read(tuning.paths(90)[0]).entries.items():
        assert tuning.lookup(90, f"{key}/finer", "NVIDIA H100") == config
    assert [routes.attention_wins(meta(2, 16, 577, size), False, False) for size in (64, 128)] == [True, False]
    assert [routes.dense_qkv_wins(meta(1, rows, 1024), WIDTHS, False) for rows in (257, 577)] == [False, True]


def test_compiled_code_gets_constants_and_no_guard_on_the_length():
    measure(lambda: routes.attention_wins(meta(1, 16, 577, 64), False, False), OURS)
    graphs = []

    def layer(q):
        assert not routes.dense_qkv_wins(q[0], WIDTHS, False)
        assert routes.replay_wins("CLIPVisionModel", q)
        return q.sin() if routes.attention_wins(q, False, False) else q.cos()

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for length in (577, 600, 257, 5000, 70):
        compiled(meta(1, 16, length, 64))
    assert ["sin" in code for code in graphs] == [True, False]

import json
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

import mmkernels
from benchmarks import parity
from mmkernels.cli import main
from mmkernels.training.assemble import assemble
from mmkernels.training.recipe import load_recipe
from mmkernels.training.run import train
from mmkernels.training.stages import parameter_groups, select_weights
from tests.hf.test_distributed import launch
from tests.support.models import build
from tests.training.test_data import RECORDS, write_data

RECIPE = """
data = "data.jsonl"
start = "tiny"
[patch]
merge_window = 2
visual_experts = true
prompt_cls = true
frame_positions = true
[trainer]
per_device_train_batch_size = 1
logging_steps = 1
save_steps = 4
use_cpu = true
bf16 = false
[[stages]]
name = "align"
train = ["projector"]
learning_rate = 1e-3
steps = 6
[[stages]]
name = "all"
train = ["projector", "experts", "adapter", "tower", "language_model"]
learning_rate = 1e-3
steps = 30
"""
NAMES = {
    "projector": ("multi_modal_projector",),
    "experts": ("_expert",),
    "adapter": ("prompt_adapter",),
    "tower": ("vision_tower",),
    "language_model": ("language_model", "lm_head"),
}


def part_of(name):
    return next(part for part, marks in NAMES.items() if any(mark in name for mark in marks))


@pytest.fixture
def recipe(tmp_path):
    write_data(tmp_path, RECORDS * 3)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return str(tmp_path / "recipe.toml")


def read_log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def losses(folder):
    return {(entry["stage"], entry["step"]): entry["loss"] for entry in read_log(folder) if "loss" in entry}


@pytest.mark.parametrize("preset", ["mammothmoda", "pip-mm", "both"])
def test_each_stage_changes_exactly_its_parameters(preset, tmp_path):
    recipe = load_recipe(preset)
    stages = [replace(stage, steps=4, learning_rate=1e-2) for stage in recipe.stages]
    result = train(
        replace(recipe, start="tiny", data=str(write_data(tmp_path, RECORDS * 3)), stages=stages), tmp_path / "run"
    )
    torch.manual_seed(recipe.seed)
    model, _ = assemble("tiny")
    mmkernels.patch(model, **recipe.patch)
    before, unreachable = (
        model.state_dict(),
        ("post_layernorm", "class_embedding" if "prompt_cls" in recipe.patch else "-"),
    )
    for stage, folder in zip(stages, [*sorted((tmp_path / "run").glob("*/model")), result], strict=True):
        after = mmkernels.from_pretrained(folder)[0].state_dict()
        changed = {name for name in after if not torch.equal(after[name], before[name])}
        expected = {
            name for name in after if part_of(name) in stage.train and not any(mark in name for mark in unreachable)
        }
        # No answer token reads a visual token's query in the last layer.
        assert changed == expected - {"model.language_model.layers.1.self_attn.q_expert.weight"}
        before = after


def test_layer_wise_decay():
    model, _ = assemble("tiny")
    mmkernels.patch(model, visual_experts=True)
    stage = replace(load_recipe("mammothmoda").stages[2], learning_rate=1.0, layer_decay=0.5)
    select_weights(model, stage)
    rates = {weight: group["lr"] for group in parameter_groups(model, stage, 0.1) for weight in group["params"]}
    tower = model.model.vision_tower
    parts = (tower.embeddings, *tower.encoder.layers, model.model.multi_modal_projector, model.lm_head)
    assert [{rates[weight] for weight in part.parameters()} for part in parts] == [{0.25}, {0.5}, {1}, {1}, {1}]


def test_a_killed_run_resumes_with_the_same_losses(recipe, tmp_path):
    assert main(["train", recipe, "--output", str(tmp_path / "whole")]) == 0
    log = read_log(tmp_path / "whole")
    assert all(entry["step_seconds"] > 0 < entry["peak_memory_mb"] for entry in log if "loss" in entry)
    first, last = [entry["eval_loss"] for entry in log if "eval_loss" in entry][::2]
    assert last < first

    killed = tmp_path / "killed"
    process = subprocess.Popen(
        [sys.executable, "-m", "mmkernels", "train", recipe, "--output", killed], stdout=subprocess.DEVNULL
    )
    while process.poll() is None and not (killed / "2-all/checkpoint-8/complete").exists():
        time.sleep(0.005)
    process.kill()
    process.wait()
    assert not (killed / "model").exists()
    (killed / "2-all/checkpoint-28").mkdir(exist_ok=True)  # as a kill during a save leaves it
    assert main(["train", recipe, "--output", str(killed), "--seed", "1"]) == 2
    assert main(["train", recipe, "--output", str(killed)]) == 0
    assert losses(killed) == pytest.approx(losses(tmp_path / "whole"), rel=1e-5)
    assert sum((entry["stage"], entry["step"]) == ("all", 1) for entry in read_log(killed)) == 1


def test_nothing_is_overwritten_unasked(recipe, tmp_path, capsys):
    command = ["train", recipe, "--steps", "1", "--output"]
    assert main([*command, str(tmp_path), "--overwrite"]) == 2
    assert "not a training run" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "run")]) == 0
    (tmp_path / "run/notes.txt").write_text("mine")
    assert main([*command, str(tmp_path / "run")]) == 2
    assert "finished run" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "run"), "--overwrite", "--max-length", "9"]) == 2
    assert (tmp_path / "run/model").exists()
    assert main([*command, str(tmp_path / "run"), "--overwrite"]) == 0
    assert (tmp_path / "run/notes.txt").exists()


def test_two_processes(recipe, tmp_path):
    write_data(tmp_path, [*RECORDS, *RECORDS[:2] * 4, RECORDS[3]])  # even batches, and one text-only sample among them
    launch("-m", "mmkernels", "train", recipe, "--steps", "6", "--output", tmp_path / "two")
    assert main(["train", recipe, "--steps", "6", "--batch-size", "2", "--output", str(tmp_path / "one")]) == 0
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)


def test_training_starts_from_any_supported_model(tmp_path):
    for part in build("idefics3"):
        part.save_pretrained(tmp_path / "stock")
    data = ["--data", str(write_data(tmp_path, RECORDS[:3] * 2)), "--start", str(tmp_path / "stock")]
    assert main(["train", "both", *data, "--steps", "2", "--output", str(tmp_path / "run")]) == 0
    assert hasattr(mmkernels.from_pretrained(tmp_path / "run/model")[0].model, "prompt_adapter")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("merge_window", "merge_size", r"\[patch\] has no setting merge_size"),
        ('["projector"]', '["projecter"]', "must train some of"),
        ("visual_experts = true", "", "trains experts, which the model lacks"),
        ("logging_steps", "log_steps", r"\[trainer\].*log_steps"),
        ("[patch]", "[patch", r"recipe\.toml"),
    ],
)
def test_recipe_errors(recipe, tmp_path, old, new, message):
    (tmp_path / "recipe.toml").write_text(RECIPE.replace(old, new))
    with pytest.raises(ValueError, match=message):
        train(load_recipe(recipe), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2**-6)])
def test_fused_and_reference_follow_the_same_curve(precision, tolerance, device):
    pytest.importorskip("sklearn")
    fused, reference = (parity.curve(name, precision, 25, device) for name in ("fused", "reference"))
    assert fused["losses"][-1] < 0.6 * fused["losses"][0]
    assert fused["losses"] == pytest.approx(reference["losses"], abs=tolerance * fused["losses"][0])
    assert (fused["ran_kernels"], reference["ran_kernels"]) == (True, False)

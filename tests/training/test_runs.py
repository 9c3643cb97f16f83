"""No run is lost, none diverges unnoticed, and no setting is ignored."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

import mmkernels
from mmkernels.cli import main
from mmkernels.training import batches, data, files, folder, manifest, trainer
from mmkernels.training.recipe import load_recipe
from mmkernels.training.start import load_start, set_processor_options
from tests.support.models import assert_same, build, conversation, encode, picture
from tests.training.test_data import record, write_data
from tests.training.test_train import losses, read_log

RECIPE = """
data = "data.jsonl"
start = "tiny"
[trainer]
per_device_train_batch_size = 2
logging_steps = 1
save_steps = 2
use_cpu = true
[[stages]]
name = "align"
train = ["projector"]
learning_rate = 1e-3
steps = 1
[[stages]]
name = "all"
train = ["projector", "language_model"]
learning_rate = 2e-3
steps = 4
"""
RECORDS = [record(f"<image>{number}?", f"{number}.", image="a.png") for number in range(8)]
OUT = Path("out")


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its error message, or "" after success."""
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path, RECORDS)

    def run(*flags, edit=("", ""), stop_after=None, output=OUT):
        def begin_step(self, args, state, *_, **kwargs):
            if state.global_step == stop_after:
                raise KeyboardInterrupt

        Path("recipe.toml").write_text(RECIPE.replace(*edit, 1))
        with monkeypatch.context() as patched:
            patched.setattr(trainer._Steps, "on_step_begin", begin_step)
            status = main(["train", "recipe.toml", "--output", str(output), *flags])
        error = capsys.readouterr().err
        return {0: "", 130: "interrupted"}[status] if status != 2 else error[error.index("mmkernels train: ") :]

    return run


def contents(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def steps(path=OUT):
    return [entry["step"] for entry in read_log(path) if "loss" in entry and entry["stage"] == "all"]


def test_a_run_is_replaced_only_by_a_finished_one(train):
    assert not train()
    before, again = contents(OUT), ("--start", "out/model", "--overwrite")
    assert "lomo" in train(*again, edit=("[trainer]", '[trainer]\noptim = "lomo"')).lower()
    assert train(*again, stop_after=3) == "interrupted"
    assert train(*again, "--seed", "5", stop_after=3) == "interrupted"
    assert contents(OUT).items() > before.items()
    assert not train(*again)
    assert steps() == [1, 2, 3, 3, 4]  # it went on from the checkpoint of step 2
    assert contents(OUT).keys() == before.keys()
    assert contents(OUT / "model") != {name: before["model" / name] for name in contents(OUT / "model")}


def test_overwrite_repeated_after_an_interruption_resumes(train):
    assert train("--overwrite", stop_after=3) == "interrupted"
    assert not train("--overwrite")
    assert steps() == [1, 2, 3, 3, 4]


@pytest.mark.parametrize(
    "failing", [(shutil, "rmtree", "out/model"), (Path, "replace", "out/replacement-moving/model")]
)
def test_a_kill_while_a_run_is_replaced(failing, train, monkeypatch):
    owner, name, victim = failing
    stock = getattr(owner, name)

    def killed(path, *args, **kwargs):
        if path == Path(victim):
            raise KeyboardInterrupt
        return stock(path, *args, **kwargs)

    assert not train("--steps", "1")
    with monkeypatch.context() as patched:
        patched.setattr(owner, name, killed)
        assert train("--overwrite") == "interrupted"
    assert not train("--overwrite", stop_after=0)  # no step is taken again
    assert steps() == [1, 2, 3, 4]
    assert not list(OUT.glob("replacement*"))
    mmkernels.from_pretrained(OUT / "model")


@pytest.mark.parametrize("rate", ["1e30", "1e3"])
@pytest.mark.parametrize("length", ["1", "4"])
def test_a_diverged_run_fails(rate, length, train):
    edit = (
        "[[stages]]",
        f"warmup_steps = 0\n[[stages]]\nname = 'hot'\ntrain = ['language_model']\nlearning_rate = {rate}\n[[stages]]",
    )
    assert "stage 'hot' diverged at step" in train("--steps", length, edit=edit)
    assert not list(OUT.rglob("*.safetensors"))


def test_the_last_good_checkpoint_outlives_a_divergence(train, monkeypatch):
    def spoil(self, args, state, *_, model, **kwargs):
        if state.global_step == 4:
            model.lm_head.weight.data[0] = torch.nan

    monkeypatch.setattr(trainer._Steps, "on_step_end", spoil)
    error = train(edit=("[trainer]", "[trainer]\nsave_total_limit = 1"))
    assert "diverged at step 4" in error
    assert "out/2-all/checkpoint-2" in error
    assert [path.name for path in (OUT / "2-all").iterdir()] == ["checkpoint-2"]
    assert not (OUT / "model").exists()


@pytest.mark.parametrize(
    ("after", "line", "message"),
    [
        ("[trainer]", "learning_rate = 0.1", "set learning_rate in each stage"),
        ("[trainer]", "num_train_epochs = 2", "set epochs in each stage"),
        ("[trainer]", "max_steps = 2", "set steps in each stage"),
        ("[trainer]", "seed = 2", "set seed at the top"),
        ("[trainer]", 'weight_decay = "0.1"', "weight_decay .* must be a number, without quotes"),
        ("[trainer]", 'bf16 = "false"', "bf16 .* must be true or false"),
        ("[trainer]", "gradient_accumulation_steps = 0", "can't be 0"),
        ("[trainer]", 'optim_args = "eps=1"', "optim_args .* has no effect"),
        ('start = "tiny"', "holdout = 2", "holdout must be a share"),
        ('start = "tiny"', 'max_length = "99"', "max_length .* must be a whole number"),
        ('start = "tiny"', 'holdout = 0.5\neval_data = "data.jsonl"', "holdout has no effect"),
        ('start = "tiny"', '[model]\nmax_tiles = "2"', "max_tiles .* must be a whole number"),
        ('start = "tiny"', '[patch]\nprompt_cls = "yes"', "prompt_cls must be True or False"),
        ('start = "tiny"', "[processor]\ntiles = 2", r"\[processor\] has no setting tiles"),
        ("steps = 4", "epochs = 2", "both epochs and steps"),
        ("steps = 4", "layer_decay = 0.5", "doesn't train the tower"),
    ],
)
def test_a_value_is_used_or_refused(after, line, message, train):
    assert re.search(message, train(edit=(after, f"{after}\n{line}")))
    assert not OUT.exists()


def test_only_the_same_records_resume(train):
    assert train("--data", "./data.jsonl", stop_after=3) == "interrupted"
    write_data(Path(), [*RECORDS[:-1], record("Other?", "Yes.")])
    assert "on other records" in train()
    Path("data.jsonl").write_text(json.dumps(RECORDS, indent=1))
    assert "differs in seed" in train("--seed", "1")
    assert not train("--data", str(Path("data.jsonl").absolute()))
    assert steps() == [1, 2, 3, 3, 4]


def test_a_resumed_run_needs_no_earlier_stage_and_checks_nothing_again(train, monkeypatch):
    assert train(stop_after=3) == "interrupted"
    shutil.rmtree(OUT / "1-align")
    monkeypatch.setattr(data, "find_bad_samples", None)
    assert not train()
    assert steps() == [1, 2, 3, 3, 4]


def test_two_runs_can_t_share_a_folder(train):
    with folder.hold(OUT):
        assert "another run is using out" in train()


@pytest.mark.parametrize("name", ["recipe.json", "optimizer.pt"])
def test_a_full_disk(name, train, monkeypatch):
    def write_part(stock, error):
        def write(first, path, *args, **kwargs):
            if Path(path).name == name:
                raise error
            return stock(first, path, *args, **kwargs)

        return write

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", write_part(Path.replace, OSError(28, "No space left on device")))
        patched.setattr(torch, "save", write_part(torch.save, RuntimeError("unexpected pos 64 vs 0")))
        assert re.search(r"could not write out/(recipe\.json|1-align/checkpoint-1)", train())
    assert not train()


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt"])
def test_a_truncated_file_is_named(name, tmp_path):
    shutil.copytree(Path(__file__).with_name("format1") / "run/1-align/checkpoint-2", tmp_path / "checkpoint-2")
    files.check_files(tmp_path / "checkpoint-2")
    (path := tmp_path / "checkpoint-2" / name).write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name} is damaged or cut short"):
        files.check_files(tmp_path / "checkpoint-2")


BAD = [record("Q"), record("Q", "A", image="gone.png"), record("Q", "A", image="recipe.toml"), record("</s>", "A")]


def test_bad_records_are_listed_at_once_and_can_be_skipped(train):
    assert not train(output="clean")
    with write_data(Path(), RECORDS[:4] + BAD + RECORDS[4:]).open("a") as file:
        file.write('{"conversations": [\n')
    for error in (train(), train("--check")):
        assert sorted(map(int, re.findall(r"line (\d+)", error))) == [5, 6, 7, 8, 13]
    assert train("--skip-bad-records", stop_after=3) == "interrupted"
    assert not train("--skip-bad-records")
    assert len((OUT / "bad_records.txt").read_text().splitlines()) == 5
    assert losses(OUT) == pytest.approx(losses(Path("clean")), rel=1e-5)


def test_a_bad_record_that_the_first_check_did_not_reach(train, monkeypatch):
    monkeypatch.setattr(data, "CHECK_SECONDS", 0)
    write_data(Path(), RECORDS[:3] + [BAD[2]] * 2)
    assert re.search(rf"line [45]: the image .*recipe\.toml cannot be read.*{batches.SKIP_ADVICE}", train(), re.S)
    assert not train("--skip-bad-records")
    assert set(re.findall(r"line (\d+)", (OUT / "bad_records.txt").read_text())) == {"4", "5"}


def test_a_run_of_format_1_resumes_as_it_would_have(tmp_path, monkeypatch):
    """The first release wrote the folder, and the losses of a run that it was left to finish."""
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert main(["train", "recipe.toml", "--output", "run"]) == 0
    expected = json.loads(Path("losses.json").read_bytes())
    for key in ("loss", "eval_loss"):
        actual, wanted = (
            {(entry["stage"], entry["step"]): entry[key] for entry in log if key in entry}
            for log in (read_log(Path("run")), expected)
        )
        assert actual == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smolvlm", {"do_image_splitting": False}),
        ("internvl", {"crop_to_patches": False}),
        ("idefics3", {"size": {"longest_edge": 24}}),
    ],
)
def test_processor_options_are_saved_with_it(family, options, tmp_path):
    def views(processor):
        return encode(processor, conversation([picture(48, 24), "?"]))["pixel_values"].shape[:-3].numel()

    _, processor = build(family)
    assert views(processor) > 1
    set_processor_options(processor, options)
    processor.save_pretrained(tmp_path)
    assert views(processor) == views(AutoProcessor.from_pretrained(tmp_path)) == 1


def test_a_recipe_sets_the_processor_s_options(train):
    assert not train("--steps", "1", edit=("[trainer]", "[processor]\nmax_tiles = 0\n[trainer]"))
    assert mmkernels.from_pretrained(OUT / "model")[1].max_tiles == 0


def test_an_adapter_is_merged_at_the_start(train):
    peft = pytest.importorskip("peft")
    for part in build("llava"):
        part.save_pretrained("stock")
    model, processor = mmkernels.from_pretrained("stock")
    mmkernels.patch(model, processor, merge_window=2)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    tuned.save_pretrained("adapter")
    started, processor = load_start(replace(load_recipe("pip-mm"), start="adapter", patch={}), None)
    inputs = encode(processor, conversation([picture(), "?"]))
    assert not any("lora" in name for name in started.state_dict())
    assert_same(started(**inputs).logits, tuned(**inputs).logits)


def test_data_on_disk_trains_as_data_in_memory_does(train, monkeypatch):
    pytest.importorskip("pyarrow")
    workers = ("[trainer]", "[trainer]\ndataloader_num_workers = 1")
    assert not train(output="small")
    monkeypatch.setattr(manifest, "IN_MEMORY_BYTES", 0)
    assert train(edit=workers, stop_after=3) == "interrupted"
    monkeypatch.setattr(manifest, "read_records", None)
    assert not train(edit=workers)
    assert losses(OUT) == pytest.approx(losses(Path("small")), rel=1e-5)
    assert not (OUT / folder.DATA_CACHE).exists()

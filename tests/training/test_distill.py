"""`mmkernels distill`, from a folder of images to a checkpoint."""

import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import mmkernels
from mmkernels.cli import main
from mmkernels.training import trainer
from mmkernels.training.tokenizer import byte_tokenizer
from tests.hf.test_distributed import launch
from tests.support.models import EVERY_FAMILY, assert_same, build, conversation, encode, picture, text_config
from tests.training.test_data import record
from tests.training.test_train import read_log

OUT = Path("out")
QUICK = ("--steps", "4", "--batch-size", "2", "--max-new-tokens", "3", "--eval-questions", "2", "--save-steps", "2")
QUICK += ("--trainer", "logging_steps=1", "--trainer", "use_cpu=true", "--prompt", "What?", "--prompt", "Where is it?")


def save_model(family, dtype=torch.float32):
    model, processor = build(family)
    model.to(dtype).save_pretrained("start")
    processor.save_pretrained("start")


@pytest.fixture
def distill(tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for seed in range(5):
        picture(30 + 9 * seed, 40, seed).save(f"images/{seed}.png")
    save_model("llava")

    def run(*flags, stop_after=None, output=OUT):
        def begin_step(self, args, state, *_, **kwargs):
            if state.global_step == stop_after:
                raise KeyboardInterrupt

        gc.freeze()  # a run collects garbage several times, which is slow among all of transformers' objects
        with monkeypatch.context() as patched:
            patched.setattr(trainer._Steps, "on_step_begin", begin_step)
            status = main(["distill", "start", "--data", "images", "--output", str(output), *QUICK, *flags])
        return status, "".join(capsys.readouterr())

    yield run
    gc.unfreeze()


def held_out(folder=OUT):
    return json.loads((folder / "held_out.json").read_text())


def check_checkpoint(dtype):
    """It gives the answers that the table reports, and text alone gets the original's logits."""
    (model, processor), original = mmkernels.from_pretrained(OUT), mmkernels.from_pretrained("start")[0]
    assert model.dtype == dtype
    for weight in (*model.parameters(), *original.parameters()):
        weight.data = weight.data.clone()  # BLAS rounds by a weight's alignment, which differs between mapped files
    ids = torch.arange(40, 60)[None]
    details = {"input_ids": ids, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert torch.equal(*[torch.cat(each.generate(**details).logits) for each in (model, original)])
    before, after = original.state_dict(), model.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert all(any(part in name for part in ("project", "merger", "embed_vision", "newline")) for name in changed)
    table = held_out()
    question = table["questions"][0]
    inputs = encode(processor, conversation([mmkernels.load_image(question["source"]), question["prompt"]]))
    answer = model.float().generate(**inputs, max_new_tokens=3)[0, -3:]
    assert processor.decode(answer, skip_special_tokens=True).strip() == table["models"]["distilled"]["answers"][0]
    return table


DEFAULT = ("qwen3_vl", "paligemma")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name not in DEFAULT)) for name in EVERY_FAMILY]
)
def test_every_family(family, distill):
    shutil.rmtree("start")
    save_model(family)
    status, printed = distill("--steps", "1", "--merge-window", "2")
    assert status == 0, printed
    original, untrained, distilled = check_checkpoint(torch.float32)["models"].values()
    assert untrained["visual_tokens"] == distilled["visual_tokens"] < original["visual_tokens"] / 2
    assert 0 < distilled["kv_cache_bytes"] <= original["kv_cache_bytes"]
    assert main(["ask", str(OUT), "--image", "images/0.png", "--prompt", "What?", "--max-new-tokens", "2"]) == 0


def test_a_half_precision_model_with_every_method(distill):
    save_model("llava", torch.bfloat16)
    options = ("--merge-window", "1x2", "--frame-positions", "--prompt-cls", "--expert-rank", "2", "--expert-output")
    assert distill(*options, "--learning-rate", "1e-2")[0] == 0
    check_checkpoint(torch.bfloat16)
    auto = hf.AutoModelForImageTextToText.from_pretrained(OUT, trust_remote_code=True)
    processor = hf.AutoProcessor.from_pretrained(OUT, trust_remote_code=True)
    assert auto.model.visual_merger.window == (1, 2)
    assert auto.model.language_model.layers[0].self_attn.o_expert.up.weight.any()
    assert (encode(processor, conversation([picture(), "?"])).input_ids == processor.image_token_id).sum() == 18


def test_an_image_that_the_processor_refuses_is_named_or_skipped(distill):
    save_model("qwen2_5_vl")
    picture(2, 900).save("images/sliver.png")
    flags = ("--holdout", "0", "--steps", "12", "--trainer", "dataloader_num_workers=1")
    status, printed = distill(*flags)
    assert status == 2
    assert "images/sliver.png: absolute aspect ratio" in printed
    status, printed = distill(*flags, "--skip-bad-records", stop_after=1)
    assert "on 10 questions about 5 images" in printed
    assert "sliver.png" in (OUT / "bad_records.txt").read_text()


def test_the_table(distill):
    model, processor = mmkernels.from_pretrained("start")
    said = model.generate(**encode(processor, conversation([mmkernels.load_image("images/0.png"), "\nQ?"])))[0, -5:-2]
    answers = [processor.decode(said), "nothing of the kind"]
    lines = [record("<image>\nQ?", answer, image=f"images/{seed}.png") for seed, answer in enumerate(answers)]
    Path("test.json").write_text(json.dumps(lines))
    status = main(["distill", "start", "--data", "images", "--output", "out", *QUICK[:-4], "--eval-data", "test.json"])
    assert status == 0
    original, untrained, distilled = held_out()["models"].values()
    assert (original["accuracy"], original["same_answer"], original["same_next_token"]) == (0.5, 1, 1)
    assert (original["visual_tokens"], distilled["visual_tokens"]) == (36, 9)
    bytes_a_token = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, their size, fp32
    assert original["kv_cache_bytes"] - distilled["kv_cache_bytes"] == 27 * bytes_a_token
    same = [one == other for one, other in zip(untrained["answers"], original["answers"], strict=True)]
    assert untrained["same_answer"] == sum(same) / 2 <= untrained["same_next_token"] < 1
    assert all(len(row["first_token_seconds"]) == 3 for row in (original, untrained, distilled))


def test_a_resumed_run_gives_the_same_model_and_reads_no_image_again(distill):
    status, printed = distill(output="whole")
    assert status == 0
    assert all(word in printed for word in ("Original", "Untrained", "Distilled", "First token", "KV cache"))
    assert "Accuracy" not in printed
    assert distill(stop_after=3)[0] == 130
    assert "differs in seed" in distill("--seed", "1")[1]
    assert "differs in no_shift" in distill("--no-shift")[1]
    recipe = json.loads((OUT / "recipe.json").read_text())
    del recipe["no_shift"]  # as in a folder from before that option
    (OUT / "recipe.json").write_text(json.dumps(recipe))
    changed = Path(held_out(Path("whole"))["questions"][0]["source"])
    contents = changed.read_bytes()
    picture(seed=9).save(changed)
    assert "on other records" in distill()[1]
    changed.write_bytes(contents)
    save_model("llava", torch.bfloat16)
    assert "are not those that the run in out began with" in distill()[1]
    save_model("llava")
    status, printed = distill()
    assert status == 0
    assert "from checkpoint-2" in printed
    assert "Reading images" not in printed
    assert [entry["step"] for entry in read_log(OUT) if "loss" in entry] == [1, 2, 3, 3, 4]
    assert (OUT / "model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert held_out()["models"]["untrained"]["answers"] == held_out(Path("whole"))["models"]["untrained"]["answers"]
    assert not [path for path in OUT.iterdir() if path.is_dir()]


def test_a_finished_model_is_replaced_only_by_a_finished_one(distill, monkeypatch):
    flags = ("--holdout", "0", "--steps", "1")
    assert distill(*flags)[0] == 0
    before = (OUT / "model.safetensors").read_bytes()
    (OUT / "notes.txt").write_text("mine")
    assert "holds a finished run" in distill(*flags)[1]
    flags += ("--overwrite", "--merge-window", "3")
    assert distill(*flags, stop_after=0)[0] == 130
    assert (OUT / "model.safetensors").read_bytes() == before

    def killed(path, target, stock=Path.replace):
        if path == OUT / "model/config.json":
            raise KeyboardInterrupt
        return stock(path, target)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", killed)
        assert distill(*flags)[0] == 130
    assert "holds a finished run" in distill()[1]
    assert mmkernels.from_pretrained(OUT)[0].model.visual_merger.window == (3, 3)
    assert (OUT / "notes.txt").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--merge-window", "1"), "nothing to learn"),
        (("--prompt", "What is <image>?"), "the prompt 'What is <image>?': the text holds <image>"),
        (("--prompt", " "), "a prompt is empty"),
        (("--learning-rate", "-1"), "learning_rate must be positive"),
        (("--holdout", "1"), "holdout must be a share"),
        (("--no-visual-experts", "--expert-rank", "2"), "need visual_experts"),
        (("--processor", "tiles=2"), "has no setting tiles"),
        (("--trainer", "max_steps=2"), "pass --steps"),
        (("--data", "nowhere"), "nowhere does not exist"),
        (("--data", "images/0.png"), "is a single image"),
        (("--data", "start"), "holds no images"),
        (("--output", "images"), "choose an empty folder"),
    ],
)
def test_bad_settings_are_named_and_leave_nothing(flags, message, distill):
    status, printed = distill(*flags)
    assert status == 2
    assert message in printed
    assert not OUT.exists()


def test_a_model_without_images_is_refused(distill):
    shutil.rmtree("start")
    hf.AutoModelForCausalLM.from_config(text_config("llama")).save_pretrained("start")
    byte_tokenizer().save_pretrained("start")
    assert "needs a model that answers questions about images, got LlamaForCausalLM" in distill()[1]


def test_a_run_that_diverges_saves_no_model(distill):
    status, printed = distill("--learning-rate", "1e6")
    assert status == 2
    assert "diverged" in printed
    assert not (OUT / "config.json").exists()


@pytest.mark.slow
def test_two_ranks_train_as_one_with_twice_the_batch(distill):
    flags = ("--steps", "1", "--trainer", "optim=sgd", "--learning-rate", "1")
    assert distill(*flags, "--batch-size", "4", output="one")[0] == 0
    launch("-m", "mmkernels", "distill", "start", "--data", "images", "--output", "out", *QUICK, *flags)
    one, two = load_file("one/model.safetensors"), load_file("out/model.safetensors")
    for name in one:
        assert_same(two[name], one[name])
    check_checkpoint(torch.float32)

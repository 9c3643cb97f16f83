import json

import pytest
import transformers as hf

from mmkernels.cli import main, measure
from mmkernels.runtime import native
from tests.support import models

QUICK = ["--rounds", "2", "--max-new-tokens", "3"]


@pytest.fixture
def bench(tmp_path, device):
    def run(*options):
        target = tmp_path / "out.json"
        assert main(["bench", str(tmp_path), *QUICK, "--device", device, "--json", str(target), *options]) == 0
        return json.loads(target.read_text())["results"]

    return run


def save(folder, family="llava"):
    for part in models.build(family):
        part.save_pretrained(folder)


def test_it_compares_stock_patched_and_methods(bench, tmp_path, capsys):
    save(tmp_path)
    models.picture().save(own := tmp_path / "own.png")
    options = ["--image", str(own), str(own), "--batch-size", "2", "--merge-window", "2", "--dtype", "float32"]
    stock, patched, methods = bench(*options)
    for result in (stock, patched, methods):
        for figure in ("first_token_seconds", "tokens_per_second", "training_step_seconds"):
            assert len(result[figure]["samples"]) == 2
            assert 0 < result[figure]["min"] <= result[figure]["median"] <= result[figure]["max"]
        assert 0 < result["inference_peak_bytes"] < result["training_peak_bytes"]
    assert not stock["kernels"]
    assert patched["kernels"]
    assert patched["logit_error"] < 1e-3 < methods["logit_error"]
    assert stock["prompt_tokens"] == patched["prompt_tokens"] == methods["prompt_tokens"] + 2 * (36 - 9)
    assert [result["changes_maths"] for result in (stock, patched, methods)] == [False, False, True]
    out = capsys.readouterr().out
    assert all(
        label in out for label in ("first token", "tokens a second", "training step", "logit error", "untrained")
    )


def test_equal_models_are_charged_equal_memory(bench, tmp_path):
    save(tmp_path)
    stock, patched = bench("--kernels")
    assert not patched["kernels"]
    assert [patched[key] - stock[key] for key in ("inference_peak_bytes", "training_peak_bytes")] == [0, 0]


def test_the_rows_take_turns(bench, tmp_path, monkeypatch):
    order, inference = [], measure.Provider.inference
    monkeypatch.setattr(measure.Provider, "inference", lambda self: order.append(self.name) or inference(self))
    models.text_config("llama").save_pretrained(tmp_path)
    stock, _ = bench("--random-weights", "--no-training", "--text-tokens", "20")
    assert order[-6:] == ["stock", "patched", "patched", "stock", "stock", "patched"]  # two rounds, then memory
    assert order.count("stock") == order.count("patched")
    assert (stock["prompt_tokens"], "training_step_seconds" in stock) == (20, False)


@pytest.mark.parametrize("family", ["llava", "llava_next", "gemma3", "idefics3", "qwen2_5_vl"])
def test_a_config_is_enough(bench, tmp_path, family):
    models.build(family)[0].config.save_pretrained(tmp_path)
    options = ["--random-weights", "--rounds", "1", "--batch-size", "2", "--dtype", "float32", "--visual-experts"]
    stock, patched, methods = bench(*options, *["--merge-window", "2", "--prompt-cls"] * (family == "llava"))
    assert stock["prompt_tokens"] > 32
    assert patched["logit_error"] < 1e-3
    assert any("routed_qkv" in kernel for kernel in methods["kernels"])


@pytest.mark.parametrize("tower", ["clip", "dinov2"])
def test_a_bare_tower_has_the_rows_that_apply(bench, tmp_path, tower):
    hf.AutoModel.from_config(models.TOWERS[tower]()).save_pretrained(tmp_path)
    _, patched = bench("--kernels", "norm,mlp", "--dtype", "float32")
    assert {"forward_seconds", "training_step_seconds"} <= set(patched)
    assert not {"first_token_seconds", "tokens_per_second"} & set(patched)
    assert patched["options"] == {"kernels": ["mlp", "norm"]}
    assert patched["logit_error"] < 1e-3


def test_the_logit_error_shows_a_wrong_kernel(tmp_path, monkeypatch):
    norm = native._kernels["add_norm_forward"]
    monkeypatch.setitem(native._kernels, "add_norm_forward", lambda *args: (norm(*args), args[-1].mul_(1.001)))
    hf.AutoModel.from_config(models.TOWERS["clip"]()).save_pretrained(tmp_path)
    assert (
        main(["bench", str(tmp_path), *QUICK, "--device", "cpu", "--no-training", "--json", str(tmp_path / "out.json")])
        == 0
    )
    assert json.loads((tmp_path / "out.json").read_text())["results"][1]["logit_error"] > 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--kernels", "conv"], "--kernels takes"),
        (["--image", "any.png"], "takes no images"),
        (["--prompt", "Hello"], "needs a chat template"),
        (["--json", "no/such/folder.json"], "--json needs"),
    ],
)
def test_errors_are_one_line(tmp_path, options, message, capsys):
    models.text_config("llama").save_pretrained(tmp_path)
    assert main(["bench", str(tmp_path), "--random-weights", *options]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]

"""A saved checkpoint loads whole through transformers' own entry points, or says how to load it."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers as hf

import mmkernels
from tests.hf.test_format1 import FOLDER, NAMES, assert_as_released
from tests.support import models
from tests.support.models import assert_same, build, conversation, encode, picture, sample_batch

TRUST = {"trust_remote_code": True}
NEW_PROCESS = """
import json, sys
from PIL import Image
from transformers import pipeline

assert "mmkernels" not in sys.modules
for folder in sys.argv[2:]:
    answer = pipeline("image-text-to-text", folder, trust_remote_code=True, device="cpu")
    content = [{"type": "image", "image": Image.open(sys.argv[1])}, {"type": "text", "text": "What?"}]
    (output,) = answer(text=[{"role": "user", "content": content}], max_new_tokens=6, return_tensors=True)
    print(json.dumps(output["generated_token_ids"].tolist()))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The released checkpoints, saved again by this version."""
    root = tmp_path_factory.mktemp("saved")
    for name in NAMES:
        for part in mmkernels.from_pretrained(FOLDER / name, dtype=torch.float32):
            part.save_pretrained(root / name)
    return root


@pytest.fixture(autouse=True)
def module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))


@pytest.mark.parametrize("name", NAMES)
def test_auto_classes_load_it_whole_and_it_saves_again(name, saved, tmp_path):
    model = hf.AutoModelForImageTextToText.from_pretrained(saved / name, **TRUST)
    processor = hf.AutoProcessor.from_pretrained(saved / name, **TRUST)
    assert_as_released(model, processor, name)
    assert model.config._name_or_path == str(saved / name)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "again")
    for file in ("config.json", "processor_config.json", "modeling_mmkernels.py"):
        assert (tmp_path / "again" / file).read_text() == (saved / name / file).read_text()


def test_a_pipeline_in_a_process_that_never_imported_mmkernels(saved, tmp_path):
    picture().save(tmp_path / "image.png")
    folders = [saved / name for name in ("reference", "siglip")]
    command = [sys.executable, "-c", NEW_PROCESS, tmp_path / "image.png", *folders]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=os.environ)
    assert result.returncode == 0, result.stderr
    for folder, line in zip(folders, result.stdout.splitlines(), strict=True):
        model, processor = mmkernels.from_pretrained(folder)
        inputs = encode(processor, conversation([picture(), "What?"]))
        assert json.loads(line) == model.generate(**inputs, max_new_tokens=6)[0].tolist()


@pytest.mark.parametrize("name", ["every_option", "low_rank", "reference"])
@pytest.mark.parametrize(
    "load",
    [
        lambda path: hf.AutoModelForImageTextToText.from_pretrained(path),
        lambda path: hf.AutoModel.from_pretrained(path, **TRUST),
        lambda path: hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(path)),
        lambda path: hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(hf.AutoConfig.from_pretrained(path))].from_pretrained(
            path, **TRUST
        ),
        lambda path: hf.pipeline("image-text-to-text", path),
    ],
)
def test_every_other_way_says_what_to_do(load, name, saved):
    with pytest.raises(Exception, match=r"mmkernels\.from_pretrained.*trust_remote_code=True"):
        load(str(saved / name))


def test_from_config_has_the_new_weights(saved):
    config = hf.AutoConfig.from_pretrained(saved / "every_option", **TRUST)
    model, processor = mmkernels.from_pretrained(saved / "every_option")
    built = hf.AutoModelForImageTextToText.from_config(config, **TRUST).eval()
    built.load_state_dict(model.state_dict())
    assert_as_released(built, processor, "every_option")


def test_trl_takes_it_by_its_path(saved):
    utils = pytest.importorskip("trl.trainer.utils")
    path = str(saved / "every_option")
    processor = hf.AutoProcessor.from_pretrained(path, **TRUST)
    assert_as_released(utils.create_model_from_path(path, **TRUST), processor, "every_option")


@pytest.mark.parametrize("name", ["every_option", "reference"])
def test_our_loader_runs_no_code_from_the_folder(name, tmp_path):
    for part in mmkernels.from_pretrained(FOLDER / name, dtype=torch.float32):
        part.save_pretrained(tmp_path)
    (stub,) = tmp_path.glob("*.py")
    assert len(stub.read_text().splitlines()) < 8
    stub.write_text("raise RuntimeError('the stub ran')")
    assert_as_released(*mmkernels.from_pretrained(tmp_path, **TRUST), name)


def test_saving_never_alters_the_live_config(tmp_path):
    model, processor = build("llava")
    mmkernels.patch(model, processor, **models.ALL_METHODS)
    before, during = model.config.to_dict(), []
    model.model.register_state_dict_pre_hook(lambda *_: during.append(model.config.to_dict()))
    model.save_pretrained(tmp_path)
    assert during[0] == model.config.to_dict() == before
    assert "auto_map" not in processor.to_dict()


def test_after_unpatch_a_loaded_model_saves_as_stock(saved, tmp_path):
    model = hf.AutoModelForImageTextToText.from_pretrained(saved / "siglip", **TRUST)
    mmkernels.unpatch(model, discard_weights=True)
    model.save_pretrained(tmp_path / "stock")
    assert "mmkernels" not in (tmp_path / "stock/config.json").read_text().lower()
    assert not list((tmp_path / "stock").glob("*.py"))


def test_arguments_reach_the_config_and_the_model(saved):
    for load in (
        lambda **kwargs: mmkernels.from_pretrained(saved / "siglip", **kwargs)[0],
        lambda **kwargs: hf.AutoModelForImageTextToText.from_pretrained(saved / "siglip", **kwargs, **TRUST),
    ):
        model = load(dtype=torch.bfloat16, attn_implementation="eager", use_cache=False)
        assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
        assert (model.config.text_config._attn_implementation, model.config.use_cache) == ("eager", False)


def test_new_weights_beside_a_stock_config_are_refused(tmp_path):
    model, _ = mmkernels.from_pretrained(FOLDER / "every_option")
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="don't match its options"):
        mmkernels.from_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in models.EVERY_FAMILY if name not in models.FAMILIES])
def test_every_family_is_guarded_and_loads(family, tmp_path):
    model, processor = build(family)
    mmkernels.patch(model, processor, **models.all_methods(family))
    for part in (models.train_new_weights(model), processor):
        part.save_pretrained(tmp_path)
    with pytest.raises(Exception, match=r"mmkernels\.from_pretrained"):
        type(model).from_pretrained(tmp_path)
    loaded = hf.AutoModelForImageTextToText.from_pretrained(tmp_path, **TRUST)
    inputs = sample_batch(hf.AutoProcessor.from_pretrained(tmp_path, **TRUST))
    assert torch.equal(inputs["input_ids"], sample_batch(processor)["input_ids"])
    assert_same(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(
    "make",
    [
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=12, n_head=2, vocab_size=8)),
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1)),
        lambda: hf.ViTForImageClassification(models.TOWERS["vit"]()),
    ],
)
def test_any_stock_checkpoint_loads_with_the_speed_arguments(make, tmp_path):
    model = make()
    model.save_pretrained(tmp_path / "stock")
    loaded, processor = mmkernels.from_pretrained(tmp_path / "stock", kernels={"linear"}, cuda_graphs=True)
    assert (type(loaded), processor) == (type(model), None)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert str(mmkernels.patch(loaded)) == str(mmkernels.patch(model, kernels={"linear"}, cuda_graphs=True))
    assert str(mmkernels.patch(loaded)) != str(mmkernels.patch(make()))
    loaded.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/config.json").read_text() == (tmp_path / "stock/config.json").read_text()


def test_a_model_that_needs_its_own_code_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "new.Config"}}))
    (tmp_path / "new.py").write_text("raise RuntimeError('the code ran')")
    with pytest.raises(ValueError, match=r"then call mmkernels\.patch"):
        mmkernels.from_pretrained(tmp_path, **TRUST)


def test_a_language_model_with_experts(tmp_path):
    model = hf.AutoModelForCausalLM.from_config(models.text_config("llama")).eval()
    mmkernels.patch(model, visual_experts=True)
    models.train_new_weights(model).save_pretrained(tmp_path)
    inputs = {"input_ids": torch.arange(6)[None], "visual_mask": torch.arange(6)[None] < 3}
    assert_same(hf.AutoModelForCausalLM.from_pretrained(tmp_path, **TRUST)(**inputs).logits, model(**inputs).logits)


def test_trainers_checkpoints(tmp_path):
    model, processor = mmkernels.from_pretrained(FOLDER / "every_option", dtype=torch.float32)
    batch = encode(processor, conversation([picture(), "What?"], "Yes."))
    batch["labels"] = batch["input_ids"].masked_fill(torch.arange(batch["input_ids"].shape[1]) < 20, -100)
    arguments = hf.TrainingArguments(tmp_path, max_steps=1, save_steps=1, use_cpu=True, remove_unused_columns=False)
    hf.Trainer(model, arguments, lambda _: batch, [0], processing_class=processor).train()
    loaded = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "checkpoint-1", **TRUST)
    inputs = sample_batch(hf.AutoProcessor.from_pretrained(tmp_path / "checkpoint-1", **TRUST))
    assert_same(loaded(**inputs).logits, model.eval()(**sample_batch(processor)).logits)

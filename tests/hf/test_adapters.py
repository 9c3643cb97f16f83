"""A PEFT adapter of a patched model loads as the model that was trained, or says how to load it."""

import copy
import json

import peft
import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels import cli
from tests.hf.test_auto_classes import TRUST, module_cache  # noqa: F401
from tests.support import models
from tests.support.models import ALL_METHODS, assert_differs, assert_same, build, picture, sample_batch

NEW_MODULES = ["q_expert", "k_expert", "v_expert", "prompt_adapter"]
ADVICE = r"mmkernels\.from_pretrained"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    for part in build("llava"):
        part.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def logits(model, processor):
    return model.eval()(**sample_batch(processor)).logits


def lora(targets=("q_proj", "v_proj"), **settings):
    return peft.LoraConfig(target_modules=targets if isinstance(targets, str) else list(targets), r=2, **settings)


@torch.no_grad()
def train(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def trained(base, config, options, wrap_first=False):
    model, processor = mmkernels.from_pretrained(base)
    model = peft.get_peft_model(model, config) if wrap_first else model
    mmkernels.patch(model, processor, **options)
    models.train_new_weights(model)
    return train(model if wrap_first else peft.get_peft_model(model, config)), processor


@pytest.mark.parametrize(
    ("config", "options", "wrap_first"),
    [
        (lora(), {"merge_window": 2}, False),
        (lora(task_type="CAUSAL_LM"), {"frame_positions": True}, True),
        (lora("all-linear"), ALL_METHODS, False),
        (lora("all-linear"), ALL_METHODS | {"expert_rank": 2, "expert_output": True}, False),
        (lora(r".*language_model.*q_proj", modules_to_save=NEW_MODULES), ALL_METHODS, False),
        (lora(layers_to_transform=[1]), ALL_METHODS, True),
        (peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]), ALL_METHODS, False),
    ],
)
def test_every_way_of_loading_is_whole_or_refused(config, options, wrap_first, base, tmp_path):
    model, processor = trained(base, copy.deepcopy(config), options, wrap_first)
    expected, settings, path = logits(model, processor), copy.deepcopy(model.peft_config), str(tmp_path)
    model.save_pretrained(path)
    assert model.peft_config == settings

    torch.manual_seed(1)
    loaded, loaded_processor = mmkernels.from_pretrained(path)
    assert_same(logits(loaded, loaded_processor), expected)
    alike, _ = mmkernels.from_pretrained(base)
    mmkernels.patch(alike, **options)
    assert_same(logits(peft.PeftModel.from_pretrained(copy.deepcopy(alike), path), processor), expected)
    if config.modules_to_save and hf.__version__.startswith("5.17."):  # which would drop those weights
        before = logits(alike, processor)
        with pytest.raises(ValueError, match="weights unloaded"):
            alike.load_adapter(path)
        assert_same(logits(alike, processor), before)
    else:
        alike.load_adapter(path)
        assert_same(logits(alike, processor), expected)

    for load in (
        lambda: peft.PeftModel.from_pretrained(build("llava")[0], path),
        lambda: peft.PeftModel.from_pretrained(mmkernels.from_pretrained(base)[0], path),
        lambda: build("llava")[0].load_adapter(path),
        lambda: hf.AutoModelForImageTextToText.from_pretrained(path, **TRUST),
        lambda: hf.pipeline("image-text-to-text", path),
    ):
        with pytest.raises(ValueError, match=ADVICE):
            load()

    loaded.save_pretrained(tmp_path / "again", safe_serialization=False)
    assert_same(logits(*mmkernels.from_pretrained(tmp_path / "again")), expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same(logits(mmkernels.from_pretrained(tmp_path / "merged")[0], processor), expected)


@pytest.mark.parametrize("wrap_first", [True, False])
def test_prompt_tuning(wrap_first, base, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, processor = trained(base, config, ALL_METHODS, wrap_first)
    model.save_pretrained(tmp_path)
    assert_same(logits(*mmkernels.from_pretrained(tmp_path)), logits(model, processor))
    with pytest.raises(ValueError, match=ADVICE):
        peft.PeftModel.from_pretrained(build("llava")[0], tmp_path)


def test_other_options_are_named(base, tmp_path):
    trained(base, lora(), {"merge_window": 2})[0].save_pretrained(tmp_path)
    model, _ = mmkernels.from_pretrained(base)
    mmkernels.patch(model, merge_window=3)
    with pytest.raises(ValueError, match=r"trained with merge_window=\(2, 2\), but this model has merge_window=\(3"):
        peft.PeftModel.from_pretrained(model, tmp_path)


def test_a_wrapper_that_patch_was_not_given_is_found(base, tmp_path):
    model = train(peft.get_peft_model(hf.AutoModelForImageTextToText.from_pretrained(base), lora()))
    mmkernels.patch(model.get_base_model(), processor := build("llava")[1], **ALL_METHODS)
    models.train_new_weights(model).save_pretrained(tmp_path)
    assert_same(logits(mmkernels.from_pretrained(tmp_path)[0], processor), logits(model, processor))


def test_an_adapter_of_a_patched_checkpoint_loads_through_auto_classes(base, tmp_path):
    model, processor = mmkernels.from_pretrained(base)
    mmkernels.patch(model, processor, visual_experts=True)
    for part in (models.train_new_weights(model), processor):
        part.save_pretrained(tmp_path / "base")
    model, processor = trained(tmp_path / "base", lora("all-linear"), ALL_METHODS)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "adapter")
    loaded = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "adapter", **TRUST)
    loaded_processor = hf.AutoProcessor.from_pretrained(tmp_path / "adapter", **TRUST)
    assert_same(logits(loaded, loaded_processor), logits(model, processor))


def test_an_adapter_added_by_transformers(base, tmp_path):
    model, processor = mmkernels.from_pretrained(base)
    mmkernels.patch(model, processor, **ALL_METHODS)
    models.train_new_weights(model).add_adapter(lora("all-linear"))
    train(model).save_pretrained(tmp_path)
    assert_same(logits(*mmkernels.from_pretrained(tmp_path)), logits(model, processor))


def test_without_methods_an_adapter_is_stock(base, tmp_path):
    model, processor = trained(base, lora(), {})
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["modules_to_save"] is None
    assert_same(logits(hf.AutoModelForImageTextToText.from_pretrained(tmp_path), processor), logits(model, processor))
    assert_same(logits(*mmkernels.from_pretrained(tmp_path)), logits(model, processor))


@pytest.mark.parametrize("own_weights", [True, False])
def test_a_second_adapter_never_changes_the_first(own_weights, base, tmp_path):
    first, second = (trained(base, lora(modules_to_save=NEW_MODULES * own_weights), ALL_METHODS) for _ in range(2))
    second[0].save_pretrained(tmp_path)
    (model, processor), expected = first, logits(*first)
    if own_weights:
        model.load_adapter(tmp_path, "second")
        model.set_adapter("second")
        assert_same(logits(model, processor), logits(*second))
        model.set_adapter("default")
    else:
        with pytest.raises(ValueError, match="adapters already loaded use too"):
            model.load_adapter(tmp_path, "second")
    assert_same(logits(model, processor), expected)


def test_trainer_resumes_with_the_new_weights(base, tmp_path):
    def run(resume):
        model, processor = trained(base, lora("all-linear"), ALL_METHODS)
        batch = models.encode(processor, models.conversation([picture(), "What?"], "Yes."))
        batch["labels"] = batch["input_ids"].masked_fill(torch.arange(batch["input_ids"].shape[1]) < 20, -100)
        arguments = hf.TrainingArguments(tmp_path, max_steps=2, save_steps=1, use_cpu=True, remove_unused_columns=False)
        hf.Trainer(model, arguments, lambda _: batch, [0], processing_class=processor).train(resume)
        return logits(model, processor)

    expected = run(None)
    assert_same(logits(*mmkernels.from_pretrained(tmp_path / "checkpoint-2")), expected)
    torch.manual_seed(1)
    assert_same(run(str(tmp_path / "checkpoint-1")), expected)


def test_an_adapter_that_names_no_base_model(tmp_path):
    model, _ = build("llava")
    mmkernels.patch(model, merge_window=2)
    peft.get_peft_model(model, lora()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="names no base model"):
        mmkernels.from_pretrained(tmp_path)


def test_ask_takes_an_adapter(base, tmp_path, capsys):
    model, processor = trained(base, lora("all-linear"), ALL_METHODS)
    model.save_pretrained(tmp_path / "adapter")
    picture().save(tmp_path / "image.png")
    question = ["--image", str(tmp_path / "image.png"), "--prompt", "What?", "--max-new-tokens", "8"]
    cli.main(["ask", str(tmp_path / "adapter"), *question, "--attention-map", str(tmp_path / "map.png")])
    inputs = models.encode(processor, models.conversation([picture(), "What?"]))
    tokens = model.eval().generate(**inputs, max_new_tokens=8)[0, -8:]
    assert capsys.readouterr().out.strip() == processor.decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.parametrize("wrap_first", [True, False])
@pytest.mark.parametrize("targets", [["q_proj"], "all-linear"])
def test_the_merger_outlives_a_saved_projector(targets, wrap_first, base):
    config = lora(targets, modules_to_save=["multi_modal_projector"])
    model, processor = trained(base, config, {"merge_window": 2}, wrap_first)
    expected = logits(model, processor)
    with model.disable_adapter():
        assert_differs(logits(model, processor), expected)
    assert_same(logits(model.merge_and_unload(), processor), expected)

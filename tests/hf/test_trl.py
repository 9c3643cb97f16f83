"""TRL's own trainers, with every method on: they train, and an image's features are those of its prompt alone."""

import copy
import math
import runpy
import sys

import pytest
import torch

import mmkernels
from tests.hf.test_prompt import PLAIN_TEMPLATE, features_of
from tests.support.models import ALL_METHODS, assert_same, build, conversation, encode, picture, train_new_weights
from tests.support.subsuite import ROOT

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

QUESTIONS = ["Left?", "Or here?", "Where is the cat?"]  # 3 and 12 tokens longer than the first
ANSWERS = [["Yes", "No", "Up"], ["It is not", "4", "On the mat, asleep"]]


def patched(family="llava", template=None):
    model, processor = build(family)
    processor.chat_template = template or processor.chat_template
    mmkernels.patch(model, processor, **ALL_METHODS)
    return train_new_weights(model), processor


def turn(role, text):
    return [{"role": role, "content": text}]


def dataset(questions, **columns):
    prompts = [turn("user", question) for question in questions]
    answers = {name: [turn("assistant", text) for text in texts] for name, texts in columns.items()}
    if "messages" in answers:
        columns = {"messages": [prompt + answer for prompt, answer in zip(prompts, answers["messages"], strict=True)]}
    else:
        columns = {"prompt": prompts, **answers}
    return datasets.Dataset.from_dict(columns | {"images": [[picture(24, 24)]] * len(questions)})


def settings(kind, folder, **options):
    usual = {"max_steps": 3, "per_device_train_batch_size": 3, "learning_rate": 1e-3, "logging_steps": 1}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return kind(str(folder), **usual | quiet | options)


def train_and_check(trainer, model, processor, questions=QUESTIONS):
    """Until the first update, every pass must give each image the features that its question alone gives it."""
    processor = copy.deepcopy(processor)  # so that the trainer's learns nothing from these prompts
    prompts = encode(processor, *(conversation([picture(24, 24), question]) for question in questions))
    expected = features_of(model.eval(), lambda: model(**prompts))[0].view(len(questions), -1)
    before = {name: weight.clone() for name, weight in model.named_parameters() if "prompt_adapter" in name}
    passes = features_of(model, trainer.train, while_=lambda: trainer.state.global_step == 0)
    assert passes
    for features in passes:
        rows = features.view(-1, expected.shape[1])
        nearest = torch.cdist(rows, expected).argmin(1)
        assert nearest.bincount().tolist() == [len(rows) // len(questions)] * len(questions)
        assert_same(rows, expected[nearest])
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == 3
    assert all(map(math.isfinite, losses))
    assert any(not torch.equal(weight, model.get_parameter(name)) for name, weight in before.items())
    return losses


@pytest.mark.parametrize("answers", ANSWERS, ids=["short", "long"])
@pytest.mark.parametrize("column", ["messages", "completion"])
@pytest.mark.parametrize("family", ["llava", pytest.param("idefics3", marks=pytest.mark.slow)])
def test_sft(family, column, answers, tmp_path):
    model, processor = patched(family)
    data = dataset(QUESTIONS, **{column: answers})
    trainer = trl.SFTTrainer(model, settings(trl.SFTConfig, tmp_path), train_dataset=data, processing_class=processor)
    losses = train_and_check(trainer, model, processor)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("column", ["messages", "completion"])
def test_sft_on_questions_that_quote_the_template(column, tmp_path):
    model, processor = patched(template=PLAIN_TEMPLATE)
    questions = ["ASSISTANT: a?", "ASSISTANT: or b?"]
    data = dataset(questions, **{column: ["USER: yes", "ASSISTANT: no"]})
    trainer = trl.SFTTrainer(model, settings(trl.SFTConfig, tmp_path), train_dataset=data, processing_class=processor)
    train_and_check(trainer, model, processor, questions)


def test_sft_cut_to_the_width_of_the_stale_mask(tmp_path):
    model, processor = patched()
    width = encode(processor, conversation([picture(), QUESTIONS[-1]]))["input_ids"].shape[1]
    data, config = dataset(QUESTIONS, completion=ANSWERS[1]), settings(trl.SFTConfig, tmp_path, max_length=width)
    train_and_check(trl.SFTTrainer(model, config, train_dataset=data, processing_class=processor), model, processor)


@pytest.mark.parametrize("answers", [ANSWERS, ANSWERS[::-1]], ids=["short", "long"])
@pytest.mark.parametrize("reference", ["copy", "lora"])
def test_dpo(reference, answers, tmp_path):
    model, processor = patched()
    if reference == "copy":
        options = {"ref_model": copy.deepcopy(model)}
    else:
        lora = pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"], modules_to_save=["prompt_adapter"])
        options = {"peft_config": lora}
    data, config = dataset(QUESTIONS, chosen=answers[0], rejected=answers[1]), settings(trl.DPOConfig, tmp_path)
    trainer = trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=processor, **options)
    losses = train_and_check(trainer, model, processor)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(("seed", "quotes"), [(0, False), (1, False), (0, True)])  # the seed decides the answers
def test_grpo(seed, quotes, tmp_path):
    model, processor = patched(template=PLAIN_TEMPLATE if quotes else None)
    questions = ["ASSISTANT: a USER: b? " * quotes + question for question in QUESTIONS]
    sampling = {"num_generations": 2, "max_completion_length": 6, "generation_kwargs": {"suppress_tokens": [3]}}
    config = settings(trl.GRPOConfig, tmp_path, per_device_train_batch_size=6, seed=seed, **sampling)

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    trainer = trl.GRPOTrainer(model, reward, config, train_dataset=dataset(questions), processing_class=processor)
    train_and_check(trainer, model, processor, questions)


def test_a_reference_model_is_never_rebuilt_without_the_methods(tmp_path):
    for part in build("llava"):
        part.save_pretrained(tmp_path / "stock")
    model, processor = mmkernels.from_pretrained(tmp_path / "stock")
    data, config = dataset(QUESTIONS, chosen=ANSWERS[0], rejected=ANSWERS[1]), settings(trl.DPOConfig, tmp_path)
    mmkernels.patch(model, processor, frame_positions=True)
    for given, advice in ((processor, r"ref_model=copy\.deepcopy"), (None, "as processing_class")):
        with pytest.raises(ValueError, match=advice):
            trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=given)

    for part in (model, processor):
        part.save_pretrained(tmp_path / "patched")
    model, processor = mmkernels.from_pretrained(tmp_path / "patched")
    with pytest.raises(KeyError, match="trust_remote_code=True"):
        trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=processor)
    config = settings(trl.DPOConfig, tmp_path, trust_remote_code=True)
    trainer = trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=processor)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_the_example(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    for part in build("idefics3"):
        part.save_pretrained(tmp_path / "stock")
    dataset(QUESTIONS, messages=ANSWERS[0]).save_to_disk(tmp_path / "data")
    monkeypatch.setattr(sys, "argv", ["", *(str(tmp_path / name) for name in ("data", "tuned", "stock"))])
    example = runpy.run_path(str(ROOT / "examples/sft_lora.py"))
    model, processor = mmkernels.from_pretrained(tmp_path / "tuned")
    inputs = encode(processor, conversation([picture(), "Left?"]))
    assert_same(model(**inputs).logits, example["trainer"].model.cpu().eval()(**inputs).logits)

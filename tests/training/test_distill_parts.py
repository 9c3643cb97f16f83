"""The stored tower outputs and answers stand exactly for the models that made them."""

import random
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

import mmkernels
from mmkernels.hf.core.state import family_in
from mmkernels.hf.speed import loss as labelled_loss
from mmkernels.training.distill import Question, Teacher, fit, tower
from mmkernels.training.distill.loss import Lesson, answer_states, divergence
from mmkernels.training.distill.questions import media_digests, with_prompt
from mmkernels.training.distill.trainer import lesson_order, trained_weights
from mmkernels.training.distill.whitening import Whitener, whitened
from mmkernels.training.records import Sample
from tests.support.models import (
    QWEN,
    all_methods,
    assert_same,
    build,
    cases,
    conversation,
    encode,
    picture,
    train_new_weights,
)

ASKED = [((40, 28), "What?"), ((70, 66), "Where is it?"), ((40, 28), "And which color has it?")]
CPU = {"use_cpu": True, "disable_tqdm": True}


@pytest.fixture
def questions(tmp_path):
    for size, _ in ASKED:
        picture(*size).save(tmp_path / f"{size}.png")
    return [Question.about(tmp_path / f"{size}.png", prompt) for size, prompt in ASKED]


def teacher_of(family, tmp_path):
    model, processor = build(family)
    if family == "gemma4":
        model.config.text_config.final_logit_softcapping = 2.0
    mmkernels.patch(model, kernels=())
    return Teacher(model, processor, tmp_path / "cache", max_new_tokens=3)


def generated(model, processor, size, prompt):
    """From pixels, alone in its batch."""
    inputs = encode(processor, conversation([picture(*size), prompt]))
    output = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    return output.sequences[0, -3:], torch.cat(output.logits)


def count_tower_runs(model):
    runs = []
    modules = family_in(model).tower(model.base_model).modules()
    first_layer = next(module for module in modules if isinstance(module, torch.nn.ModuleList))[0]
    first_layer.register_forward_hook(lambda *_: runs.append(1))
    return runs


@pytest.mark.parametrize("family", cases())
@torch.no_grad()
def test_stored_work_gives_what_pixels_give(family, questions, tmp_path):
    teacher = teacher_of(family, tmp_path)
    runs = count_tower_runs(teacher.model)
    student = teacher.student(merge_window=2, visual_experts=True, frame_positions=family not in QWEN)
    train_new_weights(student.model)
    teacher.teach(questions)
    replies = {question.key: reply for question, reply in student.replies(questions, "")}
    own = [replies[question.key] for question in questions]
    assert_same(answer_states(student.model, Lesson.of(student, questions, own)), torch.cat([r.states for r in own]))
    assert len(runs) == 2  # images
    for answerer, reply in ((teacher, teacher.reply(questions[1])), (student, own[1]), (student, own[0])):
        tokens, logits = generated(answerer.model, answerer.processor, *ASKED[0 if reply is own[0] else 1])
        assert reply.tokens.tolist() == tokens.tolist()[: len(reply.tokens)]
        assert_same(answerer.family.logits(answerer.model, reply.states), logits[: len(reply.tokens)])


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_the_loss_and_its_gradient_are_those_of_whole_logits(family, questions, tmp_path, monkeypatch):
    teacher = teacher_of(family, tmp_path)
    student = teacher.student(**all_methods(family) | {"prompt_cls": family == "llava"})
    model, weights = student.model, list(trained_weights(student.model).values())
    teacher.teach(questions)
    student.require(questions)
    replies = [teacher.reply(question) for question in questions]
    replies[1] = replies[1]._replace(tokens=replies[1].tokens[:1], states=replies[1].states[:1])

    expected = 0
    for (size, prompt), reply in zip(ASKED, replies, strict=True):
        inputs = dict(encode(student.processor, conversation([picture(*size), prompt])))
        for name, value in inputs.items():
            if value.shape == inputs["attention_mask"].shape and name != "attention_mask":
                tail = reply.tokens[None, :-1]
                inputs[name] = torch.cat((value, tail if name == "input_ids" else (0 * tail).to(value)), 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        found = model(**inputs).logits[0, -len(reply.tokens) :].log_softmax(-1)
        wanted = teacher.model.lm_head(reply.states).softmax(-1)
        expected = expected + (wanted * (wanted.log() - found)).sum(1).mean() / len(ASKED)

    monkeypatch.setattr(labelled_loss, "CHUNK_LOGITS", 2 * 320)
    rows = []
    model.lm_head.register_forward_hook(lambda _, args, logits: rows.append(logits.shape[:-1].numel()))
    loss = divergence(model, Lesson.of(student, questions, replies))
    assert max(rows) == 2
    assert_same(loss, expected)
    flat = [torch.cat([grad.flatten() for grad in torch.autograd.grad(each, weights)]) for each in (loss, expected)]
    assert_same(*flat)


def test_training_brings_the_student_closer_and_leaves_the_teacher(questions, tmp_path):
    teacher = teacher_of("idefics3", tmp_path)
    before = {name: weight.clone() for name, weight in teacher.model.state_dict().items()}
    student = teacher.student(merge_window=2, visual_experts=True)
    teacher.teach(questions)
    student.require(questions)
    lesson = Lesson.of(student, questions, [teacher.reply(question) for question in questions])
    start = divergence(student.model, lesson).item()
    runs = count_tower_runs(student.model)
    fit(student, teacher, questions, tmp_path / "run", steps=30, batch_size=3, learning_rate=5e-3, trainer=CPU)
    assert divergence(student.model, lesson).item() < start / 2
    assert not runs
    assert all(torch.equal(weight, before[name]) for name, weight in teacher.model.state_dict().items())
    own = set(student.model.parameters()) - set(teacher.model.parameters())
    assert own == set(trained_weights(student.model).values())


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.slow) for name in ("llava_onevision", "gemma4", "glm4v")] + ["qwen2_5_vl"],
)
def test_several_images_and_video(family, questions, tmp_path):
    first, second = (question.sample.images[0] for question in questions[:2])
    samples = [with_prompt(Sample("two", [], [first, second], []), "Alike?")]
    samples += [with_prompt(Sample("video", [], [], [[first] * frames]), "Moving?") for frames in (2, 4)]
    mixed = [Question(sample, media_digests(sample)) for sample in samples] + questions[:1]
    teacher = teacher_of(family, tmp_path)
    student = teacher.student(merge_window=2, visual_experts=True)
    teacher.teach(mixed)
    inputs = encode(teacher.processor, conversation([picture(40, 28), picture(70, 66), "Alike?"]))
    with torch.no_grad():
        assert_same(teacher.reply(mixed[0]).states[0], teacher.model.base_model(**inputs)[0][0, -1])
    before = [weight.clone() for weight in trained_weights(student.model).values()]
    fit(student, teacher, mixed, tmp_path / "run", steps=2, batch_size=4, trainer=CPU)
    assert not all(map(torch.equal, before, trained_weights(student.model).values()))


def test_half_precision_needs_its_autocast_and_trains_in_fp32(questions, tmp_path):
    model, processor = build("llava")
    teacher = Teacher(model.bfloat16(), processor, tmp_path / "cache", max_new_tokens=2)
    student = teacher.student(merge_window=2, visual_experts=True)
    with pytest.raises(ValueError, match=r"load the model in torch\.float32"):
        fit(student, teacher, questions, tmp_path / "run", steps=1, trainer=CPU)
    fit(student, teacher, questions, tmp_path / "run", steps=1, trainer=CPU | {"bf16": True})
    saved, weights = load_file(tmp_path / "run/checkpoint-1/trained.safetensors"), trained_weights(student.model)
    assert {weight.dtype for weight in saved.values()} == {torch.float32}
    assert all(torch.equal(weight, saved[name].bfloat16()) for name, weight in weights.items())


def test_the_order_uses_questions_evenly_and_pads_little():
    lengths = [index * 7 % 64 for index in range(64)]
    order = lesson_order(lengths, batches=24, batch_size=8, seed=0)
    assert sorted(order) == sorted(list(range(64)) * 3)
    longest = sum(max(lengths[index] for index in order[start : start + 8]) for start in range(0, len(order), 8))
    assert longest * 8 < 1.3 * 3 * sum(lengths)  # in a random order, about 1.8
    assert order != lesson_order(lengths, 24, 8, seed=1)


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_a_shift_rolls_the_patches_by_up_to_half_a_merged_token(family, questions, tmp_path):
    student = teacher_of(family, tmp_path).student(merge_window=2)
    student.require(questions[:1])
    record, (rows, cols) = student.records[questions[0].media_key], student.family.patch_grid()
    reach = rows // student.family.grid()[0]

    def states(record):
        output = record["output"]
        return next(
            each for each in (*(output["hidden_states"] or ()), output["last_hidden_state"]) if each is not None
        )

    before, count = states(record), rows * cols
    patches = before[:, -count:].unflatten(1, (rows, cols))
    rolls = [patches.roll(by, (1, 2)).flatten(1, 2) for by in product(range(-reach, reach + 1), repeat=2)]
    wanted = {torch.cat((before[:, :-count], roll), 1).numpy().tobytes() for roll in rolls}
    shifts = (tower.shifted(student.model, record, random.Random(seed)) for seed in range(300))
    assert len(wanted) > 1
    assert {states(each).numpy().tobytes() for each in shifts} == wanted


def test_a_whitener_levels_the_strongest_directions_and_keeps_the_rest():
    strengths = torch.tensor([40.0, 20, 10, 4] + [0.1] * 28)
    inputs = torch.linalg.qr(torch.randn(64, 32))[0] * strengths
    torch.testing.assert_close(Whitener.of(inputs)(inputs).norm(dim=0), strengths.clamp(max=4), rtol=1e-2, atol=0)
    assert torch.equal(Whitener.of(torch.zeros(64, 32))(inputs), inputs)


def test_whitened_steps_are_those_of_a_layer_that_reads_whitened_inputs():
    inputs, targets = torch.randn(64, 32).double() + 3, torch.randn(64, 5).double()
    whitener, start = Whitener.of(inputs), torch.randn(5, 32).double()
    weight, change = start.clone().requires_grad_(), torch.zeros_like(start).requires_grad_()
    optimizer = torch.optim.Adam([weight, change], lr=0.1)
    with whitened(optimizer, {weight: whitener}):
        for _ in range(3):
            for outputs in (inputs @ weight.T, inputs @ start.T + whitener(inputs) @ change.T):
                (outputs - targets).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert change.abs().min() > 0
    torch.testing.assert_close(weight, start + whitener(change))


def test_shifting_and_whitening_each_reach_the_training(questions, tmp_path):
    teacher, results = teacher_of("idefics3", tmp_path), set()
    for run, options in enumerate(({}, {}, {"shift": False}, {"whiten": False})):
        student = teacher.student(merge_window=2)
        fit(student, teacher, questions, tmp_path / str(run), steps=1, trainer=CPU, **options)
        results.add((tmp_path / f"{run}/checkpoint-1/trained.safetensors").read_bytes())
    assert len(results) == 3

"""Distillation as a stage of the trainer."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments

from mmkernels.hf.core.overrides import override
from mmkernels.training.arguments import stage_arguments
from mmkernels.training.distill import tower, whitening
from mmkernels.training.distill.answerer import Answerer, split_videos
from mmkernels.training.distill.loss import Lesson, divergence
from mmkernels.training.distill.questions import Question
from mmkernels.training.distill.teacher import Teacher
from mmkernels.training.files import check_files
from mmkernels.training.folder import LOG, checkpoints
from mmkernels.training.manifest import list_problems
from mmkernels.training.recipe import Recipe, Stage
from mmkernels.training.stages import parts_of
from mmkernels.training.trainer import StageTrainer
from mmkernels.training.twins import twin

STAGE, STEPS, BATCH_SIZE = "distill", 500, 4
_TRAINED = "trained.safetensors"
_RATE, _RATE_WIDTH = 4e-4, 576  # a rate that suits SmolVLM-256M, and the width of its language model
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # its name in new and in older transformers
_LEAST_WARMED_UP = 10  # steps; a warm-up's first has a rate of 0, which a shorter run can't spare
_POOL = 4  # batches whose questions are sorted by length together


def default_rate(model: PreTrainedModel) -> float:
    """Adam moves every weight by about the rate, so a wider layer's output moves as far at a lower one."""
    return _RATE * min(_RATE_WIDTH / model.config.get_text_config().hidden_size, 1)


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


class _DistillTrainer(StageTrainer):
    """Its checkpoints hold only the weights that train, as the rest are the teacher's."""

    def _save(self, output_dir: str, state_dict: object = None) -> None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        weights = {name: weight.detach().contiguous() for name, weight in trained_weights(self.model).items()}
        save_file(weights, Path(output_dir, _TRAINED))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: object = None) -> None:
        check_files(Path(resume_from_checkpoint))
        saved, weights = load_file(Path(resume_from_checkpoint, _TRAINED)), trained_weights(self.model)
        if saved.keys() != weights.keys():
            raise ValueError(f"{resume_from_checkpoint} is of a student that trains other weights")
        for name, weight in weights.items():
            weight.data.copy_(saved[name])


def prepare(teacher: Teacher, student: Answerer, questions: Sequence[Question]) -> dict[str, str]:
    """All that is done once for a question, shared among the ranks. Returns the problems, by question's key."""
    ranks = PartialState()
    images = list(dict.fromkeys(question.media_key for question in questions))
    own_images = set(images[ranks.process_index :: ranks.num_processes])
    own = [question for question in questions if question.media_key in own_images]
    problems = teacher.prepare(own)
    problems |= student.prepare([question for question in own if question.key not in problems], "Merging their tokens")
    teacher.teach([question for question in own if question.key not in problems])
    return dict(gather_object(list(problems.items())))


def lesson_order(lengths: Sequence[int], batches: int, batch_size: int, seed: int) -> list[int]:
    """Indices for `batches` batches. No question comes twice before all have come, but within one pool of batches.

    Each pool is sorted by length, so that a batch has little padding and the run as a whole stays mixed.
    """
    generator, order = random.Random(seed), []
    epochs = (generator.sample(range(len(lengths)), len(lengths)) for _ in count())
    drawn = islice(chain.from_iterable(epochs), batches * batch_size)
    pool_size = batch_size * max(min(_POOL, len(lengths) // batch_size), 1)
    while pool := sorted(islice(drawn, pool_size), key=lengths.__getitem__):
        cut = [pool[start : start + batch_size] for start in range(0, len(pool), batch_size)]
        order += [index for batch in generator.sample(cut, len(cut)) for index in batch]
    return order


class _Lessons:
    """The trainer's collator. A draw has its own seed, so its shift is the same on any rank and after resuming."""

    def __init__(self, student: Answerer, teacher: Teacher, shift: bool) -> None:
        self.student, self.teacher, self.shift = student, teacher, shift

    def __call__(self, draws: Sequence[tuple[Question, str]]) -> dict[str, list[Lesson]]:
        images, videos = split_videos([question for question, _ in draws])
        groups = [group for group in (images, *videos) if group]
        lessons = [Lesson.of(self.student, group, list(map(self.teacher.reply, group))) for group in groups]
        if self.shift and (records := lessons[0].batch.records):
            rngs = [random.Random(seed) for question, seed in draws if not question.sample.videos]
            records[:] = [tower.shifted(self.student.model, *pair) for pair in zip(records, rngs, strict=True)]
        return {"lessons": lessons}


def _some_records(student: Answerer, questions: Sequence[Question], shift: bool) -> Iterator[tower.Record]:
    """Images from all over the data, as training shows them; none if the tower's output isn't kept."""
    keys = [] if student.reruns_tower else list(dict.fromkeys(each.media_key for each in split_videos(questions)[0]))
    rng = random.Random(0)
    for key in rng.sample(keys, min(len(keys), whitening.IMAGES)):
        yield tower.shifted(student.model, student.records[key], rng) if shift else student.records[key]


def _forward(
    model: PreTrainedModel, stock: Callable[..., Any], lessons: list[Lesson], **_: object
) -> dict[str, Tensor]:
    losses = torch.stack([divergence(model, lesson) * len(lesson.predicts) for lesson in lessons])
    return {"loss": losses.sum() / sum(len(lesson.predicts) for lesson in lessons)}


@contextmanager
def _master_weights(model: nn.Module) -> Iterator[None]:
    """What trains is in fp32 meanwhile. The frozen weights keep their dtype, in which autocast computes."""
    dtypes = {weight: weight.dtype for weight in trained_weights(model).values()}
    for weight in dtypes:
        weight.data = weight.data.float()
    try:
        yield
    finally:
        for weight, dtype in dtypes.items():
            weight.data, weight.grad = weight.data.to(dtype), None


def training_arguments(
    stage: Stage, folder: Path, seed: int, batch_size: int, trainer: dict[str, Any], dtype: torch.dtype | None = None
) -> TrainingArguments:
    """`dtype` is that of the frozen weights."""
    on_gpu = torch.cuda.is_available() and not trainer.get("use_cpu")
    in_fp16 = on_gpu and (dtype == torch.float16 or not torch.cuda.is_bf16_supported(including_emulation=False))
    defaults = {
        "per_device_train_batch_size": batch_size,
        "save_steps": 50,
        "train_sampling_strategy": "sequential",
    }
    if stage.steps < _LEAST_WARMED_UP:
        defaults["warmup_steps"] = 0
    if not trainer.keys() & {"fp16", "bf16"}:
        defaults |= {"fp16": in_fp16, "bf16": on_gpu and not in_fp16}
    if on_gpu and not trainer.keys() & set(_CHECKPOINTING):  # an image may have thousands of tokens
        defaults[next(name for name in _CHECKPOINTING if hasattr(TrainingArguments, name))] = True
    return stage_arguments(Recipe([stage], trainer=defaults | trainer, seed=seed), stage, folder, evaluates=False)


def can_train_in(dtype: torch.dtype, arguments: TrainingArguments) -> bool:
    """Whether frozen weights of this dtype go with the fp32 ones that train."""
    return {torch.float32: True, torch.bfloat16: arguments.bf16, torch.float16: arguments.fp16}.get(dtype, False)


def fit(
    student: Answerer,
    teacher: Teacher,
    questions: Sequence[Question],
    folder: str | Path,
    *,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    learning_rate: float | None = None,
    shift: bool = True,
    whiten: bool = True,
    seed: int = 0,
    trainer: dict[str, Any] | None = None,
    log_file: Path | None = None,
) -> None:
    """Train the student, in place, to give the teacher's next-token distribution on the teacher's own answers.

    Args:
        student: From `teacher.student`.
        teacher: It answers the questions that it has not answered before.
        questions: What to train on.
        folder: For checkpoints. If it holds one, training goes on from there.
        steps: Of the optimizer.
        batch_size: Questions a step on each device.
        learning_rate: The peak; by default 4e-4, and less for a language model that is wider than 576.
        shift: Move the stored patches of an image a little each time that the student sees it.
        whiten: Slow the projector's learning along the strongest directions of its input.
        seed: Of the order of the questions, and of the shifts.
        trainer: Fields of transformers' TrainingArguments.
        log_file: By default log.jsonl in the folder.
    """
    if not questions:
        raise ValueError("there are no questions to train on")
    folder, dtype = Path(folder), student.model.get_input_embeddings().weight.dtype
    parts = [name for name, weights in parts_of(student.model).items() if any(each.requires_grad for each in weights)]
    stage = Stage(STAGE, parts, learning_rate or default_rate(student.model), steps=steps)
    arguments = training_arguments(stage, folder, seed, batch_size, trainer or {}, dtype)
    if not can_train_in(dtype, arguments):
        raise ValueError(f"training on {arguments.device} doesn't compute in {dtype}; load the model in torch.float32")
    if problems := prepare(teacher, student, questions):
        raise ValueError(list_problems(list(dict.fromkeys(problems.values()))))
    lengths = [student.length(question) + len(teacher.reply(question).tokens) for question in questions]
    batches = steps * arguments.gradient_accumulation_steps * arguments.world_size
    order = lesson_order(lengths, batches, arguments.per_device_train_batch_size, seed)
    uses = [count() for _ in questions]
    whiteners = whitening.whiteners(student.model, _some_records(student, questions, shift)) if whiten else {}

    folder.mkdir(parents=True, exist_ok=True)
    with _master_weights(student.model):
        model = twin(student.model)  # Trainer changes a model's config, forward and hooks
        override(model, "forward", _forward)
        stage_trainer = _DistillTrainer(
            stage,
            log_file or folder / LOG,
            model=model,
            args=arguments,
            train_dataset=[(questions[index], f"{seed} {index} {next(uses[index])}") for index in order],
            data_collator=_Lessons(student, teacher, shift),
        )
        saved = checkpoints(folder)
        with whitening.whitened(stage_trainer.create_optimizer(), whiteners):
            stage_trainer.train(resume_from_checkpoint=str(saved[-1]) if saved else None)
        stage_trainer.check_weights()
        stage_trainer.accelerator.free_memory()

"""A whole distillation in an output folder: the data, the training, the held-out table and the checkpoint."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments

from mmkernels.hf import patch
from mmkernels.training.batches import SKIP_ADVICE
from mmkernels.training.distill import tower
from mmkernels.training.distill.answerer import Answerer
from mmkernels.training.distill.plan import Plan, make_plan
from mmkernels.training.distill.questions import DEFAULT_PROMPTS, Question, image_sample, with_prompt
from mmkernels.training.distill.scores import Score, score, typical
from mmkernels.training.distill.settings import Distillation
from mmkernels.training.distill.teacher import Teacher
from mmkernels.training.distill.trainer import can_train_in, fit, prepare, trained_weights, training_arguments
from mmkernels.training.files import flush, write_json, writing
from mmkernels.training.folder import DATA_CACHE, HELD_OUT, LOG, MODEL_FILES, Run, choose_run, finish, hold
from mmkernels.training.manifest import list_problems
from mmkernels.training.run import note_bad_records, on_main
from mmkernels.training.start import load_source, set_processor_options

# Takes models and their inputs by name, and gives each one's times to the first token.
Timer = Callable[[dict[str, tuple[PreTrainedModel, dict[str, Any]]]], dict[str, list[float]]]
_MANY_VIEWS = (
    "This processor splits each image into many views, which is slow on a CPU. "
    "For a model that sees one view, pass --processor do_image_splitting=false"
)


@dataclass
class Table:
    """The held-out table, as held_out.json has it. It is empty if nothing was held out."""

    questions: list[dict[str, str | None]] = field(default_factory=list)  # each one's source, prompt and answer
    images: int = 0
    device: str = ""
    dtype: str = ""
    models: dict[str, Score] = field(default_factory=dict)  # "original", "untrained" and "distilled"


def distill(
    settings: Distillation,
    output: str | Path,
    *,
    overwrite: bool = False,
    skip_bad_records: bool = False,
    timer: Timer | None = None,
) -> Table:
    """Make `output` the checkpoint of a merged model that answers as the original does. Returns what was lost.

    Args:
        settings: What to distil, and on what.
        output: A new or empty folder, or that of an unfinished run with these settings, which is then resumed.
        overwrite: Replace another run in `output`, once this one has finished.
        skip_bad_records: Leave out the images and records that can't be used, and list them in bad_records.txt.
        timer: Measures the times to the first token, which are otherwise left out.
    """
    output, recipe = Path(output), settings.recipe
    arguments = _arguments(settings, output)  # this also joins the ranks
    a_step = settings.batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    planned = cache(lambda: make_plan(settings, output / DATA_CACHE, a_step, skip_bad_records))

    def choose() -> tuple[Run, bool]:
        return choose_run(output, recipe, overwrite, lambda run: run.state.get("data") == planned().fingerprint)

    with hold(output) if PartialState().is_main_process else nullcontext():
        run, resumes = on_main(choose)
        table = Table()
        if not (resumes and on_main(lambda: run.is_finished)):  # or it was stopped while it replaced another run
            table = _run(settings, on_main(planned), run, resumes, output, skip_bad_records, timer)
        on_main(lambda: finish(output, Run(run.folder)))
        return table


def _arguments(settings: Distillation, folder: Path, dtype: torch.dtype | None = None) -> TrainingArguments:
    stage = settings.recipe.stages[0]
    return training_arguments(stage, folder, settings.seed, settings.batch_size, settings.trainer, dtype)


def _run(
    settings: Distillation,
    plan: Plan,
    run: Run,
    resumes: bool,
    output: Path,
    skip_bad_records: bool,
    timer: Timer | None,
) -> Table:
    teacher, stored_dtypes = _load_teacher(settings, output / DATA_CACHE)
    student = _make_student(teacher, settings)
    run = on_main(lambda: _begin(run, resumes, settings, plan, teacher))
    image_processor = getattr(teacher.processor, "image_processor", None)
    if teacher.model.device.type == "cpu" and getattr(image_processor, "do_image_splitting", False):
        PartialState().print(_MANY_VIEWS)
    training, held_out = _usable(plan, teacher, student, run, skip_bad_records)
    resumed = f", from {checkpoint.name}," if (checkpoint := run.progress()[1]) else ""
    summary = f"Training for {plan.steps:,} steps{resumed} on {_describe(training)}; held out: {_describe(held_out)}"
    PartialState().print(summary, flush=True)

    table = on_main(lambda: _first_rows(teacher, student, held_out))
    chosen = {name: getattr(settings, name) for name in ("batch_size", "learning_rate", "shift", "seed", "trainer")}
    fit(student, teacher, training, run.stage_folders[0], steps=plan.steps, log_file=run.folder / LOG, **chosen)

    def conclude() -> Table:
        for name, weight in trained_weights(student.model).items():  # so that the table is of the weights as saved
            weight.data.copy_(weight.to(stored_dtypes.of(name)))
        if held_out:
            table.models["distilled"] = score(student, teacher, held_out)
            if timer is not None:
                _add_times(table, timer, teacher, student, typical(teacher, held_out))
            write_json(run.folder / HELD_OUT, asdict(table))
        _save(student, stored_dtypes, run)
        return table

    return on_main(conclude)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in named if tensor.is_floating_point()}


class _StoredDtypes:
    """Those of the original, which the result keeps, so that its frozen weights are the same to the bit."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.by_name = {name: tensor.dtype for name, tensor in _tensors(model).items()}
        self.of_new_weights = model.dtype

    def of(self, name: str) -> torch.dtype:
        return self.by_name.get(name, self.of_new_weights)


def _load_teacher(settings: Distillation, folder: Path) -> tuple[Teacher, _StoredDtypes]:
    model, processor = load_source(settings.recipe, None, dtype="auto")
    set_processor_options(processor, settings.processor)
    if "kernels" in settings.patch:
        patch(model, kernels=settings.patch["kernels"])
    stored_dtypes, arguments = _StoredDtypes(model), _arguments(settings, folder, model.dtype)
    if not can_train_in(model.dtype, arguments):  # as on a CPU, or a GPU without bf16
        for tensor in _tensors(model).values():
            tensor.data = tensor.data.float()
    workers, model = arguments.dataloader_num_workers, model.to(arguments.device)
    return Teacher(model, processor, folder, settings.max_new_tokens, workers, settings.frames), stored_dtypes


def _make_student(teacher: Teacher, settings: Distillation) -> Answerer:
    """Also finds, before any work is done, what would stop every question or the saving."""
    try:
        student = teacher.student(**settings.options)
    except TypeError as error:
        raise ValueError(str(error)) from error
    before, after = teacher.family.options, student.family.options
    if all(getattr(before, name) == getattr(after, name) for name in ("merge_window", "frame_positions", "prompt_cls")):
        raise ValueError(
            "{} already has a merge window of {} x {}, so there is nothing to learn; choose a larger one".format(
                settings.model, *after.merge_window
            )
        )
    for prompt in settings.prompts or DEFAULT_PROMPTS[:1]:
        sample = with_prompt(image_sample(f"the prompt {prompt!r}"), prompt)
        teacher.collator.render(sample, teacher.processor.prompt_text)
    teacher.model.generation_config.validate(strict=True)
    return student


def _begin(run: Run, resumes: bool, settings: Distillation, plan: Plan, teacher: Teacher) -> Run:
    weights = teacher.setup.weights
    if not resumes or run.progress()[1] is None:
        run.begin(settings.recipe, {"data": plan.fingerprint, "weights": weights, MODEL_FILES: []})
    elif run.state["weights"] != weights:
        raise ValueError(
            f"the weights of {settings.model} are not those that the run in {run.folder} began with; "
            "restore them, or choose another folder"
        )
    return run


def _usable(
    plan: Plan, teacher: Teacher, student: Answerer, run: Run, skip_bad_records: bool
) -> tuple[list[Question], list[Question]]:
    """The training and the held-out questions that the processor takes, with the teacher's work on them done."""
    found = prepare(teacher, student, plan.training + plan.held_out)
    problems = plan.problems + list(dict.fromkeys(found.values()))
    if found and not skip_bad_records:
        raise ValueError(f"{list_problems(problems)}\n{SKIP_ADVICE}")
    training, held_out = ([each for each in part if each.key not in found] for part in (plan.training, plan.held_out))
    if not training:
        raise ValueError(f"no record is left to train on; {list_problems(problems)}")
    if PartialState().is_main_process:
        note_bad_records(run, problems)
    return training, held_out


def _count_images(questions: Sequence[Question]) -> int:
    return len({medium for question in questions for medium in question.media})


def _describe(questions: Sequence[Question]) -> str:
    images = _count_images(questions)
    return f"{len(questions):,} question{'s' * (len(questions) != 1)} about {images:,} image{'s' * (images != 1)}"


def _first_rows(teacher: Teacher, student: Answerer, held_out: list[Question]) -> Table:
    if not held_out:
        return Table()
    return Table(
        [{"source": each.sample.where, "prompt": each.prompt, "answer": each.answer} for each in held_out],
        _count_images(held_out),
        str(teacher.model.device),
        str(teacher.model.dtype).removeprefix("torch."),
        {"original": score(teacher, teacher, held_out), "untrained": score(student, teacher, held_out)},
    )


def _add_times(table: Table, timer: Timer, teacher: Teacher, student: Answerer, question: Question) -> None:
    """From the pixels, so with the tower. Training changes no shape, so the two merged models take the same time."""
    pairs = {
        name: (each.model, tower.to_model(each.model, each.collator.prompts([question.sample])))
        for name, each in (("original", teacher), ("merged", student))
    }
    times = timer(pairs)
    for name, row in table.models.items():
        row.first_token_seconds = times[name if name == "original" else "merged"]


def _save(student: Answerer, stored_dtypes: _StoredDtypes, run: Run) -> None:
    for name, tensor in _tensors(student.model).items():
        tensor.data = tensor.data.to(stored_dtypes.of(name))
    draft = run.stage_folders[0] / "partial"
    shutil.rmtree(draft, ignore_errors=True)
    with writing(draft):
        student.model.save_pretrained(draft)
        student.processor.save_pretrained(draft)
        flush(draft)
        draft.rename(run.results[0])

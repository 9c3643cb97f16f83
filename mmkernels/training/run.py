"""Runs a recipe's stages in an output folder, and picks up where an interrupted run stopped."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from mmkernels.hf.core.state import family_in
from mmkernels.training.arguments import check_optimizer, check_trainer, stage_arguments
from mmkernels.training.batches import CheckingCollator, Collator
from mmkernels.training.data import Data
from mmkernels.training.files import atomically
from mmkernels.training.folder import BAD_RECORDS, DATA_CACHE, LOG, Run, choose_run, finish, hold
from mmkernels.training.recipe import Recipe, check_values
from mmkernels.training.stages import check_stage, select_weights
from mmkernels.training.start import load_start
from mmkernels.training.trainer import StageTrainer

T = TypeVar("T")


def train(recipe: Recipe, output: str | Path, *, overwrite: bool = False, skip_bad_records: bool = False) -> Path:
    """Returns the folder of the trained model, for `mmkernels.from_pretrained`.

    Args:
        recipe: What to train, and on what.
        output: A new or empty folder, or that of an unfinished run of this recipe, which is then resumed.
        overwrite: Replace another run in `output`, once this one has finished.
        skip_bad_records: Leave out the records that can't be used, and list them in bad_records.txt.
    """
    output = Path(output)
    arguments = stage_arguments(recipe, recipe.stages[0], output, evaluates=True)  # this also joins the ranks
    read_data = cache(lambda as_format_1: Data(recipe, output / DATA_CACHE, as_format_1))

    def choose() -> tuple[Run, bool]:
        def has_same_data(run: Run) -> bool:
            data = read_data(run.is_format_1)
            if data.problems() and not skip_bad_records:
                data.refuse(data.problems())
            return run.state.get("data") in (None, data.fingerprints())

        return choose_run(output, recipe, overwrite, has_same_data)

    with hold(output) if PartialState().is_main_process else nullcontext():
        run, resumes = on_main(choose)
        as_format_1 = resumes and run.is_format_1
        if not as_format_1:  # such a run may have begun with values that had no effect
            _check_settings(recipe)
        first, checkpoint, saved = run.progress() if resumes else (0, None, None)
        model, processor = load_start(recipe, saved)
        collator = _collator(recipe, model, processor, arguments, as_format_1)

        def check_data() -> Run:
            data = read_data(as_format_1)
            problems = data.problems()
            if not resumes:
                problems += data.check(collator, arguments.dataloader_num_workers, every_sample=False)
            if problems and not skip_bad_records:
                data.refuse(problems)
            if resumes:
                run.note({"data": data.fingerprints()})
            else:
                _begin(run, recipe, data, problems)
            return run

        run = on_main(check_data)
        data = read_data(as_format_1)
        data.skipped = run.state.get("skipped", {})
        for index in range(first, len(recipe.stages)):
            if index > first:  # a clean model, exactly as a resumed run would get it
                del model
                model, checkpoint = load_start(recipe, run.results[index - 1])[0], None
            _train_stage(recipe, index, run, model, collator, data, checkpoint, skip_bad_records)
        return on_main(lambda: finish(output, run))


def check(recipe: Recipe, output: str | Path) -> None:
    """Check the recipe and encode every record, without training. Raises a ValueError that lists all bad records.

    Args:
        recipe: What to check.
        output: The folder that the run will use, where large data is kept for it.
    """
    output = Path(output)
    arguments = stage_arguments(recipe, recipe.stages[0], output, evaluates=True)
    _check_settings(recipe)
    with hold(output):
        collator = _collator(recipe, *load_start(recipe, None), arguments, as_format_1=False)
        data = Data(recipe, output / DATA_CACHE, as_format_1=False)
        if problems := data.problems() + data.check(collator, arguments.dataloader_num_workers, every_sample=True):
            data.refuse(problems)


def on_main(function: Callable[[], T]) -> T:
    """Run on the main rank alone. Every rank gets the result, or the error."""
    ranks = PartialState()
    outcome: list[T | None] = [None]
    if ranks.num_processes == 1:
        return function()
    if ranks.is_main_process:
        try:
            outcome = [function()]
        except (ValueError, OSError, ImportError):
            broadcast_object_list(outcome)
            raise
    if (result := broadcast_object_list(outcome)[0]) is None:
        raise ValueError("the main process stopped; see its message")
    return result


def _check_settings(recipe: Recipe) -> None:
    check_values(recipe)
    check_trainer(recipe.trainer, evaluates=bool(recipe.eval_data or recipe.holdout))


def _collator(recipe: Recipe, model: Any, processor: Any, arguments: Any, as_format_1: bool) -> Collator:
    """Also checks that every stage can run on this model."""
    for stage in recipe.stages:
        check_stage(model, stage)
    check_optimizer(arguments, model)
    family = family_in(model)
    placeholder_ids = [family.token_id(name) for name in family.inputs]
    return Collator(processor, placeholder_ids, recipe.max_length, recipe.frames, as_format_1)


def _begin(run: Run, recipe: Recipe, data: Data, problems: list[str]) -> None:
    for stage in recipe.stages:
        data.split(stage)  # raises if no record is left
    run.begin(recipe, {"data": data.fingerprints(), "skipped": data.skipped})
    note_bad_records(run, problems)


def note_bad_records(run: Run, problems: list[str]) -> None:
    if problems:
        with atomically(run.folder / BAD_RECORDS) as file:
            file.writelines(f"{problem}\n".encode(errors="backslashreplace") for problem in problems)
        print(f"Skipping {len(problems):,} bad records, which {run.folder / BAD_RECORDS} lists")


def _train_stage(
    recipe: Recipe,
    index: int,
    run: Run,
    model: Any,
    collator: Collator,
    data: Data,
    checkpoint: Path | None,
    skip_bad_records: bool,
) -> None:
    stage = recipe.stages[index]
    training, held_out = data.split(stage)
    arguments = stage_arguments(recipe, stage, run.stage_folders[index], evaluates=bool(held_out))
    resumed = f", from {checkpoint.name}" if checkpoint else ""
    PartialState().print(f"Stage {index + 1} of {len(recipe.stages)}, {stage.name}: {', '.join(stage.train)}{resumed}")
    select_weights(model, stage)
    trainer = StageTrainer(
        stage,
        run.folder / LOG,
        model=model,
        args=arguments,
        processing_class=collator.processor,
        train_dataset=training,
        eval_dataset=held_out or None,
        data_collator=CheckingCollator(collator, training, run.folder / BAD_RECORDS if skip_bad_records else None),
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if not trainer.state.global_step:
        raise ValueError(f"stage {stage.name!r} took no step: its {len(training)} samples don't fill a batch")
    if held_out:
        trainer.evaluate()
    trainer.save_result(run.results[index])

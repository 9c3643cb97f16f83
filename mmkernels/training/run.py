"""Runs a recipe's stages in an output folder, and picks up where an interrupted run stopped.

recipe.json          the recipe, which a resumed run must repeat
log.jsonl            losses, step times and peak memory
1-align/             a stage: checkpoint-N/ while it runs, then model/
model/               the last stage's result; its presence means the run is finished
"""

import json
import random
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import TrainingArguments, set_seed

from mmkernels.hf import from_pretrained, patch
from mmkernels.hf.methods.forwards import STATE
from mmkernels.training.assemble import assemble
from mmkernels.training.batches import Collator, check_samples
from mmkernels.training.manifest import Sample, read_manifest
from mmkernels.training.recipe import Recipe, Stage
from mmkernels.training.stages import check_stage, select_weights
from mmkernels.training.trainer import COMPLETE, StageTrainer

Split = tuple[list[Sample], list[Sample]]


def train(recipe: Recipe, output: str | Path, *, overwrite: bool = False) -> Path:
    """Returns the folder of the trained model, for `mmkernels.from_pretrained`."""
    output = Path(output)
    is_fresh = _check_output(recipe, output, overwrite)
    splits = _read_data(recipe)
    folders = [output / f"{number}-{stage.name}" for number, stage in enumerate(recipe.stages, 1)]
    results = [folder / "model" for folder in folders[:-1]] + [output / "model"]
    arguments = [
        _arguments(recipe, stage, folder, bool(splits[stage.data][1]))
        for stage, folder in zip(recipe.stages, folders, strict=True)
    ]
    ranks = PartialState()

    first = 0 if is_fresh else next(index for index, result in enumerate(results) if not result.exists())
    checkpoint = None if is_fresh else _last_checkpoint(folders[first])
    model, processor = _start(recipe, checkpoint or (results[first - 1] if first else None))
    for stage in recipe.stages:
        check_stage(model, stage)
    family = getattr(model, STATE)
    collator = Collator(processor, [family.token_id(name) for name in family.inputs], recipe.max_length, recipe.frames)
    samples = list({sample.where: sample for split in splits.values() for part in split for sample in part}.values())
    own = samples[ranks.process_index :: ranks.num_processes]
    if cut := check_samples(own, collator, arguments[0].dataloader_num_workers):
        print(
            f"{cut} of {len(own)} samples are longer than max_length {recipe.max_length} and lose the end of their text"
        )

    ranks.wait_for_everyone()  # nothing was deleted or written before every rank's checks passed
    if is_fresh and ranks.is_main_process:
        _clear(output)
        (output / "recipe.json").write_text(json.dumps(asdict(recipe), indent=2))
    ranks.wait_for_everyone()

    for index in range(first, len(folders)):
        stage, (training, held_out) = recipe.stages[index], splits[recipe.stages[index].data]
        ranks.print(f"Stage {index + 1} of {len(folders)}, {stage.name}: {', '.join(stage.train)}")
        select_weights(model, stage)
        data = {"train_dataset": training, "eval_dataset": held_out or None, "data_collator": collator}
        trainer = StageTrainer(
            stage, output / "log.jsonl", model=model, args=arguments[index], processing_class=processor, **data
        )
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint and index == first else None)
        if held_out:
            trainer.evaluate()
        trainer.save_model(str(folders[index] / "partial"))
        ranks.wait_for_everyone()
        if ranks.is_main_process:
            (folders[index] / "partial").rename(results[index])
            for old in folders[index].glob("checkpoint-*"):
                shutil.rmtree(old)
        ranks.wait_for_everyone()
        if index + 1 < len(folders):  # a clean model, exactly as a resumed run would get it
            del trainer, model
            model, _ = _start(recipe, results[index])
    return results[-1]


def _check_output(recipe: Recipe, output: Path, overwrite: bool) -> bool:
    """Whether the run starts from the beginning."""
    saved = output / "recipe.json"
    if not saved.exists():
        if output.exists() and any(output.iterdir()):
            raise ValueError(f"{output} holds files that are not a training run; choose an empty folder")
        return True
    if not overwrite and (output / "model").exists():
        raise ValueError(f"{output} holds a finished run; choose another folder, or pass --overwrite")
    if not overwrite and json.loads(saved.read_bytes()) != json.loads(json.dumps(asdict(recipe))):
        raise ValueError(f"{output} holds an unfinished run of another recipe; repeat that one, or pass --overwrite")
    return overwrite


def _clear(output: Path) -> None:
    """Deletes only what an earlier run wrote."""
    output.mkdir(parents=True, exist_ok=True)
    if (saved := output / "recipe.json").exists():
        stages = json.loads(saved.read_bytes())["stages"]
        names = {"model", *(f"{number}-{stage['name']}" for number, stage in enumerate(stages, 1))}
        for folder in output.iterdir():
            if folder.name in names:
                shutil.rmtree(folder)
        (output / "log.jsonl").unlink(missing_ok=True)


def _read_data(recipe: Recipe) -> dict[str | None, Split]:
    """The training and held-out samples for each stage's `data`."""
    given = recipe.eval_data and read_manifest(recipe.eval_data, recipe.media_root)
    splits = {}
    for key in {stage.data for stage in recipe.stages}:
        if (path := key or recipe.data) is None:
            raise ValueError("there is no training data; set `data` in the recipe or pass --data")
        samples = read_manifest(path, recipe.media_root)
        random.Random(recipe.seed).shuffle(samples)
        count = (
            0 if given or not recipe.holdout else min(max(round(recipe.holdout * len(samples)), 1), len(samples) - 1)
        )
        splits[key] = samples[count:], given or samples[:count]
    return splits


def _start(recipe: Recipe, saved: Path | None) -> tuple[Any, Any]:
    set_seed(recipe.seed)
    if saved is None and recipe.start in (None, "tiny", "paper"):
        model, processor = assemble(recipe.start, **recipe.model)
    elif saved is None and recipe.model:
        raise ValueError(f"[model] describes a new model, so it can't be combined with start = {recipe.start!r}")
    else:
        model, processor = from_pretrained(saved or str(recipe.start), dtype=torch.float32)
    if processor is None:
        raise ValueError(f"{recipe.start} has no processor files")
    patch(model, processor, **{"labelled_loss": True, **recipe.patch})
    return model, processor


def _last_checkpoint(folder: Path) -> Path | None:
    complete = [marker.parent for marker in folder.glob(f"checkpoint-*/{COMPLETE}")]
    return max(complete, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)


def _arguments(recipe: Recipe, stage: Stage, folder: Path, evaluates: bool) -> Any:
    has_gpu = torch.cuda.is_available()
    defaults = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.03,
        "bf16": has_gpu,
        "use_cpu": not has_gpu,
        "dataloader_num_workers": 4 * has_gpu,
        "logging_steps": 10,
        "save_steps": 500,
        "save_total_limit": 2,  # the older one covers a kill while the newer is being written
        "eval_strategy": "steps" if evaluates else "no",
        "eval_steps": 500,
        "ddp_find_unused_parameters": True,  # a tower has weights that no stage reaches
        "report_to": "none",
    }
    fixed = {
        "remove_unused_columns": False,
        "prediction_loss_only": True,
        "label_names": ["labels"],
        "seed": recipe.seed,
    }
    schedule = {"learning_rate": stage.learning_rate, "num_train_epochs": stage.epochs, "max_steps": stage.steps}
    try:
        arguments = TrainingArguments(str(folder), **{**defaults, **recipe.trainer, **fixed, **schedule})
    except TypeError as error:
        raise ValueError(f"[trainer]: {error}") from error
    if arguments.n_gpu > 1:
        raise ValueError("for several GPUs, launch with torchrun or accelerate; for one, set CUDA_VISIBLE_DEVICES")
    return arguments

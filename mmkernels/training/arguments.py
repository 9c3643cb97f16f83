"""A stage's TrainingArguments. Each value under [trainer] is used or refused."""

from copy import copy
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from mmkernels.training.recipe import Recipe, Stage
from mmkernels.training.settings import check_table

_FIXED = {
    "remove_unused_columns": False,
    "prediction_loss_only": True,
    "label_names": ["labels"],
    "logging_nan_inf_filter": False,
}
_REFUSED = {
    "learning_rate": "set learning_rate in each stage",
    "num_train_epochs": "set epochs in each stage",
    "max_steps": "set steps in each stage",
    "seed": "set seed at the top of the recipe",
    "output_dir": "pass --output",
    "resume_from_checkpoint": "repeat the command to resume, or set start",
    "save_only_model": "a run resumes from its optimizer's state",
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "Trainer doesn't read it"),
    **dict.fromkeys(("include_for_metrics", "batch_eval_metrics"), "the only metric is the loss"),
    **dict.fromkeys(("use_cache", "length_column_name", "optim_target_modules", *_FIXED), "training fixes it"),
}
_POSITIVE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "save_steps",
    "save_total_limit",
    "eval_steps",
)


def check_trainer(table: dict[str, Any], evaluates: bool) -> None:
    for name, value in table.items():
        if name in _REFUSED and (name not in _FIXED or value != _FIXED[name]):
            raise ValueError(f"[trainer] can't set {name}; {_REFUSED[name]}")
        if type(value) in (int, float) and (value < 0 or (value == 0 and name in _POSITIVE)):
            raise ValueError(f"{name} in [trainer] can't be {value}")
    if table.get("train_sampling_strategy", "random") not in ("random", "sequential"):
        raise ValueError('train_sampling_strategy in [trainer] must be "random" or "sequential"')
    for steps, strategy in (("eval_steps", "eval"), ("save_steps", "save"), ("logging_steps", "logging")):
        if steps in table and table.get(f"{strategy}_strategy", "steps") not in ("steps", "best"):
            raise ValueError(f'{steps} in [trainer] has no effect unless {strategy}_strategy is "steps"')
    if not evaluates and ("eval_steps" in table or table.get("eval_strategy", "no") != "no"):
        raise ValueError(
            "[trainer] sets eval_steps or eval_strategy, but nothing is held out; set holdout or eval_data"
        )


def check_optimizer(arguments: Any, model: Any) -> None:
    """Before the first step, so that a missing package doesn't stop the run later."""
    kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, model)
    name = arguments.optim.value
    if not issubclass(kind, torch.optim.Optimizer) or options.keys() & {"params", "model", "optimizer_dict"}:
        raise ValueError(f"optim = {name!r} in [trainer] makes its own parameter groups, which a stage can't use")
    without = copy(arguments)
    without.optim_args = None
    if arguments.optim_args and options == Trainer.get_optimizer_cls_and_kwargs(without, model)[1]:
        raise ValueError(f"optim_args in [trainer] has no effect on the optimizer {name!r}")


def stage_arguments(recipe: Recipe, stage: Stage, folder: Path, evaluates: bool) -> Any:
    check_table("[trainer]", recipe.trainer, TrainingArguments)
    has_gpu = torch.cuda.is_available()
    defaults = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.03,
        "bf16": has_gpu and not recipe.trainer.get("fp16"),
        "use_cpu": not has_gpu,
        "dataloader_num_workers": 4 * has_gpu,
        "logging_steps": 10,
        "save_steps": 500,
        "save_total_limit": 2,
        "eval_strategy": "steps" if evaluates else "no",
        "eval_steps": 500,
        "ddp_find_unused_parameters": True,  # a tower has weights that no stage reaches
        "report_to": "none",
    }
    own = {
        "output_dir": str(folder),
        "seed": recipe.seed,
        "learning_rate": stage.learning_rate,
        "num_train_epochs": stage.epochs,
        "max_steps": stage.steps,
    }
    try:
        arguments = TrainingArguments(**defaults | recipe.trainer | _FIXED | own)
    except (TypeError, ValueError) as error:
        raise ValueError(f"[trainer]: {error}") from error
    if arguments.n_gpu > 1:
        raise ValueError("for several GPUs, launch with torchrun or accelerate; for one, set CUDA_VISIBLE_DEVICES")
    return arguments

"""What to distil, on what, and for how long."""

import os
from dataclasses import dataclass, field
from typing import Any

from mmkernels.ops.merge.geometry import as_window
from mmkernels.training.arguments import check_trainer
from mmkernels.training.distill.teacher import MAX_NEW_TOKENS, VISUAL_PARTS
from mmkernels.training.distill.trainer import BATCH_SIZE, STAGE
from mmkernels.training.recipe import Recipe, Stage, check_values
from mmkernels.training.settings import check_table

_DEFAULT_PATCH = {"merge_window": 2, "visual_experts": True}
_REFUSED = {  # of the trainer's fields, beside those that no stage may set
    "per_device_train_batch_size": "pass --batch-size",
    "learning_rate": "pass --learning-rate",
    "seed": "pass --seed",
    **dict.fromkeys(("max_steps", "num_train_epochs"), "pass --steps"),
    **dict.fromkeys(("train_sampling_strategy", "auto_find_batch_size"), "the batches are planned beforehand"),
    **dict.fromkeys(("deepspeed", "fsdp"), "each device holds the whole model"),
    **dict.fromkeys(("eval_strategy", "eval_steps", "eval_on_start"), "the held-out table is made at the end"),
}
_OWN_SETTINGS = ("prompts", "learning_rate", "batch_size", "max_new_tokens", "eval_questions")


@dataclass(frozen=True)
class _Record(Recipe):
    """A distillation as its folder keeps it: a recipe of one stage, and the settings that recipes don't have."""

    prompts: list[str] = field(default_factory=list)
    learning_rate: float | None = None
    batch_size: int = 0
    max_new_tokens: int = 0
    eval_questions: int = 0
    no_shift: bool | None = None  # None by default, as in a folder that lacks it


@dataclass(frozen=True)
class Distillation:
    """The settings of one run. Each is checked at once."""

    model: str  # a Hub name or a folder
    data: str  # a folder of images, or anything that a recipe's `data` takes
    patch: dict[str, Any] = field(default_factory=dict)  # options of `patch`, over window 2 with experts
    prompts: list[str] = field(default_factory=list)  # in place of the default ones, and beside the records' own
    steps: int | None = None  # by default 500, or fewer for little data
    batch_size: int = BATCH_SIZE
    learning_rate: float | None = None  # by default it follows the language model's width
    max_new_tokens: int = MAX_NEW_TOKENS
    holdout: float = 0.1  # the share of the images that is held out when there is no eval_data
    eval_data: str | None = None
    eval_questions: int = 64  # the most that the held-out table is made from
    media_root: str | None = None
    ignore_keys: list[str] = field(default_factory=list)
    processor: dict[str, Any] = field(default_factory=dict)  # settings of the processor, saved with it
    trainer: dict[str, Any] = field(default_factory=dict)  # fields of transformers' TrainingArguments
    frames: int = Recipe.frames
    seed: int = 0
    shift: bool = True  # move an image's stored patches a little each time that it is trained on

    def __post_init__(self) -> None:
        for name in ("model", "data", "eval_data", "media_root"):
            if isinstance(path := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(path))
        check_table("the distillation", vars(self), Distillation)
        for name in ("steps", "batch_size", "learning_rate", "max_new_tokens", "eval_questions"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be positive, got {value}")
        for prompt in self.prompts:
            if not prompt.strip():
                raise ValueError("a prompt is empty")
            if prompt.encode(errors="replace").decode() != prompt:
                raise ValueError(f"the prompt {prompt!a} is not UTF-8 text")
        if self.eval_data and self.holdout not in (0, Distillation.holdout):
            raise ValueError("holdout has no effect beside eval_data")
        for name in sorted(self.trainer.keys() & _REFUSED.keys()):
            raise ValueError(f"the trainer's {name} can't be set here; {_REFUSED[name]}")
        check_trainer(self.trainer, evaluates=False)
        check_values(self.recipe)

    @property
    def options(self) -> dict[str, Any]:
        """For `patch`."""
        options = _DEFAULT_PATCH | self.patch
        return options | {"merge_window": list(as_window(options["merge_window"]))}

    @property
    def recipe(self) -> Recipe:
        stage = Stage(STAGE, list(VISUAL_PARTS), self.learning_rate or 1.0, steps=self.steps or Stage.steps)
        names = ("data", "eval_data", "media_root", "ignore_keys", "processor", "trainer", "frames", "seed")
        values = {name: getattr(self, name) for name in (*names, *_OWN_SETTINGS)}
        values["no_shift"] = None if self.shift else True
        holdout = 0 if self.eval_data else self.holdout
        return _Record([stage], start=self.model, patch=self.options, holdout=holdout, **values)

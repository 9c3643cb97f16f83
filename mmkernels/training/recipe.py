"""A recipe: the model, the options of `patch`, and the stages of training."""

import inspect
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from mmkernels.hf import patch
from mmkernels.training.assemble import ModelSpec

PARTS = ("projector", "experts", "adapter", "tower", "language_model")
PRESETS = Path(__file__).with_name("recipes")


@dataclass(frozen=True)
class Stage:
    name: str
    train: list[str]  # of PARTS
    learning_rate: float
    epochs: float = 1.0
    steps: int = -1  # if positive, instead of epochs
    layer_decay: float = 1.0  # each tower layer's rate is this times the next one's
    data: str | None = None  # instead of the recipe's

    def __post_init__(self) -> None:
        if not self.train or set(self.train) - set(PARTS):
            raise ValueError(f"stage {self.name!r} must train some of {', '.join(PARTS)}, got {self.train}")
        if not self.name.replace("-", "_").isidentifier():
            raise ValueError(f"a stage's name is letters, digits, - and _, got {self.name!r}")
        if not (self.learning_rate > 0 and self.epochs > 0 and self.steps != 0 and 0 < self.layer_decay <= 1):
            raise ValueError(
                f"stage {self.name!r} needs a positive learning_rate, epochs and steps, and layer_decay in (0, 1]"
            )


@dataclass(frozen=True)
class Recipe:
    stages: list[Stage]
    data: str | None = None
    eval_data: str | None = None
    holdout: float = 0.02  # the share of `data` that is held out when there is no eval_data
    media_root: str | None = None  # by default, the folder of each manifest
    start: str | None = None  # "tiny", "paper", or any supported model; by default `model` is assembled
    model: dict[str, Any] = field(default_factory=dict)  # fields of ModelSpec
    patch: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)  # fields of transformers' TrainingArguments
    max_length: int = 8192
    frames: int = 30  # taken from a video file
    seed: int = 0


def _check_keys(where: str, table: dict[str, Any], allowed: Any) -> dict[str, Any]:
    if unknown := sorted(set(table) - set(allowed)):
        raise ValueError(f"{where} has no setting {', '.join(unknown)}; it takes {', '.join(allowed)}")
    return table


def load_recipe(source: str) -> Recipe:
    """A preset's name, or a TOML file. Paths in a file are relative to it."""
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}
    path = presets.get(source, Path(source))
    if not path.is_file():
        raise ValueError(f"the recipe {source!r} is neither a file nor one of {', '.join(presets)}")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check_keys("the recipe", table, [item.name for item in fields(Recipe)])
        _check_keys("[model]", table.get("model", {}), [item.name for item in fields(ModelSpec)])
        _check_keys("[patch]", table.get("patch", {}), list(inspect.signature(patch).parameters)[2:])
        stages = [
            _check_keys("a stage", stage, [item.name for item in fields(Stage)]) for stage in table.get("stages", [])
        ]
        if not stages:
            raise ValueError("it needs at least one [[stages]] table")
        for part in (table, *stages):
            part.update(
                {key: str(path.parent / part[key]) for key in ("data", "eval_data", "media_root") if key in part}
            )
        return Recipe(**{**table, "stages": [Stage(**stage) for stage in stages]})
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error

"""A recipe: the model, the options of `patch`, and the stages of training."""

import inspect
import tomllib
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from mmkernels.hf import patch
from mmkernels.images.video import MAX_FRAMES
from mmkernels.training.assemble import ModelSpec
from mmkernels.training.settings import check_keys, check_table

PARTS = ("projector", "experts", "adapter", "tower", "language_model")
PRESETS = Path(__file__).with_name("recipes")
OFFLINE_MODELS = ("tiny", "paper")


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
        check_table(f"stage {self.name!r}", vars(self), Stage)
        if not self.train or set(self.train) - set(PARTS):
            raise ValueError(f"stage {self.name!r} must train some of {', '.join(PARTS)}, got {self.train}")
        if not f"_{self.name}".replace("-", "_").isidentifier() or not self.name:
            raise ValueError(f"a stage's name is letters, digits, - and _, got {self.name!r}")
        has_length = self.epochs > 0 and (self.steps > 0 or self.steps == Stage.steps)
        if not (self.learning_rate > 0 and has_length and 0 < self.layer_decay <= 1):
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
    processor: dict[str, Any] = field(default_factory=dict)  # settings of the processor, saved with it
    ignore_keys: list[str] = field(default_factory=list)  # of records, which would otherwise be used or refused

    def __post_init__(self) -> None:
        check_table("the recipe", vars(self), type(self))
        check_table("[model]", self.model, ModelSpec)
        check_keys("[patch]", self.patch, list(inspect.signature(patch).parameters)[2:])


def check_values(recipe: Recipe) -> None:
    """Refuse a value that is out of range, or that would have no effect."""
    ranges = {
        "holdout": (0 <= recipe.holdout < 1, "a share from 0 to below 1"),
        "max_length": (recipe.max_length > 0, "positive"),
        "frames": (0 < recipe.frames <= MAX_FRAMES, f"from 1 to {MAX_FRAMES:,}"),
        "seed": (0 <= recipe.seed < 2**32, "from 0 to 2**32 - 1"),
    }
    for name, (is_valid, wanted) in ranges.items():
        if not is_valid:
            raise ValueError(f"{name} must be {wanted}, got {getattr(recipe, name)}")
    for name, least in (("resampler_tokens", 1), ("tile", 1), ("max_tiles", 0)):
        if recipe.model.get(name) is not None and recipe.model[name] < least:
            raise ValueError(f"{name} in [model] must be at least {least}, got {recipe.model[name]}")

    unused = {
        "holdout has no effect beside eval_data": recipe.eval_data and recipe.holdout not in (0, Recipe.holdout),
        "data has no effect, as each stage has its own": recipe.data and all(stage.data for stage in recipe.stages),
        f"[model] describes a new model, so it can't be combined with start = {recipe.start!r}": (
            recipe.model and recipe.start not in (None, *OFFLINE_MODELS)
        ),
        'resampler_tokens in [model] has no effect without projector = "resampler"': (
            "resampler_tokens" in recipe.model and recipe.model.get("projector") != "resampler"
        ),
    }
    for stage in recipe.stages:
        unused[f"stage {stage.name!r} has both epochs and steps"] = stage.steps > 0 and stage.epochs != Stage.epochs
        unused[f"layer_decay has no effect in stage {stage.name!r}, which doesn't train the tower"] = (
            stage.layer_decay != 1 and "tower" not in stage.train
        )
    for message, applies in unused.items():
        if applies:
            raise ValueError(message)


def load_recipe(source: str) -> Recipe:
    """A preset's name, or a TOML file. Paths in a file are relative to it."""
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.toml"))}
    path = presets.get(source, Path(source))
    if not path.is_file():
        raise ValueError(f"the recipe {source!r} is neither a file nor one of {', '.join(presets)}")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if not table.get("stages") or not isinstance(table["stages"], list):
            raise ValueError("it needs at least one [[stages]] table")
        check_table("the recipe", table, Recipe)
        for stage in table["stages"]:
            check_table("a stage", stage, Stage)
            if missing := [item.name for item in fields(Stage) if item.default is MISSING and item.name not in stage]:
                raise ValueError(f"each stage needs {' and '.join(missing)}")
        for part in (table, table.get("model", {}), *table["stages"]):
            _rebase(part, path.parent)
        return Recipe(**{**table, "stages": [Stage(**stage) for stage in table["stages"]]})
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _rebase(table: dict[str, Any], folder: Path) -> None:
    for key, value in table.items():
        if key in ("tower", "llm", "prompt_encoder", "start"):  # a folder, or else a model's name
            if not isinstance(value, str):
                raise ValueError(f"{key} must be a model's name or folder, got {value!r}")
            if value not in OFFLINE_MODELS and (folder / value).is_dir():
                table[key] = str(folder / value)
        elif key in ("data", "eval_data", "media_root"):
            table[key] = str(folder / value)

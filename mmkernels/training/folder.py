"""A run's output folder. Nothing in it is deleted before its replacement is complete.

recipe.json          the recipe, which a resumed run must repeat
run.json             the folder's format, and what identifies the data; format 1 began without it
log.jsonl            losses, step times and peak memory
bad_records.txt      the records that were skipped
1-align/             a stage: checkpoint-N/ while it runs, then model/
model/               the last stage's result; its presence means the run is finished
replacement-1/       a run of the same layout, which takes this one's place when it is finished
mmkernels-cache/     large data, until the run is finished
held_out.json        a distillation's table

A distillation's folder is itself the checkpoint. Its model's files end up beside these, and run.json lists them.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmkernels.training.files import UNFINISHED, write_json
from mmkernels.training.recipe import Recipe, Stage

FORMAT = 2
COMPLETE = "complete"  # a file written last, so a checkpoint that a kill cut short is never resumed
BAD_RECORDS, DATA_CACHE, LOG, HELD_OUT = "bad_records.txt", "mmkernels-cache", "log.jsonl", "held_out.json"
MODEL_FILES = "model_files"  # the key in run.json; a run that begins with it has its model moved up
_RECIPE, _STATE, _MODEL, _LOCK = "recipe.json", "run.json", "model", ".lock"
# A finished replacement has the first name while the old run is deleted, and the second while it moves up.
_REPLACING, _MOVING = "replacement-finished", "replacement-moving"
_PATHS = ("data", "eval_data", "media_root", "start")


def checkpoints(stage_folder: Path) -> list[Path]:
    """The complete ones, oldest first."""
    found = [marker.parent for marker in stage_folder.glob(f"checkpoint-*/{COMPLETE}")]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def _read_table(path: Path, key: str) -> dict[str, Any] | None:
    """None unless the file is a JSON object with this key, as ours are."""
    try:
        table = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return table if isinstance(table, dict) and key in table else None


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _stage_names(recipe: dict[str, Any]) -> list[str]:
    return [f"{number}-{Path(stage['name']).name}" for number, stage in enumerate(recipe["stages"], 1)]


class Run:
    """One run's files, in the output folder or in a replacement's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.recipe = _read_table(folder / _RECIPE, "stages")
        self.state = _read_table(folder / _STATE, "format") or {"format": 1 if self.recipe else FORMAT}
        if self.state.get("format") not in (1, FORMAT):
            raise ValueError(f"{folder} holds a run of format {self.state.get('format')}; upgrade mmkernels")

    @property
    def is_format_1(self) -> bool:
        return self.state["format"] == 1

    @property
    def is_finished(self) -> bool:
        return (self.folder / _MODEL).exists() or bool(self.state.get(MODEL_FILES))

    @property
    def stage_folders(self) -> list[Path]:
        return [self.folder / name for name in _stage_names(self.recipe)] if self.recipe else []

    @property
    def results(self) -> list[Path]:
        """Each stage's model, once it has finished."""
        return [folder / _MODEL for folder in self.stage_folders[:-1]] + [self.folder / _MODEL]

    def progress(self) -> tuple[int, Path | None, Path | None]:
        """The stage to run next, its checkpoint if it has one, and the latest saved model."""
        for index, folder in reversed(list(enumerate(self.stage_folders))):
            if self.results[index].exists():
                return index + 1, None, self.results[index]
            if found := checkpoints(folder):
                return index, found[-1], found[-1]
        return 0, None, None

    def differences(self, recipe: Recipe) -> list[str]:
        """The settings in which `recipe` is not this run's."""
        assert self.recipe is not None
        saved, wanted = _settings(self.recipe), _settings(json.loads(json.dumps(asdict(recipe))))
        return [
            name
            for name, value in wanted.items()
            if value != saved.get(name) and not self._is_same_path(name, saved.get(name), value)
        ]

    def _is_same_path(self, name: str, saved: Any, given: Any) -> bool:
        if name.rpartition(".")[2] not in _PATHS or saved is None or given is None:
            return False
        saved_from_here = os.path.join(self.state.get("directory", ""), saved)
        return Path(saved) == Path(given) or os.path.realpath(saved_from_here) == os.path.realpath(given)

    def begin(self, recipe: Recipe, state: dict[str, Any]) -> None:
        """Take the folder, which holds no trained weights, for a new run."""
        self.folder.mkdir(exist_ok=True)
        self.delete()
        self.recipe, self.state = asdict(recipe), {"format": FORMAT}
        self.note(state)
        write_json(self.folder / _RECIPE, self.recipe)

    def note(self, state: dict[str, Any]) -> None:
        self.state = {"directory": os.getcwd()} | self.state | state
        write_json(self.folder / _STATE, self.state)

    def delete(self) -> None:
        """Only what the run wrote. The recipe names the stages' folders, so it goes after them."""
        model_files = [Path(name).name for name in self.state.get(MODEL_FILES, ())]
        names = (*model_files, _MODEL, LOG, BAD_RECORDS, HELD_OUT, _RECIPE, _STATE)
        for path in (*self.stage_folders, *(self.folder / name for name in names)):
            _remove(path)


def _settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Flat, with the defaults of newer settings, and without those that another one overrides."""
    flat = asdict(Recipe([])) | recipe
    if flat["eval_data"]:
        flat["holdout"] = None
    stages = flat.pop("stages")
    for number, stage in enumerate(stages, 1):
        stage = stage | {"epochs": Stage.epochs} if stage["steps"] > 0 else stage
        flat |= {f"stage {number}.{name}": value for name, value in stage.items()}
    return flat | {"stages": len(stages)}


def _replacements(output: Path) -> list[Run]:
    return [Run(state.parent) for state in sorted(output.glob(f"replacement-[0-9]*/{_STATE}"))]


def _check_is_ours(output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise ValueError(f"{output} is a file; the output must be a folder")
    if not output.exists() or Run(output).recipe or (output / _REPLACING).exists() or (output / _MOVING).exists():
        return
    harmless = {_LOCK, DATA_CACHE, _RECIPE + UNFINISHED, _STATE + UNFINISHED, "lost+found"}
    if _read_table(output / _STATE, "directory"):
        harmless.add(_STATE)
    if (output / _RECIPE).is_file() and b'{\n  "stages"'.startswith((output / _RECIPE).read_bytes()[:12]):
        harmless.add(_RECIPE)  # its writing was cut short
    if any(path.name not in harmless for path in output.iterdir()):
        raise ValueError(f"{output} holds files that are not a training run; choose an empty folder")


@contextmanager
def hold(output: Path) -> Iterator[None]:
    """Keep other runs out of the folder. If nothing was written to a new one, it is removed again."""
    _check_is_ours(output)
    is_new = not output.exists()
    output.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise ValueError(f"another run is using {output}; wait for it, or choose another folder") from error
    try:
        yield
    finally:
        if is_new and not any(path.name != _LOCK for path in output.iterdir()):
            shutil.rmtree(output, ignore_errors=True)
        lock.release()


def choose_run(output: Path, recipe: Recipe, overwrite: bool, has_same_data: Callable[[Run], bool]) -> tuple[Run, bool]:
    """The run to continue or the place for a new one, and whether it is to be continued."""
    was_replaced = _complete_replacement(output)
    _lift_model(output)
    current = Run(output)
    is_finished = current.is_finished
    if is_finished and not overwrite:
        raise ValueError(f"{output} holds a finished run; choose another folder, or pass --overwrite")
    candidates = [current] if current.recipe and (was_replaced or not is_finished) else []
    for run in candidates + (_replacements(output) if overwrite else []):
        if run.recipe and not run.differences(recipe) and has_same_data(run):
            return run, True
    if not is_finished and current.progress()[2] is None:
        place = current
    elif overwrite:
        unused = (run for run in _replacements(output) if run.progress()[2] is None)
        folders = (output / f"replacement-{number}" for number in count(1))
        place = next(unused, None) or Run(next(folder for folder in folders if not folder.exists()))
    else:
        changed = current.differences(recipe)
        what = f"of another recipe, which differs in {', '.join(changed)}" if changed else "on other records"
        raise ValueError(f"{output} holds an unfinished run {what}; repeat that one, or pass --overwrite")
    for name in _stage_names(asdict(recipe)):
        if (output / name).exists() and output / name not in current.stage_folders:
            raise ValueError(f"{output / name} is in the way of a stage, and no run wrote it; move it")
    return place, False


def finish(output: Path, run: Run) -> Path:
    """Put a finished run in place, and delete all that it replaces. Returns its model's folder."""
    for folder in run.stage_folders:
        for old in folder.glob("checkpoint-*"):
            _remove(old)
    if run.folder != output:
        run.folder.rename(output / _REPLACING)
        _complete_replacement(output)
        for abandoned in _replacements(output):
            _remove(abandoned.folder)
    _remove(output / DATA_CACHE)
    _lift_model(output)
    return output if MODEL_FILES in run.state else output / _MODEL


def _lift_model(output: Path) -> None:
    """Make the folder of a finished distillation its checkpoint. Each step can be repeated."""
    run, model = Run(output), output / _MODEL
    if MODEL_FILES not in run.state or not model.exists():
        return
    run.note({MODEL_FILES: sorted({*run.state[MODEL_FILES], *os.listdir(model)})})
    for path in (*run.stage_folders, output / DATA_CACHE):
        _remove(path)
    for path in sorted(model.iterdir(), key=lambda path: path.name == "config.json"):  # without which nothing loads
        _remove(output / path.name)
        path.replace(output / path.name)
    model.rmdir()


def _complete_replacement(output: Path) -> bool:
    """Each step can be repeated, so a kill in here costs nothing. Returns whether there was anything to do."""
    if (output / _REPLACING).exists():
        Run(output).delete()
        (output / _REPLACING).rename(output / _MOVING)
    if not (output / _MOVING).exists():
        return False
    for path in sorted((output / _MOVING).iterdir(), key=lambda path: path.name == _MODEL):
        path.replace(output / path.name)
    (output / _MOVING).rmdir()
    return True

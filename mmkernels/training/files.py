"""Writing that leaves a file whole or absent, and errors that name the file."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError, safe_open

UNFINISHED = ".tmp"  # ends the name of a file that is still being written


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """torch, safetensors and tokenizers report a full disk by errors of their own, which name no file."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, (OSError, SafetensorError, RuntimeError)) and type(error) is not Exception:
            raise
        raise OSError(
            f"could not write {path}: {error}. If the disk is full, make room and repeat the command to resume"
        ) from error


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(path.name + UNFINISHED)
    try:
        with writing(path):
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as file:
        file.write(json.dumps(value, indent=2).encode())


def flush(folder: Path) -> None:
    """Put a folder's files on the disk, before what they replace is deleted."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def check_files(folder: Path) -> None:
    """Raises if a model's or checkpoint's folder has a file that was cut short."""
    for path in sorted(folder.glob("*")):
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "pt")
            elif path.name in ("optimizer.pt", "scheduler.pt") or path.match("rng_state*.pth"):
                zipfile.ZipFile(path).close()
            elif path.name in ("config.json", "trainer_state.json", "tokenizer.json"):
                json.loads(path.read_bytes())
        except (SafetensorError, zipfile.BadZipFile, ValueError) as error:
            advice = "; delete its folder to resume from an earlier one" * folder.name.startswith("checkpoint-")
            raise ValueError(f"{path} is damaged or cut short ({error}){advice}") from error

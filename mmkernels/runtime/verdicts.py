"""The first-use check's verdicts on disk, one file each, so that no process can spoil another's.

They lie beside the tuned tables, in a folder for the card, the driver, torch, Triton and mmkernels' own source. A file
that can't be read counts as absent, and one that can't be written costs only a check in the next process.
"""

import hashlib
import json
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from mmkernels.runtime import gpu, native, tuning

_PACKAGE = Path(__file__).parents[1]


class Verdict(NamedTuple):
    problem: str | None


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


@cache
def _source() -> str:
    paths = [*_PACKAGE.glob("ops/**/*.py"), *_PACKAGE.glob("runtime/*.py")]
    paths += [*native.FOLDER.glob("cuda/*"), *native.FOLDER.glob("*.h")]
    return _digest(*[path.read_bytes() for path in sorted(paths)])


def _driver() -> str:
    """The API's version, and the build's where Linux gives it."""
    from cuda.bindings import driver

    build = ""
    with suppress(OSError):
        build = Path("/proc/driver/nvidia/version").read_text()
    return f"{driver.cuDriverGetVersion()[1]} {build}"


def folder(device: torch.device) -> Path:
    import triton

    architecture = gpu.architecture(device)
    card = [tuning.card_name(device), _driver()] if device.type == "cuda" else []
    setting = [*card, str(architecture), torch.__version__, triton.__version__, _source()]
    return tuning.paths(architecture)[0].with_name("verdicts") / _digest(*map(str.encode, setting))


def _path(device: torch.device, subject: str) -> Path:
    return folder(device) / f"{_digest(subject.encode())}.json"


def read(device: torch.device, subject: str) -> Verdict | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads(_path(device, subject).read_bytes())
        if saved["subject"] == subject and isinstance(saved["problem"], str | None):
            return Verdict(saved["problem"])
    return None


def write(device: torch.device, subject: str, verdict: Verdict) -> None:
    path = _path(device, subject)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_text(json.dumps({"subject": subject, "problem": verdict.problem}))
            draft.replace(path)


def forget(device: torch.device) -> None:
    shutil.rmtree(folder(device), ignore_errors=True)

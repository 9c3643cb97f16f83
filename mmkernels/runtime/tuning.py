"""The tables: tile configurations, and which route is faster, by kernel and class of shape. Nothing is timed here.

A key is ``kernel/arithmetic/class/...``; a shorter key stands for all that begin with it. The first table that has an
answer gives it: this card's own, the user's for the architecture, the shipped one for it, and the generic one.
A CPU has only its own table; see `gemm`.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmkernels.runtime import cpu, native

FORMAT = 1
SHIPPED = Path(__file__).with_name("tables")
Config = dict[str, Any]  # a kernel's keyword arguments, or {"library": bool} for a route

trial: dict[str, Config] = {}  # what the tuner is timing just now; see `trying`
generation = 0  # grows whenever an answer may have changed, so whoever remembers one keys it on this


class Table(NamedTuple):
    entries: dict[str, Config]
    measured_on: str | None


@cache
def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


def _own_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("MMKERNELS_TABLES") or caches / "mmkernels")


def cpu_path() -> Path:
    """The table for this kind of CPU, this build of the kernels and this version of torch."""
    return _own_folder() / _safe_name(f"{cpu.name()}_{native.instruction_set}_torch-{torch.__version__}.json")


def paths(architecture: int, card: str = "") -> list[Path]:
    """Where tables are looked for, in order. With `card`, the first is the file that the tuner writes."""
    own = _own_folder()
    general = [own / f"sm_{architecture}.json", SHIPPED / f"sm_{architecture}.json", SHIPPED / "generic.json"]
    return [own / _file_name(card), *general] if card else general


def _file_name(card: str) -> str:
    """Other versions of torch and Triton bring other vendor kernels and other machine code, so they get their own."""
    import triton

    return _safe_name(f"{card}_torch-{torch.__version__}_triton-{triton.__version__}.json")


def _safe_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name)


def read(path: Path) -> Table:
    if not os.path.exists(path):  # which, unlike Path.exists, is also false under a folder that can't be entered
        return Table({}, None)
    try:
        table = json.loads(path.read_bytes())
        if table["format"] != FORMAT:
            raise ValueError(f"it has format {table['format']}, and this release reads format {FORMAT}")
        return Table({key: dict(config) for key, config in dict(table["entries"]).items()}, table.get("measured_on"))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"the tuned table {path} can't be used ({error}); delete it and run mmkernels tune") from error


def store(path: Path, entries: Mapping[str, Config], card: str) -> None:
    """Add `entries`, measured on `card`, to the table at `path`. A reader sees the old table or the new, whole."""
    table = {"format": FORMAT, "measured_on": card, "entries": dict(sorted({**read(path).entries, **entries}.items()))}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(json.dumps(table, indent=1))
        draft.replace(path)
    reload()


def reload() -> None:
    """Read the tables again at their next use."""
    _tables.cache_clear()
    _cpu_table.cache_clear()
    stored.cache_clear()
    _changed()


def _changed() -> None:
    global generation
    generation += 1


@contextmanager
def trying(entries: Mapping[str, Config]) -> Iterator[None]:
    """Put `entries` before every table, in all threads."""
    previous = dict(trial)
    trial.update(entries)
    _changed()
    try:
        yield
    finally:
        trial.clear()
        trial.update(previous)
        _changed()


@cache
def _tables(architecture: int, card: str) -> list[Table]:
    return [read(path) for path in paths(architecture, card)]


_cpu_table = cache(read)


def find(tables: Iterable[Mapping[str, Config]], key: str) -> Config | None:
    """The entry for the longest start of `key`, in the first table that has one."""
    parts = key.split("/")
    for entries in tables:
        for length in range(len(parts), 0, -1):
            if config := entries.get("/".join(parts[:length])):
                return config
    return None


@cache
def stored(architecture: int, key: str, card: str = "") -> Config:
    config = find([table.entries for table in _tables(architecture, card)], key)
    if config is None:
        raise KeyError(f"no configuration for {key}")
    return config


def lookup(architecture: int, key: str, card: str = "") -> Config:
    return (trial and find([trial], key)) or stored(architecture, key, card)


def measured_routes(architecture: int, card: str) -> list[dict[str, Config]]:
    """The route entries of each table that has any. A table that names no card holds no measurement."""
    return _routes(_tables(architecture, card))


def cpu_routes() -> list[dict[str, Config]]:
    """The same for this CPU."""
    return _routes([_cpu_table(cpu_path())])


def _routes(stored: Iterable[Table]) -> list[dict[str, Config]]:
    tables = [trial, *(table.entries for table in stored if table.measured_on)]
    routes = [{key: config for key, config in entries.items() if "library" in config} for entries in tables]
    return [entries for entries in routes if entries]

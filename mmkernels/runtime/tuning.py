"""Tile configurations by kernel and class of shape. Nothing is tuned while a model runs.

A key is ``kernel/arithmetic/class/...``; a shorter key stands for all that begin with it. The user's table, which
`mmkernels tune` writes, comes before the shipped one for the architecture, and that before the generic one.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

FORMAT = 1
SHIPPED = Path(__file__).with_name("tables")
Config = dict[str, Any]

trial: dict[str, Config] = {}  # what `mmkernels tune` is timing just now


def paths(architecture: int) -> list[Path]:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    own = Path(os.environ.get("MMKERNELS_TABLES") or caches / "mmkernels")
    return [own / f"sm_{architecture}.json", SHIPPED / f"sm_{architecture}.json", SHIPPED / "generic.json"]


def read(path: Path) -> dict[str, Config]:
    if not path.exists():
        return {}
    try:
        table = json.loads(path.read_bytes())
        if table["format"] != FORMAT:
            raise ValueError(f"it has format {table['format']}, and this release reads format {FORMAT}")
        return dict(table["entries"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"the tuned table {path} can't be used ({error}); delete it and run mmkernels tune") from error


def store(path: Path, key: str, config: Config, device_name: str) -> None:
    entries = dict(sorted((read(path) | {key: config}).items()))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps({"format": FORMAT, "measured_on": device_name, "entries": entries}, indent=1))
    partial.replace(path)
    stored.cache_clear()


@cache
def stored(architecture: int, key: str) -> Config:
    parts = key.split("/")
    for entries in map(read, paths(architecture)):
        for length in range(len(parts), 0, -1):
            if config := entries.get("/".join(parts[:length])):
                return config
    raise KeyError(f"no configuration for {key}")


def lookup(architecture: int, key: str) -> Config:
    return trial.get(key) or stored(architecture, key)

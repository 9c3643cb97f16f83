"""Tile configurations by kernel and class of shape. Nothing is tuned while a model runs.

A key is ``kernel/arithmetic/class/...``; a shorter key stands for all that begin with it.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

SHIPPED = Path(__file__).with_name("tables")


@cache
def lookup(architecture: int, key: str) -> dict[str, Any]:
    for path in (SHIPPED / f"sm_{architecture}.json", SHIPPED / "generic.json"):
        entries = json.loads(path.read_bytes())["entries"] if path.exists() else {}
        parts = key.split("/")
        for length in range(len(parts), 0, -1):
            if config := entries.get("/".join(parts[:length])):
                return config
    raise KeyError(f"no tile configuration for {key}")

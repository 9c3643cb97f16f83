"""Checks the keys and types of a table of settings."""

import math
from collections.abc import Mapping
from dataclasses import fields
from enum import Enum
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a table",
}


def _options(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _fits(value: Any, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if kind is Literal:
        return value in get_args(annotation)
    if kind in (int, float):
        return type(value) in (int, kind) and math.isfinite(value)
    if kind is list and get_args(annotation) == (str,):
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return isinstance(value, str)
    return isinstance(value, kind) if kind in _TYPE_NAMES or kind is type(None) else True


def check_type(where: str, name: str, value: Any, annotation: Any) -> None:
    options = _options(annotation)
    if not any(_fits(value, option) for option in options):
        names = dict.fromkeys(_TYPE_NAMES.get(get_origin(option) or option) for option in options)
        wanted = " or ".join(name for name in names if name) or "text"
        hint = ", without quotes" * (isinstance(value, str) and not any(option is str for option in options))
        raise ValueError(f"{name} in {where} must be {wanted}{hint}, got {value!r}")


def check_keys(where: str, table: Any, allowed: list[str]) -> None:
    if not isinstance(table, Mapping):
        raise ValueError(f"{where} must be a table, got {table!r}")
    if unknown := sorted(set(table) - set(allowed)):
        known = f"; it takes {', '.join(allowed)}" if len(allowed) < 30 else ""
        raise ValueError(f"{where} has no setting {', '.join(unknown)}{known}")


def check_table(where: str, table: Any, dataclass: Any) -> None:
    """That `table` holds only fields of `dataclass`, with values of their types."""
    types = {item.name: item.type for item in fields(dataclass)}
    check_keys(where, table, list(types))
    for name, value in table.items():
        check_type(where, name, value, types[name])

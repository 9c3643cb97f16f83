"""Collections that every thread adds to for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

Listener = TypeVar("Listener")


@contextmanager
def listening(listeners: list[Listener], listener: Listener) -> Iterator[Listener]:
    """Keeps `listener` among `listeners`. It is removed by identity, since another may be equal to it."""
    listeners.append(listener)
    try:
        yield listener
    finally:
        listeners[:] = [other for other in listeners if other is not listener]

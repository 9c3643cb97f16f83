"""Lets processes share a GPU: they compile and warm up side by side, and each times alone while the others sleep."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FOLDER_VARIABLE = "MMKERNELS_BENCH_TURNS"


class Turns:
    """A process holds `busy` shared while it prepares, and exclusively while it times. From asking for a turn to its
    end it also holds `wanted`, which keeps the others from starting to prepare again."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, the process has the machine to itself."""
        self._is_alone = folder is None
        if folder is not None:
            self._busy, self._wanted = (folder / "busy").open("w"), (folder / "wanted").open("w")
            self._prepare()

    def _prepare(self) -> None:
        fcntl.flock(self._wanted, fcntl.LOCK_EX)
        fcntl.flock(self._busy, fcntl.LOCK_SH)
        fcntl.flock(self._wanted, fcntl.LOCK_UN)

    @contextmanager
    def alone(self) -> Iterator[None]:
        if self._is_alone:
            yield
            return
        fcntl.flock(self._wanted, fcntl.LOCK_SH)
        fcntl.flock(self._busy, fcntl.LOCK_UN)
        fcntl.flock(self._busy, fcntl.LOCK_EX)
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False
            fcntl.flock(self._busy, fcntl.LOCK_UN)
            fcntl.flock(self._wanted, fcntl.LOCK_UN)
            self._prepare()


alone = Turns(Path(os.environ[FOLDER_VARIABLE]) if FOLDER_VARIABLE in os.environ else None).alone

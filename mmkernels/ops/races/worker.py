"""Child processes for untried kernels, since a bad one can end its CUDA context, crash the compiler or hang.

They are started as a module of their own: multiprocessing would run the user's script again in each.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple, TypeVar

import torch

Result = TypeVar("Result")
PATIENCE = 240  # seconds for a start, or for one trial with its compiles
_SDPA_BACK_ENDS = ("flash", "mem_efficient", "cudnn", "math")


class Failure(NamedTuple):
    reason: str
    is_fatal: bool = False  # the process is of no more use
    lacked_memory: bool = False


class _Settings(NamedTuple):
    """What chooses kernels in the user's process."""

    device: int
    fp32_precision: str
    sdpa_back_ends: dict[str, bool]

    @staticmethod
    def current(device: torch.device) -> "_Settings":
        enabled = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _SDPA_BACK_ENDS}
        return _Settings(device.index, torch.backends.cuda.matmul.fp32_precision, enabled)

    def apply(self) -> None:
        torch.cuda.set_device(self.device)
        torch.backends.cuda.matmul.fp32_precision = self.fp32_precision
        for name, is_enabled in self.sdpa_back_ends.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)


class Worker:
    """Calls functions in a child process, which is started when it is needed, and again after it is lost."""

    def __init__(self, device: torch.device) -> None:
        self._settings = _Settings.current(device)
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Result], *args: object) -> Result | Failure:
        if self._process is None:
            self._start()
            if isinstance(failure := self._ask(self._settings.apply), Failure):
                raise ChildProcessError(f"the tuner's child process could not use the GPU: {failure.reason}")
        return self._ask(function, *args)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        # Trials check values themselves, at the real shape. The child finds the modules that this process finds.
        environment = os.environ | {
            "MMKERNELS_VERIFY": "0",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        program = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment | {"OMP_NUM_THREADS": "1"},
            )

    def _ask(self, function: Callable[..., Result], *args: object) -> Result | Failure:
        start = self._log.seek(0, os.SEEK_END)
        try:
            self._connection.send((function, args))
            is_answered = self._connection.poll(PATIENCE)
            reply = self._connection.recv() if is_answered else Failure(f"it took over {PATIENCE} s", is_fatal=True)
        except (EOFError, ConnectionError):
            self._log.seek(start)
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            reply = Failure(": ".join(["its process died", *last_words]), is_fatal=True)
        if isinstance(reply, Failure) and reply.is_fatal:
            self.close()
        return reply

    def interrupt(self) -> None:
        """From any thread: makes a call that is under way return."""
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._log.close()
            self._process = None


def _failure(error: Exception) -> Failure:
    reason = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
    try:
        torch.cuda.synchronize()
    except Exception:  # after an illegal access, every CUDA call fails
        return Failure(reason, is_fatal=True)
    return Failure(reason, lacked_memory=isinstance(error, torch.OutOfMemoryError))


def serve(descriptor: int) -> None:
    """The child's side. It ends with its parent."""
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        while True:
            function, args = connection.recv()
            try:
                reply = function(*args)
            except Exception as error:
                reply = _failure(error)
            connection.send(reply)

"""What a child process does with one race. Each trial starts by checking values against the reference."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from mmkernels.ops.races.cases import Call, Race
from mmkernels.ops.races.referee import Referee
from mmkernels.runtime import backends, tuning

Entries = Mapping[str, tuning.Config]
_CALLS = 20  # in a row, for the wall clock


class WrongValues(Exception):
    pass


class Times(NamedTuple):
    wall: float  # seconds a call, host time included
    device: float


def _calls(race: Race) -> tuple[Call, Call]:
    """Ours and the vendor's, each giving its outputs and then its gradients."""
    torch.manual_seed(0)
    inputs, *forwards = race.case.build(torch.device("cuda", torch.cuda.current_device()))
    leaves = [tensor.requires_grad_() for tensor in inputs[race.trained]]
    with torch.no_grad(), backends.backend("reference"):
        cotangents = [torch.randn_like(out) for out in forwards[0]()] if leaves else []

    def with_backward(forward: Call) -> Call:
        def call() -> Sequence[Tensor]:
            outputs = forward()
            grads = torch.autograd.grad(outputs, leaves, cotangents)
            return [*[out.detach() for out in outputs], *grads]

        return call if leaves else forward

    return with_backward(forwards[0]), with_backward(forwards[1])


@contextmanager
def _checked(referee: Referee, race: Race, entries: Entries) -> Iterator[tuple[Call, Call]]:
    with tuning.trying(entries), torch.set_grad_enabled(race.has_backward):
        ours, vendor = _calls(race)
        with backends.backend("reference"):
            expected = ours()
        if race.is_route and not referee.agrees(vendor(), expected):
            raise WrongValues("the vendor's values differ from the reference's")
        # This fills fresh memory with NaN, so a kernel that skips a tile can't pass on an earlier call's results.
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            agrees = all(referee.agrees(ours(), expected) for _ in range(2))
        finally:
            torch.use_deterministic_algorithms(False)
        if not agrees:
            raise WrongValues("our values differ from the reference's")
        del expected
        yield ours, vendor


def check(referee: Referee, race: Race, entries: Entries) -> None:
    """This also leaves the compiled kernels in Triton's cache, for the process that times them."""
    with _checked(referee, race, entries):
        pass


def time_tiles(referee: Referee, race: Race, entries: Entries) -> float:
    with _checked(referee, race, entries) as (ours, _):
        return referee.device_seconds(ours)


def time_routes(referee: Referee, race: Race, entries: Entries) -> tuple[Times, Times]:
    """Ours and the vendor's."""
    with _checked(referee, race, entries) as calls:
        walls = referee.wall_seconds(calls, _CALLS)
        ours, vendor = (Times(wall, referee.device_seconds(call)) for wall, call in zip(walls, calls, strict=True))
        return ours, vendor

"""Runs races. All candidates are compiled and checked at once, in many processes; one process then times the sound."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol, TypeVar

import torch
from tqdm import tqdm

from mmkernels.ops.races import candidates, trials
from mmkernels.ops.races.cases import Case, Race
from mmkernels.ops.races.referee import Referee
from mmkernels.ops.races.worker import Failure, Worker
from mmkernels.runtime import backends, gpu, tuning

referee = Referee()
ROUTE_MARGIN = 0.95  # a route must take this share of the default's time, or less
NOISE = 0.99  # and tiles this share of the present ones'
_MAX_WORKERS = 16
_WORKER_BYTES = 3 * 2**30  # of GPU memory, for a CUDA context and a case


@dataclass
class Outcome:
    key: str
    winner: tuning.Config | None  # None if nothing could be measured, which leaves the key as it was
    summary: str
    dropped: list[tuple[tuning.Config, str]] = field(default_factory=list)  # candidates, each with the reason

    def __str__(self) -> str:
        reasons = [f"  dropped {config}: {reason}" for config, reason in self.dropped]
        return "\n".join([f"{self.key}: {self.summary}", *reasons])


@dataclass
class TuningReport:
    """What was raced, and where the winners are stored."""

    path: Path | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def winners(self) -> dict[str, tuning.Config]:
        return {outcome.key: outcome.winner for outcome in self.outcomes if outcome.winner is not None}

    def __str__(self) -> str:
        stored = [f"Stored in {self.path}"] if self.winners else []
        return "\n".join([*map(str, self.outcomes), *self.notes, *stored])


def list_races(cases: Iterable[Case], device: torch.device, backward: bool, general: bool = False) -> list[Race]:
    """One race for each key, on its largest case. Tiles come first, so that the vendor's kernels meet the winners.

    With `general`, the key of a product's tiles ends before its sizes, so that the winner serves its whole class.
    """
    races: dict[str, Race] = {}
    for case in sorted(cases, key=lambda case: -torch.Size(case.shape).numel()):
        for race in case.races(device):
            key = re.sub(r"/\d+x\d+/.*", "", race.key) if general and not race.is_route else race.key
            if backward or not race.has_backward:
                races.setdefault(key, race._replace(key=key))
    return sorted(races.values(), key=lambda race: (race.is_route, race.key))


class _Keyed(Protocol):
    @property
    def key(self) -> str: ...


AnyRace = TypeVar("AnyRace", bound=_Keyed)


def select(races: Sequence[AnyRace], only: str) -> list[AnyRace]:
    chosen = [race for race in races if race.key.startswith(only)]
    if only and not chosen:
        raise ValueError(f"no key starts with {only!r}; they are {', '.join(race.key for race in races) or 'none'}")
    return chosen


def obstacle(device: torch.device) -> str | None:
    """Why there is nothing to tune on this device, if that is so."""
    reason = backends.obstacle(device)
    return reason and f"there is nothing to tune on {device}: {reason}"


def table_path(device: torch.device) -> Path:
    if device.type == "cpu":
        return tuning.cpu_path()
    return tuning.paths(gpu.architecture(device), tuning.card_name(device))[0]


def _entrants(race: Race, device: torch.device) -> list[tuning.Config]:
    """The present tiles and then their rivals. In a race of routes, only our kernel needs compiling."""
    if race.is_route:
        return [{"library": False}]
    present = tuning.stored(gpu.architecture(device), race.key, tuning.card_name(device))
    return [present, *[each for each in candidates.for_key(race.key, gpu.architecture(device)) if each != present]]


def _check_all(
    entries: Sequence[tuple[Race, tuning.Config]], workers: Sequence[Worker], bar: Callable[..., tqdm]
) -> list[Failure | None]:
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def check(race: Race, config: tuning.Config) -> Failure | None:
        worker = idle.get()
        try:
            return worker.call(trials.check, referee, race, {race.key: config})
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(len(workers))
    try:
        checks = [pool.submit(check, *entry) for entry in entries]
        return [each.result() for each in bar(checks, desc="Compiling and checking", unit="kernel")]
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.interrupt()
        raise
    finally:
        pool.shutdown()


def _race_tiles(
    worker: Worker, race: Race, configs: Sequence[tuning.Config], present: tuning.Config, winners: trials.Entries
) -> Outcome:
    times, dropped = [], []
    for config in configs:
        result = worker.call(trials.time_tiles, referee, race, {**winners, race.key: config})
        if isinstance(result, Failure):
            dropped.append((config, result.reason))
        else:
            times.append((result, config))
    if not times:
        return Outcome(race.key, None, "no candidate passed", dropped)
    seconds, winner = min(times, key=lambda time: time[0] * (NOISE if time[1] == present else 1))
    before = "".join(f", from {time * 1e6:.1f}" for time, config in times if config == present != winner)
    return Outcome(race.key, winner, f"{seconds * 1e6:.1f} us{before}, with {winner}", dropped)


def _beats(one: trials.Times, other: trials.Times) -> bool:
    """A win on the host alone is none, since in a model the GPU may be what everything waits for."""
    return one.wall <= ROUTE_MARGIN * other.wall and one.device <= other.device


def _race_routes(worker: Worker, race: Race, winners: trials.Entries) -> Outcome:
    result = worker.call(trials.time_routes, referee, race, {**winners, race.key: {"library": False}})
    if isinstance(result, Failure):
        return Outcome(race.key, race.case.route_entry(False, False), f"the default stays: {result.reason}")
    ours, vendor = result
    entry = race.case.route_entry(_beats(ours, vendor), _beats(vendor, ours))
    times = [f"{each.wall * 1e6:.1f} us ({each.device * 1e6:.1f} on the GPU)" for each in result]
    choice = "the vendor's" if entry["library"] else "ours"
    return Outcome(race.key, entry, f"{choice} runs; ours takes {times[0]}, the vendor's {times[1]}")


def _worker_count(device: torch.device) -> int:
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(1, min(len(os.sched_getaffinity(0)), free_bytes // _WORKER_BYTES, _MAX_WORKERS))


def run(races: Sequence[Race], device: torch.device, path: Path, progress: bool = True) -> TuningReport:
    """Each winner is stored in the table at `path` as soon as it is known."""
    report, card = TuningReport(path), tuning.card_name(device)
    if not races:
        return report
    tuning.store(path, {}, card)  # a table that can't be read or written fails now, and not minutes later
    entrants = {race.key: _entrants(race, device) for race in races}
    entries = [(race, config) for race in races for config in entrants[race.key]]

    def bar(items: Iterable[object], **labels: str) -> tqdm:
        return tqdm(items, disable=not progress, **labels)

    workers = [Worker(device) for _ in range(_worker_count(device))]
    with closing(workers[0]) as timer:
        try:
            failures = _check_all(entries, workers, bar)
        finally:
            for worker in workers[1:]:
                worker.close()
        dropped: dict[str, list[tuple[tuning.Config, str]]] = {race.key: [] for race in races}
        for (race, config), failure in zip(entries, failures, strict=True):
            if failure is not None and not failure.lacked_memory:  # which it may not lack once it is alone
                dropped[race.key].append((config, failure.reason))
        for race in bar(races, desc="Timing", unit="race"):
            if race.is_route:
                outcome = _race_routes(timer, race, report.winners)
            else:
                configs, unsound = entrants[race.key], [config for config, _ in dropped[race.key]]
                sound = [config for config in configs if config not in unsound]
                outcome = _race_tiles(timer, race, sound, configs[0], report.winners)
                outcome.dropped += dropped[race.key]
            report.outcomes.append(outcome)
            if outcome.winner is not None:
                tuning.store(path, {race.key: outcome.winner}, card)
    return report

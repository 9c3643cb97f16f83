"""Runs the experiments that have no result yet. To run one again, delete its file or name it."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import machine
from benchmarks.evidence import merging, pictures, regions, speed, target


def experiments(seeds: int) -> dict[str, Callable[[], dict[str, Any]]]:
    """By the name of their result."""
    found = {"original": target.original}
    found |= {f"speed {name}": partial(speed.run, name) for name in speed.MODELS}
    for name in ("window 1 x 2", "window 2", "window 4", "half-size image"):
        found[f"untrained {name}"] = partial(merging.untrained, name)
    for seed in range(seeds):
        found[f"target.{seed}"] = partial(target.run, seed)
        found |= {f"{name}.{seed}": partial(merging.ablation, name, seed) for name in merging.STUDENTS}
        for share in regions.WINDOWS:
            found[f"{share} no CLS.{seed}"] = partial(regions.run, share, False, seed)
            found[f"{share} prompt CLS.{seed}"] = partial(regions.run, share, True, seed)
    return {name.lower().replace(" ", "-"): experiment for name, experiment in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.evidence", description=__doc__)
    parser.add_argument("names", nargs="*", help="as in benchmarks/results/evidence, without .json")
    parser.add_argument("--seeds", type=int, default=1, help="how many each trained experiment has")
    arguments = parser.parse_args()
    known = experiments(arguments.seeds)
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"no experiment is named {', '.join(unknown)}; with these --seeds there are {', '.join(known)}")
    if not all(path.exists() for path in pictures.NEEDS):
        parser.error(f"the pictures need: apt install {pictures.PACKAGES}")
    folder = machine.RESULTS / "evidence"
    folder.mkdir(exist_ok=True)
    for name in arguments.names or [name for name in known if not (folder / f"{name}.json").exists()]:
        print(f"Running {name}")
        machine.save(f"evidence/{name}", known[name]())


if __name__ == "__main__":
    main()

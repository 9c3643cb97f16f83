"""A recipe's data: its files, the records that can't be used, and the split of the rest."""

import random
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path
from typing import NoReturn

import numpy as np

from mmkernels.training.batches import SKIP_ADVICE, Collator, find_bad_samples
from mmkernels.training.manifest import Manifest, Reading, list_problems
from mmkernels.training.recipe import Recipe, Stage
from mmkernels.training.records import Sample
from mmkernels.training.sources import HELD_OUT_SPLITS

CHECK_SECONDS = 45  # for encoding samples before the first step
_HELD_OUT = "eval_data"


class Subset(Sequence[Sample]):
    def __init__(self, manifest: Manifest, indices: np.ndarray) -> None:
        self.manifest, self.indices = manifest, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:  # type: ignore[override]
        return self.manifest[int(self.indices[index])]


class Data:
    """Each file is read once, and named by the first setting that gives it."""

    def __init__(self, recipe: Recipe, cache: Path, as_format_1: bool) -> None:
        self.recipe, self.as_format_1 = recipe, as_format_1
        self.manifests: dict[str, Manifest] = {}
        self._names: dict[str | None, str] = {}
        self.skipped: dict[str, list[int]] = {}  # the samples that a check found bad, by index
        reading = Reading(recipe.media_root, tuple(recipe.ignore_keys), as_format_1=as_format_1)
        for number, stage in enumerate(recipe.stages, 1):
            if (path := stage.data or recipe.data) is None:
                raise ValueError("there is no training data; set `data` in the recipe or pass --data")
            if path not in self._names:
                self._names[path] = f"stage {number}" if stage.data else "data"
                self.manifests[self._names[path]] = Manifest(path, reading, cache)
        if recipe.eval_data:
            self.manifests[_HELD_OUT] = Manifest(recipe.eval_data, reading._replace(splits=HELD_OUT_SPLITS), cache)

    def fingerprints(self) -> dict[str, str]:
        """Of the records and their order, however the file is formatted."""
        return {
            name: blake2b(manifest.digests.astype("<u8").tobytes(), digest_size=16).hexdigest()
            for name, manifest in self.manifests.items()
        }

    def problems(self) -> list[str]:
        """Those that reading found."""
        return [problem for manifest in self.manifests.values() for problem in manifest.problems]

    def refuse(self, problems: list[str]) -> NoReturn:
        for manifest in self.manifests.values():
            manifest.forget()
        raise ValueError(f"{list_problems(problems)}\n{SKIP_ADVICE}")

    def check(self, collator: Collator, workers: int, *, every_sample: bool) -> list[str]:
        """Encode the samples, or as many as time allows, and return what is wrong with them."""
        problems = []
        for name, manifest in self.manifests.items():
            seconds = None if every_sample else CHECK_SECONDS / len(self.manifests)
            found = find_bad_samples(manifest, collator, workers, seconds)
            suspects = manifest.search(collator.control_tokens)
            bad = {index: problem for index in suspects if (problem := collator.text_problem(manifest[index]))}
            # What a partial check reaches depends on the clock, so it must not decide the order of the samples.
            self.skipped[name] = sorted(bad | found.problems if found.checked == len(manifest) else bad)
            problems += [problem for _, problem in sorted((bad | found.problems).items())]
            if found.checked < len(manifest):
                print(
                    f"Read all {len(manifest):,} records of {manifest.path} and encoded {found.checked:,}. The rest "
                    "are encoded as training reaches them; --check encodes all beforehand"
                )
            if found.cut:
                print(
                    f"{found.cut} of {found.checked} samples are longer than max_length {collator.max_length} and lose "
                    "the end of their text"
                )
        return problems

    def _usable(self, name: str) -> np.ndarray:
        manifest = self.manifests[name]
        indices = np.delete(np.arange(len(manifest)), np.array(self.skipped.get(name, []), dtype=int))
        if not len(indices):
            raise ValueError(f"{manifest.path} has no good records")
        return indices

    def split(self, stage: Stage) -> tuple[Subset, Subset]:
        """The stage's training and held-out samples."""
        recipe, name = self.recipe, self._names[stage.data or self.recipe.data]
        manifest, indices = self.manifests[name], self._usable(name)
        share = 0 if recipe.eval_data else recipe.holdout
        if self.as_format_1:
            shuffled = indices.tolist()
            random.Random(recipe.seed).shuffle(shuffled)
            count = min(max(round(share * len(shuffled)), 1), len(shuffled) - 1) if share else 0
            training, held_out = np.array(shuffled[count:]), np.array(shuffled[:count])
        else:
            is_held = held_out_mask(manifest.digests[indices], share, recipe.seed)
            training, held_out = indices[~is_held], indices[is_held]
        if recipe.eval_data:
            return Subset(manifest, training), Subset(self.manifests[_HELD_OUT], self._usable(_HELD_OUT))
        return Subset(manifest, training), Subset(manifest, held_out)


def draw_lots(digests: np.ndarray, seed: int) -> np.ndarray:
    """A number from 0 to 1 for each uint64, which depends on it and the seed alone."""
    salt = int.from_bytes(blake2b(str(seed).encode(), digest_size=8).digest())
    return (digests ^ np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15) / 2.0**64  # the odd factor mixes the bits


def held_out_mask(digests: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Each record draws a lot from its own digest. Only data too small to fill both sides has one record moved."""
    lots = draw_lots(digests, seed)
    is_held = lots < share
    if share and not is_held.any():
        is_held[lots.argmin()] = True
    if is_held.all():
        is_held[lots.argmax()] = False
    return is_held

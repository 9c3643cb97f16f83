"""A data file as a sequence of samples. Small data stays in memory; large data is read once into an Arrow file."""

import json
import os
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmkernels import __version__
from mmkernels.training.files import atomically, writing
from mmkernels.training.records import Sample, locate, parse_record
from mmkernels.training.sources import TRAINING_SPLITS, Unreadable, data_files, import_pyarrow, read_records

IN_MEMORY_BYTES = 4_000_000
_GROUP_BYTES = 128_000  # of rows that are stored, and so read, together
_encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Reading(NamedTuple):
    """How records are to be read."""

    media_root: str | Path | None = None  # by default, the folder of the data
    ignore_keys: Collection[str] = ()
    splits: Sequence[str] = TRAINING_SPLITS
    as_format_1: bool = False  # a run of that format passed over all but a few keys
    needs_answers: bool = True


class _Row(NamedTuple):
    where: str
    text: bytes  # the sample as JSON, with each embedded file as its index in `embedded`
    embedded: list[bytes]


class Manifest(Sequence[Sample]):
    """The good records of a data file, in order.

    Args:
        path: A JSON, JSON Lines or Parquet file, or the folder of a saved data set or of Parquet files.
        reading: How to read its records.
        cache: A folder for large data, where it is found again while its files are unchanged. None holds all in memory.

    Attributes:
        digests: A uint64 for each sample, which depends on its contents alone.
        problems: A message for each bad record.
    """

    def __init__(self, path: str | Path, reading: Reading, cache: Path | None = None) -> None:
        self.path = path = Path(path)
        self.root = os.path.abspath(reading.media_root or path.parent)
        files = data_files(path, reading.splits)
        versions = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
        key = blake2b(repr((versions, self.root, reading[1:], __version__)).encode(), digest_size=8).hexdigest()
        self._file = (cache or Path()) / f"{key}.arrow"
        self._rows: list[_Row] | None = None
        self._reader: tuple[int, Any] | None = None
        self.problems: list[str] = []
        if cache is None or not self._file.with_suffix(".npz").exists():
            self._build(files, reading, spills=cache is not None)
        else:
            with np.load(self._file.with_suffix(".npz")) as index:
                self.digests, self._group_starts = index["digests"], index["group_starts"]
                self.problems = json.loads(index["problems"].tobytes())
        if not len(self) and not self.problems:
            raise ValueError(f"{path} has no records")

    def _build(self, files: list[Path], reading: Reading, spills: bool) -> None:
        digests, size = array("Q"), 0
        rows, held = self._scan(files, reading, digests), []
        for row in rows:
            held.append(row)
            if spills and (size := size + _size(row)) > IN_MEMORY_BYTES:
                break
        else:
            self._rows, self.digests = held, np.array(digests, dtype=np.uint64)
            return
        self._group_starts = np.array(_write_groups(self._file, chain(held, rows)))
        self.digests = np.array(digests, dtype=np.uint64)
        problems = np.frombuffer(json.dumps(self.problems).encode(), dtype=np.uint8)
        with atomically(self._file.with_suffix(".npz")) as index:
            np.savez(index, digests=self.digests, group_starts=self._group_starts, problems=problems)

    def _scan(self, files: list[Path], reading: Reading, digests: "array[int]") -> Iterator[_Row]:
        for file in files:
            name = str(file if file.suffix != ".arrow" or len(files) > 1 else self.path)
            for place, record in read_records(file):
                if isinstance(record, Unreadable):
                    self.problems.append(f"{name}: {record.reason}")
                    continue
                where = f"{name}, {place}"
                if isinstance(record, dict):
                    where += "" if record.get("id") is None else f" (id {record['id']!r:.200})"
                    if reading.as_format_1:
                        record = _format_1_keys(record)
                try:
                    row = self._row(parse_record(where, record, reading.ignore_keys, reading.needs_answers))
                except (ValueError, RecursionError) as error:
                    self.problems.append(f"{where}: {error}")
                    continue
                digest = blake2b(b"".join((row.text, *row.embedded)), digest_size=8).digest()
                digests.append(int.from_bytes(digest))
                yield row

    def _row(self, sample: Sample) -> _Row:
        embedded: list[bytes] = []

        def stored(medium: str | bytes) -> str | int:
            if isinstance(medium, bytes):
                embedded.append(medium)
                return len(embedded) - 1
            if not os.path.isfile(path := os.path.join(self.root, medium)):
                raise ValueError(f"the file {path:.300} does not exist")
            return medium

        text = _encode_json(sample.with_media(stored)[1:])
        try:
            return _Row(sample.where.encode(errors="replace").decode(), text.encode(), embedded)
        except UnicodeEncodeError as error:
            around = text[max(error.start - 20, 0) : error.end]
            raise ValueError(f"the text holds a lone surrogate, half of a character, in {around!a}") from error

    def forget(self) -> None:
        """Have the data read again next time, when files that were missing may be there."""
        if self._rows is None and self.problems:
            self._file.with_suffix(".npz").unlink(missing_ok=True)

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, index: int) -> Sample:  # type: ignore[override]
        index = range(len(self))[index]
        if self._rows is not None:
            row = self._rows[index]
        else:
            group = int(np.searchsorted(self._group_starts, index, side="right")) - 1
            row = _Row(**self._group(group).slice(index - self._group_starts[group], 1).to_pylist()[0])
        sample = Sample(row.where, *json.loads(row.text))
        return locate(sample.with_media(lambda item: row.embedded[item] if isinstance(item, int) else item), self.root)

    def _group(self, number: int) -> Any:
        if self._reader is None or self._reader[0] != os.getpid():  # a loader's workers each open their own
            pyarrow = import_pyarrow()
            self._reader = os.getpid(), pyarrow.ipc.open_file(pyarrow.OSFile(str(self._file)))
        return self._reader[1].get_batch(number)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}

    def search(self, words: Collection[str]) -> list[int]:
        """The indices of the samples that may hold one of these words, found without decoding them."""
        pattern = re.compile(b"|".join(re.escape(_encode_json(word)[1:-1].encode()) for word in words) or b"$^")
        if self._rows is not None:
            texts: Iterator[bytes] = (row.text for row in self._rows)
        else:
            groups = map(self._group, range(len(self._group_starts)))
            texts = (text for group in groups for text in group["text"].to_pylist())
        return [index for index, text in enumerate(texts) if pattern.search(text)]


def _format_1_keys(record: dict[str, Any]) -> dict[str, Any]:
    if isinstance(turns := record.get("conversations"), list) and all(isinstance(turn, dict) for turn in turns):
        turns = [{"from": turn.get("from"), "value": turn.get("value")} for turn in turns]
    return {"conversations": turns, "image": record.get("image", record.get("images")), "video": record.get("video")}


def _size(row: _Row) -> int:
    return len(row.text) + sum(map(len, row.embedded))


def _write_groups(file: Path, rows: Iterator[_Row]) -> list[int]:
    """Returns the index of each group's first row."""
    pyarrow = import_pyarrow()
    kinds = pyarrow.string(), pyarrow.binary(), pyarrow.large_list(pyarrow.large_binary())
    schema = pyarrow.schema(zip(_Row._fields, kinds, strict=True))
    group: list[_Row] = []
    starts, size = [0], 0
    with writing(file):
        file.parent.mkdir(exist_ok=True)
    with atomically(file) as sink, pyarrow.ipc.new_file(sink, schema) as writer:
        for row in chain(rows, [None]):
            if row is None or size > _GROUP_BYTES:
                writer.write_batch(pyarrow.record_batch(list(map(list, zip(*group, strict=True))), schema=schema))
                starts.append(starts[-1] + len(group))
                group, size = [], 0
            if row is not None:
                group.append(row)
                size += _size(row)
    return starts[:-1]


def list_problems(problems: Sequence[str]) -> str:
    return problems[0] if len(problems) == 1 else "\n  ".join([f"{len(problems):,} records are bad:", *problems])


def read_manifest(path: str | Path, media_root: str | Path | None = None) -> list[Sample]:
    """Every sample of a data file, in memory. Raises a ValueError that lists all bad records.

    Args:
        path: A JSON, JSON Lines or Parquet file, or the folder of a saved data set or of Parquet files.
        media_root: Where paths in records start; by default, the folder that holds `path`.
    """
    manifest = Manifest(path, Reading(media_root))
    if manifest.problems:
        raise ValueError(list_problems(manifest.problems))
    return list(manifest)

"""Streams raw records from JSON, JSON Lines, Parquet and saved data sets, holding only a few at a time."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TextIO, TypeVar

MAX_RECORD_BYTES = 16_000_000  # in a JSON file
TRAINING_SPLITS, HELD_OUT_SPLITS = ("train",), ("validation", "test")
_TOO_LONG = f"is longer than the limit of {MAX_RECORD_BYTES // 10**6} MB"
_IMAGE_NAME = re.compile(r"\.(a?png|jpe?g|jpe|jfif|jp2|webp|gif|bmp|tiff?|hei[cf]|avif|p[bgpn]m|tga)$", re.IGNORECASE)
_NOT_PICTURES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")  # folders of metadata, thumbnails and deleted files
_CHUNK = 1 << 20
_BLANK = re.compile(r"[ \t\r\n]*")
_ROWS_AT_ONCE = 64
T = TypeVar("T")


class Unreadable(NamedTuple):
    """In place of a record that can't be parsed, where the records after it still can."""

    reason: str


def import_pyarrow() -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError("Parquet, saved data sets and large data need pyarrow: pip install pyarrow") from error
    return pyarrow


def data_files(path: Path, splits: Sequence[str]) -> list[Path]:
    """The files that hold the records. Of a folder with several splits, those of the first of `splits` that it has."""
    if not path.is_dir():
        if not path.exists():
            raise FileNotFoundError(f"the data {path} does not exist")
        if _IMAGE_NAME.search(path.name):
            raise ValueError(f"the data {path} is a single image, not a file of records or a folder")
        return [path]
    if (path / "dataset_dict.json").exists():
        found = {name: name for name in json.loads((path / "dataset_dict.json").read_bytes())["splits"]}
        return data_files(path / _choose_split(path, found, splits), splits)
    if (path / "state.json").exists():
        return [path / file["filename"] for file in json.loads((path / "state.json").read_bytes())["_data_files"]]
    shards: dict[str, list[Path]] = {}
    for file in sorted(path.glob("*.parquet")):
        split = re.match("train|validation|test", file.name)
        shards.setdefault(split[0] if split else "", []).append(file)
    if not shards:
        raise ValueError(f"the folder {path} holds neither a saved data set nor Parquet files")
    return _choose_split(path, shards, splits)


def is_image_folder(path: Path) -> bool:
    """Whether this is a folder, and not one that `data_files` reads. A table among images is taken for their notes."""
    if not path.is_dir():
        return False
    names = set(os.listdir(path)) - {"metadata.parquet"}
    has_tables = "dataset_dict.json" in names or any(name.endswith((".parquet", ".arrow")) for name in names)
    return not has_tables or any(map(_IMAGE_NAME.search, names))


def image_files(folder: Path) -> list[str]:
    """The paths from `folder` of the images at any depth, in order. Hidden files and other files are passed over."""

    def fail(error: OSError) -> None:
        raise error

    found, visited = [], set()
    for parent, children, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # links may form a loop
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not name.startswith(".") and name not in _NOT_PICTURES)
        images = [name for name in names if _IMAGE_NAME.search(name) and not name.startswith(".")]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in sorted(images)]
    if not found:
        raise ValueError(f"the folder {folder} holds no images (JPEG, PNG, WebP and the like), and no saved data set")
    return found


def _choose_split(path: Path, found: dict[str, T], splits: Sequence[str]) -> T:
    for name in (*splits, *list(found) * (len(found) == 1)):
        if name in found:
            return found[name]
    raise ValueError(f"{path} has the splits {', '.join(found)}, but not {' or '.join(splits)}; name the one to use")


def read_records(file: Path) -> Iterator[tuple[str, Any]]:
    """Each record, or an `Unreadable`, after its place in the file."""
    if file.suffix.lower() in (".parquet", ".arrow"):
        yield from _table_rows(file)
        return
    try:
        with file.open(encoding="utf-8-sig") as text:
            is_list = text.read(4096).lstrip().startswith("[")
            text.seek(0)
            yield from _list_items(file, text) if is_list else _lines(file, text)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8 ({error})") from error


def _lines(file: Path, text: TextIO) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line.encode()) > MAX_RECORD_BYTES:
            raise ValueError(f"{file}, line {number} {_TOO_LONG}")
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                record = Unreadable(f"line {number} is not valid JSON: {getattr(error, 'msg', error)}")
            yield f"line {number}", record


def _list_items(file: Path, text: TextIO) -> Iterator[tuple[str, Any]]:
    decoder, buffer, at = json.JSONDecoder(), "", 0

    def read_more() -> bool:
        nonlocal buffer, at
        more = text.read(_CHUNK)
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    def peek() -> str:
        nonlocal at
        while (at := _BLANK.match(buffer, at).end()) == len(buffer) and read_more():  # type: ignore[union-attr]
            pass
        return buffer[at : at + 1]

    number, separator = 0, peek()
    at += 1
    while peek() != "]":
        number += 1
        while True:
            try:
                record, at = decoder.raw_decode(buffer, at)
                break
            except (ValueError, RecursionError) as error:  # or the buffer ends within the record
                is_long = len(buffer) - at > MAX_RECORD_BYTES
                if is_long or not read_more():
                    reason = f"is not valid JSON: {getattr(error, 'msg', error)}" + f"; or it {_TOO_LONG}" * is_long
                    raise ValueError(f"{file}, record {number} {reason}") from error
        yield f"record {number}", record
        if (separator := peek()) not in (",", "]"):
            raise ValueError(f"{file} is not valid JSON: a comma or ] must follow record {number}")
        at += separator == ","
    at += 1
    if peek():
        raise ValueError(f"{file} is not valid JSON: there is text after the list")


def _table_rows(file: Path) -> Iterator[tuple[str, Any]]:
    pyarrow, number = import_pyarrow(), 0
    try:
        with pyarrow.OSFile(str(file)) as source:  # not mapped, so that what has been read leaves memory
            if file.suffix.lower() == ".arrow":
                batches = pyarrow.ipc.open_stream(source)
            else:
                table = pyarrow.parquet.ParquetFile(source, buffer_size=_CHUNK, pre_buffer=False)
                batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            for batch in batches:
                with_json = [column for column in batch.schema if "arrow.json" in str(column.type)]
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        row |= {column.name: _decode_json(row[column.name], column.type) for column in with_json}
                        yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{file} cannot be read{f' past row {number}' * bool(number)}: {error}") from error


def _decode_json(value: Any, kind: Any) -> Any:
    """`datasets` stores values whose type varies between rows as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list):
        return [_decode_json(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {name: _decode_json(item, kind.field(name).type) for name, item in value.items()}
    return value

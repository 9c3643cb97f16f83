"""Reads training data in the LLaVA conversation format, as one JSON list or as JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mmkernels.images.video import check_frames

MAX_LINE_BYTES = 16_000_000
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_PLACEHOLDER = re.compile(r"<(image|video)>")


class Sample(NamedTuple):
    where: str  # the file and record, for messages
    messages: list[dict[str, Any]]  # as chat templates take them
    images: list[Any]
    videos: list[Any]  # each a file or a list of frames


def read_manifest(path: str | Path, media_root: str | Path | None = None) -> list[Sample]:
    path = Path(path)
    root, samples = Path(media_root or path.parent), []
    for place, record in _records(path):
        where = f"{path}, {place}" + (f" (id {record['id']!r})" if isinstance(record, dict) and "id" in record else "")
        try:
            samples.append(_sample(where, record, root))
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from error
    if not samples:
        raise ValueError(f"{path} has no records")
    return samples


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    where = str(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            is_list = file.read(4096).lstrip().startswith("[")
            file.seek(0)
            if is_list:
                yield from ((f"record {number}", record) for number, record in enumerate(json.load(file), 1))
                return
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), 1):
                where = f"{path}, line {number}"
                if len(line.encode()) > MAX_LINE_BYTES:
                    raise ValueError(f"{where} is longer than the limit of {MAX_LINE_BYTES // 10**6} MB")
                if line.strip():
                    yield f"line {number}", json.loads(line)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from error


def _files(names: Any, key: str, root: Path) -> list[Path]:
    names = [] if names in (None, "") else [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f'"{key}" must be a path or a list of paths, got {names!r:.80}')
    if names:
        check_frames(len(names))
    paths = [root / name.replace("\\", "/") for name in names]
    for path in paths:
        if not path.is_file():
            raise ValueError(f"the {key} {path} does not exist")
    return paths


def _role(turn: dict[str, Any]) -> str | None:
    return _ROLES.get(str(turn.get("from")).strip().lower())


def _sample(where: str, record: Any, root: Path) -> Sample:
    turns = record.get("conversations") if isinstance(record, dict) else None
    if not isinstance(turns, list) or not turns:
        raise ValueError('a record must be an object with a list of "conversations"')
    for turn in turns:
        if not isinstance(turn, dict) or _role(turn) is None or not isinstance(turn.get("value"), str):
            raise ValueError(f'each turn needs "from" (human, gpt or system) and a text "value", got {turn!r:.80}')
    roles, texts = [str(_role(turn)) for turn in turns], [turn["value"] for turn in turns]
    first = int(roles[0] == "system")
    if not roles[first:] or roles[first:] != ["user", "assistant"] * (len(roles[first:]) // 2):
        raise ValueError(f"turns must alternate from human to gpt and end with gpt, got {', '.join(roles)}")
    if any(role != "user" and _PLACEHOLDER.search(text) for role, text in zip(roles, texts, strict=True)):
        raise ValueError("only a human turn may hold <image> or <video>")
    if not all(text.strip() for text in texts[first + 1 :: 2]):
        raise ValueError("an answer is empty")

    images = _files(record.get("image", record.get("images")), "image", root)
    frames = _files(record.get("video"), "video", root)
    videos = [] if not frames else [frames] if isinstance(record["video"], list) else frames
    if videos and not images:  # LLaVA's video sets mark the video with <image>
        texts = [text.replace("<image>", "<video>") for text in texts]
    for kind, media in (("video", videos), ("image", images)):
        count = sum(text.count(f"<{kind}>") for text in texts)
        if count == 0:
            texts[first] = f"<{kind}>\n" * len(media) + texts[first]
        elif count != len(media):
            raise ValueError(f"the text has {count} <{kind}> placeholders, but the record has {len(media)} {kind}s")
    return Sample(
        where,
        [{"role": role, "content": _parts(text)} for role, text in zip(roles, texts, strict=True)],
        images,
        videos,
    )


def _parts(text: str) -> list[dict[str, str]]:
    pieces = enumerate(_PLACEHOLDER.split(text))  # text, kind, text, kind, ...
    return [{"type": piece} if index % 2 else {"type": "text", "text": piece} for index, piece in pieces if piece]

"""Turns one record, in LLaVA's format or the `messages` format, into a sample. Nothing in it is dropped unsaid."""

import base64
import os
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple

from mmkernels.images.video import check_frames

Medium = str | bytes  # a file's path, or its contents
Video = Medium | list[Medium]  # a file, or its frames
Message = dict[str, Any]  # a turn, as chat templates take it

_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_PLACEHOLDER = re.compile(r"<(image|video)>")
_USED_KEYS = frozenset(("id", "conversations", "messages", "system", "image", "images", "video", "videos"))
# A record that has one of these but no turns was meant to have some.
_TURN_NAMES = frozenset(("system", "question", "prompt", "query", "instruction", "answer"))
_TURN_KEYS = frozenset(("from", "value", "role", "content"))
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv")
_MEDIA_SUFFIXES = (
    *_VIDEO_SUFFIXES,
    *(".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".avif", ".wav", ".mp3", ".flac"),
)
_NAMES_INPUT = re.compile(
    r"([a-z]+_)?(image|img|video|audio|frame|photo|picture|media)s?_?(path|file|file_?name|name|url|uri|data|bytes"
    r"|base64|b64|list|\d+)?s?|system(_?(prompt|message))?|tools|history|conversations?|messages"
)


class Sample(NamedTuple):
    where: str  # the file and record, for messages
    messages: list[Message]
    images: list[Any]  # each a Medium
    videos: list[Any]  # each a Video

    def problem(self, error: Exception) -> str:
        """The error's message, naming this sample once."""
        return str(error) if self.where in str(error) else f"{self.where}: {error}"

    def with_media(self, change: Callable[[Any], Any]) -> "Sample":
        """A copy in which `change` was applied to each image, video file and frame."""
        videos = [list(map(change, video)) if isinstance(video, list) else change(video) for video in self.videos]
        return Sample(self.where, self.messages, list(map(change, self.images)), videos)


def parse_record(where: str, record: Any, ignore_keys: Collection[str] = (), needs_answers: bool = True) -> Sample:
    """Paths stay as the record has them. Raises a ValueError that says what is wrong.

    Without `needs_answers` the turns may end with a question, and a record of media alone gives a sample with no turns.
    """
    if not isinstance(record, dict):
        raise ValueError('a record must be an object with a list of "conversations" or "messages"')
    record = {key: value for key, value in record.items() if not _is_empty(value) and key not in ignore_keys}
    turns = _one_of(record, "conversations", "messages")
    if turns is None and not needs_answers and not record.keys() & _TURN_NAMES:
        turns = []
    if not isinstance(turns, list):
        raise ValueError('a record must be an object with a list of "conversations" or "messages"')
    images = [_medium(image, "image") for image in _as_list(_one_of(record, "image", "images"))]
    videos = _videos(record)
    inline: dict[str, list[Any]] = {"image": [], "video": []}
    messages = [_message(turn, inline, ignore_keys) for turn in turns]
    if (inline["image"] and images) or (inline["video"] and videos):
        raise ValueError("media are named both in the turns and beside them; keep one of the two")
    images, videos = images or inline["image"], videos or inline["video"]
    for key in record.keys() - _USED_KEYS:
        if _names_input(key, record[key], has_media=bool(images or videos)):
            raise ValueError(
                f'"{key}" would not be used; rename it to "image", "video" or "system", or list it in ignore_keys'
            )

    if not messages:
        return Sample(where, [], images, videos)
    if "system" in record:
        if messages[0]["role"] == "system" or not isinstance(record["system"], str):
            raise ValueError('"system" must be text, and can\'t be combined with a system turn')
        messages.insert(0, {"role": "system", "content": _split_text(record["system"])})
    if not needs_answers and messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
        messages.pop()
    first = _check_turns(messages, needs_answers)
    for frames in (images, *(video for video in videos if isinstance(video, list))):
        if frames:
            check_frames(len(frames))
    _place_media(messages, first, len(images), len(videos))
    return Sample(where, messages, images, videos)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, (str, list, dict)) and not value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _one_of(record: dict[str, Any], key: str, other: str) -> Any:
    if key in record and other in record and _as_list(record[key]) != _as_list(record[other]):
        raise ValueError(f'"{key}" and "{other}" differ; keep one of the two')
    return record.get(key, record.get(other))


@lru_cache(1024)
def _is_input_name(key: str) -> bool:
    return bool(_NAMES_INPUT.fullmatch(re.sub(r"[\s-]", "_", key.strip().lower())))


def _names_input(key: str, value: Any, has_media: bool) -> bool:
    """Whether an unknown key seems to hold something for the model, rather than a note about the record."""
    if isinstance(value, (int, float)):
        return False
    if _is_input_name(key):
        return True
    if isinstance(value, (list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return any(_names_input("", item, has_media) for item in items)
    if isinstance(value, str):
        return value.startswith("data:image/") or (not has_media and value[-5:].lower().endswith(_MEDIA_SUFFIXES))
    return isinstance(value, bytes)


def _medium(value: Any, kind: str) -> Medium:
    if isinstance(value, dict) and isinstance(value.get("bytes"), str):
        return _from_base64(value["bytes"], kind)
    if isinstance(value, dict):  # as `datasets` and chat APIs store them
        value = value.get("bytes") or value.get("path") or value.get("url") or value
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value:
        raise ValueError(f'each "{kind}" must be a path or embedded data, got {value!r:.80}')
    if value.startswith("data:"):
        return _from_base64(value.partition("base64,")[2], kind)
    if value.startswith(("http://", "https://")):
        raise ValueError(f"the {kind} {value:.200} is a URL; download it, and give its path")
    return value.removeprefix("file://").replace("\\", "/")


def _from_base64(text: str, kind: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"an embedded {kind} is not valid base64: {error}") from error


def _video(value: Any) -> Video:
    return [_medium(frame, "video") for frame in value] if isinstance(value, list) else _medium(value, "video")


def _videos(record: dict[str, Any]) -> list[Video]:
    """A list under "video" is one video's frames, unless it names video files."""
    given = _one_of(record, "video", "videos")
    if "video" in record and isinstance(given, list):
        are_files = all(isinstance(name, str) and name.lower().endswith(_VIDEO_SUFFIXES) for name in given)
        given = given if are_files else [given]
    return [_video(video) for video in _as_list(given)]


def _message(turn: Any, inline: dict[str, list[Any]], ignore_keys: Collection[str]) -> dict[str, Any]:
    """Media that the turn itself holds are added to `inline`."""
    fields = turn if isinstance(turn, dict) else {}
    role = _ROLES.get(str(fields.get("from") or fields.get("role")).strip().lower())
    content = fields.get("content") if fields.get("value") is None else fields["value"]
    if role is None or not isinstance(content, (str, list)):
        raise ValueError(
            'each turn needs "from" (human, gpt or system) and a text "value", or "role" (user, assistant or system) '
            f'and "content", got {turn!r:.80}'
        )
    for key in fields.keys() - _TURN_KEYS if len(fields) > 2 else ():
        value = fields[key]
        changes_loss = key in ("weight", "loss", "loss_weight", "train") and role == "assistant" and value != 1
        is_input = key in ("tool_calls", "reasoning_content", "thinking") or _names_input(key, value, has_media=False)
        if (changes_loss or is_input) and not _is_empty(value) and key not in ignore_keys:
            raise ValueError(f'a turn\'s "{key}" would not be used; remove it, or list it in ignore_keys')
    parts = _split_text(content) if isinstance(content, str) else [_part(part, inline) for part in content]
    return {"role": role, "content": parts}


def _split_text(text: str) -> list[dict[str, str]]:
    if "<" not in text:
        return [{"type": "text", "text": text}] if text else []
    pieces = enumerate(_PLACEHOLDER.split(text))  # text, kind, text, kind, ...
    return [{"type": piece} if index % 2 else {"type": "text", "text": piece} for index, piece in pieces if piece]


def _part(part: Any, inline: dict[str, list[Any]]) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind not in ("image", "image_url", "video", "video_url"):
        raise ValueError(f"a part of a turn must be a text, an image or a video, got {part!r:.80}")
    keys = (kind, "path", "url", "base64")
    key, kind = next((key for key in keys if not _is_empty(part.get(key))), None), kind.removesuffix("_url")
    if key == "base64" and not str(part[key]).startswith("data:"):
        inline[kind].append(_from_base64(str(part[key]), kind))
    elif key is not None:
        inline[kind].append(_medium(part[key], kind) if kind == "image" else _video(part[key]))
    return {"type": kind} if part.get("index") is None else {"type": kind, "index": part["index"]}


def _check_turns(messages: list[Message], needs_answers: bool) -> int:
    """Returns the index of the first question."""
    roles = [message["role"] for message in messages]
    first = int(roles[:1] == ["system"])
    turns = roles[first:] + ["assistant"] * (not needs_answers and roles[-1:] == ["user"])
    if not turns or turns != ["user", "assistant"] * (len(turns) // 2):
        ending = " and end with gpt" * needs_answers
        raise ValueError(f"turns must alternate from human to gpt{ending}, got {', '.join(roles)}")
    for message in messages:
        if message["role"] != "user":
            has_text = message["role"] == "system"
            for part in message["content"]:
                if "text" not in part:
                    raise ValueError("only a human turn may hold <image> or <video>")
                has_text = has_text or bool(part["text"].strip())
            if not has_text:
                raise ValueError("an answer is empty")
    return first


def _place_media(messages: list[dict[str, Any]], first: int, images: int, videos: int) -> None:
    """Media without placeholders go before the first question."""
    slots = [part for message in messages[first::2] for part in message["content"] if "text" not in part]
    if videos and not images:  # LLaVA's video sets mark the video with <image>
        for slot in slots:
            slot["type"] = "video"
    for kind, count in (("video", videos), ("image", images)):
        own = [slot for slot in slots if slot["type"] == kind]
        if any(slot.pop("index", number) != number for number, slot in enumerate(own)):
            raise ValueError(f'each {kind} part\'s "index" must count up from 0, as the {kind}s are used in order')
        if own and len(own) != count:
            raise ValueError(f"the text has {len(own)} <{kind}> placeholders, but the record has {count} {kind}s")
        if count and not own:
            parts = messages[first]["content"]
            start = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
            parts[:0] = _split_text(f"<{kind}>\n" * count)
            parts[2 * count - 1]["text"] += start


def locate(sample: Sample, root: str) -> Sample:
    """With its paths taken from `root`."""
    return sample.with_media(lambda medium: os.path.join(root, medium) if isinstance(medium, str) else medium)

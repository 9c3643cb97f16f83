"""Pictures of objects and of words, in three splits that share no picture, object name or word.

The objects are Tux Paint's stamps, with their authors' captions. They are under the GPL, so they are read from Debian's
package and never stored here.
"""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

PACKAGES = "tuxpaint-stamps-default wamerican fonts-dejavu-core fonts-freefont-ttf"
STAMPS = Path("/usr/share/tuxpaint/stamps")
DICTIONARY = Path("/usr/share/dict/american-english")
FONT_FOLDER = Path("/usr/share/fonts/truetype")
FONTS = (
    "dejavu/DejaVuSans.ttf",
    "dejavu/DejaVuSans-Bold.ttf",
    "dejavu/DejaVuSerif.ttf",
    "freefont/FreeSans.ttf",
    "freefont/FreeSansBold.ttf",
    "freefont/FreeSerifBold.ttf",
)
NEEDS = (STAMPS, DICTIONARY, *(FONT_FOLDER / font for font in FONTS))
TOPICS = ("animals", "clothes", "food", "hobbies", "household", "medical", "plants", "sports", "town", "vehicles")
MORE_TOPICS = ("cartoon", "military", "people", "seasonal", "space")
SHORT_CAPTION = re.compile(r"An? (?:[\w-]+ ){0,2}([a-z]{3,})[.!]")
INKS = ("black", "red", "green", "blue", "purple", "orange")
SIDE = 512


@dataclass(frozen=True)
class Size:
    objects: int
    pages: int


SIZES = {"test": Size(80, 240), "validation": Size(24, 60), "train": Size(160, 280)}
LARGE = Size(280, 300)  # a second training set, with more objects and fuller pages
WORDS_A_PAGE = {"test": range(1, 4), "validation": range(1, 4), "train": range(1, 6), "large": range(1, 8)}


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    name: str | None = None
    words: tuple[str, ...] = ()
    ink: str | None = None


def _captioned(topics: Collection[str]) -> Iterator[tuple[str, Path]]:
    for path in sorted(path for topic in topics for path in (STAMPS / topic).rglob("*.png")):
        if (caption := path.with_suffix(".txt")).exists():
            yield caption.read_text("utf-8").splitlines()[0].strip(), path


def stamps_by_split() -> dict[str, list[tuple[str, Path]]]:
    """Each split's stamps with their names. A name is its caption's last word, and all its stamps go to one split."""
    by_name = defaultdict(list)
    for caption, path in _captioned(TOPICS):
        if match := SHORT_CAPTION.fullmatch(caption):
            by_name[match[1]].append(path)
    names = sorted(by_name)
    random.Random("names").shuffle(names)
    splits = {}
    for split, size in SIZES.items():
        stamps: list[tuple[str, Path]] = []
        while names and len(stamps) < size.objects:
            name = names.pop()
            stamps += [(name, path) for path in by_name[name]]
        splits[split] = stamps[: size.objects]
    return splits


def large_stamps() -> list[tuple[str, Path]]:
    """The training split's, then others whose caption and file name hold no held-out name. Captions name those."""
    splits = stamps_by_split()
    held_out = {name + ending for name, _ in splits["test"] + splits["validation"] for ending in ("", "s", "es")}
    used = {path for stamps in splits.values() for _, path in stamps}
    others = [
        (caption, path)
        for caption, path in _captioned(TOPICS + MORE_TOPICS)
        if path not in used and held_out.isdisjoint(re.findall("[a-z]+", f"{caption} {path.stem}".lower()))
    ]
    random.Random("others").shuffle(others)
    return (splits["train"] + others)[: LARGE.objects]


def words_by_split(vocabulary: Collection[str]) -> dict[str, list[str]]:
    """Common words: those of the dictionary that are also in `vocabulary`.

    Words with the same first four letters go to one split, so the plural of a test word is never trained on.
    """
    words = [
        word
        for word in DICTIONARY.read_text("utf-8").split()
        if re.fullmatch("[a-z]{4,8}", word) and word in vocabulary
    ]
    splits = defaultdict(list)
    for word in words:
        splits[random.Random(word[:4]).choices(list(SIZES), weights=(1, 1, 4))[0]].append(word)
    for split in splits.values():
        random.Random("words").shuffle(split)
    return splits


def blank(rng: random.Random) -> Image.Image:
    return Image.new("RGB", (SIDE, SIDE), tuple(rng.randint(215, 255) for _ in range(3)))


def paste_stamp(image: Image.Image, path: Path, rng: random.Random) -> None:
    stamp = Image.open(path).convert("RGBA")
    scale = rng.uniform(0.55, 0.9) * SIDE / max(stamp.size)
    stamp = stamp.resize((round(stamp.width * scale), round(stamp.height * scale)), Image.Resampling.LANCZOS)
    image.paste(stamp, (rng.randint(0, SIDE - stamp.width), rng.randint(0, SIDE - stamp.height)), stamp)


def write_lines(image: Image.Image, words: tuple[str, ...], ink: str, rng: random.Random) -> None:
    """One word a line, 28 to 64 pixels high, anywhere in the picture."""
    height = rng.randint(28, min(64, 330 // len(words)))
    font = ImageFont.truetype(FONT_FOLDER / rng.choice(FONTS), height)
    pitch = round(height * rng.uniform(1.2, 1.5))
    left = rng.randint(8, max(8, SIDE - 8 - round(max(map(font.getlength, words)))))
    top = rng.randint(8, SIDE - 8 - pitch * len(words))
    for line, word in enumerate(words):
        ImageDraw.Draw(image).text((left, top + line * pitch), word, fill=ink, font=font)


def draw(split: str, vocabulary: Collection[str]) -> Iterator[Picture]:
    """The objects and then the pages of a split, or of "large", which has the training split's words."""
    is_large, counts = split == "large", WORDS_A_PAGE[split]
    for index, (name, path) in enumerate(large_stamps() if is_large else stamps_by_split()[split]):
        rng = random.Random(f"{split} object {index}")
        image = blank(rng)
        paste_stamp(image, path, rng)
        yield Picture(image, name=name)
    unused = iter(words_by_split(vocabulary)["train" if is_large else split])
    for index in range((LARGE if is_large else SIZES[split]).pages):
        rng = random.Random(f"{split} page {index}")
        words = tuple(next(unused) for _ in range(counts[index % len(counts)]))
        image, ink = blank(rng), rng.choice(INKS)
        write_lines(image, words, ink, rng)
        yield Picture(image, words=words, ink=ink)

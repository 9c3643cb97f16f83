"""Images as a viewer shows them: upright, over white, in 8-bit sRGB."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from mmkernels.images.color import to_8_bits, to_srgb

MAX_PIXELS = 200_000_000
_LIMIT_LOCK = threading.Lock()
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
File = str | PathLike[str] | bytes | bytearray | memoryview | io.IOBase
Source = Image.Image | np.ndarray | File


def check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{name} is {width} x {height}, above the limit of {MAX_PIXELS // 10**6} megapixels")
    if width * height == 0:
        raise ValueError(f"{name} is empty: {width} x {height}")


def is_file(source: object) -> bool:
    return isinstance(source, (str, PathLike, bytes, bytearray, memoryview)) or hasattr(source, "read")


def name_of(kind: str, source: object) -> str:
    """For messages."""
    return f"the {kind} {source}" if isinstance(source, (str, PathLike)) else f"the {kind}"


@contextmanager
def open_file(source: File) -> Iterator[BinaryIO]:
    """A file that the caller opened stays open."""
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise ValueError(f"{source} is a URL; download it, and pass its path or its bytes")
    if isinstance(source, (str, PathLike)):
        with open(source, "rb") as file:
            yield file
    elif isinstance(source, (bytes, bytearray, memoryview)):
        yield io.BytesIO(source)
    else:
        yield source if source.seekable() else io.BytesIO(source.read())  # type: ignore[misc]


def load_image(source: Source | Tensor) -> Image.Image:
    """Open a file, or tidy an open image. Any failure is an error that names the file.

    Args:
        source: A path, a file's bytes, an open file, a PIL image, a numpy array ``[H, W]`` or ``[H, W, C]`` in RGB
            order, or a uint8 tensor ``[C, H, W]``.
    """
    name = name_of("image", source)
    if isinstance(source, Tensor):
        return Image.fromarray(as_pixels(source).permute(1, 2, 0).cpu().numpy())
    if isinstance(source, np.ndarray):
        return _as_shown(name, _from_array(source))
    if not isinstance(source, Image.Image) and not is_file(source):
        raise TypeError(f"an image must be a path, bytes, a file, a PIL image or an array, got {type(source).__name__}")
    with reading(name):
        if isinstance(source, Image.Image):
            return _as_shown(name, source)
        with open_file(source) as file:
            return _as_shown(name, open_image(name, file))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns Pillow's errors into ones that name the file."""
    try:
        yield
    except FileNotFoundError:
        raise
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} is above the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise ValueError(f"{name} cannot be read: it is in no image format that Pillow knows") from error
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"{name} cannot be read: {error}") from error


def open_image(name: str, file: BinaryIO) -> Image.Image:
    """Reads only the header."""
    try:
        return _open_within_limit(file)
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(12)[8:] not in _HEIF_BRANDS:
            raise
    try:
        import pillow_heif
    except ImportError as error:
        raise ValueError(f"{name} is HEIC; to read it, pip install pillow-heif, or convert it to JPEG") from error
    pillow_heif.register_heif_opener()
    return _open_within_limit(file)


def _open_within_limit(file: BinaryIO) -> Image.Image:
    """Pillow refuses from 179 megapixels on, by a global setting. That is raised while the header is read."""
    with _LIMIT_LOCK:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            return Image.open(file)
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype.kind not in "buif" or not (array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)):
        raise ValueError(
            f"an image array must hold numbers as [H, W] or [H, W, 1 to 4 channels], got {array.dtype} "
            f"{list(array.shape)}; if the channels come first, pass array.transpose(1, 2, 0)"
        )
    check_size("the image", array.shape[1], array.shape[0])
    if array.min() < -0.25:
        raise ValueError("an image array has negative values; pass its pixels as they were before normalizing")
    return Image.fromarray(to_8_bits(array[..., 0] if array.shape[2:] == (1,) else array))


def _as_shown(name: str, image: Image.Image) -> Image.Image:
    check_size(name, *image.size)
    image.load()
    profile = image.info.get("icc_profile")
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        gray = to_8_bits(values)
        gray[values == image.info.get("transparency")] = 255
        image = Image.fromarray(gray)
    if image.mode == "La":
        image = image.convert("LA")
    if isinstance(profile, bytes) and profile:
        image = to_srgb(image, profile)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def as_pixels(image: Source | Tensor) -> Tensor:
    """uint8 ``[3, H, W]``. A tensor may have one channel or four, and stays on its device."""
    if not isinstance(image, Tensor):
        return torch.from_numpy(np.array(load_image(image))).permute(2, 0, 1)
    if image.dtype != torch.uint8 or image.dim() != 3 or len(image) not in (1, 3, 4):
        raise ValueError(f"an image tensor must be uint8 [1, 3 or 4, H, W], got {image.dtype} {list(image.shape)}")
    check_size("the image", image.shape[2], image.shape[1])
    if len(image) == 4:
        return (255 - (255 - image[:3]) * (image[3] / 255)).round().to(torch.uint8)
    return image.expand(3, -1, -1)

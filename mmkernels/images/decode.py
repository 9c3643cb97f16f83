"""Images as a viewer shows them: upright, over white, in 8-bit RGB."""

import threading
from os import PathLike

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

MAX_PIXELS = 200_000_000
_LIMIT_LOCK = threading.Lock()
Source = Image.Image | str | PathLike[str]


def check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{name} is {width} x {height}, above the limit of {MAX_PIXELS // 10**6} megapixels")
    if width * height == 0:
        raise ValueError(f"{name} is empty: {width} x {height}")


def load_image(source: Source) -> Image.Image:
    """Open a file, or tidy an open image. Any failure is an error that names the file."""
    name = "the image" if isinstance(source, Image.Image) else f"the image {source}"
    try:
        if isinstance(source, Image.Image):
            return _as_shown(name, source)
        with _open(source) as image:
            return _as_shown(name, image)
    except FileNotFoundError:
        raise
    except Image.DecompressionBombError as error:
        raise ValueError(f"{name} is above the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"{name} cannot be read: {error}") from error


def _open(path: str | PathLike[str]) -> Image.Image:
    """Pillow refuses from 179 megapixels on, by a global setting. That is raised while the header is read."""
    with _LIMIT_LOCK:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            return Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _as_shown(name: str, image: Image.Image) -> Image.Image:
    check_size(name, *image.size)
    image.load()
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
    values = np.nan_to_num(np.asarray(image))
    if image.mode == "F" and values.max() <= 1:
        white = 1
    else:
        white = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255
    gray = (values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    gray[values == image.info.get("transparency")] = 255
    return Image.fromarray(gray)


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

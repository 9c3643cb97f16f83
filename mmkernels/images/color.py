"""From an image's own range and color space to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_SAMPLES = 1_000_000  # of an image's values, to judge their range


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """Pillow's own conversion clips at 255, which turns a 16-bit photo white."""
    if values.dtype == np.uint8:
        return values
    values, white = np.nan_to_num(values.astype(np.float32)), _white(values)
    return (values.clip(0, white) * np.float32(255 / white)).round().astype(np.uint8)


def _white(values: np.ndarray) -> float:
    """Floats and wide integers don't state their range. Most values show it; a few highlights may lie above it."""
    if values.dtype.kind == "b" or (values.dtype.kind, values.dtype.itemsize) == ("u", 2):
        return 1 if values.dtype.kind == "b" else 65535
    sample = values.reshape(-1)[:: values.size // _SAMPLES + 1]
    lit = sample[np.isfinite(sample) & (sample > 0)]
    bright = float(np.quantile(lit, 0.9, method="lower")) if lit.size else 0
    if values.dtype.kind == "f" and bright <= 4:
        return 1
    return next((white for white in (255, 65535) if bright <= 1.25 * white), float(lit.max(initial=1)))


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """RGB, or RGBA if it has transparency. Like viewers, this ignores a profile that is damaged or doesn't fit."""
    mode = {"1": "L", "LA": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    transform = _transform(profile, mode)
    if transform is None:
        return image
    translucent = image.convert("RGBA") if image.has_transparency_data else None
    shown = transform.apply((translucent or image).convert(mode))
    if translucent:
        shown.putalpha(translucent.getchannel("A"))
    shown.info = {}
    return shown


@lru_cache(16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if there is nothing to do, as for the sRGB profiles that most photos carry."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    levels = np.linspace(0, 255, 6).astype(np.uint8)
    probe = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)).convert(mode)
    change = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None

"""MammothModa's global-local splitting."""

import torch
from torch import Tensor

from mmkernels.images.decode import Source, as_pixels
from mmkernels.runtime.checks import as_int


def split_image(image: Source | Tensor, *, tile: int = 336, max_tiles: int = 12) -> tuple[Tensor, tuple[int, int]]:
    """Split an image into a global view and a grid of local tiles.

    `image` is anything that `load_image` takes; a tensor stays on its device. Returns uint8
    ``[1 + rows*cols, 3, tile, tile]``, the global view first and then row by row, and ``(rows, cols)``. Tiles are
    padded with black at the bottom and right. An image is shrunk only if it needs more than `max_tiles`.
    """
    tile, max_tiles = as_int("tile", tile), as_int("max_tiles", max_tiles)
    if tile < 1 or max_tiles < 1:
        raise ValueError(f"tile and max_tiles must be at least 1, got {tile} and {max_tiles}")
    pixels = as_pixels(image)
    height, width = fitted_size(pixels.shape[1], pixels.shape[2], tile, max_tiles)
    rows, cols = -(-height // tile), -(-width // tile)
    views = pixels.new_zeros(1 + rows * cols, 3, tile, tile)
    views[0] = resize(pixels, tile, tile)
    local = resize(pixels, height, width)
    pieces = [piece for band in local.split(tile, dim=1) for piece in band.split(tile, dim=2)]
    for view, piece in zip(views[1:], pieces, strict=True):
        view[:, : piece.shape[1], : piece.shape[2]] = piece
    return views, (rows, cols)


def fitted_size(height: int, width: int, tile: int, max_tiles: int) -> tuple[int, int]:
    """The largest size, up to the image's own, that keeps its aspect ratio and fits `max_tiles`."""
    row_counts = range(1, min(max_tiles, -(-height // tile)) + 1)
    scale = min(1.0, max(min(rows * tile / height, max_tiles // rows * tile / width) for rows in row_counts))
    return max(1, round(height * scale)), max(1, round(width * scale))


def resize(pixels: Tensor, height: int, width: int) -> Tensor:
    """Antialiased bicubic, on uint8 ``[3, H, W]``."""
    if pixels.shape[1:] == (height, width):
        return pixels
    # torch's CPU kernel is vectorised for uint8; its GPU kernel takes only floats.
    batch = pixels[None] if pixels.is_cpu else pixels[None].float()
    resized = torch.nn.functional.interpolate(batch, (height, width), mode="bicubic", antialias=True)[0]
    return resized if pixels.is_cpu else resized.round().clamp(0, 255).to(torch.uint8)

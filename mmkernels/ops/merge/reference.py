from collections.abc import Sequence

import torch
from torch import Tensor


def window_merge(x: Tensor, grid: Sequence[int], window: Sequence[int], prefix: int = 0) -> Tensor:
    image = x[:, prefix:].unflatten(1, tuple(grid)).permute(0, 3, 1, 2)
    window = (min(window[0], grid[0]), min(window[1], grid[1]))
    # Without padding, ceil_mode divides an edge window by its real cells.
    return torch.nn.functional.avg_pool2d(image, window, ceil_mode=True).flatten(2).transpose(1, 2).contiguous()


def window_merge_packed(x: Tensor, grids: Sequence[Sequence[int]], window: Sequence[int]) -> Tensor:
    if not grids:
        return x.clone()
    images = x.split([height * width for height, width in grids])
    return torch.cat([window_merge(image[None], grid, window)[0] for image, grid in zip(images, grids, strict=True)])

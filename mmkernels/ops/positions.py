"""Shared frame positions. A cumulative sum, so the library call is the implementation."""

import torch
from torch import Tensor

from mmkernels.runtime.checks import check_tensor


def repeats_position(frame_ids: Tensor) -> Tensor:
    """True where a token shares the position of the one before it."""
    check_tensor("frame_ids", frame_ids, ("B", "T"), dtypes=(torch.int64, torch.int32, torch.int16, torch.int8))
    previous = torch.nn.functional.pad(frame_ids, (1, 0), value=-1)[:, :-1]
    return (frame_ids >= 0) & (frame_ids == previous)


def frame_position_ids(frame_ids: Tensor) -> Tensor:
    """Positions in which each run of one view or frame counts once.

    `frame_ids` is ``[B, T]``: -1 for text, otherwise the index of the token's view or frame.
    ``[-1, 0, 0, 1, 1, -1]`` gives ``[0, 1, 1, 2, 2, 3]``.
    """
    return (~repeats_position(frame_ids)).cumsum(1) - 1

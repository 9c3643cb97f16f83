"""Peak tensor memory of a call, on any device."""

import os
from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import torch

Result = TypeVar("Result")


def with_peak_memory(function: Callable[[], Result], device: torch.device | str) -> tuple[Result, int]:
    """The function's result, and the most bytes that its tensors held at once beyond what was there before."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return function(), torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints its own status lines
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = function()
    assert profile.kineto_results is not None
    events = sorted(
        (event.start_ns(), event.nbytes()) for event in profile.kineto_results.events() if event.name() == "[memory]"
    )
    return result, max(accumulate((size for _, size in events), initial=0))

"""Trains one model from one seed on the fused and on the reference back end: `python -m benchmarks.parity`."""

import statistics
import time
from itertools import islice
from typing import Any

import torch

import mmkernels
from benchmarks import digits, machine
from mmkernels.runtime.memory import with_peak_memory
from mmkernels.training.assemble import assemble

STEPS = 200


def curve(back_end: str, precision: str, steps: int, device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    model, processor = assemble("tiny")
    methods = {"visual_experts": True, "prompt_cls": True, "frame_positions": True, "labelled_loss": True}
    mmkernels.patch(model, processor, merge_window=2, **methods)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-3)

    def step(inputs: dict[str, torch.Tensor]) -> float:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = model(**{name: value.to(device) for name, value in inputs.items()}, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses, seconds, stream = [], [], digits.batches(processor, 32, seed=0)
    with mmkernels.backend(back_end), mmkernels.trace() as ran:
        for inputs in islice(stream, steps):
            start = time.perf_counter()
            losses.append(step(inputs))
            seconds.append(time.perf_counter() - start)
        _, peak = with_peak_memory(lambda: step(next(stream)), device)
    ran_kernels = any(where != "reference" for _, where in ran)
    return {
        "losses": losses,
        "step_seconds": statistics.median(seconds),
        "peak_bytes": peak,
        "ran_kernels": ran_kernels,
    }


if __name__ == "__main__":
    runs = {
        precision: {back_end: curve(back_end, precision, STEPS, machine.DEVICE) for back_end in ("fused", "reference")}
        for precision in ("fp32", "bf16")
    }
    machine.save("parity", {"runs": runs})

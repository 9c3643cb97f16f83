"""transformers' plain `generate()`, stock or patched."""

import torch
from transformers import AutoModelForImageTextToText

from benchmarks.engines.request import MODEL, Answer, Request
from mmkernels import patch
from mmkernels.cli.measure import TokenClock


class Engine:
    def __init__(
        self, request: Request, precision: str, threads: int, patched: bool = False, experts: bool = False
    ) -> None:
        torch.set_num_threads(threads)
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
        self.model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
        if patched:
            patch(self.model, visual_experts=experts)
        self.inputs = model_inputs(request, dtype)
        self.arithmetic = "fp32" if precision == "fp32" else "bf16 weights, activations and cache; sums in fp32"

    def answer(self, count: int) -> Answer:
        clock = TokenClock()
        ids = self.model.generate(**self.inputs, max_new_tokens=count, do_sample=False, streamer=clock)
        return Answer(ids[0, -len(clock.steps) :].tolist(), [moment - clock.start for moment in clock.steps])


def model_inputs(request: Request, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    ids = torch.from_numpy(request.ids)[None]
    pixels = torch.from_numpy(request.pixels)[None].to(dtype)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}

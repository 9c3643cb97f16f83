"""OpenVINO on the graphs that `openvino_export` writes."""

from collections.abc import Iterator

import numpy as np
import openvino

from benchmarks.engines.request import Answer, Request, converted, timed


def cpu_options(precision: str, threads: int) -> dict[str, str | int]:
    """Left alone, OpenVINO takes bf16 wherever it can, and keeps its cache in 8 bits."""
    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    computes_in = "bf16" if precision == "bf16" and has_bf16 else "f32"
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": computes_in,
        "KV_CACHE_PRECISION": "f16" if precision == "bf16" and not has_bf16 else computes_in,
    }


class Engine:
    def __init__(self, request: Request, precision: str, threads: int) -> None:
        folder, options, core = converted("openvino", precision), cpu_options(precision, threads), openvino.Core()
        self.request = request
        self.tower = core.compile_model(folder / "tower.xml", "CPU", options).create_infer_request()
        self.decoder = core.compile_model(folder / "decoder.xml", "CPU", options).create_infer_request()
        self.embeddings = np.load(folder / "embeddings.npy", mmap_mode="r")
        self.arithmetic = (
            f"{precision} weights; {options['INFERENCE_PRECISION_HINT']} activations and products; "
            f"{options['KV_CACHE_PRECISION']} cache"
        )

    def answer(self, count: int) -> Answer:
        return timed(self._stream(), count)

    def _stream(self) -> Iterator[int]:
        self.decoder.reset_state()
        rows, seen = self.embeddings[self.request.ids], 0
        rows[self.request.image_places] = self.tower.infer(self.request.pixels, share_outputs=True)[0][0]
        while True:
            positions = np.arange(seen, seen + len(rows))
            seen += len(rows)
            mask = np.where(np.arange(seen) <= positions[:, None], 0, -np.inf).astype(np.float32)
            inputs = [rows[None], positions[None], mask[None, None], np.zeros(1, np.int32)]
            token = int(self.decoder.infer(inputs, share_inputs=True, share_outputs=True)[0].argmax())
            yield token
            rows = self.embeddings[[token]]

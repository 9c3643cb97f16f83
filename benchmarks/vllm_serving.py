"""Requests a second and KV-cache use in vLLM, merged against unmerged: python -m benchmarks.vllm_serving

Run it in the environment of `make test-vllm`. Both models have the same weights, since speed needs no training.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import metadata

import numpy as np
import torch
from PIL import Image

import mmkernels
from benchmarks import machine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WINDOW, SIDE, REQUESTS, NEW_TOKENS, CACHE_BYTES = 2, 512, 8, 16, 2**30
ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_WAIT_POLICY": "passive",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def measure(path: str) -> dict[str, float]:
    """One batch, in which every request has an image of its own, so that no cache helps."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        path,
        enforce_eager=machine.DEVICE == "cpu",
        dtype="float32" if machine.DEVICE == "cpu" else "bfloat16",
        max_model_len=256,
        max_num_batched_tokens=1024,
        max_num_seqs=REQUESTS,
        block_size=32,
        kv_cache_memory_bytes=CACHE_BYTES,
        mm_processor_kwargs={"size": {"longest_edge": SIDE}},
        skip_mm_profiling=True,
        disable_log_stats=False,
    )
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    prompt = "<|im_start|>User:<image>Describe this image.<end_of_utterance>\nAssistant:"
    noise = np.random.default_rng(0).integers(0, 256, (REQUESTS + 1, SIDE, SIDE, 3), dtype=np.uint8)
    warm_up, *requests = [{"prompt": prompt, "multi_modal_data": {"image": Image.fromarray(image)}} for image in noise]
    (output,) = llm.generate([warm_up], greedy, use_tqdm=False)

    start, peak = time.perf_counter(), 0.0
    llm.enqueue(requests, greedy, use_tqdm=False)
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
        peak = max(peak, *(metric.value for metric in llm.get_metrics() if metric.name == "vllm:kv_cache_usage_perc"))
    return {
        "requests_per_second": REQUESTS / (time.perf_counter() - start),
        "prompt_tokens": len(output.prompt_token_ids),
        "peak_kv_cache_mb": peak * CACHE_BYTES / 1e6,
    }


def in_a_new_process(path: str) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("r") as result:
        command = [sys.executable, "-m", __spec__.name, path, result.name]
        subprocess.run(command, env=ENVIRONMENT | os.environ, check=True, stdout=subprocess.DEVNULL)
        return json.load(result)


def main() -> None:
    model, processor = mmkernels.from_pretrained(MODEL, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as unmerged, tempfile.TemporaryDirectory() as merged:
        for folder, window in ((unmerged, 1), (merged, WINDOW)):
            mmkernels.patch(model, processor, merge_window=window)
            model.save_pretrained(folder)
            processor.save_pretrained(folder)
        results = {"unmerged": in_a_new_process(unmerged), "merged": in_a_new_process(merged)}
    print(json.dumps(results, indent=2))
    setup = {"model": MODEL, "window": WINDOW, "side": SIDE, "requests": REQUESTS, "new_tokens": NEW_TOKENS}
    (package,) = set(metadata.packages_distributions()["vllm"])
    machine.save("vllm", setup | {"vllm": f"{package} {metadata.version(package)}"} | results)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        with open(sys.argv[2], "w") as file:
            json.dump(measure(sys.argv[1]), file)

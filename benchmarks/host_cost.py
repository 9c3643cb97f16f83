"""The host's time for stock and patched models on the null GPU, whose kernels do nothing.

    python -m tests.null_gpu -m benchmarks.host_cost [NAME ...]

The stand-in has no driver, so each launch is charged 4 us and each cuBLAS call 8 us. Those two are estimates. The
figures say nothing of a GPU's speed.
"""

import argparse
import gc
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import Any

os.environ["MMKERNELS_BENCH_DEVICE"] = "cpu"  # what is measured, and what the result names
os.environ["MMKERNELS_VERIFY"] = "0"  # kernels that do nothing would fail their first-use check

import torch
import transformers as hf
from transformers import vision_utils

import mmkernels
from benchmarks import machine
from benchmarks.measured import LEAST_PROCESSES
from tests import null_gpu

LAUNCH_SECONDS, PRODUCT_SECONDS = 4e-6, 8e-6
WARM_UP = 2  # calls of a model; its layers repeat each op often enough to get its shortcut
Call = Callable[[Any], torch.Tensor]


def _sizes(width: int, mlp: int, layers: int, heads: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}


TOWERS = {
    "CLIP-L/336": lambda: hf.CLIPVisionConfig(**_sizes(1024, 4096, 24, 16), image_size=336, patch_size=14),
    "SigLIP-400M": lambda: hf.SiglipVisionConfig(**_sizes(1152, 4304, 27, 16), image_size=384, patch_size=14),
    "DINOv2-L": lambda: hf.Dinov2Config(**_sizes(1024, 4096, 24, 16), image_size=336, patch_size=14),
    "Qwen2.5-VL tower": lambda: hf.Qwen2_5_VLConfig(vision_config={"hidden_size": 1280}).vision_config,
    "Qwen3-VL tower": lambda: hf.Qwen3VLConfig().vision_config,
}
LANGUAGE_MODEL = "Qwen2-7B with experts"


def clock() -> float:
    counts = null_gpu.totals()
    return (
        time.process_time() + (counts.launches - counts.products) * LAUNCH_SECONDS + counts.products * PRODUCT_SECONDS
    )


def on_gpu(make: Callable[[], Any], dtype: torch.dtype, **options: Any) -> list[Any]:
    """A stock model and a patched one. The weights have no values, so they take no memory."""
    with torch.device("meta"):
        stock, patched = make().to(dtype), make().to(dtype)
    mmkernels.patch(patched, **options)
    return [model.to_empty(device="cuda") for model in (stock, patched)]


def make_tower(name: str) -> Any:
    config = TOWERS[name]()
    if name == "Qwen2.5-VL tower":
        tower = hf.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel(config)
    else:
        tower = hf.AutoModel.from_config(config)
    if "Qwen" in name:  # without cuDNN, its Conv3d would be a launch for each patch
        tower.patch_embed = torch.nn.Linear(tower.patch_embed.proj.weight[0].numel(), config.hidden_size)
    return tower


def tower_call(model: Any, views: int) -> Call:
    config = model.config
    if not hasattr(config, "temporal_patch_size"):
        pixels = torch.empty(views, 3, config.image_size, config.image_size, dtype=model.dtype, device="cuda")
        return lambda tower: tower(pixels).last_hidden_state
    width, grid = 3 * config.temporal_patch_size * config.patch_size**2, torch.tensor([[1, 32, 32]] * views)
    patches = torch.empty(views * 1024, width, dtype=model.dtype, device="cuda")
    # The tower would derive these on the device, where nothing has a value here.
    known = {"position_ids": vision_utils.get_vision_position_ids(grid, config.spatial_merge_size)}
    bounds = {"cu_seqlens": vision_utils.get_vision_cu_seqlens(grid)}
    if hasattr(config, "window_size"):
        sizes = config.spatial_merge_size, config.window_size, config.patch_size
        known["window_index"], bounds["cu_window_seqlens"] = vision_utils.get_vision_window_index(grid, *sizes)
    else:
        known["interp_indices"], known["interp_weights"] = (
            torch.zeros(views * 1024, 4).long(),
            torch.ones(views * 1024, 4),
        )
    # Stock reads the bounds back in each layer. It is given them on the host, which spares it that.
    for_stock = {name: value.cuda() for name, value in known.items()} | bounds
    for_patched = {name: value.cuda() for name, value in for_stock.items()}
    return lambda tower: tower(patches, grid_thw=grid, **(for_stock if tower is model else for_patched)).pooler_output


def language_call(model: Any, work: str) -> Call:
    tokens = torch.empty(1, 1024, model.config.hidden_size, dtype=model.dtype, device="cuda")
    visual = (torch.arange(1024) > 100).cuda()[None]

    def prefill(model: Any, **options: Any) -> Any:
        marks = {"visual_mask": visual} if hasattr(model.model.layers[0].self_attn, "q_expert") else {}
        return model(inputs_embeds=tokens, logits_to_keep=1, **marks, **options)

    if work == "prefill":
        return lambda model: prefill(model, use_cache=True).logits
    caches, token = {}, torch.zeros(1, 1, dtype=torch.long, device="cuda")

    def decode(model: Any) -> torch.Tensor:
        if model not in caches:
            prefill(model, past_key_values=caches.setdefault(model, hf.DynamicCache()))
        return model(input_ids=token, past_key_values=caches[model]).logits

    return decode


def ratios(models: list[Any], call: Call, training: bool, autocast: bool, rounds: int) -> dict[str, float]:
    """Patched over stock, in interleaved rounds."""
    times: list[list[float]] = [[], []]
    for model in models:
        model.train(training)
    for _ in range(WARM_UP + rounds):
        for model, own in zip(models, times, strict=True):
            start = clock()
            with torch.set_grad_enabled(training), torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                out = call(model)
            if training:
                out.sum().backward()
                model.zero_grad()
            own.append(clock() - start)
    stock, patched = (own[WARM_UP:] for own in times)
    ratio = statistics.median(ours / theirs for ours, theirs in zip(patched, stock, strict=True))
    return {"stock_ms": statistics.median(stock) * 1e3, "ratio": ratio}


def cases(name: str, autocast: bool, views: list[int]) -> Iterator[tuple[str, list[Any], Call, bool]]:
    dtype = torch.float32 if autocast else torch.bfloat16
    if name == LANGUAGE_MODEL:
        config = hf.Qwen2Config(**_sizes(3584, 18944, 28, 28), num_key_value_heads=4, vocab_size=152064)
        if not autocast:  # two such models in fp32, with gradients, would not fit a card
            models = on_gpu(partial(hf.AutoModelForCausalLM.from_config, config), dtype, visual_experts=True)
            for work, training in (("prefill", False), ("decode", False), ("prefill", True)):
                yield work, models, language_call(models[0], work), training
        return
    models = on_gpu(partial(make_tower, name), dtype)
    for count, training in product(views, (False, True)):
        yield f"{count} views", models, tower_call(models[0], count), training


def measure(names: list[str], views: list[int], rounds: int) -> list[dict[str, Any]]:
    torch.backends.cudnn.enabled = False  # the stand-in has none
    torch.backends.cuda.enable_cudnn_sdp(False)
    gc.freeze()
    warnings.simplefilter("ignore")
    rows = []
    for name, autocast in product([*TOWERS, LANGUAGE_MODEL], (False, True)):
        if names and not any(part in name for part in names):
            continue
        for work, models, call, training in cases(name, autocast, views):
            result = ratios(models, call, training, autocast, rounds)
            rows.append({"model": name, "work": work, "training": training, "autocast": autocast, **result})
            print(f"{name}, {work}, {training=}, {autocast=}: {result['ratio']:.2f}x of {result['stock_ms']:.1f} ms")
    return rows


def _median_row(rows: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    """Of one case in several processes."""
    found = [row["ratio"] for row in rows]
    medians = {name: statistics.median(row[name] for row in rows) for name in ("stock_ms", "ratio")}
    return rows[0] | medians | {"range": (min(found), max(found))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the models' names; by default all, and the result is saved")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--views", type=int, nargs="+", default=[1, 16])
    arguments = parser.parse_args()
    run = partial(measure, arguments.names, arguments.views, arguments.rounds)
    if arguments.names:
        run()
        return
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        runs = [fresh.submit(run).result() for _ in range(LEAST_PROCESSES)]
    machine.save("host_cost", {"rows": list(map(_median_row, zip(*runs, strict=True))), "processes": len(runs)})


if __name__ == "__main__":
    main()

"""Do the papers' methods work? Trains small models on grids of real digits: `python -m benchmarks.evidence`.

Every run starts from a small language model that was first trained on English text, Python's built-in help,
and gets the same steps, batches and learning rate.
"""

import argparse
import copy
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers as hf
from tqdm import tqdm

import mmkernels
from benchmarks import digits, machine
from mmkernels.training.assemble import assemble
from mmkernels.training.stages import parts_of

SEEDS = (0, 1, 2)
STEPS, TEXT_STEPS, BATCH = 1200, 500, 32
EVERYTHING = ("projector", "experts", "adapter", "tower", "language_model")


class Run(NamedTuple):
    options: dict[str, Any]
    tile: int = 32  # the grid is 32 pixels wide, so a tile of 16 needs splitting or shrinking
    max_tiles: int = 0
    train: tuple[str, ...] = EVERYTHING
    also_at_window: int | None = None


RUNS = {
    "window 1": Run({}),
    "window 1 x 2": Run({"merge_window": (1, 2)}),
    "window 2": Run({"merge_window": 2}, also_at_window=3),
    "window 4": Run({"merge_window": 4}),
    "prompt CLS, window 1": Run({"prompt_cls": True}),
    "prompt CLS, window 1 x 2": Run({"prompt_cls": True, "merge_window": (1, 2)}),
    "prompt CLS, window 4": Run({"prompt_cls": True, "merge_window": 4}),
    "resized": Run({}, tile=16),
    "split": Run({}, tile=16, max_tiles=4),
    "split, shared positions": Run({"frame_positions": True}, tile=16, max_tiles=4),
    "experts": Run({"visual_experts": True}),
    "experts, LLM frozen": Run({"visual_experts": True}, train=EVERYTHING[:-1]),
}


def fit(model: Any, weights: list[torch.nn.Parameter], batches: Iterator[dict[str, Any]], steps: int) -> None:
    optimizer = torch.optim.AdamW(weights, lr=1e-3, weight_decay=0.0, fused=True)
    schedule = hf.get_scheduler("warmup_stable_decay", optimizer, steps // 20, steps, {"num_decay_steps": steps // 4})
    model.train()
    for inputs in islice(batches, steps):
        model(**inputs, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.eval()


@cache
def text_rows(held_out: bool) -> torch.Tensor:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = torch.tensor(assemble("tiny")[1].tokenizer(text)["input_ids"])
    rows = ids[: len(ids) // 48 * 48].view(-1, 48)
    return rows[-256:] if held_out else rows[:-256]


@cache
def language_model(seed: int, steps: int) -> Any:
    rows = text_rows(False)
    torch.manual_seed(seed)
    model, _ = assemble("tiny")
    picks = (rows[torch.randint(len(rows), (BATCH,))] for _ in range(steps))
    fit(model, list(model.parameters()), ({"input_ids": ids, "labels": ids} for ids in picks), steps)
    return model


@torch.no_grad()
def text_loss(model: Any) -> float:
    logits, ids = model(input_ids=text_rows(True)).logits, text_rows(True)
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).item()


@torch.no_grad()
def accuracy(model: Any, processor: Any) -> float:
    """On 2,000 held-out grids, with the answer left out of the input."""
    right = []
    for inputs in islice(digits.batches(processor, 250, seed=99, held_out=True), 8):
        logits = model(
            input_ids=inputs["input_ids"][:, :-1], pixel_values=inputs["pixel_values"], logits_to_keep=1
        ).logits
        right.append(logits[:, 0].argmax(1) == inputs["input_ids"][:, -1])
    return torch.cat(right).float().mean().item()


def experiment(name: str, seed: int, share: float = 1.0) -> dict[str, Any]:
    torch.set_num_threads(1)
    run, pretrained = RUNS[name], language_model(seed, round(TEXT_STEPS * share))
    torch.manual_seed(seed)
    tower = copy.deepcopy(pretrained.config.vision_config)
    tower.image_size = run.tile
    model, processor = assemble("tiny", tower=tower, max_tiles=run.max_tiles)
    torch.nn.init.normal_(
        model.model.vision_tower.embeddings.position_embedding.weight, std=0.15
    )  # as loud as the pixels
    model.model.language_model.load_state_dict(pretrained.model.language_model.state_dict())
    model.lm_head.load_state_dict(pretrained.lm_head.state_dict())
    mmkernels.patch(model, processor, labelled_loss=True, **run.options)

    weights = [weight for part, members in parts_of(model).items() if part in run.train for weight in members]
    model.requires_grad_(False)
    for weight in weights:
        weight.requires_grad_(True)
    result = {"run": name, "seed": seed, "text_loss_before": text_loss(model)}
    fit(model, weights, digits.batches(processor, BATCH, seed), round(STEPS * share))
    result |= {"accuracy": accuracy(model, processor), "text_loss_after": text_loss(model)}
    if run.also_at_window:
        mmkernels.patch(model, merge_window=run.also_at_window)
        result["accuracy_at_other_window"] = accuracy(model, processor)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    names, seeds = zip(*[(name, seed) for seed in SEEDS for name in RUNS], strict=True)
    with ProcessPoolExecutor(parser.parse_args().workers, multiprocessing.get_context("spawn")) as pool:
        progress = tqdm(pool.map(experiment, names, seeds), total=len(names), desc="Training")
        results = list(progress)
    machine.save(
        "evidence", {"steps": STEPS, "batch": BATCH, "minutes": progress.format_dict["elapsed"] / 60, "runs": results}
    )


if __name__ == "__main__":
    main()

"""The prompt CLS against none, where the question picks the region: what color is one side of the picture?

The gradient passes through the tower, so the pictures are small. The original can't do the task at that size, so both
sides learn from labels, through the code of `mmkernels train`.
"""

import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import nn

import mmkernels
from benchmarks.evidence import pictures, tasks
from mmkernels.training.distill import Question, Teacher
from mmkernels.training.recipe import Recipe, Stage
from mmkernels.training.run import train

PIXELS = 128  # a side, which the model reads as 2 x 2 tokens
STEPS, BATCH, RATE, TEST_PICTURES = 60, 4, 4e-4, 60
WINDOWS = {"half": [1, 2], "quarter": [2, 2]}
SIDES = ("left", "right")


def draw(name: str) -> tuple[Image.Image, str, str]:
    """Two boxes of different colors, a question about one, and its answer. They follow from `name`."""
    rng = random.Random(name)
    image, half = Image.new("RGB", (PIXELS, PIXELS), "white"), PIXELS // 2
    colors = dict(zip(SIDES, rng.sample(pictures.INKS, len(SIDES)), strict=True))
    for column, side in enumerate(SIDES):
        left, top, right, bottom = (rng.randint(0, half // 5) for _ in range(4))
        box = (column * half + left, top, (column + 1) * half - right, PIXELS - bottom)
        ImageDraw.Draw(image).rectangle(box, fill=colors[side])
    asked = rng.choice(SIDES)
    return image, f"What color is on the {asked}?", colors[asked]


def _save_small_model(folder: Path) -> None:
    """SmolVLM for views of `PIXELS` pixels, with an even sample of its table of positions."""
    model, _ = mmkernels.from_pretrained(tasks.MODEL, dtype=torch.float32)
    config, embeddings = model.config.vision_config, model.model.vision_model.embeddings
    patches, stride = config.image_size // config.patch_size, config.image_size // PIXELS
    table = embeddings.position_embedding.weight.view(patches, patches, -1)[::stride, ::stride]
    embeddings.position_embedding, config.image_size = nn.Embedding.from_pretrained(table.flatten(0, 1)), PIXELS
    model.save_pretrained(folder)
    tasks.processor(PIXELS).save_pretrained(folder)


def _save_records(file: Path, seed: int) -> None:
    with file.open("w") as lines:
        for index in range(STEPS * BATCH):
            image, question, answer = draw(f"train {seed} {index}")
            image.save(file.with_name(f"{index}.png"))
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": f"{answer.title()}."}]
            print(json.dumps({"image": f"{index}.png", "messages": turns}), file=lines)


def run(share: str, prompt_cls: bool, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _save_small_model(folder / "start")
        _save_records(folder / "train.jsonl", seed)
        recipe = Recipe(
            [Stage("tune", ["projector", "experts", *["adapter"] * prompt_cls], RATE, steps=STEPS)],
            data=str(folder / "train.jsonl"),
            holdout=0,
            start=str(folder / "start"),
            patch={"merge_window": WINDOWS[share], "visual_experts": True, "prompt_cls": prompt_cls},
            trainer={"per_device_train_batch_size": BATCH, "save_strategy": "no", "disable_tqdm": True},
            seed=seed,
        )
        start = time.process_time()
        trained = train(recipe, folder / "run")
        seconds = time.process_time() - start
        drawn = (draw(f"test {index}") for index in range(TEST_PICTURES))
        questions = [Question.about(tasks.png(image), prompt, answer) for image, prompt, answer in drawn]
        model = Teacher(*mmkernels.from_pretrained(trained), folder / "cache", max_new_tokens=1)
        answers = [(each.answer, given) for each, given in zip(questions, model.answer(questions), strict=True)]
    return {"steps": STEPS, "batch": BATCH, "seconds": seconds, "test": {"regions": answers}}

"""The prompt CLS against none, where the question picks the region: which digit is in one corner?

The gradient passes through the tower, so the pictures are small. Both sides learn from labels, through the code of
`mmkernels train`.
"""

import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn

import mmkernels
from benchmarks.evidence import pictures, tasks
from mmkernels.training.distill import Question, Teacher
from mmkernels.training.recipe import Recipe, Stage
from mmkernels.training.run import train

PIXELS = 256  # a side, which the model reads as 4 x 4 tokens. At half that it sees next to nothing.
STEPS, BATCH, RATE, TEST_PICTURES = 60, 4, 4e-4, 80
WINDOWS = {"half": [1, 2], "quarter": [2, 2]}
CORNERS = ("top left", "top right", "bottom left", "bottom right")
DIGITS = {"2": "two", "3": "three", "4": "four", "5": "five", "6": "six", "7": "seven"}


def draw(name: str) -> tuple[Image.Image, str, str]:
    """Four different digits, a question about one of them, and its answer. They follow from `name`."""
    rng = random.Random(name)
    image, half = Image.new("RGB", (PIXELS, PIXELS), "white"), PIXELS // 2
    digits = dict(zip(CORNERS, rng.sample(list(DIGITS), len(CORNERS)), strict=True))
    for index, corner in enumerate(CORNERS):
        font = ImageFont.truetype(pictures.FONT_FOLDER / rng.choice(pictures.FONTS), rng.randint(32, 64))
        middle = [place * half + rng.randint(half // 4, 3 * half // 4) for place in (index % 2, index // 2)]
        ImageDraw.Draw(image).text(middle, digits[corner], rng.choice(pictures.INKS), font, "mm")
    asked = rng.choice(CORNERS)
    return image, f"Which digit is at the {asked}?", DIGITS[digits[asked]]


def _save_small_model(folder: Path) -> None:
    """SmolVLM for views of `PIXELS` pixels, with a corner of its table of positions; a sample of it sees less."""
    model, _ = mmkernels.from_pretrained(tasks.MODEL, dtype=torch.float32)
    config, embeddings = model.config.vision_config, model.model.vision_model.embeddings
    patches, kept = config.image_size // config.patch_size, PIXELS // config.patch_size
    table = embeddings.position_embedding.weight.view(patches, patches, -1)[:kept, :kept]
    embeddings.position_embedding, config.image_size = nn.Embedding.from_pretrained(table.flatten(0, 1)), PIXELS
    model.save_pretrained(folder)
    tasks.processor(PIXELS).save_pretrained(folder)


def _save_records(file: Path, seed: int) -> None:
    with file.open("w") as lines:
        for index in range(STEPS * BATCH):
            image, question, answer = draw(f"train {seed} {index}")
            image.save(file.with_name(f"{index}.png"))
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer.title()}]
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

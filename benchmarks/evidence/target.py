"""The target: `mmkernels distill` on the large training set."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

import mmkernels
from benchmarks.evidence import pictures, tasks
from mmkernels.training.distill import Answerer, Question
from mmkernels.training.distill.questions import DEFAULT_PROMPTS
from mmkernels.training.distill.run import distill
from mmkernels.training.distill.settings import Distillation
from mmkernels.training.folder import DATA_CACHE

STEPS, MAX_NEW_TOKENS = 850, 16  # with the tower's work, about the hour of one core that the target allows
FIVE_VIEW_PICTURES = 9  # of each task
ONE_VIEW = {"do_image_splitting": False, "size": {"longest_edge": pictures.SIDE}}


def _pictures() -> list[Question]:
    return [question for task in tasks.SEEN for question in tasks.questions("large")[task]]


def tower() -> dict[str, Any]:
    """What the tower costs on the target's pictures. It starts from an empty cache, which the rest then share."""
    shutil.rmtree(tasks.CACHE, ignore_errors=True)
    teacher, questions = tasks.teacher(), _pictures()
    start = time.process_time()
    teacher.require(questions)
    return {"pictures": len(questions), "seconds": time.process_time() - start}


def original() -> dict[str, Any]:
    return _every_question(tasks.teacher())


def _records(folder: Path) -> Iterator[dict[str, Any]]:
    """Saves each picture, and asks it its task's question and one of the command's default prompts."""
    others = cycle(prompt for prompt in DEFAULT_PROMPTS if prompt not in tasks.PROMPTS.values())
    for index, question in enumerate(_pictures()):
        (folder / f"{index}.png").write_bytes(question.sample.images[0])
        for prompt in (question.prompt, next(others)):
            yield {"image": f"{index}.png", "messages": [{"role": "user", "content": prompt}]}


def run(seed: int) -> dict[str, Any]:
    """The command finds the tower's work in its cache, as a resumed run does; `tower` has timed that."""
    teacher = tasks.teacher()
    teacher.require(_pictures())
    with tempfile.TemporaryDirectory(dir=tasks.CACHE) as name:
        data, output = Path(name, "questions.jsonl"), Path(name, "merged")
        records = list(_records(data.parent))
        data.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        towers = teacher.records.folder
        shutil.copytree(towers, output / DATA_CACHE / towers.name, copy_function=os.link)
        options = {"steps": STEPS, "max_new_tokens": MAX_NEW_TOKENS, "holdout": 0, "processor": ONE_VIEW}
        settings = Distillation(tasks.MODEL, str(data), seed=seed, **options)
        start = time.process_time()
        distill(settings, output)
        seconds = time.process_time() - start
        model, processor = mmkernels.from_pretrained(output, dtype=torch.float32)
        student = Answerer(model.requires_grad_(False), processor, teacher.setup)  # frozen, so it shares the cache
        cost = {"questions": len(records), "steps": STEPS, "batch": settings.batch_size, "seconds": seconds}
        return cost | _every_question(student.with_processor(tasks.processor()))


def _every_question(model: Answerer) -> dict[str, tasks.Answers]:
    return {
        "test": tasks.ask(model, tuple(tasks.PROMPTS)),
        "five views": tasks.ask(model.with_processor(tasks.processor(tiles=2)), most=FIVE_VIEW_PICTURES),
    }

"""The target: `mmkernels distill` on the large training set, timed as a user would, from its start to its end."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

import mmkernels
from benchmarks.evidence import pictures, tasks
from mmkernels.training.distill import Answerer
from mmkernels.training.distill.questions import DEFAULT_PROMPTS
from mmkernels.training.distill.trainer import STEPS

FIVE_VIEW_PICTURES = 9  # of each task
_OPTIONS = (
    "--max-new-tokens=16",
    "--holdout=0",
    "--processor=do_image_splitting=false",
    f'--processor=size={{"longest_edge": {pictures.SIDE}}}',
)


def original() -> dict[str, Any]:
    return _every_question(tasks.teacher())


def _records(folder: Path) -> Iterator[dict[str, Any]]:
    """Saves each picture, and asks it its task's question and one of the command's default prompts."""
    others = cycle(prompt for prompt in DEFAULT_PROMPTS if prompt not in tasks.PROMPTS.values())
    for index, question in enumerate(each for task in tasks.SEEN for each in tasks.questions("large")[task]):
        (folder / f"{index}.png").write_bytes(question.sample.images[0])
        for prompt in (question.prompt, next(others)):
            yield {"image": f"{index}.png", "messages": [{"role": "user", "content": prompt}]}


def run(seed: int) -> dict[str, Any]:
    """The command starts from the pictures' files, with nothing cached. Its checkpoint stays beside the cache."""
    data, output = tasks.CACHE / "target" / "questions.jsonl", tasks.CACHE / f"merged-{seed}"
    shutil.rmtree(output, ignore_errors=True)
    data.parent.mkdir(parents=True, exist_ok=True)
    records = list(_records(data.parent))
    data.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    arguments = [tasks.MODEL, f"--data={data}", f"--output={output}", f"--seed={seed}", *_OPTIONS]
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "mmkernels", "distill", *arguments], check=True)
    cost = {"seconds": time.monotonic() - start, "cores": len(os.sched_getaffinity(0))}
    model, processor = mmkernels.from_pretrained(output, dtype=torch.float32)
    student = Answerer(model.requires_grad_(False), processor, tasks.teacher().setup)  # frozen, so it shares the cache
    work = {"pictures": len(records) // 2, "questions": len(records), "steps": STEPS}
    return cost | work | _every_question(student.with_processor(tasks.processor()))


def _every_question(model: Answerer) -> dict[str, tasks.Answers]:
    return {
        "test": tasks.ask(model),
        "other pages": tasks.ask(model, ("words", "color"), part=slice(tasks.FIRST_PAGES, None)),
        "five views": tasks.ask(model.with_processor(tasks.processor(tiles=2)), part=slice(FIVE_VIEW_PICTURES)),
    }

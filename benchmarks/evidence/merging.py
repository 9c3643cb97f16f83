"""The merger and the experts: students of SmolVLM-256M, trained by the code of `mmkernels distill`."""

import tempfile
import time
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import torch

import mmkernels
from benchmarks.evidence import tasks
from mmkernels.training.distill import Answerer, fit

STEPS, BATCH = 60, 4
WINDOWS = {"1 x 2": (1, 2), "2": 2, "4": 4}
WINDOW_2 = {"merge_window": 2, "visual_experts": True}
PASSAGES, PASSAGE_TOKENS = 16, 64


@dataclass(frozen=True)
class Student:
    options: dict[str, Any] = field(default_factory=dict)  # of `patch`
    train: tuple[str, ...] | None = None  # by default the projector and the experts
    side: int = 512  # of its view, in pixels
    also_at: tuple[str, ...] = ()  # windows that it was not trained at
    reads_text: bool = False

    def build(self) -> Answerer:
        return tasks.teacher().student(tasks.processor(self.side), train=self.train, **self.options)


STUDENTS = {
    "window 2": Student(WINDOW_2, also_at=("1 x 2", "4"), reads_text=True),
    "window 1 x 2": Student(WINDOW_2 | {"merge_window": (1, 2)}),
    "window 4": Student(WINDOW_2 | {"merge_window": 4}),
    "projector only": Student({"merge_window": 2}, reads_text=True),
    "language model": Student({"merge_window": 2}, train=("projector", "language_model"), reads_text=True),
    "shared positions": Student(WINDOW_2 | {"frame_positions": True}),
    "half-size image": Student({"visual_experts": True}, side=256),
}


def untrained(name: str) -> dict[str, Any]:
    return {"test": tasks.ask(STUDENTS[name].build())}


def ablation(name: str, seed: int) -> dict[str, Any]:
    kind = STUDENTS[name]
    student = kind.build()
    result = _train(student, seed) | {"test": tasks.ask(student)}
    if kind.reads_text:
        result["text"] = _text_against_original(student)
    for window in kind.also_at if seed == 0 else ():
        mmkernels.patch(student.model, student.processor, merge_window=WINDOWS[window])
        result[f"at {window}"] = tasks.ask(student)
    return result


def _train(student: Answerer, seed: int) -> dict[str, Any]:
    questions = tasks.training_questions()[: STEPS * BATCH]
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"save_strategy": "no", "disable_tqdm": True}
        options = {"steps": STEPS, "batch_size": BATCH, "seed": seed, "trainer": settings}
        fit(student, tasks.teacher(), questions, folder, shift=False, whiten=False, **options)
    return {"steps": STEPS, "batch": BATCH, "seconds": time.process_time() - start}


@torch.no_grad()
def _text_against_original(student: Answerer) -> dict[str, list[float]]:
    """For passages of Python's built-in help: the rise of the loss, and the share of next tokens that change."""
    texts = [" ".join(topics[name].split()) for name in sorted(topics) if len(topics[name]) > 1000][:PASSAGES]
    rises, changes = [], []
    for text in texts:
        ids = student.processor.tokenizer(text, return_tensors="pt")["input_ids"][:, :PASSAGE_TOKENS]
        before, after = (each.model.eval()(input_ids=ids, labels=ids) for each in (tasks.teacher(), student))
        rises.append(float(after.loss - before.loss))
        changes.append(float((after.logits.argmax(-1) != before.logits.argmax(-1)).float().mean()))
    return {"loss_rise": rises, "changed": changes}

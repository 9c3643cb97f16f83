"""What is asked about the pictures, and the models that are asked."""

import io
import random
from functools import cache
from itertools import cycle
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoProcessor, ProcessorMixin

import mmkernels
from benchmarks.evidence import pictures
from mmkernels.training.distill import Answerer, Question, Teacher

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CACHE = Path("build/evidence")
MAX_NEW_TOKENS = 12
FIRST_PAGES = 60  # of a split. The test split's others are kept for the target.
PROMPTS = {"objects": "What object is this?", "words": "Read all the words.", "color": "What color is the text?"}
SEEN = ("objects", "words")
# For variety in training. None asks for a color.
OTHER_PROMPTS = {
    "objects": ("What is in this image? Answer briefly.", "Write a short caption.", "Describe this image."),
    "words": ("What does the text say?", "Transcribe the text.", "What is written here?"),
}

Answers = dict[str, list[tuple[str, str]]]  # by task, for each picture: the words that are wanted, and the answer


def processor(side: int = pictures.SIDE, tiles: int = 1) -> ProcessorMixin:
    """Makes views of `side` pixels: one, or `tiles` by `tiles` and a global one."""
    made = AutoProcessor.from_pretrained(
        MODEL, do_image_splitting=tiles > 1, size={"longest_edge": side * tiles}, max_image_size={"longest_edge": side}
    )
    made.image_seq_len = made.image_seq_len * side**2 // pictures.SIDE**2
    return made


@cache
def teacher() -> Teacher:
    model, _ = mmkernels.from_pretrained(MODEL, dtype=torch.float32)
    return Teacher(model, processor(), CACHE, MAX_NEW_TOKENS)


def png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "png", compress_level=1)
    return file.getvalue()


@cache
def questions(split: str) -> dict[str, list[Question]]:
    """By task. Their answers are for scoring: distillation never reads them."""
    vocabulary = {token[1:] for token in teacher().processor.tokenizer.get_vocab() if token.startswith("Ġ")}
    by_task: dict[str, list[Question]] = {task: [] for task in PROMPTS}
    for picture in pictures.draw(split, vocabulary):
        file = png(picture.image)
        for task, answer in (("objects", picture.name), ("words", " ".join(picture.words)), ("color", picture.ink)):
            if answer:
                by_task[task].append(Question.about(file, PROMPTS[task], answer))
    return by_task


@cache
def training_questions() -> list[Question]:
    """Every training picture with its task's prompt, in a fixed random order, then every second one with another."""
    first, second = [], []
    for task in SEEN:
        for question, prompt in zip(questions("train")[task], cycle(OTHER_PROMPTS[task])):
            first.append(question._replace(answer=None))
            second.append(Question.about(question.sample.images[0], prompt))
    random.Random("order").shuffle(first)
    return first + second[::2]


def ask(model: Answerer, tasks: tuple[str, ...] = SEEN, split: str = "test", part: slice | None = None) -> Answers:
    """The answers about this `part` of each task's pictures; by default all objects, and the first pages."""
    asked = {task: questions(split)[task][part or slice(None if task == "objects" else FIRST_PAGES)] for task in tasks}
    return {
        task: [(question.answer, answer) for question, answer in zip(group, model.answer(group), strict=True)]
        for task, group in asked.items()
    }

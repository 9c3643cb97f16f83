"""What several subcommands share."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from mmkernels.training.twins import twin as twin


def console(*, stderr: bool = False) -> Console:
    """Without markup, so that answers and file names print as they are."""
    plain = Console(stderr=stderr)
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=None if plain.is_terminal else 160)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, title: str | None = None, lines: bool = False
) -> None:
    table = Table(title=title, box=box.SQUARE if lines else box.SIMPLE, show_lines=lines)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console().print(table)


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(
            f"the device {name!r} is not available: {str(error).splitlines()[0]}"
        ) from error


def add_device(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help="default: a GPU if there is one")


def chat_inputs(model: Any, processor: Any, images: Sequence[Any], prompt: str, batch_size: int = 1) -> Any:
    """`processor` may be a tokenizer, for a model that takes only text."""
    has_template = bool(getattr(processor, "chat_template", None))
    if not has_template and not hasattr(processor, "prompt_text"):
        raise ValueError("the model has no processor with a chat template")
    tokenizer = getattr(processor, "tokenizer", processor)
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and str(token) in prompt:
            raise ValueError(f"the prompt holds {token}, which the model would read as a control token")
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    conversations = [[{"role": "user", "content": prompt if tokenizer is processor else parts}]] * batch_size
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    if has_template:
        inputs = processor.apply_chat_template(conversations, **options)
    else:  # its family may know how to ask without one
        texts, media = [processor.prompt_text(turns) for turns in conversations], [list(images)] * batch_size
        inputs = processor(text=texts, images=media if images else None, return_tensors="pt")
        inputs.pop("labels", None)
    return inputs.to(model.device) if tokenizer is processor else inputs.to(model.device, model.dtype)


def answer(model: Any, processor: Any, inputs: Any, max_new_tokens: int, **options: Any) -> str:
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens, **options)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

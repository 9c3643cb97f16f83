"""Merge a model's visual tokens, and train it on unlabelled images to answer as before. Repeat it to resume."""

import argparse
import json
import os
import re
import statistics
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmkernels.cli import common, train
from mmkernels.cli.measure import Provider, time_in_turns

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from mmkernels.training.distill.run import Table
    from mmkernels.training.distill.scores import Score

_PATCH_OPTIONS = (
    "merge_window",
    "visual_experts",
    "expert_output",
    "expert_rank",
    "frame_positions",
    "prompt_cls",
    "adapter_depth",
    "kernels",
)
_ROUNDS = 3


def _window(text: str) -> list[int]:
    if not (sides := re.fullmatch(r"([1-9][0-9]*)(?:\s*[xX,]\s*([1-9][0-9]*))?", text)):
        raise argparse.ArgumentTypeError(f"expected a side such as 2, or rows and columns such as 1x2, got {text!r}")
    return [int(sides[1]), int(sides[2] or sides[1])]


def _setting(text: str) -> tuple[str, Any]:
    """The value is JSON, or else text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    count: dict[str, Any] = {"type": common.positive, "metavar": "N"}
    settings: dict[str, Any] = {"type": _setting, "action": "append", "default": [], "metavar": "KEY=VALUE"}
    add("model", help="a Hub name or a folder")
    add("--data", required=True, metavar="PATH", help="a folder of images, or anything that `train` takes")
    add("--output", required=True, type=Path, metavar="FOLDER", help="it becomes the checkpoint")
    add("--prompt", action="append", dest="prompts", metavar="TEXT", help="repeatable; default: a varied set")
    add("--steps", **count, help="default: 500, or fewer for little data")
    add("--learning-rate", type=float, metavar="RATE", help="default: it follows the model's width")
    add("--max-new-tokens", **count, help="of each answer; default: 32")
    add("--shift", action=argparse.BooleanOptionalAction, help="move patches a little in training; default: on")
    add("--holdout", type=float, metavar="SHARE", help="of the images, for the table; default: 0.1")
    add("--eval-data", metavar="PATH", help="held-out images or records, in place of --holdout")
    add("--eval-questions", **count, help="the most that the table is made from; default: 64")
    add("--processor", **settings, help="a setting of the processor, such as do_image_splitting=false; it is saved")
    add("--trainer", **settings, help="a field of transformers' TrainingArguments")
    train.add_run_arguments(parser)
    _add_patch_options(parser)


def _add_patch_options(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument_group("options of mmkernels.patch").add_argument, argparse.BooleanOptionalAction
    add("--merge-window", type=_window, metavar="SIDE", help="a side, or rows and columns such as 1x2; default: 2")
    add("--visual-experts", action=switch, help="default: on")
    add("--expert-output", action=switch)
    add("--expert-rank", type=common.positive, metavar="N")
    add("--frame-positions", action=switch)
    add("--prompt-cls", action=switch, help="the tower then runs at every step")
    add("--adapter-depth", type=common.positive, metavar="N")
    add("--kernels", nargs="*", metavar="KIND", help="the speed-ups to train with; default: all")


def run(arguments: argparse.Namespace) -> None:
    from mmkernels.training.distill.run import distill
    from mmkernels.training.distill.settings import Distillation

    given = {name: value for name, value in vars(arguments).items() if value is not None}
    given |= {
        "patch": {name: given[name] for name in _PATCH_OPTIONS if name in given},
        "processor": dict(arguments.processor),
        "trainer": dict(arguments.trainer) | ({"save_steps": arguments.save_steps} if arguments.save_steps else {}),
    }
    settings = Distillation(**{item.name: given[item.name] for item in fields(Distillation) if item.name in given})
    flags = {"overwrite": arguments.overwrite, "skip_bad_records": arguments.skip_bad_records}
    table = distill(settings, arguments.output, **flags, timer=_first_token_times)
    if os.environ.get("RANK", "0") == "0":
        if table.models:
            _print(table)
        print(f"The distilled model is in {arguments.output}")


def _first_token_times(models: "dict[str, tuple[PreTrainedModel, dict[str, Any]]]") -> dict[str, list[float]]:
    providers = [Provider(name, model, inputs, {}, new_tokens=1) for name, (model, inputs) in models.items()]
    with common.console(stderr=True).status("") as status:
        time_in_turns(providers, "inference", _ROUNDS, status.update)
    return {provider.name: provider.samples["first_token_seconds"] for provider in providers}


def _cells(score: "Score") -> dict[str, str]:
    times = [seconds * 1000 for seconds in score.first_token_seconds]
    cells = {
        "Visual tokens": f"{score.visual_tokens:,}",
        "Same answer": f"{score.same_answer:.0%}",
        "Same next token": f"{score.same_next_token:.0%}",
        "Accuracy": "" if score.accuracy is None else f"{score.accuracy:.0%}",
        "First token, ms": f"{statistics.median(times):,.0f} ({min(times):,.0f} to {max(times):,.0f})",
        "KV cache, MB": f"{score.kv_cache_bytes / 1e6:,.2f}",
    }
    return {name: cell for name, cell in cells.items() if cell}


def _print(table: "Table") -> None:
    rows = {name.capitalize(): _cells(score) for name, score in table.models.items()}
    title = f"Held-out questions: {len(table.questions):,}; images: {table.images:,}"
    common.print_table(["", *rows["Original"]], [[name, *cells.values()] for name, cells in rows.items()], title=title)
    print(
        "Answers and next tokens are compared with the original's; held_out.json has every answer.\n"
        f"Tokens, time and cache are those of one typical question, in {table.dtype} on {table.device}. "
        "Training changes none of them."
    )

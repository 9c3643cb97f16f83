"""Run a real model on a photo: stock, patched with the same maths, and with the papers' methods on."""

import argparse
from collections import Counter
from typing import Any

import torch

import mmkernels
from mmkernels.cli import common
from mmkernels.cli.measure import TokenClock
from mmkernels.cli.workload import PHOTO, PHOTO_EDGE, PROMPT
from mmkernels.runtime.memory import with_peak_memory

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROWS: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "patched, same maths (fused attention, visual experts)": {"visual_experts": True},
    "+ prompt CLS and 2 x 2 merger (untrained)": {"prompt_cls": True, "merge_window": 2},
}
HEADER = ("model", "answer", "logit error", "visual tokens", "first token", "peak memory", "kernels that ran")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", default=PHOTO, help="default: a NASA portrait of Eileen Collins")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--offline", action="store_true", help="use a small random model; needs no download")
    parser.add_argument("--max-new-tokens", type=common.positive, default=24)
    common.add_device(parser)


def _load(offline: bool) -> tuple[Any, Any]:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from mmkernels.training.assemble import assemble

    if offline:
        torch.manual_seed(0)
        return assemble("tiny")
    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": PHOTO_EDGE})
    return AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32), processor


def _kernels(ran: Counter[tuple[str, str]]) -> str:
    back_ends = ", ".join(sorted({where for _, where in ran}))
    return ", ".join(f"{op} x{count}" for (op, _), count in ran.items()) + f" ({back_ends})" if ran else "none"


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    image, progress = mmkernels.load_image(arguments.image), common.console(stderr=True)
    name = "a tiny random model" if arguments.offline else MODEL
    progress.print(f"Loading {name}")
    model, processor = _load(arguments.offline)
    model.to(arguments.device)
    rows, stock_logits = [], None
    for number, (label, options) in enumerate(ROWS.items(), 1):
        progress.print(f"[{number}/{len(ROWS)}] {label}")
        if options is not None:
            mmkernels.patch(model, processor, **options)
        inputs = common.chat_inputs(model, processor, [image], arguments.prompt)
        if model.device.type != "cpu":  # kernels are built and checked, and cuBLAS takes its workspace
            model(**inputs, logits_to_keep=1)
        with mmkernels.trace() as ran:  # this pass also warms up the timed one
            logits, peak = with_peak_memory(lambda: model(**inputs, logits_to_keep=1).logits, model.device)  # noqa: B023
        stock_logits = logits if stock_logits is None else stock_logits
        clock = TokenClock()
        text = common.answer(model, processor, inputs, arguments.max_new_tokens, streamer=clock)
        weights = sum(weight.nbytes for weight in model.parameters())
        rows.append(
            (
                label,
                text if text.isprintable() else repr(text),
                f"{(logits - stock_logits).abs().max():.1e}",
                str(int((inputs["input_ids"] == model.config.image_token_id).sum())),
                f"{clock.first_token * 1000:,.0f} ms",
                f"{(weights + peak) / 1e6:,.0f} MB",
                _kernels(ran),
            )
        )
    common.print_table(HEADER, rows, title=f"{name}, fp32 on {model.device}: {arguments.prompt}", lines=True)
    print("Logit error is the largest difference from stock at the first token. Peak memory is weights plus prefill.")
    print("The last row changes the maths without training, so its answer may be worse.")

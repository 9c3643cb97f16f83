"""Answer a question about images with any supported model, patched."""

import argparse
from pathlib import Path

import torch

import mmkernels
from mmkernels.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub name or a folder: stock, saved after mmkernels.patch, or a PEFT adapter")
    parser.add_argument("--image", nargs="+", action="extend", default=[], metavar="FILE")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-new-tokens", type=common.positive, default=128)
    parser.add_argument("--merge-window", type=common.positive, help="default: as the model was saved")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    parser.add_argument("--attention-map", type=Path, metavar="FILE", help="draw where the prompt token looks")
    common.add_device(parser)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    from mmkernels.hf import attention_map

    images = [mmkernels.load_image(path) for path in arguments.image]
    if target := arguments.attention_map:
        if len(images) != 1:
            raise ValueError(f"--attention-map needs exactly one --image, got {len(images)}")
        if target.exists() and target.samefile(arguments.image[0]):
            raise ValueError(f"--attention-map would overwrite the input image {target}")
    model, processor = mmkernels.from_pretrained(arguments.model, dtype=arguments.dtype)
    if arguments.merge_window:
        mmkernels.patch(model, processor, merge_window=arguments.merge_window)
    inputs = common.chat_inputs(model.to(arguments.device), processor, images, arguments.prompt)
    if target:
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # of a PEFT adapter
        attention_map.draw(inner, inputs, images[0]).save(target)
    print(common.answer(model, processor, inputs, arguments.max_new_tokens))

"""Writes the request, stock's answer to it, and the weights in each installed engine's own form. Each is made once."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import mmkernels
from benchmarks.engines import llama_cpp_export
from benchmarks.engines.request import CONVERTED, MODEL, NEW_TOKENS, REQUEST_FILE, Request, converted
from benchmarks.engines.transformers_engine import model_inputs
from mmkernels.cli.workload import PHOTO

_SIDE = 512
_QUESTION = "Describe this image in as much detail as you can."


def write_request() -> None:
    """Also saves stock's fp32 logits at each step of its own answer, which every engine's answer is held against."""
    if REQUEST_FILE.exists():
        return
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False, size={"longest_edge": _SIDE})
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    photo = mmkernels.load_image(PHOTO).resize((_SIDE, _SIDE))
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=[photo], return_tensors="pt")
    ids, pixels = inputs["input_ids"][0].numpy(), inputs["pixel_values"][0].numpy()
    request = Request(np.asarray(photo), pixels, ids, np.flatnonzero(ids == model.config.image_token_id))
    answer = model.generate(
        **model_inputs(request, torch.float32),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    print("Stock's answer:", processor.decode(answer.sequences[0, len(ids) :]))
    CONVERTED.mkdir(parents=True, exist_ok=True)
    unfinished = REQUEST_FILE.with_stem("unfinished")
    np.savez(unfinished, **request._asdict(), stock_logits=torch.cat(answer.logits).numpy())
    unfinished.rename(REQUEST_FILE)


def _convert(engine: str, export: Callable[[str, Path], None]) -> None:
    for precision in ("fp32", "bf16"):
        if not (folder := converted(engine, precision)).exists():
            print(f"Writing {folder}", flush=True)
            with tempfile.TemporaryDirectory(dir=CONVERTED) as scratch:
                (unfinished := Path(scratch, folder.name)).mkdir()
                export(precision, unfinished)
                unfinished.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp-source", type=Path, help="llama-cpp-python's source package, unpacked")
    source = parser.parse_args().llama_cpp_source
    write_request()
    if find_spec("openvino"):
        from benchmarks.engines import openvino_export

        _convert("openvino", openvino_export.export)
    if source:
        _convert("llama_cpp", partial(llama_cpp_export.export, source=source))


if __name__ == "__main__":
    main()

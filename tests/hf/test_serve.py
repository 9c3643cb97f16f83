"""`transformers serve` answers from a trained checkpoint as `generate()` does."""

import sys
from pathlib import Path

import pytest
import torch

import mmkernels
from tests.hf.test_format1 import FOLDER
from tests.support import servers
from tests.support.models import conversation, encode, picture


@pytest.mark.parametrize("name", ["every_option", pytest.param("reference", marks=pytest.mark.slow)])
def test_a_chat_request_with_an_image(name, tmp_path):
    for package in ("fastapi", "uvicorn", "openai"):
        pytest.importorskip(package)
    model, processor = mmkernels.from_pretrained(FOLDER / name, dtype=torch.float32)
    model.generation_config.suppress_tokens = servers.not_letters(processor, model.config.text_config.vocab_size)
    for part in (model, processor):
        part.save_pretrained(folder := tmp_path / "model")

    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--trust-remote-code"]
    modules = str(tmp_path / "modules")
    with servers.running([*command, "--device", "cpu"], tmp_path / "log", HF_MODULES_CACHE=modules) as address:
        for image, question in ((picture(), "What?"), (picture(70, 66, 1), "Where is it?")):
            reply = servers.ask(address, folder, image, question, max_tokens=12)
            inputs = encode(processor, conversation([image, question]))
            expected = model.generate(**inputs, max_new_tokens=12)[0, -12:]
            assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
            assert reply["choices"][0]["message"]["content"] == processor.decode(expected)

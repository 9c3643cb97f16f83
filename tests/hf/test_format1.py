"""Checkpoints that version 0.1.0 wrote open whole, and give the inputs and logits that they gave then."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mmkernels
from tests.support.models import assert_same, sample_batch

FOLDER = Path(__file__).parent / "format1"
NAMES = ["every_option", "low_rank", "siglip", "qwen_vl", "reference"]


@torch.no_grad()
def assert_as_released(model, processor, name):
    inputs = load_file(FOLDER / name / "expected.st")
    expected = inputs.pop("logits")
    assert_same(model(**inputs).logits[:, -4:], expected)
    fresh = sample_batch(processor, "left")
    assert torch.equal(fresh["input_ids"], inputs["input_ids"])
    torch.testing.assert_close(fresh["pixel_values"], inputs["pixel_values"], rtol=0, atol=0.02)  # one grey level
    assert_same(model(**{**fresh, "pixel_values": inputs["pixel_values"]}).logits[:, -4:], expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_released_checkpoint_opens_and_saves_again(name, tmp_path):
    model, processor = mmkernels.from_pretrained(FOLDER / name, dtype=torch.float32)
    assert_as_released(model, processor, name)
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    assert_as_released(*mmkernels.from_pretrained(tmp_path), name)

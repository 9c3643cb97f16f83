import re

import numpy as np
import pytest
import torch
from PIL import Image

import mmkernels
from mmkernels.cli import main
from mmkernels.hf import attention_map
from mmkernels.runtime import native
from tests.hf.test_lifecycle import trained
from tests.support import models
from tests.support.models import FAMILIES, conversation, encode, picture


def demo_rows(capsys, *options):
    """The table's cells, with wrapped lines joined."""
    assert main(["demo", *options]) == 0
    blocks = re.split(r"\n[├└].*", capsys.readouterr().out)[1:4]
    lines = [[line.split("│")[1:-1] for line in block.strip().splitlines()] for block in blocks]
    return [[" ".join(" ".join(cell).split()) for cell in zip(*row, strict=True)] for row in lines]


def check_demo(stock, same, methods):
    assert same[1] == stock[1]
    assert float(same[2]) < 1e-3
    assert int(stock[3]) == int(same[3]) == 4 * int(methods[3])
    assert stock[6] == "none"
    assert all(op in same[6] for op in ("prefix_attention", "routed_qkv"))
    assert "window_merge" in methods[6]
    assert "untrained" in methods[0]


def test_offline_demo(capsys, tmp_path):
    picture().save(tmp_path / "own.png")
    check_demo(*demo_rows(capsys, "--offline", "--image", str(tmp_path / "own.png"), "--prompt", "[red]What?[/x]"))


@pytest.mark.slow
@pytest.mark.download
def test_real_demo(capsys):
    rows = demo_rows(capsys)
    check_demo(*rows)
    assert "orange" in rows[0][1]


@pytest.mark.parametrize("family", FAMILIES)
def test_ask(family, tmp_path, capsys):
    model, processor = trained(family)
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    images = [picture(), picture(seed=1)]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    files = [str(tmp_path / f"{index}.png") for index in range(2)]
    assert (
        main(["ask", str(tmp_path), "--image", *files, "--prompt", "What?", "--max-new-tokens", "5", "--device", "cpu"])
        == 0
    )
    expected = model.generate(**encode(processor, conversation([*images, "What?"])))[0, -5:]
    assert capsys.readouterr().out == processor.decode(expected).strip() + "\n"


def test_attention_map(tmp_path):
    model, processor = trained(prompt_cls=True)
    inputs, seen = encode(processor, conversation([picture(), "What?"])), []
    heat = attention_map.prefix_attention_map(model, inputs)
    model.set_attn_implementation("eager")
    model.config.vision_config.output_attentions = True
    model.model.vision_tower.register_forward_hook(lambda _, args, out: seen.append(out.attentions))
    model(**inputs)
    models.assert_same(heat.flatten(), torch.stack(seen[0][:2])[:, 0, :, 0, 1:].mean((0, 1)))

    for part in trained(prompt_cls=True):
        part.save_pretrained(tmp_path)
    picture().save(tmp_path / "in.png")
    command = ["ask", str(tmp_path), "--image", str(tmp_path / "in.png"), "--attention-map"]
    for name in ("left", "right"):
        assert main([*command, str(tmp_path / f"{name}.png"), "--prompt", name]) == 0
    assert not np.array_equal(Image.open(tmp_path / "left.png"), Image.open(tmp_path / "right.png"))
    assert main([*command, str(tmp_path / "in.png"), "--prompt", "left"]) == 2


def test_check(device, capsys):
    assert main(["check", "--device", device]) == 0
    assert f"{54 if device == 'cpu' else 45} passed, 0 failed" in capsys.readouterr().out


def test_check_notices_a_wrong_kernel(monkeypatch, capsys):
    merge = native._kernels["merge_forward"]
    monkeypatch.setitem(native._kernels, "merge_forward", lambda *args: (merge(*args), args[1][0, -1].zero_()))
    assert main(["check", "--device", "cpu"]) == 1
    assert "48 passed, 6 failed" in capsys.readouterr().out


def test_info(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert f"mmkernels {mmkernels.__version__}" in out
    assert f"CPU: {native.instruction_set} kernels" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--image", "missing.jpg"], "missing.jpg"),
        (["demo", "--offline", "--prompt", "<image>"], "control token"),
        (["tune", "--device", "cpu", "--only", "attention"], "no key starts with"),
        (["train", "llava", "--output", "unused"], "one of both, mammothmoda, pip-mm"),
        (["train", "both", "--output", "unused"], "no training data"),
    ],
)
def test_errors_are_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]

"""The manual's samples run, its tables match the code and the results, and the examples work."""

import re
import shutil
import subprocess
import sys

import pytest

import mmkernels
from benchmarks.report.__main__ import main as write_report
from mmkernels.cli import main
from mmkernels.hf.families import FAMILIES
from tests.support import models
from tests.support.subsuite import ROOT
from tests.training.test_data import write_data

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.download
def test_the_readmes_sample_prints_an_answer(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(*blocks(ROOT / "README.md", "python"), {})
    assert "suit" in capsys.readouterr().out


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.name)
def test_python_samples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MMKERNELS_TABLES", str(tmp_path))
    monkeypatch.setitem(FAMILIES, "vipllava", None)  # so that a sample's registration is undone
    exec("\n".join(blocks(page, "python")), {})


def test_the_recipe_and_data_samples_train(tmp_path):
    page = ROOT / "docs/training.md"
    write_data(tmp_path)
    (tmp_path / "recipe.toml").write_text(*blocks(page, "toml"))
    (tmp_path / "train.jsonl").write_text(*blocks(page, "json"), encoding="utf-8")
    assert main(["train", str(tmp_path / "recipe.toml"), "--output", str(tmp_path / "run")]) == 0


def test_the_support_table():
    rows = re.findall(
        r"^\| [^|]+ \| `(\w+)` \| (yes|no) \| (\w+) \| (\w+) \| (\w+) \|$",
        (ROOT / "docs/patching.md").read_text("utf-8"),
        re.M,
    )
    shipped = {
        kind for kind, family in FAMILIES.items() if family.inputs and family.__module__.startswith("mmkernels.hf")
    }
    assert {kind for kind, *_ in rows} == shipped
    for kind, *cells in rows:
        for (option, value), cell in zip(models.ALL_METHODS.items(), cells, strict=True):
            model, processor = models.build(kind)
            if cell == "yes":
                assert mmkernels.patch(model, processor, **{option: value}, kernels=()).options.methods == [option]
            else:
                with pytest.raises(ValueError, match=f"does not support {option}"):
                    mmkernels.patch(model, processor, **{option: value})


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            assert (page.parent / path).exists(), f"{page.name}: {path}"
            assert not anchor or f"# {anchor.replace('-', ' ')}" in (page.parent / path).read_text("utf-8").lower()


def test_the_figures_are_those_of_the_committed_results(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "README.md", tmp_path)
    write_report(tmp_path)
    for name in ("README.md", "docs/results.md"):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()


def example(name, *arguments):
    result = subprocess.run([sys.executable, ROOT / "examples" / name, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_examples(tmp_path):
    model, processor = models.build("idefics3")
    for part, folder in (
        (model, "model"),
        (processor, "model"),
        (models.build("llava", "dinov2")[0].model.vision_tower, "tower"),
    ):
        part.save_pretrained(tmp_path / folder)
    models.picture().save(photo := tmp_path / "photo.png")
    assert "Answer:" in example("inference.py", photo, tmp_path / "model")
    losses = re.findall(r"loss (\S+)", example("lora.py", photo, tmp_path / "tuned", tmp_path / "model"))
    assert float(losses[-1]) < float(losses[0])
    assert mmkernels.from_pretrained(tmp_path / "tuned")[0].model.visual_merger.window == (2, 2)
    assert float(example("compile.py", tmp_path / "tower").split()[-1]) < 1e-3

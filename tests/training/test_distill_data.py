"""Which questions a distillation trains on and holds out, and how answers are scored."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from mmkernels.training.distill.plan import make_plan
from mmkernels.training.distill.questions import DEFAULT_PROMPTS, text_of
from mmkernels.training.distill.scores import is_correct
from mmkernels.training.distill.settings import Distillation
from mmkernels.training.sources import image_files
from tests.support.models import picture
from tests.training.test_data import record


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()


def save(*names, seed=None):
    for number, name in enumerate(names):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        picture(8, 6, number if seed is None else seed).save(Path("images", name))


def numbered(count):
    save(*[f"{number}.png" for number in range(count)])


def plan(data="images", skip=False, **settings):
    if isinstance(data, list):
        Path("data.jsonl").write_text("\n".join(map(json.dumps, data)))
        data = "data.jsonl"
    return make_plan(Distillation("model", data, **settings), Path("cache"), 8, skip)


def files(questions):
    return {Path(image).name for question in questions for image in question.sample.images}


def test_a_folder_as_people_have_it():
    wanted = ["A.JPG", "b.jpeg", "2024/trip 1/c.PnG", "2024/été.webp", "album.jpg/d.tiff"]
    save(*wanted, ".thumbnails/e.png", "__MACOSX/f.png")
    for stray in ("Thumbs.db", ".DS_Store", "._A.JPG", "notes.txt", "A.JPG.xmp", "labels.parquet", "state.json"):
        Path("images", stray).write_text("not a picture")
    os.symlink("..", "images/2024/loop")
    assert sorted(image_files(Path("images"))) == sorted(wanted)
    found = plan()
    assert files(found.training) | files(found.held_out) == {Path(name).name for name in wanted}
    assert found.steps == len(found.training) // 2  # four passes, in batches of 8


def test_damaged_images_are_listed_together_or_skipped():
    numbered(3)
    Path("images/empty.jpg").touch()
    Path("images/cut.png").write_bytes(Path("images/0.png").read_bytes()[:90])
    os.symlink("gone.png", "images/link.png")
    with pytest.raises(ValueError, match=r"(?s)3 records are bad.*--skip-bad-records") as error:
        plan()
    assert all(f"images/{name}" in str(error.value) for name in ("empty.jpg", "cut.png", "link.png"))
    found = plan(skip=True)
    assert files(found.training + found.held_out) == {"0.png", "1.png", "2.png"}
    assert len(found.problems) == 3


def test_very_few_images():
    save("a.png", "copy.bmp", seed=0)
    with pytest.raises(ValueError, match="only 1 distinct image"):
        plan()
    assert len(plan(holdout=0).training) == len(DEFAULT_PROMPTS)
    with pytest.raises(ValueError, match="none is left to train on"):
        plan(eval_data="images")
    save("b.png", seed=1)
    assert all(len(files(part)) == 1 for part in (plan().training, plan().held_out))


@pytest.mark.parametrize("seed", range(3))
def test_no_copy_of_a_held_out_picture_is_trained_on(seed):
    numbered(12)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    for number in range(12):
        shutil.copy(f"images/{number}.png", f"images/{number}.copy.png")
        Image.open(f"images/{number}.png").rotate(90, expand=True).save(f"images/{number}.turned.png", exif=exif)
    names = sorted(os.listdir("images"))
    alone = [record(f"<image>{name}?", "Yes.", image=f"images/{name}") for name in names]
    pairs = [record("Alike?", "No.", images=[f"images/{names[n]}", f"images/{names[n - 4]}"]) for n in range(0, 36, 5)]
    for data in ("images", alone + pairs):
        found = plan(data, holdout=0.25, seed=seed)
        trained, held = ({name.split(".")[0] for name in files(part)} for part in (found.training, found.held_out))
        assert trained and held and not trained & held
        assert len(trained | held) == 12


def test_removing_an_image_moves_no_other():
    numbered(40)
    before = plan(holdout=0.2)
    Path("images", gone := min(files(before.training))).unlink()
    after = plan(holdout=0.2)
    assert (files(after.held_out), files(after.training)) == (files(before.held_out), files(before.training) - {gone})


def test_only_what_the_steps_can_use_is_asked():
    numbered(60)
    found = plan(steps=6, eval_questions=4)
    assert (len(files(found.training)), len(found.training), len(found.held_out)) == (12, 24, 4)
    assert Counter(question.prompt for question in found.training) == dict.fromkeys(DEFAULT_PROMPTS, 2)
    assert {question.prompt for question in plan(prompts=["A?", "B?", "C?"], steps=6).training} == {"A?", "B?", "C?"}


def test_records_bring_their_own_questions_with_or_without_answers():
    numbered(4)
    records = [
        record("<image>What?", "A cat.", "Color?", "Grey.", image="images/0.png", system="Be brief."),
        record("Hello", "Hi", "<image>And this?", image="images/1.png"),
        record("Blank?", "", image="images/2.png"),
        {"image": "images/3.png"},
        record("Only text?", "Yes."),
    ]
    questions = plan(records, holdout=0).training
    asked = {(*map(text_of, question.sample.messages), question.answer) for question in questions}
    assert asked - {(prompt, None) for prompt in DEFAULT_PROMPTS} == {
        ("Be brief.", "What?", "A cat."),
        ("Be brief.", "What?", "A cat.", "Color?", "Grey."),
        ("Hello", "Hi", "And this?", None),
        ("Blank?", None),
    }
    assert files(question for question in questions if question.prompt in DEFAULT_PROMPTS) == {"3.png"}
    assert len(plan(records, holdout=0, prompts=["Mine?"]).training) == 4 + 4
    with pytest.raises(ValueError, match="no good record with an image"):
        plan(records[-1:])
    with pytest.raises(ValueError, match=r'line 1: .* "conversations" or "messages"'):
        plan([{"image": "images/0.png", "question": "Lost?"}])


@pytest.mark.parametrize(
    ("answer", "expected", "verdict"),
    [
        ("It is a Red fox.", "red fox", True),
        ("A category", "cat", False),
        ("fox, red", "red fox", False),
        ("About 3.5", "3", False),
        ("这是一只猫。", "猫", True),
        ("A. Paris", "A", True),
        ("B, a city", "A", False),
        ("", "cat", False),
        ("cat", "+", False),
    ],
)
def test_accuracy(answer, expected, verdict):
    assert is_correct(answer, expected) == verdict

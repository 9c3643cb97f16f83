import json

import pytest

from mmkernels.training.assemble import assemble
from mmkernels.training.batches import Collator, check_samples
from mmkernels.training.manifest import read_manifest
from tests.images.test_images import write_video
from tests.support.models import FAMILIES, build, picture


def record(*texts, **media):
    return {
        **media,
        "conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)],
    }


RECORDS = [
    record("<image>\nWhat is it?", "A cat.", "Colour?", "Grey.", id="a", image="a.png"),
    record("图里有什么？", "一只猫。", image=["a.png", "b.png"]),  # noqa: RUF001
    record("Two and two?", "Four."),
    record("<image>\nWhat moves?", "Nothing.", video=["a.png", "b.png", "a.png"]),
]


def write_data(folder, records=RECORDS, name="data.jsonl"):
    picture().save(folder / "a.png")
    picture(20, 50, 1).save(folder / "b.png")
    (folder / name).write_text(
        "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), encoding="utf-8"
    )
    return folder / name


def collator(max_length=8192):
    model, processor = assemble("tiny")
    return Collator(processor, [model.config.image_token_id], max_length, frames=4)


def answers(processor, batch):
    return [processor.tokenizer.decode(row[row != -100]) for row in batch["labels"]]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n \n" + text.replace("\n", "\n\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace('"human"', '"Human "'),
        lambda text: json.dumps(RECORDS),
        lambda text: "\ufeff\r\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    ],
)
def test_files_as_users_save_them(rewrite, tmp_path):
    clean = write_data(tmp_path)
    (tmp_path / "other.json").write_bytes(rewrite(clean.read_text("utf-8")).encode())
    assert [sample[1:] for sample in read_manifest(tmp_path / "other.json")] == [
        sample[1:] for sample in read_manifest(clean)
    ]


def test_only_answers_have_labels(tmp_path):
    write_video(tmp_path / "clip.mp4", 9)
    samples = read_manifest(write_data(tmp_path, [*RECORDS, record("<video>And?", "Light.", video="clip.mp4")]))
    collate = collator()
    batch = collate(samples)
    assert answers(collate.processor, batch) == [
        "A cat.</s>Grey.</s>",
        "一只猫。</s>",
        "Four.</s>",
        "Nothing.</s>",
        "Light.</s>",
    ]
    assert (batch["input_ids"] == collate.placeholder_ids).sum(1).tolist() == [16 * views for views in (3, 6, 0, 3, 4)]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_can_be_fed(family, tmp_path):
    model, processor = build(family)
    batch = Collator(processor, [model.config.image_token_id], 8192)(read_manifest(write_data(tmp_path))[:3])
    assert answers(processor, batch) == ["A cat.</s>Grey.</s>", "一只猫。</s>", "Four.</s>"]
    assert model(**batch).loss > 0


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (record("<image>?", "A", image="gone.png"), "gone.png does not exist"),
        (record("<image>?", "A", image="data.jsonl"), "cannot be read"),
        (record("<image><image>?", "A", image="a.png"), "2 <image> placeholders, but the record has 1"),
        (record("<image>?", "A"), "1 <image> placeholders, but the record has 0"),
        (record("Q", "See <image>", image="a.png"), "only a human turn"),
        (record("Q"), "end with gpt"),
        (record("Q", " "), "answer is empty"),
        (record("Q", 4), 'a text "value"'),
        (record("Q</s>A:yes", "A"), "control token"),
        (record("Q", "A", video=["a.png"] * 4097), "limit of 4,096"),
        (["a list"], "must be an object"),
    ],
)
def test_a_bad_record_is_named_before_training(bad, message, tmp_path):
    with pytest.raises(ValueError, match=rf"data\.jsonl, line 2: .*{message}"):
        check_samples(read_manifest(write_data(tmp_path, [RECORDS[0], bad])), collator())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"conversations": \n', "line 1 is not valid JSON"),
        (b"\n", "has no records"),
        (json.dumps(RECORDS).encode("utf-16"), "not UTF-8"),
        (b'{"id": "' + b"x" * 17_000_000, "limit of 16 MB"),
    ],
    ids=["cut", "empty", "utf-16", "huge"],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=rf"data\.jsonl.*{message}"):
        read_manifest(tmp_path / "data.jsonl")


def test_truncation(tmp_path):
    samples = read_manifest(write_data(tmp_path))[
        :1
    ]  # 2 tokens, 48 of the image, 15 more of the prompt, then the answer
    assert check_samples(samples, collator(68)) == 1
    batch = collator(68)(samples)
    assert (answers(collator().processor, batch), batch["attention_mask"].shape) == (["A c"], (1, 68))
    for length, message in ((40, "an image's tokens run past"), (60, "no answer token is within")):
        with pytest.raises(ValueError, match=f"line 1 .id 'a'.: {message} max_length {length}"):
            check_samples(samples, collator(length))

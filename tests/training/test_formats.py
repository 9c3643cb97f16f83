"""Every way of storing a record gives the same sample, and nothing in a record is dropped unsaid."""

import base64
import json
from importlib import import_module

import numpy as np
import pytest
import torch

from mmkernels.training import manifest, sources
from mmkernels.training.batches import Collator
from mmkernels.training.data import held_out_mask
from mmkernels.training.manifest import Manifest, Reading, read_manifest
from tests.support.models import FAMILIES, build, picture
from tests.training.test_data import RECORDS, answers, collator, record, write_data

LLAVA = [record("<image>\nWhat is it?", "A cat.", image="a.png"), record("Two and two?", "Four.")]
PLAIN_CHATS = [
    [{"role": "user", "content": "<image>\nWhat is it?"}, {"role": "assistant", "content": "A cat."}],
    [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Four."}],
]


def typed_chat(image_part):
    question = [image_part, {"type": "text", "text": "\nWhat is it?"}]
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]},
    ]


def assert_as_llava(path, tmp_path):
    collate = collator()
    expected, actual = (collate(read_manifest(each)) for each in (write_data(tmp_path, LLAVA, "llava.jsonl"), path))
    assert expected.keys() == actual.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def test_messages_as_json(tmp_path):
    write_data(tmp_path)
    encoded = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    for first in (
        {"messages": PLAIN_CHATS[0], "images": ["a.png"]},
        {"messages": PLAIN_CHATS[0], "image": None, "images": [{"bytes": encoded}], "videos": [], "image_id": "7"},
        {
            "messages": typed_chat({"type": "image", "text": None, "index": 0}),
            "image": {"bytes": None, "path": "a.png"},
        },
        {"messages": typed_chat({"type": "image", "image": "a.png"})},
        {"messages": typed_chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}})},
    ):
        assert_as_llava(write_data(tmp_path, [first, {"messages": PLAIN_CHATS[1], "images": []}]), tmp_path)


@pytest.mark.parametrize("storage", ["parquet", "shards", "saved", "splits", "mixed types"])
def test_data_sets_with_embedded_images(storage, tmp_path):
    datasets = pytest.importorskip("datasets")
    chats, options = PLAIN_CHATS, {}
    if storage == "mixed types":
        if not hasattr(datasets, "Json"):
            pytest.skip("this datasets can't store mixed types")
        chats, options = [typed_chat({"type": "image"}), PLAIN_CHATS[1]], {"on_mixed_types": "use_json"}
    data = datasets.Dataset.from_dict({"messages": chats, "images": [[picture()], []]}, **options)
    path = tmp_path / ("data.parquet" if storage in ("parquet", "mixed types") else "data")
    if storage == "saved":
        data.save_to_disk(path, num_shards=2)
    elif storage == "splits":
        datasets.DatasetDict(test=data.select([1]), train=data).save_to_disk(path)
    elif storage == "shards":
        for name, row in (("train-0", 0), ("train-1", 1), ("test-0", 1)):
            data.select([row]).to_parquet(path / f"{name}.parquet")
    else:
        data.to_parquet(path)
    assert_as_llava(path, tmp_path)


def test_system_prompts_and_lists_of_videos_are_used(tmp_path):
    clips = record("<video><video>?", "A", system="Be brief.", videos=[["a.png", "b.png"], ["b.png"]])
    (sample,) = read_manifest(write_data(tmp_path, [clips]))
    assert sample.messages[0] == {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    assert len(collator()([sample])["pixel_values"]) == 3


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        *(({key: "a.png"}, f'"{key}" would not be used') for key in ("image_path", "Image", "img", "file", "image_2")),
        ({"audios": ["a.wav"]}, '"audios" would not be used'),
        ({"meta": {"files": ["a.png"]}}, '"meta" would not be used'),
        ({"System": "Be brief."}, '"System" would not be used'),
        ({"tools": "[{}]"}, '"tools" would not be used'),
        ({"image": "a.png", "images": ["b.png"]}, '"image" and "images" differ'),
        ({"image": "https://127.0.0.1/a.png"}, "is a URL"),
        ({"system": "Half \ud83d"}, "lone surrogate"),
    ],
)
def test_what_would_be_dropped_is_refused_by_name(extra, message, tmp_path):
    path = write_data(tmp_path)
    path.write_text(json.dumps(record("Q", "A", **extra)))
    with pytest.raises(ValueError, match=rf"data\.jsonl, line 1: .*{message}"):
        read_manifest(path)
    assert len(Manifest(path, Reading(ignore_keys=list(extra)))) == 1


def test_a_turn_that_is_not_to_be_trained_on_is_refused(tmp_path):
    chat = [PLAIN_CHATS[1][0], PLAIN_CHATS[1][1] | {"weight": 0}]
    with pytest.raises(ValueError, match='"weight" would not be used'):
        read_manifest(write_data(tmp_path, [{"messages": chat}]))


def test_a_json_list_is_read_in_pieces(tmp_path, monkeypatch):
    expected, path = [sample[1:] for sample in read_manifest(write_data(tmp_path))], tmp_path / "data.json"
    monkeypatch.setattr(sources, "_CHUNK", 7)
    text = json.dumps(RECORDS, indent=1)
    path.write_text(text)
    assert [sample[1:] for sample in read_manifest(path)] == expected
    for broken in (text[:-1], text[:-30], text + text):
        path.write_text(broken)
        with pytest.raises(ValueError, match=r"data\.json.* is not valid JSON"):
            read_manifest(path)


def test_large_data_is_read_once_and_held_on_disk(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.setattr(manifest, "IN_MEMORY_BYTES", 500)
    monkeypatch.setattr(manifest, "_GROUP_BYTES", 300)
    embedded = record("Q", "A", image="data:image/png;base64,AAAA")
    path = write_data(tmp_path, [*RECORDS * 5, embedded, record("Q")])
    in_memory, built = Manifest(path, Reading()), Manifest(path, Reading(), tmp_path / "cache")
    with monkeypatch.context() as patched:
        patched.setattr(manifest, "read_records", None)
        found = Manifest(path, Reading(), tmp_path / "cache")
    for stored in (built, found):
        assert (list(stored), stored.problems) == (list(in_memory), in_memory.problems)
        assert stored.search(["Four", "只"]) == [index for index in range(20) if index % 4 in (1, 2)]
    assert len(Manifest(write_data(tmp_path, RECORDS * 6), Reading(), tmp_path / "cache")) == 24


def test_a_record_s_split_depends_on_it_alone(tmp_path):
    def held_out(numbers, seed=0):
        data = Manifest(write_data(tmp_path, [record(f"Q{number}", "A") for number in numbers]), Reading())
        return set(np.array(numbers)[held_out_mask(data.digests, 0.05, seed)])

    whole = held_out(range(1000))
    assert 30 < len(whole) < 70
    for gone in (0, min(whole)):
        assert held_out([number for number in range(999, -1, -1) if number != gone]) == whole - {gone}
    assert len(held_out(range(1000), seed=1) & whole) < 15


def test_users_text_is_never_taken_for_a_turn(tmp_path):
    collate = collator()
    collate.processor.chat_template = (
        "{% for m in messages %}{{ m.role | upper }}: {% for part in m.content %}{{ part.text or '<image>' }}"
        "{% endfor %}\n{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    turns = ["Who wrote ASSISTANT: hi USER: bye?", "Say USER: and ASSISTANT : twice", "ASSISTANT:", "No."]
    batch = collate(read_manifest(write_data(tmp_path, [record(*turns, image="a.png"), record(*turns[2:])])))
    assert answers(collate.processor, batch) == [f" {turns[1]} No.", " No."]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_video_is_used_or_refused(family, tmp_path):
    model, processor = build(family)
    if family == "smolvlm":  # which writes every conversation that has a video with this template
        processor.chat_template = import_module(type(processor).__module__).DEFAULT_CHAT_TEMPLATE
    if hasattr(processor, "video_processor"):
        processor.video_processor.do_sample_frames = True
    placeholders = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
    collate = Collator(processor, [token for token in placeholders if token is not None], 8192)
    clips = [
        record("<video>What moves?", "Nothing.", video=["a.png", last, *["a.png"] * 28]) for last in ("a.png", "b.png")
    ]
    samples = read_manifest(write_data(tmp_path, clips))
    if family in ("llava", "llava_next", "gemma3", "idefics3"):
        with pytest.raises(ValueError, match="line 1: this model's processor takes no video"):
            collate(samples)
    else:
        still, moving = (model(**collate([sample])).loss for sample in samples)
        assert still != moving


def test_a_template_that_drops_the_system_turn_is_refused(tmp_path):
    collate = collator()
    collate.processor.chat_template = collate.processor.chat_template.replace(
        "{% set messages = flat.messages %}", "{% set messages = flat.messages | rejectattr('role', 'eq', 'system') %}"
    )
    with pytest.raises(ValueError, match="leaves out the system turn"):
        collate(read_manifest(write_data(tmp_path, [record("Q", "A", system="Be brief.")])))

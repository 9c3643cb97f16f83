"""An image's features come from its turn's prompt, whoever collates the batch or computes the loss."""

from functools import cache

import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer

import mmkernels
from mmkernels.hf.processing.answers import Chat
from mmkernels.training.processor import FLATTEN_CONTENT, ReferenceProcessor
from tests.support.models import (
    FAMILIES,
    assert_differs,
    assert_same,
    build,
    conversation,
    encode,
    picture,
    train_new_weights,
)

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def patched(template=None):
    model, processor = build("llava")
    mmkernels.patch(model, processor, prompt_cls=True)
    processor.chat_template = template or processor.chat_template
    return train_new_weights(model), processor


def features_of(model, function, while_=lambda: True):
    """The projector's output in each pass that `function` makes."""
    seen, base = [], model.model
    projector = base.multi_modal_projector if hasattr(base, "multi_modal_projector") else base.connector
    with projector.register_forward_hook(lambda _, args, out: seen.append(out.detach()) if while_() else None):
        function()
    return seen


def features(model, inputs, entry=None):
    return features_of(model, lambda: (entry or model)(**inputs))[0]


def asked(model, processor, *questions):
    return features(model, encode(processor, *(conversation([picture(), question]) for question in questions)))


MASKS = {
    "none": lambda mask: None,
    "narrower": lambda mask: mask[:, 3:-4],
    "all true and narrower": lambda mask: torch.ones_like(mask)[:, :-1],
    "wider": lambda mask: torch.nn.functional.pad(mask, (2, 0)),
    "shifted": lambda mask: mask.roll(3, 1),
    "of another batch": lambda mask: torch.ones_like(mask)[:1],
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("template", [None, PLAIN_TEMPLATE], ids=["control tokens", "plain"])
def test_a_mask_that_does_not_fit_is_not_followed(template, side, mask):
    model, processor = patched(template)
    expected = asked(model, processor, "Left?", "Or right?")
    chats = (
        conversation([picture(), "Left?"], "Yes, it is", "Sure?", "Yes"),
        conversation([picture(), "Or right?"], "No"),
    )
    inputs = dict(encode(processor, *chats, side=side))
    inputs["prompt_mask"] = MASKS[mask](inputs["prompt_mask"])
    for entry in (model, model.model):
        assert_same(features(model.train(), inputs, entry), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_shows_an_answer_to_the_tokens_before_it(family):
    model, processor = build(family)
    mmkernels.patch(model, processor, prompt_cls=True)
    train_new_weights(model)
    first, second = (
        model.model(**{**encode(processor, conversation([picture(), "Left?"], answer)), "prompt_mask": None})[0]
        for answer in ("Yes", "No!")
    )
    assert_same(first[:, :-4], second[:, :-4])


def test_earlier_answers_stay_out_of_a_prompt():
    model, processor = patched()
    inputs = dict(encode(processor, conversation([picture(), "Left?"], "Yes", "Sure?", "No")))
    del inputs["prompt_mask"]
    labels = inputs["input_ids"].clone()
    labels[:, :-3] = -100  # only the last answer is trained on
    expected = asked(model, processor, "Left?")
    assert_same(features(model, inputs | {"labels": labels}), expected)
    assert_same(features(model, inputs, model.generate), expected)


def test_text_without_turns_needs_its_prompt_marked():
    model, processor = patched()
    inputs = processor(text="<image>Left? Yes", images=picture(), return_tensors="pt")
    ids = inputs["input_ids"]
    for extra in ({}, {"labels": ids}, {"prompt_mask": None}, {"prompt_mask": torch.ones_like(ids)[:, :-4]}):
        with pytest.raises(ValueError, match="can't tell where the prompt ends"):
            model(**{**inputs, **extra})
    prompt = torch.arange(ids.shape[1])[None] < ids.shape[1] - 4
    expected = features(model, processor(text="<image>Left?", images=picture(), return_tensors="pt"), model.generate)
    assert_same(features(model, {**inputs, "prompt_mask": prompt}), expected)
    assert_same(features(model, {**inputs, "labels": ids.masked_fill(prompt, -100)}), expected)


def test_users_text_stays_text():
    model, processor = patched(PLAIN_TEMPLATE)
    chat = conversation([picture(), "Is ASSISTANT: rude?"], "Ask USER: first", "USER: ASSISTANT:", "No")
    direct = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    for inputs in (encode(processor, chat), direct):
        assert processor.tokenizer.decode(inputs["input_ids"][~inputs["prompt_mask"]]) == " Ask USER: first  No "
        assert_same(features(model, inputs), asked(model, processor, "Is ASSISTANT: rude?"))
    assert_differs(features(model, direct), asked(model, processor, "Is ASSISTANT: kind?"))
    with pytest.raises(ValueError, match="repeats 'ASSISTANT:' or 'USER:' out of turn"):
        processor(text="USER: <image>Is ASSISTANT: here? ASSISTANT: Yes", images=picture())


def test_an_answer_that_quotes_the_template_stays_out_of_the_next_prompt():
    model, processor = patched(PLAIN_TEMPLATE)
    seen = []
    for answer in ("Ask USER: first", "Ask USER: later on"):
        inputs = encode(processor, conversation("Who?", answer, [picture(), "Left?"], "Yes"))
        seen.append(features(model, {**inputs, "prompt_mask": None}))
    assert_same(*seen)


def test_packed_conversations_without_a_mask():
    model, processor = patched(PLAIN_TEMPLATE.replace("{% for m", "Be kind.{% for m"))
    solos = [encode(processor, conversation([picture(), question], "Yes")) for question in ("A?", "Why not?")]
    packed = {
        "input_ids": torch.cat([solo["input_ids"] for solo in solos], 1),
        "position_ids": torch.cat([torch.arange(solo["input_ids"].shape[1]) for solo in solos])[None],
        "pixel_values": torch.cat([solo["pixel_values"] for solo in solos]),
    }
    assert_same(features(model, packed | {"use_cache": False}), asked(model, processor, "A?", "Why not?"))


@pytest.mark.download
@pytest.mark.parametrize("answer", ["Yes.", "4", '"Left"', "猫"])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_prompt_is_the_generation_prompt_with_real_tokenizers(name, answer):
    """Whether a blank is a token of its own depends on the answer's first character."""
    processor = real_processor(name)
    texts = [
        processor.apply_chat_template(conversation("How many?", *turns), add_generation_prompt=not turns)
        for turns in ([], [answer])
    ]
    prompt, whole = (processor.tokenizer.encode(text, add_special_tokens=False) for text in texts)
    assert Chat(processor).read(whole).answers.tolist() == [index >= len(prompt) for index in range(len(whole))]


@cache
def real_processor(name):
    if "VLM" in name:
        return AutoProcessor.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    return ReferenceProcessor(tokenizer, tokenizer, chat_template=FLATTEN_CONTENT + tokenizer.chat_template)

"""Every way of decoding gives the logits of one uncached forward pass over the finished text."""

import copy

import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.hf.methods.marks import cache_of
from tests.hf.test_methods import VIDEO
from tests.support import models
from tests.support.models import assert_same, build, conversation, encode, picture

DETAILS = {"return_dict_in_generate": True, "output_logits": True}


def trained(family):
    model, processor = build(family)
    mmkernels.patch(model, processor, **models.all_methods(family))
    return models.train_new_weights(model), processor


def extended(inputs, ids):
    """`inputs` for the longer text `ids`, whose added tokens are plain text."""
    added = ids.shape[1] - inputs["input_ids"].shape[1]
    masks = {key: torch.nn.functional.pad(inputs[key], (0, added)) for key in inputs if key.endswith("type_ids")}
    return {**inputs, **masks, "input_ids": ids, "attention_mask": torch.ones_like(ids)}


@torch.no_grad()
def teacher_forced(model, inputs, ids):
    whole, length = extended(inputs, ids), inputs["input_ids"].shape[1]
    if model.config.model_type == "paligemma":  # it has no chat template, and reads tokens of type 0 in both directions
        whole["token_type_ids"][:, length:] = 1
        whole["prompt_mask"] = whole["token_type_ids"] == 0
    return model(**whole, use_cache=False).logits[0, length - 1 : -1]


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"use_cache": False}, {"cache_implementation": "static"}],
    ids=["greedy", "sampling", "no cache", "static cache"],
)
@pytest.mark.parametrize("family", models.cases())
def test_left_padded_batch(family, options, device):
    if family == "paligemma" and options == {"use_cache": False}:
        pytest.skip("without a cache, the stock model reads its own answer in both directions")
    model, processor = trained(family)
    chats = [conversation([picture(), "A?"]), conversation([picture(seed=1), picture(30, 60, 2), "And these?"])]
    output = model.to(device).generate(**encode(processor, *chats, side="left").to(device), **options, **DETAILS)
    for row, chat in enumerate(chats):
        solo = encode(processor, chat).to(device)
        ids = torch.cat((solo["input_ids"], output.sequences[row : row + 1, -5:]), 1)
        assert_same(torch.stack(output.logits)[:, row], teacher_forced(model, solo, ids))


@pytest.mark.parametrize("family", models.cases())
def test_beams(family):
    model, processor = trained(family)
    chats = [conversation([picture(), "A?"]), conversation([picture(seed=1), "And this?"])]
    options = {"num_beams": 3, "length_penalty": 0.0, "output_scores": True, **DETAILS}
    if family == "internvl" and not hasattr(model, "_expand_multimodal_outputs"):
        chats = [
            conversation([picture(24, 24, seed), text]) for seed, text in enumerate(["A?", "And this?"])
        ]  # stock mixes up tiles
    output = model.generate(**encode(processor, *chats, side="left"), **options)
    for row, chat in enumerate(chats):
        solo, new = encode(processor, chat), output.sequences[row, -5:]
        scores = teacher_forced(model, solo, torch.cat((solo["input_ids"], new[None]), 1)).log_softmax(-1)
        assert_same(output.sequences_scores[row], scores[range(5), new].sum())


@pytest.mark.parametrize("family", ["llava_onevision", "internvl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4"])
def test_video(family):
    model, processor = trained(family)
    inputs = encode(processor, conversation([VIDEO, picture(), "What moves?"]))
    output = model.generate(**inputs, **DETAILS)
    assert_same(torch.cat(output.logits), teacher_forced(model, inputs, output.sequences))


@torch.no_grad()
@pytest.mark.parametrize("new_image", [False, True])
def test_second_turn_on_a_reused_cache(new_image):
    model, processor = trained("llava")
    first = [picture(), "Left?"]
    cache = cache_of(model(**encode(processor, conversation(first, "Yes")), use_cache=True))
    whole = encode(processor, conversation(first, "Yes", [picture(seed=1)] * new_image + ["Right?"]))
    inputs = {**whole, "pixel_values": whole["pixel_values"][1:]}
    output = model.generate(
        **{key: value for key, value in inputs.items() if len(value)}, past_key_values=copy.deepcopy(cache), **DETAILS
    )
    assert_same(torch.cat(output.logits), teacher_forced(model, whole, output.sequences))


@torch.no_grad()
@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_hand_written_loop_with_a_reordered_and_cropped_cache(family):
    model, processor = trained(family)
    chats = [conversation([picture(), "A?"]), conversation([picture(), picture(seed=1), "B?"])]
    inputs, token = encode(processor, *chats, side="left"), torch.full((2, 1), 77)
    cache, mask = (
        cache_of(model(**inputs, use_cache=True)),
        torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1),
    )
    model(input_ids=token + 1, attention_mask=mask, past_key_values=cache)
    cache.crop(-1)
    cache.reorder_cache(torch.tensor([1, 0]))
    logits = model(input_ids=token, attention_mask=mask.flip(0), past_key_values=cache).logits
    for row, chat in zip(logits, chats[::-1], strict=True):
        solo = encode(processor, chat)
        assert_same(row, teacher_forced(model, solo, torch.cat((solo["input_ids"], token[:1], token[:1]), 1))[-1:])


@torch.no_grad()
def test_a_reset_cache_forgets_its_frames():
    model, processor = trained("llava")
    cache, text = hf.StaticCache(model.config, 64), encode(processor, conversation("Hello"))
    model(**encode(processor, conversation([picture(), "A?"])), past_key_values=cache)
    cache.reset()
    rotary = []
    model.model.language_model.rotary_emb.register_forward_hook(lambda _, args, out: rotary.append(out[0]))
    model(**text, past_key_values=cache), model(**text)
    assert torch.equal(*rotary)


@torch.no_grad()
def test_a_generated_placeholder_is_text():
    model, _ = trained("llava")
    ids = torch.tensor([[40, model.config.image_token_id, 41]])
    assert_same(model(input_ids=ids).logits, build("llava")[0](input_ids=ids).logits)


def test_pipeline():
    model, processor = trained("llava")
    chat = conversation([picture(), "What?"])
    (answer,) = hf.pipeline("image-text-to-text", model=model, processor=processor, device="cpu")(
        text=chat, return_tensors=True, generate_kwargs={"max_new_tokens": 5}
    )
    assert answer["generated_token_ids"].tolist() == model.generate(**encode(processor, chat))[0].tolist()


@torch.no_grad()
def test_a_compiled_decode_step_is_one_graph_for_every_prompt():
    model, processor = trained("llava")
    graphs = []
    torch.compiler.reset()
    config = hf.CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph)
    config._compile_all_devices = True
    for question in ("Left?", "Down?"):
        inputs = encode(processor, conversation([picture(), question]))
        output = model.generate(**inputs, cache_implementation="static", compile_config=config, **DETAILS)
        assert_same(torch.cat(output.logits), teacher_forced(model, inputs, output.sequences))
    assert len(graphs) == 1

"""With trained options, a patched model equals a plain computation on the stock model."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mmkernels
from tests.support import models, oracles
from tests.support.models import QWEN, assert_differs, assert_same, build, conversation, encode, picture

VIDEO = np.random.default_rng(0).integers(0, 256, (4, 32, 24, 3), dtype=np.uint8)


def parts(model):
    base = model.model
    tower = next(getattr(base, name) for name in ("vision_tower", "vision_model", "visual") if hasattr(base, name))
    return tower, getattr(base, "text_model", None) or base.language_model


def is_visual(model, ids):
    return torch.isin(ids, torch.tensor([model.config.image_token_id, getattr(model.config, "video_token_id", -1)]))


def patched_pair(family, *variant, **options):
    stock, stock_processor = build(family, *variant)
    model, processor = build(family, *variant)
    mmkernels.patch(model, processor, **options)
    return stock, stock_processor, models.train_new_weights(model), processor


EXPERT_OF = {
    "q_expert": ["q_proj", "q_a_proj"],
    "k_expert": ["k_proj"],
    "v_expert": ["v_proj"],
    "kv_expert": ["kv_a_proj_with_mqa"],
    "qkv_expert": ["qkv_proj", "query_key_value", "c_attn"],
    "o_expert": ["o_proj", "out_proj", "dense", "c_proj"],
}


def hook_experts(stock, model, visual, rank=None):
    """Has each attention projection of the stock model use the patched model's expert on visual tokens."""
    for path, plain in parts(stock)[1].named_modules():
        for name, layer in plain.named_children() if path.endswith(("self_attn", ".attn", "attention")) else ():
            for expert_name in [key for key, names in EXPERT_OF.items() if name in names]:
                expert = parts(model)[1].get_submodule(f"{path}.{expert_name}")

                def use_expert(layer, args, out, expert=expert):
                    if rank:
                        return out + visual[..., None] * (args[0] @ expert.down.weight.T @ expert.up.weight.T)
                    return torch.where(visual[..., None], F.linear(args[0], expert.weight, expert.bias), out)

                layer.register_forward_hook(use_expert)


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize("family", models.cases())
def test_experts(family, rank):
    stock, _, model, processor = patched_pair(family, visual_experts=True, expert_output=True, expert_rank=rank)
    inputs = models.sample_batch(processor)
    untrained = stock(**inputs).logits
    hook_experts(stock, model, is_visual(model, inputs["input_ids"]), rank)
    assert_same(model(**inputs).logits, stock(**inputs).logits)
    assert_same(model(**inputs, logits_to_keep=1).logits, stock(**inputs).logits[:, -1:])
    assert_differs(model(**inputs).logits, untrained)


@pytest.mark.parametrize("window", [2, (1, 2), 5])
@pytest.mark.parametrize(
    ("family", "projector", "side"),
    [
        ("llava", "multi_modal_projector", 6),
        ("paligemma", "multi_modal_projector", 6),
        ("internvl", "multi_modal_projector", 3),
        ("gemma3", "multi_modal_projector.mm_soft_emb_norm", 3),
        ("idefics3", "connector.modality_projection", 3),
        ("smolvlm", "connector.modality_projection", 3),
    ],
)
def test_merger_pools_before_the_projector(family, projector, side, window):
    stock, _, model, processor = patched_pair(family, merge_window=window)
    stock.model.get_submodule(projector).register_forward_pre_hook(
        lambda _, args: oracles.merge(args[0], (side, side), window)
    )
    inputs = models.sample_batch(processor)
    assert_same(model(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("family", ["llava_next", "llava_onevision"])
def test_merger_with_stitched_tiles(family):
    """A stock model that believes its patches are twice as large stitches the pooled tiles itself."""
    stock, _, model, processor = patched_pair(family, merge_window=2)
    stock.model.multi_modal_projector.register_forward_pre_hook(lambda _, args: oracles.merge(args[0], (6, 6), 2))
    stock.config.vision_config.patch_size = 8
    chats = [conversation([picture(*size), "a"]) for size in ((40, 20), (70, 66), (10, 45))]
    chats += [conversation([picture(), picture(), "b"])] + [conversation([VIDEO, "c"])] * (family == "llava_onevision")
    for chat in chats:
        inputs = encode(processor, chat)
        assert_same(model(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("family", [name for name in QWEN if name.startswith("qwen")])
@pytest.mark.parametrize("medium", [picture(40, 24), VIDEO], ids=["image", "video"])
def test_merger_in_qwen(family, medium):
    stock, _, model, processor = patched_pair(family, merge_window=2)
    inputs = encode(processor, conversation([medium, "a"]))
    kind = "image" if "pixel_values" in inputs else "video"
    pixels, grid = inputs.get("pixel_values", inputs.get("pixel_values_videos")), inputs[f"{kind}_grid_thw"]
    frames, height, width = grid[0].tolist()
    tower = stock.model.visual
    projectors = [tower.merger, *getattr(tower, "deepstack_merger_list", [])]
    expected = [copy.deepcopy(projector) for projector in projectors]
    for projector in projectors:
        projector.forward = lambda x: x.view(-1, 128)
    cells = tower(pixels, grid_thw=grid)
    features = getattr(model, f"get_{kind}_features")(pixels, grid)
    for projector, unpooled, actual in zip(
        expected,
        [cells.pooler_output, *cells.get("deepstack_features", [])],
        [features.pooler_output, *features.get("deepstack_features", [])],
        strict=True,
    ):
        pooled = oracles.merge(unpooled.view(frames, -1, 128), (height // 2, width // 2), 2)
        assert_same(actual if torch.is_tensor(actual) else torch.cat(actual), projector(pooled.reshape(-1, 32)))
    positions, _ = model.model.get_rope_index(**inputs)
    rows = positions[1][is_visual(model, inputs["input_ids"])][: pooled.shape[1]]
    assert len(rows.unique()) == math.ceil(height / 4)
    assert model(**inputs).logits.isfinite().all()


@torch.no_grad()
@pytest.mark.parametrize("family", models.cases())
def test_placeholders_follow_a_changing_window(family):
    (model, processor), stock = build(family), build(family)[1]
    mmkernels.patch(model, processor, visual_experts=True)
    for window in (2, 3, 5, 1):
        mmkernels.patch(model, merge_window=window)
        for size in ((23, 24), (24, 24), (25, 48), (49, 48), (100, 9)):
            inputs = encode(processor, conversation([picture(*size), "a"]))
            model(**inputs)
            if hasattr(stock, "_get_num_multimodal_tokens"):  # some count the tokens around the image too
                promised = [each._get_num_multimodal_tokens([size]).num_image_tokens[0] for each in (processor, stock)]
                plain_ids = encode(stock, conversation([picture(*size), "a"]))["input_ids"]
                lengths = [inputs["input_ids"].shape[1], plain_ids.shape[1]]
                if family in ("mistral3", "llava_pixtral") and promised[1] == is_visual(model, plain_ids).sum():
                    lengths = [is_visual(model, ids).sum() for ids in (inputs["input_ids"], plain_ids)]  # no row breaks
                assert promised[0] - promised[1] == lengths[0] - lengths[1]


def test_an_unpatched_processor_is_named_as_the_cause():
    _, stock_processor, model, _ = patched_pair("llava", merge_window=2)
    with pytest.raises(ValueError, match="36 image placeholders, but the images give 9"):
        model(**encode(stock_processor, conversation([picture(), "a"])))


@pytest.mark.parametrize("tower", ["clip", "dinov2_with_registers", "siglip"])
def test_prompt_cls(tower):
    stock, _, model, processor = patched_pair("llava", tower, prompt_cls=True)
    inputs = encode(processor, conversation([picture(), "Which one?"], "That one."))
    prompt = processor.tokenizer("U:Which one?</s>A:", return_tensors="pt")["input_ids"]
    token = model.model.prompt_adapter(stock.model.language_model(prompt).last_hidden_state[:, -1])
    stock_tower = stock.model.vision_tower
    if tower == "siglip":
        stock_tower.embeddings.register_forward_hook(lambda _, args, out: torch.cat((token[:, None], out), 1))
        stock.config.vision_feature_select_strategy = "default"
    else:
        getattr(stock_tower.embeddings, "class_embedding" if tower == "clip" else "cls_token").data.copy_(token[0])
    actual = model(**inputs).logits
    del inputs["prompt_mask"]
    assert_same(actual, stock(**inputs).logits)


@pytest.mark.parametrize(
    ("family", "medium", "frames"),
    [
        ("llava", [picture(), picture()], [36, 36]),
        ("llava_next", [picture(48, 24)], [36, 12 * 7]),
        ("llava_onevision", [VIDEO], [9, 9, 9, 10]),
        ("llava_onevision", [picture(), picture()], [37, 37]),
        ("internvl", [picture(48, 24)], [9, 9, 9]),
        ("idefics3", [picture(48, 24)], [9, 9, 9]),
        ("gemma3", [picture()], [9]),
    ],
)
@pytest.mark.parametrize("image_first", [False, True])
def test_frame_positions_keep_attention_causal(family, medium, frames, image_first):
    stock, _, model, processor = patched_pair(family, frame_positions=True)
    inputs = encode(processor, conversation([*medium, "What?"]))
    if image_first:
        inputs = {
            key: value[:, 2:] if key.endswith(("_ids", "attention_mask")) and value.dim() == 2 else value
            for key, value in inputs.items()
        }
    frame_ids = torch.full_like(inputs["input_ids"], -1)
    frame_ids[is_visual(model, inputs["input_ids"])] = torch.arange(len(frames)).repeat_interleave(torch.tensor(frames))
    expected = stock(**inputs, position_ids=mmkernels.frame_position_ids(frame_ids)).logits
    assert_differs(expected, stock(**inputs).logits)
    del inputs["attention_mask"]  # with no mask and no cache, repeated ids would be read as packing
    assert_same(model(**inputs, use_cache=False).logits, expected)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", models.cases())
def test_ragged_batch_equals_solo_runs(family, side):
    *_, model, processor = patched_pair(family, **models.all_methods(family))
    chats = [
        conversation("No image here."),
        conversation([picture(), "One."]),
        conversation([picture(30, 50, 1), picture(seed=2), "Two"], "Yes", [picture(seed=3), "and three"]),
    ]
    inputs = encode(processor, *chats, side=side)
    batch = model(**inputs).logits
    for row, real, chat in zip(batch, inputs["attention_mask"].bool(), chats, strict=True):
        assert_same(row[real], model(**encode(processor, chat)).logits[0])


def test_packed_sequences_equal_solo_runs():
    *_, model, processor = patched_pair("llava", **models.ALL_METHODS)
    solos = [
        encode(processor, conversation([picture(seed=i), question], "Yes"))
        for i, question in enumerate(["A?", "Why not?"])
    ]
    packed = {key: torch.cat([solo[key] for solo in solos], 1) for key in ("input_ids", "prompt_mask")}
    packed["pixel_values"] = torch.cat([solo["pixel_values"] for solo in solos])
    packed["position_ids"] = torch.cat([torch.arange(solo["input_ids"].shape[1]) for solo in solos])[None]
    assert_same(model(**packed, use_cache=False).logits, torch.cat([model(**solo).logits for solo in solos], 1))


def visual_features(model, function):
    seen = []
    hook = model.model.multi_modal_projector.register_forward_hook(lambda _, args, out: seen.append(out))
    function()
    hook.remove()
    return seen[0]


def test_the_prompt_changes_the_features_in_generate():
    *_, model, processor = patched_pair("llava", prompt_cls=True)
    first, second = (encode(processor, conversation([picture(), question])) for question in ("Left?", "Right?"))
    features = visual_features(model, lambda: model.generate(**first))
    assert_same(features, visual_features(model, lambda: model(**first)))
    assert_differs(features, visual_features(model, lambda: model.generate(**second)))


@pytest.mark.parametrize("marked_by", ["prompt_mask", "labels"])
def test_the_answer_never_changes_the_features(marked_by):
    *_, model, processor = patched_pair("llava", prompt_cls=True)
    asked = visual_features(model, lambda: model(**encode(processor, conversation([picture(), "Left?"]))))
    for turns in (["Yes"], ["No, not at all"], ["No", "Right?", "Yes"]):
        inputs = encode(processor, conversation([picture(), "Left?"], *turns))
        labels = (
            inputs["input_ids"]
            if marked_by == "prompt_mask"
            else inputs["input_ids"].masked_fill(inputs.pop("prompt_mask"), -100)
        )
        assert_same(visual_features(model.train(), lambda: model(**inputs, labels=labels)), asked)  # noqa: B023


@pytest.mark.parametrize("hide_images", [False, True])
def test_a_prompt_without_an_end_is_refused(hide_images):
    *_, model, processor = patched_pair("llava", prompt_cls=True)
    inputs = encode(processor, conversation([picture(), "Left?"], "Yes"))
    inputs["prompt_mask"], ids = torch.ones_like(inputs["prompt_mask"]), inputs["input_ids"]
    with pytest.raises(ValueError, match="can't tell where the prompt ends"):
        model(**inputs, labels=ids.masked_fill(is_visual(model, ids) & hide_images, -100))


def test_images_are_never_encoded_without_their_prompt():
    *_, model, _ = patched_pair("llava", prompt_cls=True)
    with pytest.raises(ValueError, match="needs the prompt"):
        model.get_image_features(torch.randn(1, 3, 24, 24))


def test_a_frozen_tower_passes_gradients_to_the_adapter():
    *_, model, processor = patched_pair("idefics3", prompt_cls=True)
    model.requires_grad_(False).model.prompt_adapter.requires_grad_(True)
    model(**models.sample_batch(processor)).logits.square().mean().backward()
    assert all(weight.grad.any() for weight in model.model.prompt_adapter.parameters())


def test_inputs_embeds_need_their_marks():
    *_, model, processor = patched_pair("llava", visual_experts=True, frame_positions=True)
    inputs = encode(processor, conversation([picture(), "What?"]))
    visual, embeds = is_visual(model, inputs["input_ids"]), model.get_input_embeddings()(inputs["input_ids"])
    embeds[visual] = model.get_image_features(inputs["pixel_values"]).pooler_output[0]
    marks = {"visual_mask": visual, "frame_ids": visual.long() - 1}
    for missing in marks:
        for entry in (model, model.model.language_model):
            with pytest.raises(ValueError, match=f"needs {missing}"):
                entry(inputs_embeds=embeds, **marks | {missing: None})
    assert_same(model(inputs_embeds=embeds, **marks).logits, model(**inputs).logits)
    generated = model.generate(inputs_embeds=embeds, attention_mask=inputs["attention_mask"], **marks)
    assert torch.equal(generated, model.generate(**inputs)[:, -5:])


def test_positions_that_are_already_shared_are_refused():
    *_, model, processor = patched_pair("llava", frame_positions=True)
    inputs = encode(processor, conversation([picture(), "What?"]))
    shared = mmkernels.frame_position_ids(is_visual(model, inputs["input_ids"]).long() - 1)
    with pytest.raises(ValueError, match="leave them sequential"):
        model(**inputs, position_ids=shared)

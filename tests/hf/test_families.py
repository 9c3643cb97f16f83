"""Families whose views have any size, and any tower or language model, against plain computations on stock models."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F

import mmkernels
from tests.hf.test_methods import EXPERT_OF, VIDEO, hook_experts, is_visual, parts, patched_pair
from tests.hf.test_parity import assert_same_gradients, run
from tests.support import models, oracles
from tests.support.models import (
    EVERY_FAMILY,
    FAMILIES,
    assert_differs,
    assert_same,
    build,
    conversation,
    encode,
    picture,
    sample_batch,
)


@pytest.mark.parametrize("family", models.cases(EVERY_FAMILY[len(FAMILIES) :]))
def test_new_experts_change_nothing(family):
    model, processor = build(family)
    inputs = sample_batch(processor)
    expected, expected_grads = run(model, inputs)
    mmkernels.patch(model, processor, visual_experts=True, expert_output=True)
    with mmkernels.trace() as ran:
        logits, grads = run(model, inputs)
    assert "routed_linear" in {op for op, where in ran if where != "reference"}
    assert_same(logits, expected)
    for name in [name for name in grads if name not in expected_grads]:  # the text weight's gradient is shared out
        head, expert, tail = name.rsplit(".", 2)
        (text,) = {f"{head}.{projection}.{tail}" for projection in EXPERT_OF[expert]} & grads.keys()
        grads[text] = grads[text] + grads.pop(name)
    assert_same_gradients(grads, expected_grads)


def pool(cells, window):
    """[rows, cols, C] to [tokens, C]."""
    return oracles.merge(cells.flatten(0, 1)[None], cells.shape[:2], window)[0]


def pooled_features(family, stock, inputs, window):
    """One image's tokens: the stock tower, then a pool over what the projector would make one token of."""
    base, seen = stock.model, []
    paths = {"glm4v": "visual.merger", "gemma4": "embed_vision"}
    projector = base.get_submodule(paths.get(family, "multi_modal_projector"))
    hook = projector.register_forward_pre_hook(lambda _, a, k: seen.append((*a, *k.values())[0]), with_kwargs=True)
    stock(**inputs)
    hook.remove()
    if family == "glm4v":
        return projector(pool(seen[0].view(*inputs["image_grid_thw"][0, 1:] // 2, -1), window))
    if family == "gemma4":
        cols, rows = (inputs["image_position_ids"][0].amax(0) + 1) // 2
        return projector(pool(seen[0].view(rows, cols, -1), window))
    if family == "llava_pixtral":
        return projector(pool(seen[0].view(*inputs["image_sizes"][0] // 4, -1), window))
    if family == "mistral3":
        image = seen[0].view(*inputs["image_sizes"][0] // 4, -1)
        cells = pool(torch.cat([image[row::2, col::2] for row in range(2) for col in range(2)], -1), window)
        patches = projector.norm(cells.view(len(cells), 4, -1))
        tokens = projector.patch_merger.merging_layer(patches.transpose(1, 2).flatten(1))
        return projector.linear_2(projector.act(projector.linear_1(tokens)))
    tower_inputs = {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask", "spatial_shapes")}
    tiles = zip(base.vision_tower(**tower_inputs).last_hidden_state, inputs["spatial_shapes"], strict=True)
    images = [projector.pixel_unshuffle(tile[: shape.prod()].view(1, *shape, -1))[0] for tile, shape in tiles]
    tokens = projector.layer_norm(torch.cat([pool(image, window) for image in images]))
    return projector.linear_2(projector.act(projector.linear_1(tokens)))


def embeddings_of(model, inputs):
    """What enters the language model at the placeholders."""
    seen = []
    hook = parts(model)[1].register_forward_pre_hook(
        lambda _, a, k: seen.append(k.get("inputs_embeds")), with_kwargs=True
    )
    model(**inputs)
    hook.remove()
    return seen[-1][is_visual(model, inputs["input_ids"])]


@torch.no_grad()
@pytest.mark.parametrize("window", [2, (1, 3)])
@pytest.mark.parametrize("family", ["glm4v", "gemma4", "mistral3", "llava_pixtral", "lfm2_vl"])
def test_merger_on_views_of_any_size(family, window):
    stock, stock_processor, model, processor = patched_pair(family, merge_window=window)
    chats = [conversation([picture(40, 24), "a"]), conversation([picture(50, 75, 1), "b"])]
    expected = [pooled_features(family, stock, encode(stock_processor, chat), window) for chat in chats]
    assert_same(embeddings_of(model, encode(processor, *chats)), torch.cat(expected))


@torch.no_grad()
@pytest.mark.parametrize("family", ["glm4v", "gemma4", "qwen2_5_vl"])
def test_two_videos_equal_each_alone(family):
    *_, model, processor = patched_pair(family, **models.all_methods(family))
    chats = [conversation([VIDEO, "What moves?"]), conversation([VIDEO[:, ::-1].copy(), "Where?"])]
    inputs = encode(processor, *chats)
    for row, real, chat in zip(model(**inputs).logits, inputs["attention_mask"].bool(), chats, strict=True):
        assert_same(row[real], model(**encode(processor, chat)).logits[0])


def prepend_token(tower, token):
    """For one image: has every layer of the stock tower see one more token, unrotated, before the first patch."""
    layers = next(module for module in tower.modules() if isinstance(module, torch.nn.ModuleList))
    carried = [token]

    def before(layer, args, kwargs):
        x, *rest = args
        if "position_embeddings" in kwargs:
            cos, sin = kwargs["position_embeddings"]
            kwargs["position_embeddings"] = F.pad(cos, (0, 0, 1, 0), value=1), F.pad(sin, (0, 0, 1, 0))
        if "cu_seqlens" in kwargs:
            kwargs["cu_seqlens"] = F.pad(kwargs["cu_seqlens"][1:] + 1, (1, 0))
        masks = [
            mask if mask is None else F.pad(mask[:, :, :1], (1, 0), value=mask.dtype == torch.bool)
            for mask in rest or [kwargs.get("attention_mask")]
        ]
        if "attention_mask" in kwargs:
            kwargs["attention_mask"] = masks[0]
        return (torch.cat((carried[0].expand(*x.shape[:-2], 1, -1), x), -2), *masks[: len(rest)]), kwargs

    def after(layer, args, out):
        carried[0] = out[..., :1, :]
        return out[..., 1:, :]

    for layer in layers:
        layer.register_forward_pre_hook(before, with_kwargs=True)
        layer.register_forward_hook(after)


@torch.no_grad()
@pytest.mark.parametrize(
    "family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v", "gemma4", "mistral3", "lfm2_vl", "paligemma"]
)
def test_prompt_token_in_towers_without_a_cls(family):
    stock, stock_processor, model, processor = patched_pair(family, prompt_cls=True)
    chat = conversation([picture(32, 24), "Which one?"], "That one.")
    inputs, plain = encode(processor, chat), encode(stock_processor, chat)
    without_prompt = stock(**plain).logits
    asked = encode(stock_processor, chat[:1])["input_ids"]
    text = asked[~is_visual(model, asked)][None]
    causal = torch.ones(1, 1, text.shape[1], text.shape[1], dtype=torch.bool).tril()
    vector = parts(stock)[1](text, **{"attention_mask": causal} if family == "paligemma" else {})[0][:, -1]
    prepend_token(parts(stock)[0], model.model.prompt_adapter(vector))
    assert_same(model(**inputs).logits, stock(**plain).logits)
    assert_differs(model(**inputs).logits, without_prompt)


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "lfm2_vl", "mistral3"])
def test_an_image_gets_the_prompt_of_its_own_turn_only(family):
    *_, model, processor = patched_pair(family, prompt_cls=True)

    def second_image(question, answer, second_question):
        chat = conversation([picture(24, 24), question], answer, [picture(24, 24, 1), second_question], answer)
        return embeddings_of(model, encode(processor, chat)).chunk(2)[1]

    assert_same(second_image("Left?", "Yes", "Up?"), second_image("And on the right?", "Not at all", "Up?"))
    assert_differs(second_image("Left?", "Yes", "Up?"), second_image("Left?", "Yes", "Down?"))


@torch.no_grad()
@pytest.mark.parametrize("family", ["gemma4", "mistral3", "llava_pixtral", "lfm2_vl", "paligemma"])
def test_frame_positions_for_views_of_any_size(family):
    stock, _, model, processor = patched_pair(family, frame_positions=True)
    media = [picture(50, 75), picture()] + ([VIDEO] if family == "gemma4" else [])
    inputs = encode(processor, conversation([*media, "What?"]))
    ids = inputs["input_ids"]
    in_frame = is_visual(model, ids) | (ids == getattr(processor, "image_break_token_id", -1))
    frame_ids = in_frame.long() - 1  # a token that is neither lies between any two frames
    if family == "paligemma":
        frame_ids[0, 36:72] = 1
    positions = mmkernels.frame_position_ids(frame_ids) + (family == "paligemma")
    parts(stock)[1].rotary_emb.register_forward_pre_hook(
        lambda _, a, k: ((a[0], positions, *a[2:]), {}), with_kwargs=True
    )
    assert_same(model(**inputs).logits, stock(**inputs).logits)
    assert_differs(model(**inputs).logits, build(family)[0](**inputs).logits)


@torch.no_grad()
@pytest.mark.parametrize("kind", models.OTHER_LANGUAGE_MODELS)
def test_any_language_model(kind):
    options = {"visual_experts": True, "expert_output": True, "frame_positions": True}
    stock, _, model, processor = patched_pair("llava", "clip", kind, **options)
    inputs = encode(processor, conversation([picture(), "What?"]))
    visual, logits = is_visual(model, inputs["input_ids"]), model(**inputs).logits
    positions = mmkernels.frame_position_ids(visual.long() - 1)
    assert_differs(logits, stock(**inputs, position_ids=positions).logits)
    hook_experts(stock, model, visual)
    assert_same(logits, stock(**inputs, position_ids=positions).logits)

    mmkernels.patch(model, merge_window=2, prompt_cls=True)
    inputs = encode(processor, conversation([picture(), "What?"]))
    runs = [
        model.generate(**inputs, use_cache=cached, return_dict_in_generate=True, output_logits=True, max_new_tokens=3)
        for cached in (True, False)
    ]
    assert_same(*[torch.cat(each.logits) for each in runs])


@torch.no_grad()
@pytest.mark.parametrize("tower", [name for name in models.OTHER_TOWERS if name != "swin"])
def test_any_tower(tower):
    stock, _, model, processor = patched_pair("llava", tower, prompt_cls=True, merge_window=2)
    inputs = encode(processor, conversation([picture(), "Which one?"]))
    text = processor.tokenizer("U:Which one?</s>A:", return_tensors="pt")["input_ids"]
    token = model.model.prompt_adapter(stock.model.language_model(text)[0][:, -1])
    embeddings, kept = stock.model.vision_tower.embeddings, {"deit": 1, "dinov3": 2}.get(tower, 0)
    if tower in ("aimv2", "ijepa"):
        embeddings.register_forward_hook(lambda _, args, out: torch.cat((token[:, None], out), 1))
        stock.config.vision_feature_select_strategy = "default"
    else:
        getattr(embeddings, "class_embedding" if tower == "mlcd" else "cls_token").copy_(token[0])
    stock.model.multi_modal_projector.register_forward_pre_hook(
        lambda _, args: torch.cat((args[0][:, :kept], oracles.merge(args[0], (6, 6), 2, kept)), 1)
    )
    actual = model(**inputs).logits
    del inputs["prompt_mask"]
    assert_same(actual, stock(**inputs).logits)


@torch.no_grad()
@pytest.mark.parametrize("change", ["scale", "rope", "forward"])
def test_experts_follow_later_changes_to_the_attention(change, monkeypatch):
    stock, _, model, processor = patched_pair("llava", visual_experts=True, expert_output=True)
    inputs, kind = sample_batch(processor), type(parts(stock)[1].layers[0].self_attn)
    before, forward = model(**inputs).logits, kind.forward
    if change == "scale":
        for each in (stock, model):
            parts(each)[1].layers[0].self_attn.scaling /= 2
    elif change == "rope":
        monkeypatch.setattr(sys.modules[kind.__module__], "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    else:
        monkeypatch.setattr(kind, "forward", lambda self, **inputs: (2 * forward(self, **inputs)[0], None))
    hook_experts(stock, model, is_visual(model, inputs["input_ids"]))
    assert_same(model(**inputs).logits, stock(**inputs).logits)
    assert_differs(model(**inputs).logits, before)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "glm4v", "mistral3", "lfm2_vl"])
def test_checkpointing_trains_the_new_weights_through_a_frozen_tower(family, reentrant):
    *_, model, processor = patched_pair(family, **models.all_methods(family))
    for name, weight in model.train().named_parameters():
        weight.requires_grad_("_expert" in name or "prompt_adapter" in name)
    twin, inputs = copy.deepcopy(model), {**sample_batch(processor), "use_cache": False}
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, twin):
        each(**inputs).logits.square().mean().backward()
    grads = [{name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in (model, twin)]
    assert all(grad.any() for grad in grads[0].values())
    assert_same_gradients(*grads)


@pytest.mark.parametrize("family", models.cases(EVERY_FAMILY[len(FAMILIES) :]))
def test_a_training_step_with_only_text_reaches_every_new_weight(family, monkeypatch):
    """As it must on one rank of several."""
    *_, model, _ = patched_pair(family, **models.all_methods(family))
    monkeypatch.setattr("mmkernels.hf.methods.forwards._has_peers", lambda: True)
    ids = torch.tensor([[40, 50, 60]])
    loss = model.train()(input_ids=ids, labels=ids, token_type_ids=torch.ones_like(ids)).loss
    loss.backward()
    new = [p for name, p in model.named_parameters() if ".q_expert" in name or "prompt_adapter" in name]
    assert all(weight.grad is not None and not weight.grad.any() for weight in new)
    assert_same(loss, build(family)[0].train()(input_ids=ids, labels=ids, token_type_ids=torch.ones_like(ids)).loss)

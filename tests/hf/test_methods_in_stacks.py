"""The methods under draft models, soft prompts, nested calls, copied caches and PEFT's copies of the projector."""

import copy
import gc
import inspect
import pickle
import sys
import weakref
from multiprocessing.reduction import ForkingPickler

import peft
import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.hf.methods.marks import cache_of
from tests.hf.test_generate import DETAILS, teacher_forced, trained
from tests.hf.test_methods import VIDEO, hook_experts, is_visual, patched_pair
from tests.support import models, oracles
from tests.support.models import assert_differs, assert_same, build, conversation, encode, picture, sample_batch

QUESTION = conversation([picture(), "What?"])


@pytest.mark.parametrize("family", ["llava", "llava_next", "llava_onevision", "mistral3"])
def test_assisted_decoding(family):
    model, processor = trained(family)
    inputs = encode(processor, conversation([picture(), *([VIDEO] if family == "llava_onevision" else []), "What?"]))
    expected, draft = model.generate(**inputs, **DETAILS), copy.deepcopy(model)
    models.randomize(draft.model.language_model.layers[1].mlp)
    for options in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 2}):
        actual = model.generate(**inputs, **options, **DETAILS)
        assert_same(torch.cat(actual.logits), torch.cat(expected.logits))


def test_a_draft_model_need_not_be_patched():
    stock, _, model, processor = patched_pair("llava_onevision", visual_experts=True, frame_positions=True)
    inputs = encode(processor, QUESTION)
    runs = [model.generate(**inputs, assistant_model=draft, **DETAILS) for draft in (stock, None)]
    assert_same(*[torch.cat(run.logits) for run in runs])


@torch.no_grad()
def test_images_that_come_encoded_keep_their_frames():
    *_, model, processor = patched_pair("llava_onevision", frame_positions=True, merge_window=2)
    if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        pytest.skip("this release of transformers takes no encoded images")
    inputs = encode(processor, QUESTION)
    encoded = {"image": model.get_image_features(inputs["pixel_values"], inputs["image_sizes"])}
    assert_same(model(inputs["input_ids"], mm_encoder_outputs=encoded).logits, model(**inputs).logits)


SOFT_PROMPTS = {
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def with_soft_prompt(model, kind):
    torch.manual_seed(3)
    return peft.get_peft_model(model, SOFT_PROMPTS[kind]()).eval()


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("kind", SOFT_PROMPTS)
def test_soft_prompts(kind, patch_first):
    (stock, _), (model, processor) = build("llava"), build("llava")
    wrapper = None if patch_first else with_soft_prompt(model, kind)
    mmkernels.patch(wrapper or model, processor, **models.ALL_METHODS, expert_output=True)
    models.train_new_weights(model)
    wrapper = wrapper or with_soft_prompt(model, kind)
    inputs = encode(processor, conversation([picture(), "What?"], "That."))
    actual = wrapper(**inputs, labels=inputs["input_ids"].masked_fill(inputs["prompt_mask"], -100))
    actual.loss.backward()
    assert all(weight.grad.any() for weight in wrapper.prompt_encoder.parameters())

    text = processor.tokenizer("U:What?</s>A:", return_tensors="pt")["input_ids"]
    token = model.model.prompt_adapter(stock.model.language_model(text)[0][:, -1])
    stock.model.vision_tower.embeddings.class_embedding.data.copy_(token[0])
    stock.model.multi_modal_projector.register_forward_pre_hook(lambda _, args: oracles.merge(args[0], (6, 6), 2))
    visual = torch.nn.functional.pad(is_visual(model, inputs["input_ids"]), (3, 0))
    seen = slice(3 if kind == "prefix" else 0, None)
    hook_experts(stock, model, visual[:, seen])
    positions = mmkernels.frame_position_ids(visual.long() - 1)[:, seen]
    stock.model.language_model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: ((args[0], positions), {}), with_kwargs=True
    )
    plain = {name: value for name, value in inputs.items() if name != "prompt_mask"}
    assert_same(actual.logits, with_soft_prompt(stock, kind)(**plain).logits)

    for inputs in (encode(processor, QUESTION), encode(processor, conversation("Only text"))):
        output = wrapper.generate(**inputs, **DETAILS)
        whole = {**inputs, "input_ids": output.sequences, "attention_mask": torch.ones_like(output.sequences)}
        assert_same(torch.cat(output.logits), wrapper(**whole).logits[0, -6:-1])
    with wrapper.disable_adapter():
        inputs = encode(processor, QUESTION)
        output = wrapper.generate(**inputs, **DETAILS)
        assert_same(torch.cat(output.logits), teacher_forced(model, inputs, output.sequences))


@torch.no_grad()
@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_calls_from_a_logits_processor_are_as_on_their_own(family):
    model, processor = trained(family)
    outer, inner = encode(processor, QUESTION), encode(processor, conversation(["Tell me: ", picture(seed=1), "why?"]))
    alone, expected, seen = model(**inner).logits, model.generate(**outer), []
    pixels = [inner[name] for name in ("pixel_values", "image_grid_thw") if name in inner]

    def meddle(ids, scores):
        seen.append(model(**inner).logits)
        with pytest.raises(ValueError, match="needs the prompt"):
            model.get_image_features(*pixels)
        return scores

    assert torch.equal(model.generate(**outer, logits_processor=[meddle]), expected)
    assert_same(torch.cat(seen), alone.expand(5, -1, -1))


@torch.no_grad()
def test_a_cache_is_copied_whole_or_refused():
    model, processor = trained("llava")
    cache, token = cache_of(model(**encode(processor, QUESTION), use_cache=True)), torch.tensor([[77]])
    copies = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
    rebuilt = hf.DynamicCache()
    for index, layer in enumerate(cache.layers):
        rebuilt.update(layer.keys, layer.values, index)
    with pytest.raises(ValueError, match="not by its keys and values"):
        model(input_ids=token, past_key_values=rebuilt)
    expected = model(input_ids=token, past_key_values=cache).logits
    del cache
    for twin in copies:
        twin.batch_repeat_interleave(2)
        assert_same(model(input_ids=token.expand(2, 1), past_key_values=twin).logits, expected.expand(2, 1, -1))


def test_a_cache_is_freed_without_the_garbage_collector():
    model, processor = trained("llava")
    gc.disable()
    try:
        cache = weakref.ref(cache_of(model.generate(**encode(processor, QUESTION), **DETAILS)))
        assert cache() is None
    finally:
        gc.enable()


@torch.no_grad()
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("family", "saved"),
    [
        ("llava", "multi_modal_projector"),
        ("llava", "language_model"),
        ("llava", "embeddings"),
        ("gemma3", "encoder"),
        ("gemma3", "multi_modal_projector"),
        ("idefics3", "connector"),
        ("qwen3_vl", "merger"),
        ("qwen3_vl", "visual"),
        ("mistral3", "multi_modal_projector"),
    ],
)
def test_the_methods_reach_the_copies_that_peft_saves(family, saved, patch_first):
    (plain, _), (model, processor) = build(family), build(family)
    config = peft.LoraConfig(target_modules=["lm_head"], ensure_weight_tying=False, modules_to_save=[saved])
    wrapper = None if patch_first else peft.get_peft_model(model, config)
    for each in (plain, model):
        mmkernels.patch(each, processor, **models.all_methods(family) | {"merge_window": 3})
    wrapper = wrapper or peft.get_peft_model(model, config)
    plain.model.visual_merger.window = model.model.visual_merger.window = 2
    inputs = sample_batch(processor)
    expected = plain(**inputs).logits
    assert_same(wrapper(**inputs).logits, expected)
    assert_same(wrapper.merge_and_unload()(**inputs).logits, expected)


@torch.no_grad()
@pytest.mark.parametrize("patch_first", [True, False])
def test_lora_on_a_projector_that_is_one_linear_layer(patch_first):
    model, processor = build("llava")
    model.model.multi_modal_projector = torch.nn.Linear(32, 32)
    config = peft.LoraConfig(target_modules=["multi_modal_projector"], init_lora_weights=False)
    wrapper = None if patch_first else peft.get_peft_model(model, config)
    mmkernels.patch(model, processor, merge_window=2)
    wrapper, inputs = wrapper or peft.get_peft_model(model, config), sample_batch(processor)
    expected = wrapper(**inputs).logits
    with wrapper.disable_adapter():
        assert_differs(wrapper(**inputs).logits, expected)
    assert_same(wrapper.merge_and_unload()(**inputs).logits, expected)


@pytest.mark.parametrize("family", ["llava_onevision", "qwen3_vl"])
def test_signatures_gain_only_the_methods_arguments(family):
    (stock, _), (model, _) = build(family), trained(family)
    for path, module in stock.named_modules():
        for name in {"forward", "generate", "get_image_features", "get_rope_index"} & set(dir(type(module))):
            expected, actual = [inspect.signature(getattr(m, name)) for m in (module, model.get_submodule(path))]
            kept = [p for p in actual.parameters.values() if p.name not in ("visual_mask", "frame_ids", "prompt_mask")]
            assert actual.replace(parameters=kept) == expected, f"{path}.{name}"
    assert "prompt_mask" in inspect.signature(model.forward).parameters


@pytest.mark.parametrize("family", ["llava_onevision", "qwen3_vl"])
def test_a_model_is_the_same_after_multiprocessings_pickler(family):
    model, processor = trained(family)
    twin, twin_processor = pickle.loads(ForkingPickler.dumps((model, processor)))
    runs = [
        each.generate(**encode(its, QUESTION), **DETAILS) for each, its in ((model, processor), (twin, twin_processor))
    ]
    assert_same(*[torch.cat(run.logits) for run in runs])
    mmkernels.unpatch(twin, twin_processor, discard_weights=True)
    assert torch.equal(
        twin(**sample_batch(twin_processor)).logits, build(family)[0](**sample_batch(twin_processor)).logits
    )


@torch.no_grad()
def test_experts_add_one_python_call_a_layer_to_a_decode_step():
    def count_calls(**options):
        model, processor = build("llava")
        mmkernels.patch(model, processor, merge_window=2, **options)
        cache, calls = cache_of(model(**encode(processor, QUESTION), use_cache=True)), []
        model(input_ids=torch.tensor([[77]]), past_key_values=cache)
        gc.collect()
        gc.disable()  # a collection would run the finalisers of earlier tests
        sys.setprofile(lambda frame, event, _: calls.append(event == "call"))
        model(input_ids=torch.tensor([[77]]), past_key_values=cache)
        sys.setprofile(None)
        gc.enable()
        return sum(calls)

    assert count_calls(visual_experts=True) <= count_calls() + 2

"""Patching, refusing, copying, saving, loading and unpatching lose nothing and leak nothing."""

import copy
import json
import pickle

import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.hf import Family, families, register_family
from tests.support import models
from tests.support.models import ALL_METHODS, assert_differs, assert_same, build, sample_batch


def trained(family="llava", **options):
    model, processor = build(family)
    mmkernels.patch(model, processor, **(options or models.all_methods(family)))
    return models.train_new_weights(model), processor


@torch.no_grad()
def logits(model, processor):
    return model(**sample_batch(processor)).logits


def snapshot(model):
    """Everything that patching may touch."""
    return [(name, type(module), set(vars(module)), dict(vars(type(module)))) for name, module in model.named_modules()]


@pytest.mark.parametrize("family", models.cases())
def test_save_and_load(family, tmp_path):
    model, processor = trained(family)
    # Start from AutoProcessor, as users do: it may choose another resize back end than the class built by hand.
    processor.save_pretrained(tmp_path / "start")
    mmkernels.patch(model, processor := hf.AutoProcessor.from_pretrained(tmp_path / "start"))
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.bin"))
    assert json.loads((tmp_path / "config.json").read_text())["mmkernels"]["format"] == 1
    loaded, loaded_processor = mmkernels.from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    if family == "qwen3_5_moe":  # the stock model, too, rounds differently once it is loaded
        assert_same(logits(loaded, loaded_processor), logits(model, processor))
    else:
        assert torch.equal(logits(loaded, loaded_processor), logits(model, processor))
    for loader in (hf.AutoModelForImageTextToText, type(model)):
        with pytest.raises(Exception, match=r"mmkernels\.from_pretrained"):
            loader.from_pretrained(tmp_path, dtype=torch.float32)


@pytest.mark.parametrize(
    "options", [{"merge_window": (1, 2)}, {"frame_positions": True}, {"visual_experts": True, "expert_rank": 2}]
)
def test_each_option_alone_is_guarded_and_restored(options, tmp_path):
    model, processor = trained(**options)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    with pytest.raises(Exception, match=r"mmkernels\.from_pretrained"):
        type(model).from_pretrained(tmp_path)
    loaded, no_processor = mmkernels.from_pretrained(tmp_path)
    assert no_processor is None
    assert torch.equal(logits(loaded, processor), logits(model, processor))


def test_a_part_is_not_saved_without_its_options(tmp_path):
    model, _ = trained(visual_experts=True)
    for part in (model.model, model.model.language_model):
        with pytest.raises(ValueError, match="save the whole model"):
            part.save_pretrained(tmp_path)


def test_with_the_defaults_a_checkpoint_is_stock(tmp_path):
    model, processor = build("llava")
    mmkernels.patch(model)
    model.save_pretrained(tmp_path)
    assert_same(logits(type(model).from_pretrained(tmp_path), processor), logits(model, processor))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"format": 2}, "upgrade mmkernels"),
        ({"options": {"merge_window": [1, 1], "prompt_cls": True}}, "don't match its options"),
    ],
)
def test_a_checkpoint_that_cannot_be_loaded_whole_is_refused(edit, message, tmp_path):
    trained(visual_experts=True)[0].save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["mmkernels"] |= edit
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        mmkernels.from_pretrained(tmp_path)


def test_the_window_is_saved_as_it_is_now(tmp_path):
    model, processor = trained()
    model.model.visual_merger.window = 3
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert torch.equal(logits(*mmkernels.from_pretrained(tmp_path)), logits(model, processor))


@pytest.mark.parametrize("patch_first", [True, False])
def test_offloading(patch_first, tmp_path):
    model, processor = trained() if patch_first else build("llava")
    model.save_pretrained(tmp_path)
    device_map = {
        "model.vision_tower": "disk",
        "model.language_model": "disk",
        "model.multi_modal_projector": "cpu",
        "lm_head": "cpu",
    }
    options = {
        "device_map": device_map | ({"model.prompt_adapter": "disk"} if patch_first else {}),
        "offload_folder": tmp_path / "off",
    }
    if patch_first:
        loaded, _ = mmkernels.from_pretrained(tmp_path, **options)
    else:
        loaded = type(model).from_pretrained(tmp_path, **options)
        mmkernels.patch(loaded, processor, visual_experts=True, prompt_cls=True)
    assert any(weight.is_meta for weight in loaded.parameters())
    assert_same(logits(loaded, processor), logits(model, processor))


def test_meta_device():
    source, processor = trained()
    with torch.device("meta"):
        model = type(source)(build("llava")[0].config).eval()
    mmkernels.patch(model, **ALL_METHODS)
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    for name, buffer in source.named_buffers():
        model.get_buffer(name).copy_(buffer)
    assert torch.equal(logits(model, processor), logits(source, processor))


@pytest.mark.parametrize("family", ["llava_next", "qwen3_vl"])
def test_copies_are_independent(family):
    model, processor = trained(family)
    expected, twin = logits(model, processor), copy.deepcopy(model)
    models.randomize(model)
    assert_differs(logits(model, processor), expected)
    processor = pickle.loads(pickle.dumps(processor))
    mmkernels.unpatch(model, discard_weights=True)
    assert torch.equal(logits(twin, processor), expected)
    assert_same(logits(twin.to(torch.float64), processor).float(), expected)


@pytest.mark.parametrize("family", models.cases())
def test_patch_twice_then_unpatch(family):
    (model, processor), (other, other_processor) = build(family), build(family)
    expected = logits(model, processor)
    logits(other, other_processor)
    before, other_before, keys, kind = snapshot(model), snapshot(other), set(model.state_dict()), type(processor)
    for _ in range(2):
        mmkernels.patch(model, processor, **models.all_methods(family))
        assert keys < set(model.state_dict())
        assert snapshot(other) == other_before
        assert torch.equal(logits(other, other_processor), expected)
    mmkernels.unpatch(model, processor)
    assert snapshot(model) == before
    assert type(processor) is kind
    assert torch.equal(logits(model, processor), expected)


@pytest.mark.parametrize(
    "options", [{"visual_experts": True}, {"visual_experts": True, "expert_rank": 2}, {"prompt_cls": True}]
)
def test_trained_weights_are_not_dropped_unasked(options):
    model, processor = trained(**options)
    expected = logits(model, processor)
    with pytest.raises(ValueError, match="discard_weights=True"):
        mmkernels.unpatch(model, processor)
    with pytest.raises(ValueError, match="would drop weights"):
        mmkernels.patch(model, **{next(iter(options)): False, "expert_rank": None})
    mmkernels.patch(model, processor)
    assert torch.equal(logits(model, processor), expected)
    mmkernels.unpatch(model, processor, discard_weights=True)
    assert torch.equal(logits(model, processor), logits(*build("llava")))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: build("qwen2_5_vl")[0], {"visual_experts": True, "frame_positions": True}, "3D positions"),
        (lambda: build("llava", "swin")[0], {"prompt_cls": True}, "one stack of attention layers"),
        (
            lambda: hf.MambaModel(hf.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)),
            {"visual_experts": True},
            "finds no attention",
        ),
        (
            lambda: hf.MambaModel(hf.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)),
            {"frame_positions": True},
            "takes position_ids",
        ),
        (lambda: build("llava")[0], {"visual_experts": True, "merge_window": 0}, "window must be at least 1"),
        (lambda: build("llava")[0], {"visual_experts": True, "prompt_cls": True, "adapter_depth": 0}, "depth must be"),
        (lambda: build("llava")[0], {"expert_rank": 4}, "need visual_experts"),
        (lambda: hf.AutoModel.from_config(models.TOWERS["vit"]()), {"merge_window": 2}, "no projector"),
        (
            lambda: hf.Gemma3ForCausalLM(models.text_config("gemma3_text", final_logit_softcapping=5.0)),
            {"labelled_loss": True},
            "softcapping",
        ),
        (
            lambda: hf.T5Model(hf.T5Config(num_layers=1, d_model=8, d_ff=8, vocab_size=8)),
            {"visual_experts": True},
            "no description",
        ),
    ],
)
def test_refusals_change_nothing(make, options, message):
    model = make()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        mmkernels.patch(model, **options)
    assert snapshot(model) == before


def test_users_can_register_a_family(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "vipllava", None)

    @register_family
    class VipLlava(Family):
        name = "ViP-LLaVA"
        model_types = ("vipllava",)

    llava, processor = build("llava")
    parts = {name: getattr(llava.config, name) for name in ("vision_config", "text_config", "image_token_index")}
    model = hf.VipLlavaForConditionalGeneration(hf.VipLlavaConfig(**parts, vision_feature_layers=[-1, -2])).eval()
    expected = logits(model, processor)
    mmkernels.patch(model, processor, visual_experts=True, prompt_cls=True)
    assert_same(logits(model, processor), expected)
    mmkernels.patch(model, merge_window=3)
    assert logits(model, processor).shape[1] == expected.shape[1] - 32

import numpy as np
import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.training.assemble import ModelSpec, assemble
from tests.support import models
from tests.support.models import ALL_METHODS, TOWERS, assert_differs, assert_same, conversation, encode, picture


def positions_used(model, inputs):
    """How many placeholders there are, and how many positions they take."""
    seen = []
    hook = model.model.language_model.rotary_emb.register_forward_hook(lambda _, args, out: seen.append(out[1]))
    model(**inputs)
    hook.remove()
    visual = inputs["input_ids"] == model.config.image_token_id
    return int(visual.sum()), len(seen[-1][visual].unique(dim=0))


@torch.no_grad()
def test_the_papers_counts():
    tower = hf.CLIPVisionConfig(**models.TOWER | {"num_hidden_layers": 1}, image_size=336, patch_size=14)
    model, processor = assemble("tiny", tower=tower, max_tiles=12)
    mmkernels.patch(model, processor, merge_window=2, frame_positions=True)
    for medium, views in ((picture(300, 300), 2), (picture(1008, 1344), 13), (np.zeros((30, 20, 20, 3), np.uint8), 30)):
        inputs = encode(processor, conversation([medium, "What?"]))
        assert len(inputs["pixel_values"]) == views
        assert positions_used(model, inputs) == ({2: 288, 13: 1872, 30: 4320}[views], views)


@pytest.mark.parametrize(
    ("tower", "llm", "projector"),
    [
        ("clip", "llama", "mlp"),
        ("siglip", "gemma3_text", "linear"),
        ("dinov2", "qwen2", "resampler"),
        ("dinov2_with_registers", "qwen3", "mlp"),
        ("vit", "mistral", "resampler"),
        ("internvit", "llama", "linear"),
    ],
)
def test_any_tower_with_any_llm_saves_and_loads(tower, llm, projector, tmp_path):
    model, processor = assemble(ModelSpec(TOWERS[tower](), models.text_config(llm), projector, 5, tile=24))
    expected = model(**models.sample_batch(processor)).logits
    mmkernels.patch(model, processor)
    assert_same(model(**models.sample_batch(processor)).logits, expected)
    mmkernels.patch(models.randomize(model), processor, **ALL_METHODS)
    for part in (models.train_new_weights(model), processor):
        part.save_pretrained(tmp_path)
    loaded, loaded_processor = mmkernels.from_pretrained(tmp_path)
    assert_same(loaded(**models.sample_batch(loaded_processor)).logits, model(**models.sample_batch(processor)).logits)
    assert loaded.generate(**models.sample_batch(loaded_processor, "left"), max_new_tokens=2).shape[0] == 2


@torch.no_grad()
@pytest.mark.parametrize("window", [2, 3, 5])
def test_processor_and_model_agree_at_tile_edges(window):
    tower = hf.CLIPVisionConfig(**models.TOWER | {"num_hidden_layers": 1}, image_size=336, patch_size=14)
    model, processor = assemble("tiny", tower=tower, max_tiles=12)
    mmkernels.patch(model, processor, merge_window=window)
    for side, views in ((335, 2), (336, 2), (337, 5), (672, 5), (673, 10)):
        inputs = encode(processor, conversation([picture(side, side), "?"]))
        count = positions_used(model, inputs)[0]
        assert count == views * {2: 144, 3: 64, 5: 25}[window]
    inputs["input_ids"][0, 5] = 40
    with pytest.raises(ValueError, match=f"{count - 1} image placeholders, but the images give {count}"):
        model(**inputs)


def test_token_halving():
    counts = []
    for tokens, window in ((32, 1), (16, 1), (None, 1), (None, (1, 2))):
        model, processor = assemble(
            "tiny", max_tiles=0, **({"projector": "resampler", "resampler_tokens": tokens} if tokens else {})
        )
        mmkernels.patch(model, processor, prompt_cls=True, merge_window=window)
        counts.append(positions_used(model, encode(processor, conversation([picture(), "What?"])))[0])
    assert counts == [32, 16, 16, 8]


def test_clip_text_encoder_as_the_prompt_source(tmp_path):
    clip = hf.CLIPTextConfig(**models.TOWER, vocab_size=272, max_position_embeddings=16, bos_token_id=1, eos_token_id=2)
    model, processor = assemble("tiny", prompt_encoder=clip, max_tiles=0)
    mmkernels.patch(model, processor, prompt_cls=True)
    for part in (models.train_new_weights(model), processor):
        part.save_pretrained(tmp_path)
    (model, processor), seen = mmkernels.from_pretrained(tmp_path), []
    model.model.prompt_adapter.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    questions = ("Left?", "A question that is too long for this encoder?")
    model(**encode(processor, *[conversation([picture(), question], "Yes") for question in questions]))
    ids = processor.prompt_tokenizer("U:Left?A:", return_tensors="pt")["input_ids"]
    assert_same(seen[0][0], model.model.prompt_encoder(ids).last_hidden_state[0, -1])
    assert_differs(*seen[0])


def test_the_papers_scale():
    with torch.device("meta"):
        model, _ = assemble("paper")
    sizes = [sum(p.numel() for p in part.parameters()) for part in (model.model.vision_tower, model)]
    assert [round(size / 1e8) for size in sizes] == [3, 79]


@pytest.mark.download
@torch.no_grad()
def test_the_default_model_keeps_its_language():
    model, processor = assemble()
    mmkernels.patch(model, processor, **ALL_METHODS)
    answer = model.generate(**encode(processor, conversation("What is the capital of France?")), max_new_tokens=9)
    assert "Paris" in processor.decode(answer[0])
    assert positions_used(model, encode(processor, conversation([picture(), "What?"], "A cat."))) == (288, 2)

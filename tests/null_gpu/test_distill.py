"""The memory that distilling a 7B model holds. The null GPU computes no values, so the answers are made up."""

import gc

import pytest
import torch
import transformers as hf

from mmkernels.training.distill import Question, Teacher, fit, tower
from mmkernels.training.distill.answerer import Reply
from mmkernels.training.distill.teacher import MAX_NEW_TOKENS
from mmkernels.training.tokenizer import byte_tokenizer
from mmkernels.training.trainer import StageTrainer
from tests.support.models import picture, template

LLAMA = hf.LlamaConfig(vocab_size=32064)  # 7B, without grouped queries, so with the largest experts and cache
QWEN = hf.Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)
TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}


def llava(language_model, side, dtype):
    tokenizer = byte_tokenizer(image_token="<image>")
    vision = hf.CLIPVisionConfig(**TOWER, image_size=side, patch_size=14)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=language_model, image_token_index=tokenizer.image_token_id
    )
    with torch.device("cuda"):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    images = hf.CLIPImageProcessor(size={"shortest_edge": side}, crop_size={"height": side, "width": side})
    return model, hf.LlavaProcessor(
        images, tokenizer, 14, "default", template("<image>"), num_additional_image_tokens=1
    )


@pytest.mark.parametrize(
    ("language_model", "side", "dtype", "weights"),
    [
        pytest.param(hf.LlamaConfig(num_hidden_layers=1), 56, torch.bfloat16, 7e8, id="one-layer"),
        pytest.param(LLAMA, 336, torch.float16, 7e9, id="llama-576-tokens", marks=pytest.mark.slow),
        pytest.param(QWEN, 896, torch.bfloat16, 7e9, id="qwen-4096-tokens", marks=pytest.mark.slow),
    ],
)
def test_a_model_of_up_to_7b_fits_one_card(language_model, side, dtype, weights, tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # several would need torchrun
    monkeypatch.setattr(StageTrainer, "_stop", lambda *_: None)  # losses are whatever the memory held
    # Its backward counts the mask on the device, which needs values. This holds tensors of the same sizes.
    monkeypatch.setattr(torch.Tensor, "masked_scatter", lambda embeddings, mask, tokens: embeddings + tokens.mean())
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    teacher = Teacher(*llava(language_model, side, dtype), tmp_path / "cache")
    student = teacher.student(merge_window=2, visual_experts=True)
    assert teacher.model.num_parameters() > weights

    picture().save(image := tmp_path / "a.png")
    questions = [Question.about(image, f"What is in the part of the image with number {n}?") for n in range(32)]
    teacher.require(questions)
    batch = teacher.batch(next(teacher.groups(questions)))
    with torch.no_grad(), tower.replaying(teacher.model, batch.records):  # generation's first step holds the most
        teacher.model(**tower.to_model(teacher.model, batch.inputs), use_cache=True, logits_to_keep=1)
    longest = Reply(torch.full((MAX_NEW_TOKENS,), 50), torch.zeros(MAX_NEW_TOKENS, language_model.hidden_size))
    monkeypatch.setattr(teacher, "teach", lambda questions: None)
    monkeypatch.setattr(teacher, "reply", lambda question: longest)

    dtypes = set()
    expert = student.model.model.language_model.layers[0].self_attn.k_expert.weight
    student.model.lm_head.register_forward_hook(lambda _, args, logits: dtypes.add((expert.dtype, logits.dtype)))
    settings = {"save_strategy": "no", "dataloader_num_workers": 0, "dataloader_pin_memory": False}
    fit(student, teacher, questions, tmp_path / "run", steps=2, batch_size=8, trainer=settings)
    assert dtypes == {(torch.float32, dtype)}
    assert expert.dtype == dtype

    trained = sum(weight.numel() for weight in student.model.parameters() if weight.requires_grad)
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(f"{trained:,} weights train; {allocated / 1e9:.1f} GB allocated, {reserved / 1e9:.1f} GB reserved")
    assert 2 * weights + 16 * trained < allocated  # the weights, gradients and Adam's two moments were all there
    assert reserved < 72e9

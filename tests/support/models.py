"""A small model with random weights, and its processor, for every supported family."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from mmkernels.training.tokenizer import byte_tokenizer

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
PIXELS = {"image_size": 24, "patch_size": 4}
TOWERS = {
    "clip": lambda: hf.CLIPVisionConfig(**TOWER, **PIXELS),
    "siglip": lambda: hf.SiglipVisionConfig(**TOWER, **PIXELS),
    "dinov2": lambda: hf.Dinov2Config(**TOWER, image_size=32, patch_size=4, layerscale_value=0.7),
    "dinov2_with_registers": lambda: hf.Dinov2WithRegistersConfig(**TOWER, **PIXELS, num_register_tokens=2),
    "vit": lambda: hf.ViTConfig(**TOWER, **PIXELS),
    "internvit": lambda: hf.InternVLVisionConfig(**TOWER, **PIXELS, use_qk_norm=True, use_mean_pooling=False),
}


def template(image, video="<video>"):
    return (
        "{% for m in messages %}{{ m['role'][0] | upper }}:{% for part in m['content'] %}"
        f"{{% if part['type'] == 'image' %}}{image}{{% elif part['type'] == 'video' %}}{video}"
        "{% else %}{{ part['text'] }}{% endif %}{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
    )


def text_config(kind, **extra):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 320, "head_dim": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return hf.AutoConfig.for_model(kind, num_attention_heads=4, num_key_value_heads=2, **(sizes | tokens | extra))


def _llava(tower="clip", language_model="llama"):
    tokenizer = byte_tokenizer(image_token="<image>")
    leading = {"siglip": 0, "dinov2_with_registers": 3}.get(tower, 1)
    strategy = "default" if leading else "full"
    config = hf.LlavaConfig(
        vision_config=TOWERS[tower](),
        text_config=text_config(language_model),
        image_token_index=tokenizer.image_token_id,
        vision_feature_select_strategy=strategy,
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 24}, crop_size={"height": 24, "width": 24})
    return config, hf.LlavaProcessor(
        images, tokenizer, 4, strategy, template("<image>"), num_additional_image_tokens=leading
    )


PINPOINTS = [[24, 48], [48, 24], [48, 48], [72, 72]]


def _llava_next():
    tokenizer = byte_tokenizer(image_token="<image>")
    config = hf.LlavaNextConfig(
        vision_config=TOWERS["clip"](),
        text_config=text_config("mistral", sliding_window=40),
        image_token_index=tokenizer.image_token_id,
        image_grid_pinpoints=PINPOINTS,
    )
    images = hf.LlavaNextImageProcessor(
        size={"shortest_edge": 24}, crop_size={"height": 24, "width": 24}, image_grid_pinpoints=PINPOINTS
    )
    return config, hf.LlavaNextProcessor(
        images, tokenizer, 4, "default", template("<image>"), num_additional_image_tokens=1
    )


def _llava_onevision():
    tokenizer, size = byte_tokenizer(image_token="<image>", video_token="<video>"), {"height": 24, "width": 24}
    config = hf.LlavaOnevisionConfig(
        vision_config=TOWERS["siglip"](),
        text_config=text_config("qwen2"),
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=PINPOINTS,
        vision_aspect_ratio="anyres_max_4",
    )
    images = hf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=PINPOINTS)
    videos = hf.LlavaOnevisionVideoProcessor(size=size)
    return config, hf.LlavaOnevisionProcessor(
        images, tokenizer, videos, 36, "full", template("<image>"), vision_aspect_ratio="anyres_max_4"
    )


def _internvl():
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    tokenizer, size = byte_tokenizer(context_image_token="<image>", **names), {"height": 24, "width": 24}
    config = hf.InternVLConfig(
        vision_config=TOWERS["internvit"](),
        text_config=text_config("qwen3"),
        image_token_id=tokenizer.context_image_token_id,
    )
    images, videos = hf.GotOcr2ImageProcessor(size=size, max_patches=2), hf.InternVLVideoProcessor(size=size)
    return config, hf.InternVLProcessor(images, tokenizer, videos, 9, template("<image>"))


def _gemma3():
    tokenizer = byte_tokenizer(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
    config = hf.Gemma3Config(
        vision_config=TOWERS["siglip"](),
        text_config=text_config("gemma3_text", sliding_window=20, layer_types=["sliding_attention", "full_attention"]),
        mm_tokens_per_image=9,
        image_token_index=tokenizer.image_token_id,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )
    return config, hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size={"height": 24, "width": 24}), tokenizer, template("<boi>"), 9
    )


def _idefics3(name="Idefics3"):
    tokenizer = byte_tokenizer(
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>"]
    )
    config = getattr(hf, f"{name}Config")(
        vision_config=TOWER | PIXELS | {"model_type": "idefics3"},  # as the published files have it
        text_config=text_config("llama"),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
    parts = [getattr(hf, f"{name}ImageProcessor")(**sizes, resample=3), tokenizer]
    parts += [hf.SmolVLMVideoProcessor(**sizes)] if name == "SmolVLM" else []
    return config, getattr(hf, f"{name}Processor")(*parts, image_seq_len=9, chat_template=template("<image>"))


def _qwen(version):
    names = {
        "image_token": "<image>",
        "video_token": "<video>",
        "vision_start_token": "<v>",
        "vision_end_token": "</v>",
    }
    tokenizer = byte_tokenizer(**names)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    tower = {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 64,
    }
    sizes = {"size": {"shortest_edge": 256, "longest_edge": 4096}, "patch_size": 4}
    if version == "2_5_":
        tower, videos = tower | {"window_size": 16, "fullatt_block_indexes": [1]}, hf.Qwen2VLVideoProcessor(**sizes)
    else:
        tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
        videos = hf.Qwen3VLVideoProcessor(**sizes, do_sample_frames=False)
    text = text_config(f"qwen{version.strip('_')}_vl_text", rope_parameters=rope, hidden_size=64).to_dict()
    config = getattr(hf, f"Qwen{version}VLConfig")(vision_config=tower, text_config=text, **ids)
    chat = template("<v><image></v>", "<v><video></v>")
    return config, getattr(hf, f"Qwen{version}VLProcessor")(hf.Qwen2VLImageProcessor(**sizes), tokenizer, videos, chat)


BUILDERS = {
    "llava": _llava,
    "llava_next": _llava_next,
    "llava_onevision": _llava_onevision,
    "internvl": _internvl,
    "gemma3": _gemma3,
    "idefics3": _idefics3,
    "smolvlm": lambda: _idefics3("SmolVLM"),
    "qwen2_5_vl": lambda: _qwen("2_5_"),
    "qwen3_vl": lambda: _qwen("3"),
}
FAMILIES = list(BUILDERS)
QWEN = FAMILIES[-2:]
ALL_METHODS = {"merge_window": 2, "visual_experts": True, "prompt_cls": True, "frame_positions": True}


def all_methods(family):
    return {"merge_window": 2, "visual_experts": True} if family in QWEN else ALL_METHODS


def randomize(module):
    """Weights of a size at which every part matters; transformers' own start near zero or at it."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if weight.dim() == 1 and ("norm" in name or "nrm" in name or "lambda" in name):
                weight.add_(0.1 * torch.randn_like(weight))
            else:
                weight.normal_(std=weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.1)
    return module


@cache
def _build(family, *parts):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        config, processor = BUILDERS[family](*parts)
        model = randomize(hf.AutoModelForImageTextToText.from_config(config).eval())
    model.generation_config.update(pad_token_id=0, eos_token_id=None, suppress_tokens=list(range(12)), max_new_tokens=5)
    return model, processor


def build(family, *parts):
    if family == "smolvlm":
        pytest.importorskip("num2words")  # its processor needs it
    return copy.deepcopy(_build(family, *parts))


def train_new_weights(model):
    """Stands for training: makes experts differ from the text weights, and the adapter depend on the prompt."""
    for name, module in model.named_modules():
        if name.endswith(("_expert", "prompt_adapter")):
            randomize(module)
    return model


def picture(height=40, width=28, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def conversation(*turns):
    """Turns alternate from the user. A turn is a string, or a list of strings, images and videos (arrays)."""

    def part(item):
        kind = "text" if isinstance(item, str) else "video" if isinstance(item, np.ndarray) else "image"
        return {"type": kind, kind: item}

    return [
        {
            "role": ("user", "assistant")[i % 2],
            "content": [part(item) for item in (turn if isinstance(turn, list) else [turn])],
        }
        for i, turn in enumerate(turns)
    ]


def encode(processor, *conversations, side="right"):
    """Model inputs. A conversation that ends with the user gets the generation prompt."""
    texts = [
        processor.apply_chat_template(chat, add_generation_prompt=chat[-1]["role"] == "user") for chat in conversations
    ]
    media = {}
    for kind in ("image", "video"):
        found = [
            [part[kind] for turn in chat for part in turn["content"] if part["type"] == kind] for chat in conversations
        ]
        if any(found):
            media[f"{kind}s"] = found if kind == "image" else [video for row in found for video in row]
    return processor(text=texts, **media, padding=True, padding_side=side, return_tensors="pt")


def sample_batch(processor, side="right"):
    """Two images, no answers, different lengths."""
    return encode(
        processor, conversation([picture(), "What?"]), conversation([picture(70, 66, 1), "Where is it?"]), side=side
    )


def assert_same(actual, expected):
    """Equal within fp32 rounding, measured against the largest value."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= 3e-5 * expected.abs().max() + 1e-7


def assert_differs(actual, other):
    assert actual.shape != other.shape or (actual - other).abs().max() > 1e-3 * other.abs().max()

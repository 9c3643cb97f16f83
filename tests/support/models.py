"""A small model with random weights, and its processor, for every supported family."""

import copy
import re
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


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
OTHER_TOWERS = {
    "aimv2": lambda: hf.Aimv2VisionConfig(**TOWER, **PIXELS, use_head=False),
    "beit": lambda: hf.BeitConfig(**TOWER, **PIXELS, use_relative_position_bias=True),
    "deit": lambda: hf.DeiTConfig(**TOWER, **PIXELS),
    "dinov3": lambda: hf.DINOv3ViTConfig(**TOWER, **PIXELS, num_register_tokens=2),
    "ijepa": lambda: hf.IJepaConfig(**TOWER, **PIXELS),
    "mlcd": lambda: hf.MLCDVisionConfig(**TOWER, **PIXELS),
    "swin": lambda: hf.SwinConfig(**PIXELS, embed_dim=16, depths=[1, 1], num_heads=[1, 2], window_size=3),
}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
OTHER_LANGUAGE_MODELS = {
    "phi3": {},  # one packed projection
    "mixtral": {"num_local_experts": 4},
    "qwen3_next": EXPERTS | GATED_DELTA | {"shared_expert_intermediate_size": 16},  # hybrid, with a gate in q_proj
    "gemma2": {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "olmo2": {},  # norms over all heads
    "olmo": {"clip_qkv": 0.5},
    "cohere": {},  # interleaved RoPE
    "smollm3": {"no_rope_layers": [1, 0]},
    "gpt_oss": {"num_local_experts": 4},  # attention sinks
    "gpt_neox": {"head_dim": 8},
    "gpt2": {"tie_word_embeddings": False},  # transposed weights
    "opt": {"ffn_dim": 48, "tie_word_embeddings": False},  # learned positions
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},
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
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return hf.AutoConfig.for_model(kind, **(sizes | heads | tokens | extra))


def _llava(tower="clip", language_model="llama"):
    tokenizer = byte_tokenizer(image_token="<image>")
    leading = {"siglip": 0, "aimv2": 0, "ijepa": 0, "deit": 2, "dinov2_with_registers": 3, "dinov3": 3}.get(tower, 1)
    strategy = "default" if leading else "full"
    config = hf.LlavaConfig(
        vision_config=(TOWERS | OTHER_TOWERS)[tower](),
        text_config=text_config(language_model, **OTHER_LANGUAGE_MODELS.get(language_model, {})),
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


def _qwen(kind, name, processor="Qwen3VLProcessor"):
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
    text, videos = {"rope_parameters": rope, "hidden_size": 64}, hf.Qwen2VLVideoProcessor(**sizes)
    if kind == "qwen2_vl":
        tower = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2, "num_heads": 2, "patch_size": 4}
    elif kind == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        tower |= {"num_position_embeddings": 16} | ({} if "3_5" in kind else {"deepstack_visual_indexes": [0]})
        videos = hf.Qwen3VLVideoProcessor(**sizes, do_sample_frames=False)
    if "moe" in kind:
        text |= EXPERTS | ({"shared_expert_intermediate_size": 16} if "3_5" in kind else {})
    if "3_5" in kind:
        text |= GATED_DELTA | {"rope_parameters": rope | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
    text = text_config(f"{kind}_text", **text).to_dict()
    config = getattr(hf, f"{name}Config")(vision_config=tower, text_config=text, **ids)
    chat = template("<v><image></v>", "<v><video></v>")
    return config, getattr(hf, processor)(hf.Qwen2VLImageProcessor(**sizes), tokenizer, videos, chat)


def _glm4v(kind="glm4v", name="Glm4v"):
    marks = {
        f"{medium}_{end}_token": f"<|{word}_of_{medium}|>"
        for medium in ("image", "video")
        for end, word in (("start", "begin"), ("end", "end"))
    }
    names = {"image_token": "<image>", "video_token": "<video>"} | marks
    tokenizer = byte_tokenizer(**names)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64} | PIXELS
    text = {"rope_parameters": rope, "hidden_size": 64}
    if "moe" in kind:
        text |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = getattr(hf, f"{name}Config")(
        vision_config=tower, text_config=text_config(f"{kind}_text", **text).to_dict(), **ids
    )
    sizes = {"size": {"shortest_edge": 512, "longest_edge": 8192}, "patch_size": 4}
    videos = hf.Glm4vVideoProcessor(**sizes, do_sample_frames=False)
    chat = template("<|begin_of_image|><image><|end_of_image|>", "<|begin_of_video|><video><|end_of_video|>")
    return config, hf.Glm4vProcessor(hf.Glm4vImageProcessor(**sizes), tokenizer, videos, chat)


def _gemma4():
    """The last two layers share the keys and values of the first two, and the second has no V projection."""
    names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<|video|>"}
    tokenizer = byte_tokenizer(**names, audio_token="<audio>", boa_token="<boa>", eoa_token="<eoa>")
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in (*names, "audio_token")}
    text = text_config(
        "gemma4_text",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=20,
        global_head_dim=32,
        num_global_key_value_heads=2,
        num_kv_shared_layers=2,
        attention_k_eq_v=True,
        vocab_size_per_layer_input=320,
        hidden_size_per_layer_input=8,
    )
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    tower = TOWER | patches | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = hf.Gemma4Config(vision_config=tower | {"position_embedding_size": 64}, text_config=text, **ids)
    images = hf.Gemma4ImageProcessor(**patches, max_soft_tokens=70)
    videos = hf.Gemma4VideoProcessor(**patches, max_soft_tokens=70, do_sample_frames=False)
    chat = template("<image>", "<|video|>")
    return config, hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), images, tokenizer, videos, chat)


def _paligemma():
    tokenizer = byte_tokenizer(image_token="<image>")
    config = hf.PaliGemmaConfig(
        vision_config=TOWERS["siglip"](),
        text_config=text_config("gemma"),
        image_token_index=tokenizer.image_token_id,
        projection_dim=32,
        hidden_size=32,
    )
    images = hf.SiglipImageProcessor(size={"height": 24, "width": 24})
    images.image_seq_length = 36
    return config, hf.PaliGemmaProcessor(images, tokenizer)


def _pixtral(kind):
    tokenizer = byte_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    parts = {
        "vision_config": hf.PixtralVisionConfig(**TOWER, image_size=64, patch_size=4, head_dim=16),
        "text_config": text_config("mistral"),
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
        "vision_feature_layer": -1,
    }
    side = 2 if kind == "mistral3" else 1
    config = hf.Mistral3Config(**parts) if side == 2 else hf.LlavaConfig(**parts, vision_feature_select_strategy="full")
    images = hf.PixtralImageProcessor(size={"longest_edge": 24 * side}, patch_size=4)
    return config, hf.PixtralProcessor(images, tokenizer, 4, side, template("[IMG]"))


def _lfm2_vl():
    tiles = [f"<|img_row_{row}_col_{col}|>" for row in range(1, 5) for col in range(1, 5)]
    tokenizer = byte_tokenizer(["<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *tiles], image_token="<image>")
    config = hf.Lfm2VlConfig(
        vision_config=hf.Siglip2VisionConfig(**TOWER, patch_size=4, num_patches=16, vision_use_head=False),
        text_config=text_config("lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
        image_token_id=tokenizer.image_token_id,
        projector_hidden_size=48,
    )
    limits = {"min_image_tokens": 4, "max_image_tokens": 16, "min_tiles": 2, "max_tiles": 4}
    images = hf.Lfm2VlImageProcessor(encoder_patch_size=4, tile_size=24, **limits)
    return config, hf.Lfm2VlProcessor(images, tokenizer, template("<image>"))


BUILDERS = {
    "llava": _llava,
    "llava_next": _llava_next,
    "llava_onevision": _llava_onevision,
    "internvl": _internvl,
    "gemma3": _gemma3,
    "idefics3": _idefics3,
    "smolvlm": lambda: _idefics3("SmolVLM"),
    "qwen2_5_vl": lambda: _qwen("qwen2_5_vl", "Qwen2_5_VL", "Qwen2_5_VLProcessor"),
    "qwen3_vl": lambda: _qwen("qwen3_vl", "Qwen3VL"),
    "qwen2_vl": lambda: _qwen("qwen2_vl", "Qwen2VL", "Qwen2VLProcessor"),
    "qwen3_vl_moe": lambda: _qwen("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen3_5": lambda: _qwen("qwen3_5", "Qwen3_5"),
    "qwen3_5_moe": lambda: _qwen("qwen3_5_moe", "Qwen3_5Moe"),
    "glm4v": _glm4v,
    "glm4v_moe": lambda: _glm4v("glm4v_moe", "Glm4vMoe"),
    "gemma4": _gemma4,
    "paligemma": _paligemma,
    "mistral3": lambda: _pixtral("mistral3"),
    "llava_pixtral": lambda: _pixtral("llava"),
    "lfm2_vl": _lfm2_vl,
}
EVERY_FAMILY = list(BUILDERS)
FAMILIES = EVERY_FAMILY[: EVERY_FAMILY.index("qwen2_vl")]  # those in which every part has a fused form
QWEN = [name for name in EVERY_FAMILY if name.startswith(("qwen", "glm"))]  # with 3D positions
ALL_METHODS = {"merge_window": 2, "visual_experts": True, "prompt_cls": True, "frame_positions": True}


def cases(names=EVERY_FAMILY):
    """For `parametrize`. The families that differ least from another are left to the slow suite."""
    alike = ("qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "glm4v_moe", "llava_pixtral")
    return [pytest.param(name, marks=pytest.mark.slow) if name in alike else name for name in names]


def all_methods(family):
    return {"merge_window": 2, "visual_experts": True, "prompt_cls": True} if family in QWEN else ALL_METHODS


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
    for name, weight in model.named_parameters():
        if family == "gemma4" and "q_norm" in name:  # its attention has no scale, and would magnify rounding errors
            weight.data *= 0.25
    model.generation_config.update(pad_token_id=0, eos_token_id=None, suppress_tokens=list(range(12)), max_new_tokens=5)
    return model, processor


def build(family, *parts):
    if family == "smolvlm":
        pytest.importorskip("num2words")  # its processor needs it
    return copy.deepcopy(_build(family, *parts))


def train_new_weights(model):
    """Stands for training: makes experts differ from the text weights, and the adapter depend on the prompt."""
    for name, module in model.named_modules():
        if re.search(r"\b([qkvo]+_expert|prompt_adapter)$", name):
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
    if isinstance(processor, hf.PaliGemmaProcessor):
        return _encode_for_paligemma(processor, conversations, side)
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


def _encode_for_paligemma(processor, conversations, side):
    """It has no chat template: images come first, then all text but a last answer, which is the suffix."""
    images, texts, answers = [], [], []
    for chat in conversations:
        asked, answer = (chat, "") if chat[-1]["role"] == "user" else (chat[:-1], chat[-1]["content"][0]["text"])
        parts = [part for turn in asked for part in turn["content"]]
        images.append([part["image"] for part in parts if "image" in part] or [picture()])  # it needs one
        texts.append("<image>" * len(images[-1]) + " ".join(part["text"] for part in parts if "text" in part))
        answers.append(answer)
    options = {"padding": True, "padding_side": side, "return_tensors": "pt"}
    inputs = processor(text=texts, images=images, suffix=answers if any(answers) else None, **options)
    del inputs["labels"]
    return inputs


def sample_batch(processor, side="right"):
    """Two images, no answers, different lengths."""
    return encode(
        processor, conversation([picture(), "What?"]), conversation([picture(70, 66, 1), "Where is it?"]), side=side
    )


def assert_same(actual, expected):
    """Equal within fp32 rounding, measured against the largest value."""
    assert actual.shape == expected.shape
    error, largest = (actual - expected).abs().max(), expected.abs().max()
    assert error <= 3e-5 * largest + 1e-7, f"off by {error:.3g} in values of up to {largest:.3g}"


def assert_differs(actual, other):
    assert actual.shape != other.shape or (actual - other).abs().max() > 1e-3 * other.abs().max()

"""What the general rules for shrinking miss, by model type. Many default configs don't build even at full size."""

_LAYER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [3, 3, 2]}
_GEMMA4_TOWER = _LAYER | {"num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 64}
_SAM = {"downsample_channels": [32, 64]}
_SMALL_TIMM = {"architecture": "test_vit", "model_args": {"embed_dim": 64, "depth": 2, "img_size": 128}}
_EVEN_GRID = {"vision_config": {"image_size": 256}}
_TILES = {"image_grid_pinpoints": [[224, 224]]}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}, "vision_config": {"num_position_embeddings": 64}}

CHANGES = {
    "apertus1p5": {
        "audio_config": {"codebook_dim": 64, "codebook_size": 64, "num_filters": 4},
        "vision_config": {"codebook_size": 64},
        "image_token_offset": 128,
        "audio_token_offset": 192,
    },
    "aria": {"projector_patch_to_query_dict": {49: 16}},
    "blip-2": {"image_token_index": 500},
    "chameleon": {"vocabulary_map": {"<image>": 500, "IMGIMGBZ": 501}},
    "cohere_compass": {"text_config": {"rope_parameters": {"full_attention": _DEFAULT_ROPE}}},
    "deepseek_ocr2": {
        "text_config": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
        "vision_config": {"sam_config": _SAM},
    },
    "diffusion_gemma": {
        "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
        "vision_config": _GEMMA4_TOWER,
    },
    "dots3_note": {
        "text_config": {
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "swa_q_lora_rank": 32,
            "swa_kv_lora_rank": 32,
        },
        "audio_config": {"conv_output_size": 256},
    },
    "emu3": {"vocabulary_map": {"<image>": 500, "<|extra_200|>": 501, "<|visual token 000000|>": 502}},
    "fast_vlm": {
        "vision_config": {
            "hidden_size": 128,
            "model_args": {"layers": (1, 1, 1, 1, 1), "embed_dims": (32, 32, 32, 64, 64)},
        }
    },
    "florence2": {"vision_config": {"depths": [1, 1, 1, 1], "num_groups": [4, 4, 4, 4], "image_size": 128}},
    "gemma3": {"mm_tokens_per_image": 16},
    "gemma3n": {"text_config": {"num_kv_shared_layers": 0}, "vision_config": _SMALL_TIMM},
    "gemma4": {"vision_config": _GEMMA4_TOWER},
    "granite4_vision": {
        "text_config": {"model_type": "granite4_vision_text"},
        "downsample_rate": "4/8",
        "vision_config": {"image_size": 256},
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0, 0, 1, 1],
    },
    "hunyuan_vl": {"text_config": {"head_dim": 16}},
    "idefics3": _EVEN_GRID,
    "llama4": {
        "vision_config": {"intermediate_size": 256, "vision_output_dim": 64},
        "text_config": {"moe_layers": [1]},
    },
    "llava_next": _TILES,
    "llava_next_video": _TILES,
    "llava_onevision": _TILES,
    "mistral_large4": {"text_config": {"kv_source_layers": [0, 1]}},
    "mllama": {"vision_config": {"vision_output_dim": 128}, "text_config": {"cross_attention_layers": [1]}},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"audio_config": {"hidden_sizes": [16, 16], "patch_sizes": [16, 6]}},
    "perception_lm": {"vision_config": _SMALL_TIMM},
    "qwen4_exp": {
        "text_config": {
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 256,
            "indexer_budget": 16,
            "indexer_compress_ratio": 4,
        }
    },
    "sapiens2": {"num_key_value_heads_per_layer": [4, 2]},
    "seggpt": {"merge_index": 0},
    "shieldgemma2": {"mm_tokens_per_image": 16},
    "smolvlm": _EVEN_GRID,
    "step3p7": {"text_config": {"sliding_window": 16}},
    "t5gemma2": {"encoder": {"mm_tokens_per_image": 16}},
    "unlimited_ocr": {"vision_config": {"sam_config": _SAM}},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "vjepa2": {"crop_size": 128, "frames_per_clip": 2},
    "vision-encoder-decoder": {
        "encoder": _LAYER | {"model_type": "vit", "image_size": 128},
        "decoder": _LAYER | {"model_type": "bert", "vocab_size": 512, "is_decoder": True, "add_cross_attention": True},
    },
}

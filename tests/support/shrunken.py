"""Any transformers model, built from its default config with every size made small."""

import copy

import torch
import transformers as hf

from mmkernels.ops.attention.op import MAX_HEAD_DIM
from tests.support.shrunken_changes import CHANGES

WIDTH, HEAD, LAYERS, VOCABULARY, PATCHES_A_SIDE = 64, 16, 2, 512, 8
MOST_WEIGHTS = 20_000_000
_NAMES_BY_LIMIT = {
    WIDTH: "hidden_size embed_dim d_model dim embedding_dim out_hidden_size projection_dim output_dim text_hidden_size "
    "vision_hidden_size encoder_hidden_size projection_intermediate_size word_embed_proj_dim adapter_in_dim "
    "adapter_out_dim adapter_input_size projection_hidden_size projector_hidden_size moe_hidden_size "
    "image_token_embed_dim projector_input_dim projector_output_dim decoder_hidden_size position_embedding_size "
    "pooler_output_size pred_hidden_size feature_size",
    96: "intermediate_size mlp_dim ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff ffn_hidden_size "
    "dense_intermediate_size decoder_intermediate_size alignment_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp expert_intermediate_size "
    "shared_experts_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size share_expert_dim "
    "kv_lora_rank q_lora_rank base_channels latent_channels output_channels downsample_hidden_size latent_query_num "
    "post_conv_in_channels post_conv_mid_channels post_conv_out_channels",
    HEAD: "head_dim d_kv swa_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim "
    "ssm_state_size hidden_size_per_layer_input sliding_window sliding_window_size",
    4: "num_attention_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads n_heads "
    "swa_num_attention_heads num_sliding_attention_heads pred_num_attention_heads "
    "linear_num_heads linear_num_key_heads linear_num_value_heads "
    "index_n_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace num_res_blocks",
}
LIMITS = {name: limit for limit, names in _NAMES_BY_LIMIT.items() for name in names.split()}
DEPTHS = ["num_hidden_layers", "depth", "num_layers", "n_layers", "layers", "encoder_layers", "decoder_layers"]
DEPTHS += ["num_global_layers", "num_decoder_layers", "decoder_num_layers", "pred_num_hidden_layers"]
DERIVED = ("out_features", "out_indices", "stage_names", "per_layer_config")


def _small_number(name, value):
    if name in DEPTHS:
        return min(value, LAYERS)
    if (
        name in ("head_dim", "swa_head_dim") and value > MAX_HEAD_DIM
    ):  # shrunken, it would fit a kernel that the real model doesn't
        return value
    if "vocab_size" in name or name in ("codebook_size", "num_embeddings"):
        return min(value, VOCABULARY)
    if name.endswith(("_id", "token_index")) and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 101
    return min(value, LIMITS.get(name, value))


def _small_list(name, values, depth):
    if len(values) == depth > LAYERS:  # one entry for each layer: two kinds of layer are kept
        values = [values[0], next((value for value in reversed(values) if value != values[0]), values[0])]
    elif name.endswith(("indexes", "indices")):
        return [0]
    return [_small_number(name, value) if type(value) is int else value for value in values]


def _shrink(settings):
    """The settings of one config, and of those inside it."""
    depth = next((settings[name] for name in DEPTHS if type(settings.get(name)) is int), 0)
    small = {name: value for name, value in settings.items() if name not in DERIVED}
    for name, value in small.items():
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            small[name] = _shrink(value)
        elif isinstance(value, list) and value:
            small[name] = _small_list(name, value, depth)
        elif type(value) is int:
            small[name] = _small_number(name, value)
    if settings.get("num_key_value_heads") == settings.get("num_attention_heads", 0):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "qk_rope_head_dim" in settings:  # latent attention keeps its heads, whose parts must fit each other
        small["head_dim"] = settings.get("head_dim")
    if type(patch := small.get("patch_size")) is int and small.get("image_size"):
        side, size = PATCHES_A_SIDE * patch, small["image_size"]
        small["image_size"] = min(size, side) if type(size) is int else [min(each, side) for each in size]
    rope = small.get("rope_parameters") or {}
    if rope.get("rope_type") == "default":  # a multimodal RoPE's sections add up to the head
        pairs = int((small.get("head_dim") or HEAD) * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [(pairs + 1) // 3, (pairs + 1) // 3, pairs - 2 * ((pairs + 1) // 3)]
    return small


def _changed(settings, changes):
    for name, value in changes.items():
        is_inner = isinstance(value, dict) and isinstance(settings.get(name), dict)
        settings[name] = _changed(settings[name], value) if is_inner else value
    return settings


@torch.no_grad()
def _randomize(model):
    """transformers' own weights make every attention uniform, every bias zero and many gates shut."""
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.weight.normal_(std=module.in_features**-0.5)
    for weight in model.parameters():
        if weight.is_floating_point() and (weight.dim() <= 1 or not weight.any()):
            weight.add_(0.1 * torch.randn_like(weight))


def build(kind, class_names):
    """The stock model of this type. `class_names` is one of transformers' tables from types to names of classes."""
    model_class = getattr(hf, class_names[kind])
    config_class = hf.CONFIG_MAPPING[kind]
    defaults = {} if getattr(config_class, "has_no_defaults_at_init", False) else config_class().to_dict()
    config = config_class.from_dict(_changed(_shrink(defaults), copy.deepcopy(CHANGES.get(kind, {}))))
    with torch.device("meta"):
        count = sum(weight.numel() for weight in model_class(config).parameters())
    if count > MOST_WEIGHTS:
        raise ValueError(f"{count} weights are left after shrinking")
    model = model_class(config).float().eval()
    _randomize(model)
    return model.requires_grad_()

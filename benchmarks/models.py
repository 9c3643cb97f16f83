"""Real architectures with random weights, so that the model benchmarks need no download."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers as hf

import mmkernels
from benchmarks.cases import ON_GPU
from benchmarks.machine import DEVICE
from mmkernels.hf.core.overrides import override, restore
from mmkernels.training.assemble import ModelSpec, assemble


def _sizes(width: int, mlp: int, layers: int, heads: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}


def smollm2() -> Any:
    return hf.LlamaConfig(
        **_sizes(576, 1536, 30, 9), num_key_value_heads=3, vocab_size=49280, max_position_embeddings=40000
    )


def smolvlm(dtype: torch.dtype) -> Any:
    tower = _sizes(768, 3072, 12, 12) | {"image_size": 512, "patch_size": 16}
    config = hf.Idefics3Config(
        vision_config=tower, text_config=smollm2(), scale_factor=4, image_token_id=49190, pad_token_id=2
    )
    with torch.device(DEVICE):
        return hf.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()


def clip_large(dtype: torch.dtype, size: int) -> Any:
    config = hf.CLIPVisionConfig(**_sizes(1024, 4096, 24, 16), image_size=size, patch_size=14)
    with torch.device(DEVICE):
        return hf.AutoModel.from_config(config, dtype=dtype).eval()


def siglip(dtype: torch.dtype) -> Any:
    config = hf.SiglipVisionConfig(**_sizes(1152, 4304, 27, 16), image_size=384, patch_size=14)
    with torch.device(DEVICE):
        return hf.AutoModel.from_config(config, dtype=dtype).eval()


def small_qwen(dtype: torch.dtype) -> Any:
    config = hf.Qwen2Config(**_sizes(1536, 8960, 28, 12), num_key_value_heads=2, vocab_size=32000)
    with torch.device(DEVICE):
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def dinov2_small() -> Any:
    return hf.Dinov2Config(**_sizes(384, 1536, 12, 6), image_size=518, patch_size=14)


def qwen_tower(dtype: torch.dtype) -> Any:
    """That of Qwen2.5-VL-7B. Its blocks start as copies of one, which is quicker than drawing 670 million weights."""
    config = hf.Qwen2_5_VLConfig(vision_config={"hidden_size": 1280, "depth": 1}).vision_config
    with torch.device(DEVICE):
        tower = hf.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel(config)
    tower.to(dtype).config.depth = 32
    tower.blocks.extend([copy.deepcopy(tower.blocks[0], {id(config): config}) for _ in range(31)])
    return tower.eval()


def reference(dtype: torch.dtype) -> Any:
    """The papers' scale on a GPU; on a CPU, the default DINOv2-small with SmolLM2-135M."""
    small = ModelSpec(dinov2_small(), smollm2())
    with torch.device(DEVICE):
        return assemble("paper" if ON_GPU else small, dtype=dtype)[0]


def prompt(model: Any, views: int, per_view: int, text: int = 32, batch: int = 1) -> dict[str, torch.Tensor]:
    """`text` tokens around the placeholders, with the same values at every call."""
    generator = torch.Generator().manual_seed(0)
    words, size = torch.randint(100, 200, (text,), generator=generator), getattr(model.config, "tile", 512)
    ids = torch.cat((words[:4], torch.full((views * per_view,), model.config.image_token_id), words[4:]))
    pixels = torch.randn(views, 3, size, size, generator=generator).to(DEVICE, model.dtype).repeat(batch, 1, 1, 1, 1)
    return {
        "input_ids": ids.to(DEVICE).repeat(batch, 1),
        "pixel_values": pixels if model.config.model_type == "idefics3" else pixels.flatten(0, 1),
    }


def twin(model: Any) -> Any:
    """Another model on the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def patched(model: Any, **options: Any) -> Any:
    model = twin(model)
    mmkernels.patch(model, **options)
    return model


def first_token(model: Any, inputs: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
    return torch.no_grad()(lambda: model(**inputs, logits_to_keep=1).logits)


def with_stock_layers(model: Any) -> Any:
    """The patched model as users write it today: stock layers, and experts that gather and scatter, as in CogVLM."""
    language_model = model.model.language_model
    for part in (model.model.vision_tower, language_model.layers, language_model.norm, model.lm_head):
        for module in part.modules():
            restore(module)
    for layer in language_model.layers:
        override(layer.self_attn, "forward", _note_mask)
        for letter in "qkv":
            override(getattr(layer.self_attn, f"{letter}_proj"), "forward", _gather_scatter, layer.self_attn, letter)
    return model


def _note_mask(attention: Any, stock: Any, *args: Any, routing_plan: Any, **kwargs: Any) -> Any:
    attention.visual_mask = routing_plan.visual_mask
    return stock(*args, **kwargs)


def _gather_scatter(text: Any, stock: Any, attention: Any, letter: str, x: torch.Tensor) -> torch.Tensor:
    mask, out = attention.visual_mask, x.new_empty(*x.shape[:2], text.out_features)
    out[mask], out[~mask] = getattr(attention, f"{letter}_expert")(x[mask]), stock(x[~mask])
    return out


def with_liger(model: Any) -> Any:
    """Liger-Kernel's RMSNorm and SwiGLU on this one model's layers."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen2

    apply_liger_kernel_to_qwen2(rope=False, fused_linear_cross_entropy=False, model=model.model.language_model)
    return model


def with_liger_loss(model: Any) -> Any:
    """Liger-Kernel's fused LM head and loss, as its own forwards use it."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    def forward(labels: torch.Tensor, **inputs: Any) -> Any:
        hidden = model.model(**inputs).last_hidden_state[:, :-1].flatten(0, 1)
        return SimpleNamespace(
            loss=LigerFusedLinearCrossEntropyLoss()(model.lm_head.weight, hidden, labels[:, 1:].flatten())
        )

    model.forward = forward
    return model


def saved_bytes(steps: dict[str, Any]) -> dict[str, int]:
    """Activation memory: what each training step keeps for backward, weights aside."""
    sizes = {}
    for name, step in steps.items():
        storages: dict[int, int] = {}

        def note(tensor: torch.Tensor, storages: dict[int, int] = storages) -> torch.Tensor:
            if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            step()
        sizes[name] = sum(storages.values())
    return sizes

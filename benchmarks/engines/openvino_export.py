"""SmolVLM in the form that OpenVINO runs best.

The tower has a static shape and no mask. The decoder gives the last position's logits only, and holds its cache as
state, which lets the CPU plug-in fuse the cache with attention.
"""

from pathlib import Path

import numpy as np
import openvino
import openvino.opset13 as ops
import torch
import torch.nn.functional as F
from openvino.frontend.pytorch.patch_model import __make_16bit_traceable as keep_16_bit_weights
from openvino.passes import MakeStateful, Manager
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, PreTrainedModel
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, repeat_kv

from benchmarks.engines.request import MODEL, Request


class _Tower(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.tower, self.connector = model.model.vision_model, model.model.connector

    def forward(self, pixels: Tensor) -> Tensor:
        embeddings = self.tower.embeddings
        x = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        x = x + embeddings.position_embedding(torch.arange(embeddings.num_positions))
        for layer in self.tower.encoder.layers:
            x = layer(x, None)
        return self.connector(self.tower.post_layernorm(x))


class _Decoder(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.text, self.head = model.model.text_model, model.lm_head

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor, beams: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        (cos, sin), present = self.text.rotary_emb(x, positions), []
        for layer, keys, values in zip(self.text.layers, past[::2], past[1::2], strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                project(normed).view(*x.shape[:2], -1, attention.head_dim).transpose(1, 2)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
            # The plug-in recognises a cache by this gather.
            present += [torch.cat((old.index_select(0, beams), new), 2) for old, new in ((keys, k), (values, v))]
            k, v = (repeat_kv(cached, attention.num_key_value_groups) for cached in present[-2:])
            x = x + attention.o_proj(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.head(self.text.norm(x[:, -1:])), *present


def _hold_cache_as_state(decoder: openvino.Model, heads: int, head_dim: int) -> None:
    manager = Manager()
    manager.register_pass(MakeStateful(list(zip(decoder.get_parameters()[4:], decoder.get_results()[1:], strict=True))))
    manager.run_passes(decoder)
    batch = ops.gather(ops.shape_of(decoder.input(0)), [0], 0)
    shape = ops.concat([batch, ops.constant(np.array([heads, 0, head_dim], np.int64))], 0)
    for node in decoder.get_ops():
        if node.get_type_name() == "ReadValue":
            node.set_arguments([ops.broadcast(ops.constant(0, openvino.Type.f32), shape)])
    decoder.validate_nodes_and_infer_types()


def _convert_decoder(model: PreTrainedModel) -> openvino.Model:
    config = model.config.text_config
    width, heads, head_dim = config.hidden_size, config.num_key_value_heads, config.head_dim
    past = [torch.zeros(2, heads, 3, head_dim) for _ in range(2 * config.num_hidden_layers)]
    beams = torch.arange(2, dtype=torch.int32)
    example = (torch.zeros(2, 2, width), torch.tensor([[3, 4]] * 2), torch.zeros(2, 1, 2, 5), beams, *past)
    shapes = [[-1, -1, width], [-1, -1], [-1, 1, -1, -1], [-1], *[[-1, heads, -1, head_dim]] * len(past)]
    decoder = openvino.convert_model(_Decoder(model), example_input=example, input=shapes)
    _hold_cache_as_state(decoder, heads, head_dim)
    return decoder


@torch.no_grad()
def export(precision: str, folder: Path) -> None:
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    np.save(folder / "embeddings.npy", model.get_input_embeddings().weight.float().numpy())
    if precision == "bf16":
        keep_16_bit_weights(model)
    pixels = torch.from_numpy(Request.load().pixels)
    tower = openvino.convert_model(_Tower(model), example_input=pixels, input=[list(pixels.shape)])
    openvino.save_model(tower, folder / "tower.xml", compress_to_fp16=False)
    openvino.save_model(_convert_decoder(model), folder / "decoder.xml", compress_to_fp16=False)

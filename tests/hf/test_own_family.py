"""A user's model, whose tower and language model share no code with transformers', takes every method."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling, CausalLMOutput

import mmkernels
from mmkernels.hf import Family, families, register_family
from tests.support import models, oracles
from tests.support.models import assert_differs, assert_same

IMAGE = 9


class Config(hf.PreTrainedConfig):
    model_type = "own"
    hidden_size: int = 16
    image_token_id: int = IMAGE


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.qkv_proj, self.out_proj, self.causal = nn.Linear(16, 48), nn.Linear(16, 16), causal

    def forward(self, x):
        return self.out_proj(F.scaled_dot_product_attention(*self.qkv_proj(x).chunk(3, -1), is_causal=self.causal))


class Block(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(16), Attention(causal)

    def forward(self, x):
        return x + self.attention(self.norm(x))


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.blocks = nn.Conv2d(3, 16, 2, 2), nn.ModuleList([Block(False), Block(False)])

    def forward(self, pixels):
        x = self.patches(pixels).flatten(2).transpose(1, 2)
        for block in self.blocks:
            x = block(x)
        return x


class Waves(nn.Module):
    def forward(self, position_ids):
        return (position_ids[..., None] * torch.linspace(0.1, 1, 16)).sin()


class Decoder(hf.PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed, self.waves, self.blocks = nn.Embedding(10, 16), Waves(), nn.ModuleList([Block(True), Block(True)])

    def forward(self, input_ids=None, inputs_embeds=None, position_ids=None, use_cache=None):
        x = self.embed(input_ids) if inputs_embeds is None else inputs_embeds
        x = x + self.waves(torch.arange(x.shape[1])[None] if position_ids is None else position_ids)
        for block in self.blocks:
            x = block(x)
        return BaseModelOutput(x)


class Model(hf.PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.eyes, self.bridge, self.brain = Tower(), nn.Linear(16, 16), Decoder(config)

    def get_image_features(self, pixel_values):
        return BaseModelOutputWithPooling(pooler_output=self.bridge(self.eyes(pixel_values)))

    def forward(self, input_ids, pixel_values, position_ids=None):
        features = self.get_image_features(pixel_values).pooler_output
        embeds = self.brain.embed(input_ids).masked_scatter((input_ids == IMAGE)[..., None], features)
        return CausalLMOutput(logits=self.brain(inputs_embeds=embeds, position_ids=position_ids)[0])


class Own(Family):
    name = "Own"
    model_types = ("own",)
    tower_path, projector_path, language_model_path = "eyes", "bridge", "brain"

    def grid(self):
        return 4, 4


@torch.no_grad()
def test_every_method_on_a_new_tower_and_language_model(monkeypatch):
    stock = models.randomize(Model(Config()).eval())
    model = copy.deepcopy(stock)
    with pytest.raises(ValueError, match="register_family"):
        mmkernels.patch(model, **models.ALL_METHODS)
    monkeypatch.setitem(families.FAMILIES, "own", None)
    register_family(Own)
    assert mmkernels.patch(model, **models.ALL_METHODS).new_modules == ["qkv_expert", "prompt_adapter"]
    ids, pixels = torch.tensor([[1, *[IMAGE] * 4, 2, 3, 4]]), torch.randn(1, 3, 8, 8)
    prompt_mask = torch.arange(8)[None] < 7
    untrained = model(ids, pixels, prompt_mask=prompt_mask).logits
    actual = models.train_new_weights(model)(ids, pixels, prompt_mask=prompt_mask).logits

    token = model.prompt_adapter(stock.brain(torch.tensor([[1, 2, 3]]))[0][:, -1:])
    stock.eyes.blocks[0].register_forward_pre_hook(lambda _, args: torch.cat((token, args[0]), 1))
    stock.bridge.register_forward_pre_hook(lambda _, args: oracles.merge(args[0], (4, 4), 2, 1))
    for plain, routed in zip(stock.brain.blocks, model.brain.blocks, strict=True):
        plain.attention.qkv_proj.register_forward_hook(
            lambda _, args, out, expert=routed.attention.qkv_expert: torch.where(
                (ids == IMAGE)[..., None], expert(args[0]), out
            )
        )
    assert_same(actual, stock(ids, pixels, torch.tensor([[0, 1, 1, 1, 1, 2, 3, 4]])).logits)
    assert_differs(actual, untrained)

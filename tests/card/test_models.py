"""Patched against stock on a card, at real widths: each is compared with the same model in fp64."""

import copy

import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.cli import made_up
from mmkernels.runtime.accuracy import excess_errors
from tests.support.models import randomize

pytestmark = pytest.mark.cuda


def _sizes(width, mlp, heads):
    return {"hidden_size": width, "intermediate_size": mlp, "num_attention_heads": heads, "num_hidden_layers": 2}


_CLIP = _sizes(1024, 4096, 16) | {"image_size": 336, "patch_size": 14}
_QWEN = _sizes(3584, 18944, 28) | {"num_key_value_heads": 4, "vocab_size": 2048}
# name: the config, and patch's options
MODELS = {
    "CLIP-L": (lambda: hf.CLIPVisionConfig(**_CLIP), {}),
    "CLIP-L, graphs": (lambda: hf.CLIPVisionConfig(**_CLIP), {"cuda_graphs": True}),
    "SigLIP-400M": (lambda: hf.SiglipVisionConfig(**_sizes(1152, 4304, 16), image_size=384, patch_size=14), {}),
    "DINOv2-L": (
        lambda: hf.Dinov2Config(hidden_size=1024, num_attention_heads=16, num_hidden_layers=2, image_size=336),
        {},
    ),
    "Qwen2-7B": (lambda: hf.Qwen2Config(**_QWEN), {}),
    "LLaVA with experts": (
        lambda: hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(**_CLIP), text_config=hf.Qwen2Config(**_QWEN), image_token_index=2047
        ),
        {"visual_experts": True, "expert_output": True},
    ),
    "Qwen2.5-VL": (
        lambda: hf.Qwen2_5_VLConfig(
            vision_config={"depth": 2, "fullatt_block_indexes": [1], "hidden_size": 1280, "out_hidden_size": 3584},
            text_config=_QWEN | {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}},
            **{"image_token_id": 2047, "video_token_id": 2046, "vision_start_token_id": 2045},
        ),
        {"visual_experts": True},
    ),
}


def _results(model, inputs, autocast):
    """The output in inference, which comes often enough for shortcuts and graphs, and the first weight's gradient."""
    inputs = {name: value.to(model.dtype) if value.is_floating_point() else value for name, value in inputs.items()}
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        with torch.no_grad():
            *_, inferred = (model(**inputs).last_hidden_state for _ in range(6))
        output = model(**inputs).last_hidden_state
    flow = torch.randn(output.shape, generator=torch.Generator("cuda").manual_seed(0), device="cuda").bfloat16()
    first_weight = next(weight for weight in model.parameters() if weight.dim() > 3 or len(weight) == 2048)
    return inferred, output.detach(), *torch.autograd.grad(output, first_weight, flow.to(output.dtype))


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("name", MODELS)
def test_patched_is_as_exact_as_stock(name, autocast):
    config, options = MODELS[name]
    with torch.device("cuda"):
        stock = randomize(hf.AutoModel.from_config(config(), dtype=torch.bfloat16).eval())
    batch = 2 if stock.main_input_name == "input_ids" else 5  # few views would train on torch's own ops
    inputs = made_up.inputs(stock, batch, 2 * made_up.takes_images(stock), 600)
    stock = stock.float() if autocast else stock
    patched, exact = copy.deepcopy(stock), copy.deepcopy(stock).double()
    mmkernels.patch(patched, **options)
    with mmkernels.trace() as ran, torch.no_grad():
        patched(**inputs | {name: value.to(stock.dtype) for name, value in inputs.items() if name == "pixel_values"})
    assert {where for _, where in ran} == {"gpu"}
    runs = [_results(model, inputs, autocast) for model in (patched, stock)] + [_results(exact, inputs, False)]
    parts = zip(("inference", "training", "gradient"), *runs, (2, 2, 3), strict=True)
    assert not [problem for part in parts for problem in excess_errors(*part)]


@torch.no_grad()
@pytest.mark.parametrize("kind", [hf.Qwen2Config, hf.Qwen3Config])
def test_decoding_is_as_exact_as_stock(kind):
    """Enough steps for the ops' shortcuts, and for the cache to outgrow its room."""
    with torch.device("cuda"):
        stock = randomize(hf.AutoModel.from_config(kind(**_QWEN, head_dim=128), dtype=torch.bfloat16).eval())
    patched, exact = copy.deepcopy(stock), copy.deepcopy(stock).double()
    mmkernels.patch(patched)
    pieces = torch.randint(2048, (3, 230), device="cuda").split([200] + [1] * 30, dim=1)

    def decode(model):
        cache = hf.DynamicCache()
        return torch.cat([model(input_ids=ids, past_key_values=cache).last_hidden_state[:, -1] for ids in pieces])

    with mmkernels.trace() as ran:
        results = list(map(decode, (patched, stock, exact)))
    assert ran["decoder_layers", "gpu"] == len(pieces)
    assert {where for _, where in ran} == {"gpu"}
    assert not list(excess_errors("decoding", *results, 2))

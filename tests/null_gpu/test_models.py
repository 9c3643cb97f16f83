"""What a default `patch` launches, waits for and holds on a GPU."""

import copy
import gc
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.ops import layer_tail
from mmkernels.runtime import backends, tuning
from tests import null_gpu
from tests.support.models import text_config

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 2}
PIXELS = {"image_size": 128, "patch_size": 8}
TOWERS = {"clip": hf.CLIPVisionConfig, "siglip": hf.SiglipVisionConfig, "dinov2": hf.Dinov2Config}
towers = pytest.mark.parametrize("tower", TOWERS)
precisions = pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])


def pair(tower="clip", dtype=torch.bfloat16, **options):
    stock = hf.AutoModel.from_config(TOWERS[tower](**SIZES, **PIXELS), dtype=dtype).eval().cuda()
    model = copy.deepcopy(stock)
    mmkernels.patch(model, **options)
    return model, stock


def pixels(views=2, dtype=torch.bfloat16):
    return torch.empty(views, 3, 128, 128, dtype=dtype, device="cuda")


def step(model, trains=False):
    """Its counts, and the most memory that it adds."""
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(2):
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with null_gpu.count() as counts:
                with (
                    torch.set_grad_enabled(trains),
                    torch.autocast("cuda", torch.bfloat16, model.dtype == torch.float32),
                ):
                    out = model(pixels(dtype=model.dtype)).last_hidden_state
                if trains:
                    out.sum().backward()
            del out
            model.zero_grad()
    assert torch.cuda.memory_allocated() == before
    return counts, torch.cuda.max_memory_allocated() - before


@towers
@precisions
@pytest.mark.parametrize("work", ["inference", "small step", "large step"])
def test_vendor_kernels_stay_and_nothing_costs_more(tower, autocast, work, monkeypatch):
    if work == "large step":
        monkeypatch.setattr(layer_tail, "HOST_BOUND", 0)
    flags = (
        torch.backends.cuda.math_sdp_enabled,
        torch.backends.cuda.cudnn_sdp_enabled,
        torch._C._get_sdp_priority_order,
    )
    model, stock_model = pair(tower, torch.float32 if autocast else torch.bfloat16)
    stock, stock_peak = step(stock_model, work != "inference")
    before = [flag() for flag in flags]
    ours, our_peak = step(model, work != "inference")
    expected = {
        "inference": {"add_norm_forward": 5, "activate": 3},
        "small step": {},
        "large step": {"add_norm_forward": 5, "activate": 9, "add_norm_backward": 5, "sum_groups": 5},
    }
    assert Counter(ours.names) == expected[work]
    assert ours.products == stock.products
    assert ours.launches <= stock.launches
    assert (ours.synchronisations, ours.captures) == (stock.synchronisations, 0)
    assert our_peak <= stock_peak
    assert [flag() for flag in flags] == before


def test_a_table_turns_our_kernels_on():
    model, _ = pair()
    with tuning.trying({"attention_inference": {"library": False}, "dense_qkv": {"library": False}}):
        names = Counter(step(model)[0].names)
    assert (names["attention_forward"], names["dense_forward"] + names["routed_forward"]) == (3, 3)
    assert "attention_forward" not in step(model)[0].names


def test_where_no_kernel_can_run_the_stock_forwards_do(monkeypatch):
    monkeypatch.setattr(backends, "_gpu_obstacles", {0: "this card is too old"})
    model, stock = pair()
    assert "on cuda:0 the stock forwards run, because this card is too old" in str(mmkernels.patch(model))
    assert step(model, trains=True) == step(stock, trains=True)


@torch.no_grad()
@pytest.mark.parametrize("config", [hf.Qwen2_5_VLConfig, hf.Qwen3VLConfig])
def test_packed_windows_are_one_launch_and_no_wait(config):
    sizes = {"depth": 1, "hidden_size": 160, "num_heads": 2, "intermediate_size": 64, "out_hidden_size": 64}
    with torch.device("meta"):
        whole = hf.AutoModel.from_config(config(vision_config=sizes, text_config={"num_hidden_layers": 1}))
    mmkernels.patch(whole)
    block, x = whole.visual.blocks[0].bfloat16().to_empty(device="cuda"), torch.empty(512, 160).bfloat16().cuda()
    bounds, angles = torch.arange(0, 513, 64, dtype=torch.int32).cuda(), torch.empty(2, 512, 80).cuda().unbind()
    block(x, cu_seqlens=bounds, position_embeddings=angles)
    with null_gpu.count() as counts:
        block(x, cu_seqlens=bounds, position_embeddings=angles)
    names = [name for name in counts.names if "norm" not in name]
    assert names == ["apply_rope", "check_bounds", "attention_forward", "activate"]
    assert counts.synchronisations == 0
    assert counts.torch_launches <= 2


@torch.no_grad()
def test_a_language_model_with_experts():
    stock = hf.AutoModelForCausalLM.from_config(text_config("qwen2", hidden_size=64), dtype=torch.bfloat16).cuda()
    model, ids = copy.deepcopy(stock), torch.zeros(1, 40, dtype=torch.long, device="cuda")
    mmkernels.patch(model, visual_experts=True)
    found = []
    for each, marks in ((model, {"visual_mask": ids > 0}), (stock, {})):
        for count in (nullcontext, null_gpu.count):
            with count() as counts:
                each(ids, **marks)
        found.append(counts)
    assert Counter(found[0].names) == {"route": 1, "routed_forward": 2, "add_norm_forward": 5, "activate": 2}
    assert found[0].launches < 0.6 * found[1].launches
    assert found[0].synchronisations == found[1].synchronisations


@pytest.mark.parametrize("trains", [False, True])
def test_compiled_code_keeps_the_vendor_kernels(trains):
    graphs = []
    torch.compiler.reset()
    model = torch.compile(pair(dtype=torch.float32)[0], fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    with torch.set_grad_enabled(trains):
        model(pixels(dtype=torch.float32))
    assert "scaled_dot_product" in graphs[0]
    assert "ops.mmkernels" not in graphs[0]


@torch.no_grad()
def test_a_decoding_step_launches_less_and_never_waits():
    stock = hf.AutoModelForCausalLM.from_config(text_config("qwen3"), dtype=torch.bfloat16).eval().cuda()
    model, counted = copy.deepcopy(stock), []
    mmkernels.patch(model)
    ids = torch.zeros(2, 200, dtype=torch.long, device="cuda")
    for each in (stock, model):
        each(ids, past_key_values=(cache := hf.DynamicCache()))
        each(ids[:, :1], past_key_values=cache)
        address = cache.layers[0].keys.data_ptr()
        with null_gpu.count() as counts, mmkernels.trace() as ran:
            each(ids[:, :1], past_key_values=cache)
        counted.append(counts)
    assert set(ran) == {(op, "gpu") for op in ("decoder_layers", "rms_norm", "apply_rope", "gated_activation")}
    assert cache.layers[0].keys.data_ptr() == address
    assert counted[1].launches <= 0.6 * counted[0].launches
    assert counted[1].synchronisations == counted[0].synchronisations == 0


@pytest.mark.parametrize("part", ["tower", "language model"])
def test_a_checkpoint_repeats_no_more_products_than_stocks(part, monkeypatch):
    monkeypatch.setattr(layer_tail, "HOST_BOUND", 0)
    config = hf.CLIPVisionConfig(**SIZES, **PIXELS) if part == "tower" else hf.LlamaConfig(**SIZES, vocab_size=64)
    inputs = pixels() if part == "tower" else torch.zeros(1, 40, dtype=torch.long, device="cuda")
    stock = hf.AutoModel.from_config(config, dtype=torch.bfloat16).cuda().train()
    stock.gradient_checkpointing_enable()
    mmkernels.patch(model := copy.deepcopy(stock))
    products = []
    for each in (model, stock):
        with null_gpu.count() as counts, mmkernels.trace() as ran:
            each(inputs).last_hidden_state.sum().backward()
        assert bool(ran) == (each is model)
        products.append(counts.products)
    assert products[0] == products[1]

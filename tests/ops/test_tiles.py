"""The values of every tile that the sm_90 table ships, and of every one that the tuner offers."""

from functools import partial
from itertools import accumulate

import pytest
import torch

import mmkernels
from mmkernels.ops.dense.op import dense_qkv
from mmkernels.ops.races import candidates
from mmkernels.runtime import gpu, tuning
from tests.support import oracles
from tests.support.accuracy import check_op

BF16 = torch.bfloat16
SHIPPED = tuning.read(tuning.SHIPPED / "sm_90.json").entries
ATTENTION = ("attention_forward", "attention_grad_q", "attention_grad_kv")
ROUTED = ("routed_forward", "routed_input_grad", "routed_weight_grad")

# The others take the interpreter minutes.
QUICK = ("128-64", "128-128-WARP_SPECIALIZE", "128-256-64-TMA", "128-256-64-TMA-WARP_SPECIALIZE")


def distinct(kernels, *classes):
    """One configuration for each set of constants, with the shipped ones preferred."""
    keys = [f"{kernel}/{name}" for kernel in kernels for name in classes]
    configs = [config for key in keys for config in candidates.for_key(key, 90)]
    configs += [config for key, config in SHIPPED.items() if key.startswith(kernels)]
    configs = [config for config in configs if "GROUPS" not in config and "library" not in config]
    names = ["-".join(f"{value}" if "BLOCK" in k else k for k, value in c.items() if k.isupper()) for c in configs]
    return [
        pytest.param(config, id=name, marks=() if name in QUICK else pytest.mark.slow)
        for name, config in dict(zip(names, configs, strict=True)).items()
    ]


@pytest.fixture
def launched(back_end, monkeypatch):
    """The name, the number of programs and the options of each launch."""
    if back_end.name != "gpu":
        pytest.skip("only the GPU has tiles")
    if gpu.architecture(torch.device(back_end.device)) != 90:
        pytest.skip("these tiles are for sm_90")
    found, launch = [], gpu.launch

    def note(kernel, programs, *args, **options):
        found.append((kernel.fn.__name__, programs, options))
        launch(kernel, programs, *args, **options)

    monkeypatch.setattr(gpu, "launch", note)
    return found


def programs_of(launched, name, config):
    """Of the launch of this kernel, which must have had the configuration."""
    return next(programs for each, programs, options in launched if each == name and config.items() <= options.items())


@pytest.mark.parametrize("config", distinct(ATTENTION, "half/d64/plain", "half/windows"))
@pytest.mark.parametrize("lengths", [[257], [140, 30]], ids=["peeled", "packed"])
def test_attention(back_end, launched, config, lengths):
    bounds = torch.tensor([*accumulate(lengths, initial=0)], device=back_end.device) if lengths[1:] else None
    qkv = [
        back_end.randn(1, sum(lengths), 1 + config.get("WARP_SPECIALIZE", 0), 56, dtype=BF16).transpose(1, 2)
        for _ in range(3)
    ]
    tiles = {name: value for name, value in config.items() if name != "WARP_SPECIALIZE"}
    with tuning.trying(dict.fromkeys(ATTENTION, config)):
        fused = partial(mmkernels.prefix_attention, cu_seqlens=bounds)
        check_op(back_end, fused, partial(oracles.attention, lengths=lengths), qkv, ["prefix_attention"])
    forward = "attention_forward_specialized" if tiles != config and bounds is None else "attention_forward"
    assert all(programs_of(launched, name, tiles) for name in (forward, *ATTENTION[1:]))


def token_count(back_end):
    """Enough for each program to take several tiles: the interpreter has 3 multiprocessors."""
    return 20_000 if back_end.device == "cuda" else 390


def check_routed(back_end, mask, depth=128, widths=(320, 64, 64)):
    weights = [[back_end.randn(n, depth, dtype=BF16, scale=depth**-0.5) for n in widths] for _ in range(2)]
    biases = [[back_end.randn(n, dtype=BF16) for n in widths] for _ in range(2)]
    rope = [back_end.randn(*mask.shape, 64, dtype=BF16) for _ in range(2)]

    def fused(x, text, visual, text_biases, visual_biases):
        options = {"head_dim": 64, "text_biases": text_biases, "visual_biases": visual_biases, "rope": rope}
        return mmkernels.routed_qkv(x, mmkernels.route(mask), text, visual, **options)

    def oracle(x, text, visual, *biases):
        return oracles.routed_qkv(x, mask, text, visual, 64, *biases, rope)

    inputs = (back_end.randn(*mask.shape, depth, dtype=BF16), *weights, *biases)
    check_op(back_end, fused, oracle, inputs, ["routed_qkv", *ROUTED[1:]])


@pytest.mark.parametrize("config", distinct(ROUTED, "half"))
def test_routed(back_end, launched, config):
    tokens = token_count(back_end)
    mask = torch.arange(tokens, device=back_end.device)[None] % 300 >= 70  # runs, and tiles that span two of them
    with tuning.trying(dict.fromkeys(ROUTED, config)):
        check_routed(back_end, mask)
    assert programs_of(launched, "routed_weight_grad", config)
    for name in ROUTED[:2]:
        is_persistent = programs_of(launched, name, config) == gpu.multiprocessors(mask.device)
        assert is_persistent == config.get("TMA", False)


def test_the_table_itself_gives_the_large_tma_tile(back_end, launched):
    tokens = 33_000 if back_end.device == "cuda" else 520
    check_routed(back_end, torch.arange(tokens, device=back_end.device)[None] >= 130, 256, (128, 64, 64))
    for name in ROUTED:
        assert programs_of(launched, name, {"BLOCK_M": 128, "BLOCK_N": 256, "TMA": True})


def test_a_weight_gradient_over_more_blocks_than_one_set_holds(back_end, launched):
    config = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 16, "TMA": True}
    mask = torch.arange(2500, device=back_end.device)[None] % 1100 >= 37
    inputs = [back_end.randn(*shape, dtype=BF16) for shape in ((1, 2500, 64), (64, 64), (64, 64))]
    with tuning.trying({"routed_weight_grad": config}):
        check_op(
            back_end,
            lambda x, *weights: mmkernels.routed_linear(x, mmkernels.route(mask), *weights),
            lambda x, *weights: oracles.routed_linear(x, mask, *weights),
            inputs,
            ["routed_weight_grad"],
        )
    assert programs_of(launched, "routed_weight_grad", config) == 1  # and none for a bias


@pytest.mark.parametrize("config", distinct(("dense_forward",), "half"))
def test_dense(back_end, launched, config):
    widths, x = (328, 128, 72), back_end.randn(1, token_count(back_end), 136, dtype=BF16)
    weights = [back_end.randn(width, 136, dtype=BF16, scale=0.1) for width in widths]
    biases = [back_end.randn(328, dtype=BF16), None, back_end.randn(72, dtype=BF16)]

    def oracle(x, weights, biases):
        return [torch.nn.functional.linear(x, *layer) for layer in zip(weights, biases, strict=True)]

    with tuning.trying({"dense_forward": config}):
        check_op(back_end, dense_qkv, oracle, (x, weights, biases), ["dense_qkv"])
    if config.get("TMA"):
        constants = {name: value for name, value in config.items() if name != "TMA"}
        assert programs_of(launched, "dense_forward", constants) <= gpu.multiprocessors(x.device)
    else:
        assert programs_of(launched, "routed_forward", config)

import pytest
import torch
from torch.utils._pytree import tree_map_only

import mmkernels
from mmkernels.ops.decoder_step import cpu
from mmkernels.ops.decoder_step.layer import Settings, Weights, shapes
from mmkernels.runtime.accuracy import excess_errors
from tests.support import oracles

SETTINGS = Settings(1e-5, 1e-5, 1e-5, 1e-5, 0.25, 3)


@pytest.fixture(autouse=True)
def only_cpu_kernels(back_end):
    if not back_end.name.startswith("cpu/"):
        pytest.skip("only a CPU has this kernel")


def make_layer(sizes, dtype, has_biases=False, has_head_norms=False):
    def make(name, shape):
        if (name.endswith("_bias") and not has_biases) or (name in ("q_norm", "k_norm") and not has_head_norms):
            return None
        return (torch.randn(shape) * (shape[1] ** -0.5 if len(shape) == 2 else 1)).to(dtype)

    return Weights(*map(make, Weights._fields, shapes(*sizes)))


def make_call(dtype, batch=2, past=40, sizes=(64, 96, 4, 2, 16), layers=2, angle_rows=1, **options):
    cos, sin = [part.to(dtype) for part in oracles.angles(torch.randint(999, (angle_rows, 1)), sizes[4])]
    caches = torch.randn(layers, 2, batch, sizes[3], past, sizes[4]).to(dtype)
    weights = [make_layer(sizes, dtype, **options) for _ in range(layers)]
    return torch.randn(batch, 1, sizes[0]).to(dtype), cos, sin, weights, caches


def by_kernel(x, cos, sin, weights, caches, mask, settings):
    """The output and the caches. The room after them holds NaN, and must stay so."""
    roomy = torch.nn.functional.pad(caches, (0, 0, 0, 3), value=torch.nan)
    longer = roomy[..., :-2, :]
    flat = [weight for layer in weights for weight in layer]
    out = cpu.run_layers(x, (cos, sin), mask, flat, [part for layer in longer for part in layer], settings)
    assert roomy[..., -2:, :].isnan().all()
    assert torch.equal(longer[..., :-1, :], caches)
    return out, longer[..., -1, :]


def by_oracle(x, cos, sin, weights, caches, mask, settings):
    added = []
    for layer, (keys, values) in zip(weights, caches, strict=True):
        x, keys, values = oracles.decoder_layer(x, cos, sin, mask, layer, keys, values, settings)
        added.append(torch.stack((keys, values))[..., -1, :])
    return x, torch.stack(added)


def check(back_end, call, mask=None, settings=SETTINGS):
    with mmkernels.trace() as ran:
        actual = by_kernel(*call, mask, settings)
    assert ran == {("decoder_step", back_end.name): 1}
    baseline = by_oracle(*call, mask, settings)
    exact = by_oracle(*tree_map_only(torch.Tensor, torch.Tensor.double, call), mask, settings)
    for name, *results in zip(("the output", "the cache"), actual, baseline, exact, strict=True):
        problems = list(excess_errors(name, *results, 2))
        assert not problems, problems
    return actual


def test_random_layers(back_end, draw):
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
    batch, past, kv_heads = draw.randint(1, cpu.MAX_BATCH), draw.choice([0, 5, 127, 128, 300]), draw.randint(1, 3)
    heads, head_dim = kv_heads * draw.randint(1, 7), draw.choice([6, 16, 40, 64, 72, 128])
    call = make_call(
        dtype,
        batch,
        past,
        (draw.randint(40, 300), draw.randint(40, 600), heads, kv_heads, head_dim),
        layers=draw.randint(1, 3),
        angle_rows=draw.choice([1, batch]),
        has_biases=draw.random() < 0.5,
        has_head_norms=draw.random() < 0.5,
    )
    mask = draw.choice([None, torch.rand(draw.choice([1, batch]), 1, 1, past + 1) < 0.7])
    check(back_end, call, mask, Settings(*(draw.random() for _ in range(4)), head_dim**-0.5, draw.randrange(4)))


def test_a_long_cache_with_whole_spans_hidden(back_end, dtype):
    mask = torch.arange(2501) >= torch.tensor([0, 1900, 2501])[:, None, None, None]  # the last sequence sees nothing
    check(back_end, make_call(dtype, batch=3, past=2500, layers=1), mask)


def test_wide_heads(back_end):
    check(back_end, make_call(torch.float32, sizes=(64, 96, 2, 1, 320), layers=1))


def test_the_thread_count_changes_no_bit(back_end):
    call, threads, results = make_call(torch.float32, past=300, sizes=(256, 700, 8, 2, 32)), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(check(back_end, call))
    finally:
        torch.set_num_threads(threads)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_a_nan_reaches_only_its_own_sequence(back_end):
    *call, caches = make_call(torch.float32)
    caches[0, 0, 1, 0, 7, 3] = torch.nan
    roomy = torch.nn.functional.pad(caches, (0, 0, 0, 1))
    x, cos, sin, weights = call
    flat = [weight for layer in weights for weight in layer]
    out = cpu.run_layers(x, (cos, sin), None, flat, list(roomy.flatten(0, 1)), SETTINGS)
    assert out[0].isfinite().all()
    assert out[1].isnan().all()

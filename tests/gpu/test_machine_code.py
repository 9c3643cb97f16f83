"""The GPU kernels, compiled through their real launch code at real model shapes, on meta tensors.

Reading a meta tensor raises, so each case also shows that nothing is read back to the host.
"""

import re
from functools import partial

import pytest
import torch
from triton.runtime import _allocation

import mmkernels
from mmkernels.ops import races
from mmkernels.ops.dense.op import dense_qkv
from mmkernels.runtime import tuning
from tests.support import compiler
from tests.support.calls import differentiate


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=dtype.is_floating_point)


def attention(length, head_dim, dtype=torch.bfloat16, batch=1, heads=16, **options):
    def call(*qkv):
        return mmkernels.prefix_attention(*[x.transpose(1, 2) for x in qkv], **options)

    return call, [meta(batch, length, heads, head_dim, dtype=dtype) for _ in range(3)]


def qkv(tokens, width, heads, kv_heads, head_dim, dtype=torch.bfloat16):
    def call(x, *p):
        plan, rope = (
            mmkernels.route(meta(1, tokens, dtype=torch.bool)),
            [meta(1, tokens, head_dim, dtype=dtype).detach()] * 2,
        )
        return mmkernels.routed_qkv(
            x, plan, p[:3], p[3:6], head_dim=head_dim, text_biases=p[6:9], visual_biases=p[9:], rope=rope
        )

    rows = [count * head_dim for count in (heads, kv_heads, kv_heads)] * 2
    return call, [
        meta(1, tokens, width, dtype=dtype),
        *[meta(n, width, dtype=dtype) for n in rows],
        *[meta(n, dtype=dtype) for n in rows],
    ]


def inject(views):
    def call(patches, prefix, position, weight):
        return mmkernels.inject_prefix(
            patches, prefix, position, view_index=meta(views, dtype=torch.int64), norm_weight=weight
        )

    return call, [meta(views, 576, 1024), meta(2, 1024), meta(577, 1024), meta(1024)]


MATRIX = {
    "CLIP-L/14-336": partial(attention, 577, 64),
    "CLIP-L/14-224": partial(attention, 257, 64),
    "SigLIP-400M": partial(attention, 729, 72),
    "EVA-CLIP-g": partial(attention, 257, 88),
    "EVA-CLIP-E": partial(attention, 257, 112),
    "InternViT-6B": partial(attention, 1025, 128),
    "SmolVLM, masked": partial(attention, 1024, 64, key_mask=meta(1, 1024, dtype=torch.bool)),
    "Qwen-VL, packed": partial(attention, 4000, 80, cu_seqlens=meta(9, dtype=torch.int32)),
    "Llama-8B": partial(qkv, 8192, 4096, 32, 8, 128),
    "Qwen2-7B, short": partial(qkv, 300, 3584, 28, 4, 128),
    "SmolLM2": partial(qkv, 1100, 576, 9, 3, 64),
    "ViT-L projections": lambda: (
        lambda x, *p: dense_qkv(x, p[:3], p[3:]),
        [meta(13, 577, 1024), *[meta(1024, 1024)] * 3, *[meta(1024)] * 3],
    ),
}
MEMORY_BOUND = {
    "merge": lambda: (partial(mmkernels.window_merge, grid=(24, 24), window=2, prefix=1), [meta(13, 577, 1024)]),
    "merge, packed": lambda: (
        partial(mmkernels.window_merge_packed, grids=[(6, 4), (2, 8)], window=2),
        [meta(40, 1280)],
    ),
    "inject": partial(inject, 13),
    "add_layer_norm": lambda: (
        mmkernels.add_layer_norm,
        [meta(13, 577, 1024), meta(13, 577, 1024), meta(1024), meta(1024)],
    ),
    "bias_activation": lambda: (
        partial(mmkernels.bias_activation, kind="gelu_tanh"),
        [meta(13, 729, 4304), meta(4304)],
    ),
    "rms_norm": lambda: (mmkernels.rms_norm, [meta(1, 2000, 3584), meta(3584)]),
    "gated_activation": lambda: (
        partial(mmkernels.gated_activation, kind="silu"),
        [meta(1, 2000, 18944) for _ in range(2)],
    ),
    "apply_rope": lambda: (
        lambda x: mmkernels.apply_rope(x, *[meta(1, 900, 128).detach()] * 2),
        [meta(1, 32, 900, 128)],
    ),
}
MATRIX_KERNELS = ("attention_", "routed_")
TENSOR_CORES = {80: "HMMA", 86: "HMMA", 90: "HGMMA", 100: "UTCHMMA|HMMA"}


@pytest.fixture
def launches(monkeypatch, tmp_path):
    monkeypatch.setenv("MMKERNELS_TABLES", str(tmp_path))
    tuning.reload()

    def run(architecture, *cases):
        with compiler.install(monkeypatch, architecture) as recorder:
            for case in cases:
                differentiate(*case)
        assert recorder.launches
        return recorder.launches

    yield run
    tuning.reload()


def check_matrix_kernels(found, architecture):
    kernels = {launch.name: launch for launch in found if launch.name.startswith(MATRIX_KERNELS)}
    assert kernels
    for name, launch in kernels.items():
        assert re.search(TENSOR_CORES[architecture], launch.sass), name
        assert re.search("LDGSTS|UTMALDG", launch.sass), name
        assert launch.kernel.metadata.shared <= compiler.SHARED_MEMORY[architecture], name
        if architecture == 90:
            assert launch.resources["STACK"] == 0, name
            assert "serialized" not in launch.ptxas_log(), name


@pytest.mark.parametrize("name", MATRIX)
def test_matrix_kernels_on_hopper(launches, name):
    check_matrix_kernels(launches(90, MATRIX[name]()), 90)


@pytest.mark.parametrize("architecture", [80, 86, 100])
@pytest.mark.parametrize("name", ["CLIP-L/14-336", "InternViT-6B", "Llama-8B"])
def test_matrix_kernels_on_other_chips(launches, name, architecture):
    check_matrix_kernels(launches(architecture, MATRIX[name]()), architecture)


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("name", MEMORY_BOUND)
def test_memory_bound_kernels_move_16_bytes(launches, name, architecture):
    for launch in launches(architecture, MEMORY_BOUND[name]()):
        assert re.search(r"LDG\.E\S*\.(128|256)", launch.sass), launch.name
        assert re.search(r"STG\.E\S*\.(128|256)", launch.sass), launch.name
        assert launch.resources["STACK"] == 0, launch.name


@pytest.mark.parametrize("tf32", [False, True])
def test_fp32_follows_the_tf32_setting(launches, tf32, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    found = launches(90, attention(577, 64, torch.float32), qkv(2000, 1024, 8, 2, 128, torch.float32))
    for launch in (launch for launch in found if launch.name.startswith(MATRIX_KERNELS)):
        assert bool(re.search(r"MMA\S*TF32", launch.sass)) == tf32, launch.name


def test_a_peeled_prefix_costs_one_small_program(launches):
    assert [launches(90, attention(length, 64))[0].programs for length in (576, 577)] == [16 * 9, 16 * 10]


def test_large_batches_fit_the_grid(launches):
    assert launches(90, attention(17, 64, batch=65536))[0].programs == 16 * 65536


def test_pointer_offsets_that_can_grow_are_64_bit(launches):
    """A 32-bit offset may be added to a pointer only if it does not scale with the program's position."""
    cases = [MATRIX["CLIP-L/14-336"](), qkv(175_000, 4096, 96, 8, 128), inject(4000), MEMORY_BOUND["add_layer_norm"]()]
    for launch in launches(90, *cases, MEMORY_BOUND["bias_activation"]()):
        assert not compiler.narrow_offsets(launch.kernel.asm["ttir"]), launch.name


def test_the_number_of_compiles_levels_off(launches):
    def kernels(lengths):
        cases = [case for length in lengths for case in (qkv(length, 64, 2, 1, 32), attention(length, 16, heads=2))]
        return {launch.kernel.hash for launch in launches(90, *cases)}

    assert kernels(range(700, 900)) <= kernels([*range(574, 580), *range(639, 644)])


def test_inference_at_head_size_128_goes_to_cudnn(monkeypatch):
    with compiler.install(monkeypatch, 90), mmkernels.trace() as ran, torch.no_grad():
        for head_dim in (128, 64):
            mmkernels.prefix_attention(*[meta(1, 2, 577, head_dim)] * 3)
    assert list(ran) == [("prefix_attention", "cudnn"), ("prefix_attention", "gpu")]


@pytest.mark.parametrize(
    ("head_dim", "trains", "library"), [(128, False, True), (128, True, False), (64, False, False)]
)
def test_compiled_code_takes_the_same_route(monkeypatch, head_dim, trains, library):
    graphs = []
    compiler.install(monkeypatch, 90)
    torch.compiler.reset()
    compiled = torch.compile(
        mmkernels.prefix_attention,
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph.code) or graph,
    )
    with torch.set_grad_enabled(trains):
        for length in (577, 1025):
            compiled(*[meta(3, 2, length, head_dim) for _ in range(3)])
    assert [("scaled_dot_product" in code, "ops.mmkernels" in code) for code in graphs] == [(library, not library)]


def test_long_routed_products_use_tma_on_a_persistent_grid(launches):
    found = {launch.name: launch for launch in launches(90, MATRIX["Llama-8B"]())}
    for name in ("routed_forward", "routed_input_grad"):
        assert "UTMALDG" in found[name].sass
        assert found[name].programs == 132
    with pytest.raises(RuntimeError, match="allocator"):  # ours did not outlive the launch
        _allocation._allocator.get()(1, 1, 0)


def test_a_table_from_before_tma_still_loads(launches):
    entry = (
        '"routed_forward/half/many": {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_warps": 8, "num_stages": 5}'
    )
    tuning.paths(90)[0].write_text(f'{{"format": 1, "measured_on": "NVIDIA H100", "entries": {{{entry}}}}}')
    found = {launch.name: launch for launch in launches(90, MATRIX["SmolLM2"]())}
    assert found["routed_forward"].kernel.metadata.num_stages == 5
    assert "UTMALDG" not in found["routed_forward"].sass


def test_tuning_races_the_real_kernel_and_its_winner_is_used(launches, monkeypatch):
    device = torch.device("meta")
    monkeypatch.setattr(races, "agrees", lambda *_: True)  # meta tensors have no values
    with compiler.install(monkeypatch, 90) as recorder:
        for race in races.races(device):
            assert tuning.stored(90, race.key).keys() == race.candidates[0].keys()
        race = next(races.races(device))
        too_large = race.candidates[0] | {"BLOCK_SWEPT": 256, "num_stages": 8}
        race = race._replace(candidates=[race.candidates[0], too_large])
        results = races.run_race(race, device, lambda run: (run(), recorder.launches[-1].kernel.metadata.num_stages)[1])
    assert [stages for stages, _ in results] == [2, 3]
    tuning.store(tuning.paths(90)[0], {race.key: results[0][1]}, "a stand-in")
    assert launches(90, attention(577, 64))[0].kernel.metadata.num_stages == 2


@pytest.mark.parametrize("text", ['{"format": 2, "entries": {}}', "{"])
def test_an_unusable_table_is_named(launches, text):
    tuning.paths(90)[0].write_text(text)
    with pytest.raises(ValueError, match=r"sm_90\.json can't be used"):
        launches(90, attention(577, 64))


def test_narrow_offsets_are_noticed():
    ir = """%0 = tt.get_program_id x : i32
    %1 = arith.muli %0, %stride : i32
    %2 = tt.addptr %x, %1 : !tt.ptr<f32>, i32"""
    assert compiler.narrow_offsets(ir)

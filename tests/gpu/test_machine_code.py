"""The GPU kernels, compiled through their real launch code at real model shapes, on meta tensors.

Reading a meta tensor raises, so each case also shows that nothing is read back to the host.
"""

import contextlib
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from triton.runtime import _allocation
from triton.runtime.errors import OutOfResources

import mmkernels
from mmkernels.ops.dense.op import dense_qkv
from mmkernels.ops.races import candidates
from mmkernels.runtime import tuning
from tests.support import compiler, sass
from tests.support.calls import differentiate


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=dtype.is_floating_point)


def attention(length, head_dim, dtype=torch.bfloat16, batch=1, heads=16, **options):
    def call(*qkv):
        return mmkernels.prefix_attention(*[x.transpose(1, 2) for x in qkv], **options)

    return call, [meta(batch, length, heads, head_dim, dtype=dtype) for _ in range(3)]


def qkv(tokens, width, heads, kv_heads, head_dim, dtype=torch.bfloat16, bias=True):
    def call(x, *p):
        plan, rope = (
            mmkernels.route(meta(1, tokens, dtype=torch.bool)),
            [meta(1, tokens, head_dim, dtype=dtype).detach()] * 2,
        )
        return mmkernels.routed_qkv(
            x,
            plan,
            p[:3],
            p[3:6],
            head_dim=head_dim,
            text_biases=p[6:9] or None,
            visual_biases=p[9:] or None,
            rope=rope,
        )

    rows = [count * head_dim for count in (heads, kv_heads, kv_heads)] * 2
    return call, [
        meta(1, tokens, width, dtype=dtype),
        *[meta(n, width, dtype=dtype) for n in rows],
        *[meta(n, dtype=dtype) for n in rows if bias],
    ]


def projections(views):
    layers = [*[meta(1024, 1024)] * 3, *[meta(1024)] * 3]
    return lambda x, *p: dense_qkv(x, p[:3], p[3:]), [meta(views, 577, 1024), *layers]


def packed(length, sequences):
    return attention(length, 80, cu_seqlens=meta(sequences + 1, dtype=torch.int32))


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
    "Qwen-VL, packed": partial(packed, 4000, 8),
    "Qwen-VL, windows": partial(packed, 4096, 64),
    "Llama-8B": partial(qkv, 8192, 4096, 32, 8, 128),
    "Qwen2-7B, short": partial(qkv, 300, 3584, 28, 4, 128),
    "SmolLM2": partial(qkv, 1100, 576, 9, 3, 64),
    "ViT-L projections": partial(projections, 13),
    "ViT-L projections, one view": partial(projections, 1),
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
MATRIX_KERNELS = ("attention_", "routed_", "dense_")
ROUTED_KERNELS = ("forward", "input_grad", "weight_grad")
TENSOR_CORES = {80: "HMMA", 86: "HMMA", 90: "HGMMA", 100: "UTCHMMA|HMMA"}


@pytest.fixture
def launches(monkeypatch, tmp_path):
    monkeypatch.setenv("MMKERNELS_TABLES", str(tmp_path))
    tuning.reload()

    def run(architecture, *cases, backward=True):
        with compiler.install(monkeypatch, architecture) as recorder:
            for case in cases:
                differentiate(*case) if backward else case[0](*case[1])
        assert recorder.launches
        return recorder.launches

    yield run
    tuning.reload()


def check_matrix_kernels(found, architecture):
    kernels = {launch.name: launch for launch in found if launch.name.startswith(MATRIX_KERNELS)}
    assert kernels
    for name, launch in kernels.items():
        assert re.search(TENSOR_CORES[architecture], launch.sass), name
        assert re.search("LDGSTS|UTMALDG", launch.sass) or launch.kernel.metadata.num_stages == 1, name
        assert launch.kernel.metadata.shared <= compiler.SHARED_MEMORY[architecture], name
        if architecture == 90:
            assert launch.resources["STACK"] == 0, name
            assert "serialized" not in launch.ptxas_log(), name
            assert not sass.miscompiles(launch.sass), name


def warps_per_multiprocessor(launch):
    """On sm_90, which gives a thread its registers in eights, and keeps 1 KiB of shared memory for each block."""
    metadata = launch.kernel.metadata
    by_registers = 2**16 // (-(-launch.resources["REG"] // 8) * 8 * 32 * metadata.num_warps)
    return min(by_registers, 228 * 1024 // (metadata.shared + 1024)) * metadata.num_warps


def holds(body, opcode):
    return any(each.opcode.startswith(opcode) for each in body)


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
        if launch.name != "sum_groups":  # which writes one value for each channel
            assert re.search(r"STG\.E\S*\.(128|256)", launch.sass), launch.name
        assert launch.resources["STACK"] == 0, launch.name


@pytest.mark.parametrize("tf32", [False, True])
def test_fp32_follows_the_tf32_setting(launches, tf32, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    found = launches(90, attention(577, 64, torch.float32), qkv(2000, 1024, 8, 2, 128, torch.float32))
    for launch in (launch for launch in found if launch.name.startswith(MATRIX_KERNELS)):
        assert bool(re.search(r"MMA\S*TF32", launch.sass)) == tf32, launch.name


@pytest.mark.parametrize("tokens", [40, 600])
def test_a_depth_of_one_step_compiles(launches, tokens):
    """Its loop is folded away, which leaves the loop over tiles to the pipeliner."""
    layers = [*[meta(64, 64)] * 3, *[meta(64)] * 3]
    dense = lambda x, *p: dense_qkv(x, p[:3], p[3:]), [meta(1, tokens, 64), *layers]
    found = [launch for launch in launches(90, qkv(tokens, 64, 1, 1, 64), dense) if "HGMMA" in launch.sass]
    assert len(found) == 5
    assert not any(sass.miscompiles(launch.sass) for launch in found)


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

    assert kernels(range(700, 900)) <= kernels([*range(574, 580), *range(638, 644)])


@pytest.mark.parametrize(
    ("case", "warps"),
    [
        (partial(attention, 729, 72), 16),
        (partial(attention, 4096, 72), 16),
        (partial(packed, 4000, 8), 16),
        (partial(attention, 257, 80), 12),
        (partial(packed, 4096, 64), 12),
    ],
    ids=["SigLIP", "Gemma 3", "Qwen-VL", "ViT-H", "Qwen-VL's windows"],
)
def test_occupancy_at_head_sizes_72_and_80(launches, case, warps):
    forward = launches(90, case(), backward=False)[-1]
    assert warps_per_multiprocessor(forward) == warps
    assert forward.resources["STACK"] == 0


def test_each_window_is_one_program_and_one_launch_checks_the_bounds(launches):
    check, *matrix = launches(90, packed(4096, 64))
    assert (check.name, check.programs) == ("check_bounds", 1)
    assert "__assertfail" in check.kernel.asm["ptx"]
    assert [launch.programs for launch in matrix] == [16 * 64] * 3
    assert all("tensor<64x64xbf16" in launch.kernel.asm["ttir"] for launch in matrix)
    assert not any("tensor<128x" in launch.kernel.asm["ttir"] for launch in matrix)


def test_the_bounds_check_calls_no_torch_op(monkeypatch):
    call, qkv = packed(4096, 64)
    with compiler.install(monkeypatch, 90), torch.profiler.profile() as profile:
        call(*qkv)
    seen = {event.name for event in profile.events()}
    assert "mmkernels::prefix_attention" in seen
    assert not seen & {"aten::eq", "aten::ge", "aten::all", "aten::_assert_async"}


def filled_waves(launch, rows, width):
    """The share of the multiprocessors' turns that have a tile, going by the shape of the kernel's accumulator."""
    tile_rows, tile_cols = map(int, re.search(r"tt\.dot .*-> tensor<(\d+)x(\d+)", launch.kernel.asm["ttir"]).groups())
    tiles = -(-rows // tile_rows) * (width // tile_cols)
    return tiles / (-(-tiles // launch.programs) * 132)


@pytest.mark.parametrize(("tokens", "share"), [(1024, 0.81), (2048, 0.92), (3072, 0.97), (4096, 0.89)])
def test_routed_products_fill_their_waves(launches, tokens, share):
    """Qwen2-7B, with a row of tiles more where the experts meet. Tiles of 128 x 256 fill 61%, 77%, 85% and 90%."""
    forward = launches(90, qkv(tokens, 3584, 28, 4, 128), backward=False)[-1]
    assert filled_waves(forward, tokens + 128, 4608) > share


@pytest.mark.parametrize(("views", "share"), [(1, 0.9), (5, 0.83), (13, 0.89)])
def test_dense_products_fill_their_waves_and_overlap_the_epilogue(launches, views, share):
    """Tiles of 128 x 256 fill 45%, 70% and 89%."""
    (launch,) = launches(90, projections(views), backward=False)
    assert filled_waves(launch, 577 * views, 3072) > share
    (body,) = sass.loops(launch.sass)  # flattened: one pipeline runs through all of a program's tiles
    assert holds(body, "UTMALDG")
    assert holds(body, "UTMASTG")


def test_descriptors_are_made_once(launches):
    found = [launch for launch in launches(90, MATRIX["Llama-8B"](), projections(13)) if "UTMALDG" in launch.sass]
    assert {launch.name for launch in found} == {"dense_forward", *[f"routed_{name}" for name in ROUTED_KERNELS]}
    for launch in found:
        assert "UTMACCTL" in launch.sass, launch.name  # the fence that follows the making of a descriptor
        assert not any(holds(body, "UTMACCTL") for body in sass.loops(launch.sass)), launch.name


def test_the_weight_gradients_loop_is_about_as_tight_as_the_forward_loop(launches):
    found = {launch.name: sass.loops(launch.sass) for launch in launches(90, MATRIX["Llama-8B"]())}
    forward, (runs, gathers, *_) = found["routed_forward"][0], found["routed_weight_grad"]
    assert holds(runs, "UTMALDG")
    assert len(runs) < 1.25 * len(forward)
    assert len(gathers) < 2.1 * len(forward)


def test_no_bias_is_summed_where_there_is_none(launches):
    with_bias, without = (launches(90, qkv(300, 1024, 8, 2, 128, bias=bias))[-1] for bias in (True, False))
    assert (with_bias.programs, without.programs) == (12 * 9, 12 * 8)
    assert ("FADD" in with_bias.sass, "FADD" in without.sass) == (True, False)


@pytest.mark.parametrize(
    ("key", "case"),
    [
        ("attention_forward/half/d128/plain", partial(attention, 1025, 128)),
        ("dense_forward/half", partial(projections, 13)),
    ],
)
def test_specialised_candidates_split_their_warps(launches, key, case):
    specialized = [config for config in candidates.for_key(key, 90) if config.get("WARP_SPECIALIZE")]
    assert specialized
    for config in specialized:
        with tuning.trying({key.split("/")[0]: config}):
            (launch,) = launches(90, case(), backward=False)
        check_matrix_kernels([launch], 90)
        assert launch.kernel.metadata.num_warps == 12  # four load and eight multiply
        assert not holds(sass.loops(launch.sass)[0], "UTMALDG")


@pytest.mark.parametrize(("head_class", "head_dim"), [("d64", 64), ("d96", 72), ("d128", 128)])
def test_the_cuda_attention_keeps_its_products_in_flight(launches, head_class, head_dim):
    configs = [
        each for each in candidates.for_key(f"attention_forward/half/{head_class}/plain", 90) if "GROUPS" in each
    ]
    assert configs
    for config in configs:
        with tuning.trying({"attention_forward": config}):
            (launch,) = launches(90, attention(577, head_dim, batch=13), backward=False)
        assert (launch.name, launch.programs) == ("hopper_attention_forward", 132 * config["BLOCKS"])
        # A warpgroup would wait for ever for registers that its block never got.
        assert launch.resources["REG"] == 65536 // (128 * (config["GROUPS"] + 1) * config["BLOCKS"]) // 8 * 8, config
        assert launch.sass.count("HGMMA") > 2 * launch.sass.count("WARPGROUP.DEPBAR"), config
        assert not sass.miscompiles(launch.sass), config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "case"),
    [
        ("attention_forward/half/d96/plain", partial(attention, 729, 72)),
        ("attention_forward/half/windows", partial(packed, 4096, 64)),
        ("attention_grad_q/half", partial(attention, 576, 64)),
        ("attention_grad_kv/half", partial(attention, 576, 64)),
        ("dense_forward/half", partial(projections, 5)),
        # The input gradient repeats the forward kernel's loops three times, and takes that much longer to compile.
        *[(f"routed_{name}/half", partial(qkv, 2048, 1024, 8, 2, 128)) for name in ("forward", "weight_grad")],
    ],
)
def test_no_candidate_is_miscompiled(launches, key, case):
    kernel, scanned = key.split("/")[0], 0
    for config in candidates.for_key(key, 90):
        with tuning.trying({kernel: config}), contextlib.suppress(OutOfResources):
            found = launches(90, case(), backward="grad" in kernel)
            assert not any(sass.miscompiles(launch.sass) for launch in found if "GMMA" in launch.sass), config
            scanned += 1
    assert scanned >= len(candidates.for_key(key, 90)) - 1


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


def test_a_format_1_table_gives_the_tiles(launches):
    shutil.copy(Path(__file__).parents[1] / "ops" / "format_1_sm_90.json", tuning.paths(90)[0])
    found = launches(90, attention(576, 64), qkv(600, 128, 2, 1, 64))
    stages = {launch.name: launch.kernel.metadata.num_stages for launch in found if "GMMA" in launch.sass}
    assert sorted(stages.values()) == [2, 2, 2, 3, 3, 3]
    assert {launch.name for launch in found if "UTMALDG" in launch.sass} == {"routed_forward"}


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


SOUND_CODE = """
/*0000*/ UMOV UR4, URZ ;
/*0010*/ ULDC.64 UR6, c[0x0][0x210] ;
/*0020*/ UIADD3.X UR7, UR4, 0x40000040, URZ, UP0, !UPT ;
/*0030*/ HGMMA.64x64x16.F32.BF16 R24, R88, gdesc[UR4].tnspB, R24, gsb0 ;
/*0040*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
/*0050*/ F2FP.BF16.F32.PACK_AB R89, R5, R4 ;
/*0060*/ NOP ;
/*0070*/ @P0 BRA 0x20 ;
/*0080*/ EXIT ;
"""


@pytest.mark.parametrize(
    ("sound", "broken", "fault"),
    [
        ("ULDC.64 UR6", "ULDC.64 UR8", "no path has written"),
        ("NOP", "UMOV UR4, 0x400", "may not hold zero"),  # only on the way back through the loop
        ("gsb0, 0x0", "gsb0, 0x1", "in flight still reads"),
    ],
)
def test_the_scan_notices_each_kind_of_miscompile(sound, broken, fault):
    assert not sass.miscompiles(SOUND_CODE)
    (found,) = sass.miscompiles(SOUND_CODE.replace(sound, broken))
    assert fault in found


def test_the_scan_notices_faults_planted_in_a_real_kernel(launches):
    code = launches(90, attention(577, 64), backward=False)[0].sass
    assert "in flight" in " ".join(sass.miscompiles(re.sub(r"WARPGROUP\.DEPBAR[^;]*", "NOP", code)))
    descriptor = int(re.search(r"gdesc\[UR(\d+)", code)[1]) + 2
    unset = re.sub(rf"(U\w+\S*|R2UR\S*) UR{descriptor},[^;]*", "NOP", code)
    assert "no path has written" in " ".join(sass.miscompiles(unset))

"""The ops through their real launchers: what they launch, wait for and hold."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import triton
from torch.utils._pytree import tree_leaves

import mmkernels
from mmkernels.runtime import gpu, nvrtc, registry, tuning
from mmkernels.runtime.gpu_calls import GpuCalls
from tests import null_gpu
from tests.support.calls import CALLS, CPU_ONLY, differentiate, make_inputs

KERNELS = {
    "merge": ["merge_forward", "merge_backward"],
    "merge_packed": ["merge_forward", "merge_backward"],
    "routed_linear": ["route", "routed_forward", "routed_input_grad", "routed_weight_grad", "routed_weight_grad"],
    "rope": ["apply_rope", "apply_rope"],
    "inject": ["inject_forward", "inject_backward"],
    "attention": ["attention_forward", "attention_grad_q", "attention_grad_kv"],
    "add_norm": ["add_norm_forward", "add_norm_backward", "sum_groups"],
    "activation": ["activate", "activate"],
    "rms_norm": ["add_norm_forward", "add_norm_backward", "sum_groups"],
    "gated": ["activate", "activate"],
    "dense_qkv": ["routed_forward"],
}
names = pytest.mark.parametrize(
    "name", [name for name in CALLS if name not in (*CPU_ONLY, "dense_linear", "attention_masked")]
)
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _forget():
    for op in registry.OPS.values():
        op.forget()


def step(name, device="cuda", dtype=BF16):
    inputs = make_inputs(name, device, 33, dtype)
    return lambda: differentiate(CALLS[name][0], inputs)


def warm(function):
    """Call it until it has a shortcut."""
    for _ in range(10):
        function()
    return function


def watch(function):
    with null_gpu.count() as counts:
        function()
    return counts


def takes_launcher(function):
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        fill = GpuCalls._fill
        patch.setattr(GpuCalls, "_fill", lambda self, *args: calls.append(self.name) or fill(self, *args))
        function()
    return calls


def gelu(x):
    return lambda: mmkernels.bias_activation(x, None, "gelu")


def empty(*shape, dtype=BF16, device="cuda"):
    return torch.empty(shape, dtype=dtype, device=device)


@pytest.mark.parametrize("name", KERNELS)
def test_each_op_launches_its_kernels(name):
    assert watch(step(name)).names == KERNELS[name]


@names
def test_nothing_waits_for_the_gpu_or_stays_in_memory(name):
    # Autograd's own thread would let go of the last gradients a moment late.
    run = torch.autograd.set_multithreading_enabled(False)(step(name))
    run()  # cuBLAS takes its workspace
    gc.collect()
    before = torch.cuda.memory_allocated()
    assert watch(lambda: warm(run)).synchronisations == 0
    assert torch.cuda.memory_allocated() == before


@names
def test_a_shortcut_does_what_the_launcher_did(name):
    run = step(name)
    run()
    with mmkernels.trace() as first_ran, null_gpu.count() as first:
        expected = run()
    warm(run)
    with mmkernels.trace() as later_ran, null_gpu.count() as later:
        actual = run()
    assert [launch[:4] for launch in later.kernels] == [launch[:4] for launch in first.kernels]
    assert (later.launches, later_ran) == (first.launches, first_ran)
    for out, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (out.shape, out.stride(), out.dtype) == (wanted.shape, wanted.stride(), wanted.dtype)


@pytest.mark.parametrize(
    "name",
    [
        "add_norm",
        "activation",
        "gated",
        "rms_norm",
        "attention",
        "attention_packed",
        "routed_qkv",
        "dense_qkv",
        "merge",
    ],
)
def test_a_shortcut_passes_the_same_arguments_with_new_addresses(name, monkeypatch):
    """Each launch's arguments, with an address written as an offset in the input that holds it."""
    seen, inputs = [], []

    def describe(value):
        value = value.data_ptr() if torch.is_tensor(value) else value
        if not isinstance(value, int) or value < 2**40:
            return value
        offsets = [(index, value - x.data_ptr()) for index, x in enumerate(inputs) if torch.is_tensor(x)]
        return next((place for place in offsets if 0 <= place[1] < inputs[place[0]].nbytes), "fresh memory")

    def spy(start):
        return lambda *args: seen.append([describe(leaf) for leaf in tree_leaves(args)]) or start(*args)

    def arguments():
        seen.clear()
        inputs[:] = [x.contiguous() for x in make_inputs(name, "cuda", 33, BF16)]
        kept.append(list(inputs))  # so that each call has other addresses
        launchers = takes_launcher(lambda: differentiate(CALLS[name][0], inputs))
        return list(seen), bool(launchers)

    kept = []
    arguments()
    start = nvrtc._start
    monkeypatch.setattr(nvrtc, "_start", lambda *args: spy(partial(start, *args[:5]))(*args[5:]))
    for variant in (each for kernel in gpu._kernels.values() for each in kernel.variants.values() if each.compiled):
        monkeypatch.setattr(variant.compiled.run, "launch", spy(variant.compiled.run.launch))
    (first, was_slow), *_, (last, is_slow) = [arguments() for _ in range(11)]
    assert (was_slow, is_slow) == (True, False)
    assert last == first != []


def test_views_of_one_buffer_are_told_apart():
    packed, apart = empty(3, 2, 4, 33, 24), [empty(2, 4, 33, 24) for _ in range(3)]
    warm(lambda: mmkernels.prefix_attention(*packed))
    assert not takes_launcher(lambda: mmkernels.prefix_attention(*apart))
    assert watch(lambda: mmkernels.prefix_attention(*apart[::-1])).kernels[0].first_word == apart[2].data_ptr()
    same = warm(lambda: mmkernels.prefix_attention(*[empty(2, 5, 33, 24)] * 3))
    assert not takes_launcher(same)
    assert takes_launcher(lambda: mmkernels.prefix_attention(*empty(3, 2, 5, 33, 24)))


def test_other_layouts_and_scalars_miss_the_shortcut():
    x = empty(34, 24)
    assert not takes_launcher(warm(gelu(x[:33])))
    assert takes_launcher(gelu(x.flatten()[1 : 1 + 33 * 24].view(33, 24)))
    assert watch(gelu(empty(24, 33).T)).torch_launches == 1  # its copy
    assert takes_launcher(gelu(x[:33].half()))
    assert takes_launcher(lambda: mmkernels.bias_activation(x[:33], None, "silu"))
    assert takes_launcher(lambda: mmkernels.bias_activation(x[:33], x[0], "gelu"))
    with pytest.raises(ValueError, match="bias must have shape"):
        mmkernels.bias_activation(x[:33], x[0, 1:], "gelu")


def test_a_launcher_that_copies_goes_on_copying():
    assert watch(warm(gelu(empty(24, 33).T))).torch_launches == 1


def test_a_launcher_can_refuse_replay(monkeypatch):
    launch = gpu.launch
    monkeypatch.setattr(gpu, "launch", lambda *args, **options: gpu.depends_on_more() or launch(*args, **options))
    assert takes_launcher(warm(gelu(empty(33, 24))))


def test_settings_end_a_shortcut(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    run = gelu(empty(33, 24, dtype=torch.float32))
    changes = (
        lambda: torch.set_float32_matmul_precision("high"),
        tuning.reload,
        lambda: torch.use_deterministic_algorithms(True),
    )
    for change in changes:
        assert not takes_launcher(warm(warm(run)))
        change()
        assert takes_launcher(run)


def test_observers_still_see_a_repeated_call():
    x = empty(33, 24)
    run, heard = warm(gelu(x)), []
    triton.knobs.runtime.launch_enter_hook.add(hook := lambda metadata: heard.append(metadata.get()["name"]))
    warm(run)
    triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert heard == ["activate"] * 10
    with mmkernels.backend("reference"):
        assert not watch(run).kernels
    with torch.autograd.profiler.profile() as profile:
        run()
    assert "mmkernels::bias_activation" in {event.name for event in profile.function_events}
    assert "mmkernels.bias_activation" in torch.fx.experimental.proxy_tensor.make_fx(lambda x: gelu(x)())(x).code
    assert not watch(lambda: torch.func.jvp(lambda x: gelu(x)(), (x,), (x,))).kernels
    assert gelu(x.requires_grad_())().grad_fn is not None


def test_autocast_keeps_the_shortcut():
    q = empty(2, 3, 33, 24, dtype=torch.float32)
    for low in (BF16, torch.float16):
        run = torch.autocast("cuda", low)(lambda: mmkernels.prefix_attention(q, q, q))
        assert not takes_launcher(warm(run))
        assert run().dtype == low


@pytest.mark.parametrize("name", ["attention", "merge", "rms_norm"])
def test_kernels_follow_the_stream_in_any_thread(name):
    warm(step(name))

    def work(stream):
        with torch.cuda.stream(stream):
            warm(step(name))  # backward runs on autograd's own thread

    streams = [torch.cuda.Stream() for _ in range(3)]
    with null_gpu.count() as counts, ThreadPoolExecutor(3) as pool:
        list(pool.map(work, streams))
    wanted = [stream.cuda_stream for stream in streams] * 10 * len(KERNELS[name])
    assert sorted(launch.stream for launch in counts.kernels) == sorted(wanted)


@pytest.mark.parametrize("name", ["merge", "rms_norm"])
def test_kernels_follow_their_tensors_device(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs NULL_DEVICES=2")
    first, second = warm(step(name)), step(name, "cuda:1")
    assert {launch.device for launch in watch(lambda: warm(second)).kernels} == {1}
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert {launch.device for launch in watch(first).kernels} == {0}
        assert {launch.device for launch in watch(lambda: warm(warm(second))).kernels} == {1}


@names
def test_capture_before_and_after_the_shortcut(name):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        run = step(name)
        once = watch(run)
    with null_gpu.count() as counts, torch.cuda.graph(graph, stream=side):
        warm(run)
    assert counts.illegal_in_capture == 0
    assert counts.names == once.names * 10
    assert {launch.stream for launch in counts.kernels} == {side.cuda_stream}


def test_tma_kernels_get_their_scratch_memory():
    x, weights = empty(1, 8192, 512), [empty(2048, 512) for _ in range(2)]
    plan = mmkernels.route(empty(1, 8192, dtype=torch.bool))
    run = warm(lambda: mmkernels.routed_linear(x, plan, *weights))
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert not takes_launcher(run)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2  # the output and the descriptors
    with pytest.raises(RuntimeError, match="allocator"):  # ours did not outlive the launch
        triton.runtime._allocation._allocator.get()(1, 1, 0)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_inductor_runs_the_kernels(mode):
    def layer(x, weight):
        heads = mmkernels.rms_norm(x, weight)
        return mmkernels.prefix_attention(heads, heads, heads)

    torch.compiler.reset()
    compiled, inputs = torch.compile(layer, fullgraph=True, mode=mode), (empty(2, 3, 33, 24), empty(24))
    inputs[1].requires_grad_()

    def run():
        torch.compiler.cudagraph_mark_step_begin()
        differentiate(compiled, inputs)

    counts = watch(warm(run))
    assert counts.synchronisations == 0
    if mode is None:
        assert set(KERNELS["attention"] + KERNELS["rms_norm"]) <= set(counts.names)
    else:
        assert (counts.graph_launches, counts.kernels) == (2, [])


@pytest.mark.parametrize(
    ("function", "dtypes", "results"),
    [
        (mmkernels.add_layer_norm, (torch.float32, BF16, torch.float32, torch.float32), [torch.float32] * 2),
        (mmkernels.add_layer_norm, (BF16, BF16, torch.float32, torch.float32), [BF16, torch.float32]),
        (mmkernels.rms_norm, (BF16, torch.float32), [torch.float32]),
        (lambda x, bias: mmkernels.bias_activation(x, bias, "gelu"), (BF16, torch.float32), [BF16]),
    ],
)
def test_autocast_adds_no_cast_to_norms_and_biases(function, dtypes, results):
    half = len(dtypes) // 2
    inputs = [empty(33, 24, dtype=dtype) for dtype in dtypes[:half]] + [
        empty(24, dtype=dtype) for dtype in dtypes[half:]
    ]
    with torch.autocast("cuda", BF16), null_gpu.count() as counts:
        outputs = function(*inputs)
    assert counts.launches == 1
    assert [out.dtype for out in tree_leaves(outputs)] == results
    with pytest.raises(TypeError, match="must have dtype"):
        function(*inputs)


def test_a_direct_call_runs_our_kernel_where_a_vendor_has_one():
    q = empty(1, 2, 64, 128)
    with torch.no_grad():
        counts = watch(lambda: mmkernels.prefix_attention(q, q, q))
    assert (counts.names, counts.launches) == (["attention_forward"], 1)

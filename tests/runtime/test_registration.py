"""Every op as torch sees it: opcheck, Inductor, export, autocast, determinism and CUDA graphs."""

import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import mmkernels
from mmkernels.runtime import registry
from tests.support.calls import CALLS, differentiate, make_inputs, record_ops

names = pytest.mark.parametrize("name", CALLS)


def assert_equal(actual, expected):
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=0, atol=0)


def test_the_calls_reach_every_op():
    assert {op._opname for name in CALLS for op, _ in record_ops(name, "cpu")} == set(registry.OPS)


@names
@pytest.mark.parametrize("length", [256, 257, 577])
def test_opcheck(name, length, device):
    for op, args in record_ops(name, device, length):
        is_forward = registry.OPS[op._opname].reference is not None
        leaves = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(is_forward and x.requires_grad), args)  # noqa: B023
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        torch.library.opcheck(op, leaves, test_utils=checks + ["test_aot_dispatch_dynamic"] * (length == 257))


@names
def test_inductor_with_dynamic_shapes(name, device):
    torch.compiler.reset()
    compiled = torch.compile(CALLS[name][0], fullgraph=True, dynamic=True)
    for index, length in enumerate((577, 256, 257)):
        inputs = make_inputs(name, device, length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"), mmkernels.trace() as ran:
            actual = differentiate(compiled, inputs)
        assert ran
        assert "reference" not in {where for _, where in ran}
        torch.testing.assert_close(actual, differentiate(CALLS[name][0], inputs), rtol=1e-4, atol=1e-3)


@names
@pytest.mark.parametrize("strict", [False, True])
def test_export(name, strict, device):
    class Call(torch.nn.Module):
        def forward(self, *inputs):
            return CALLS[name][0](*inputs)

    file = io.BytesIO()
    torch.export.save(torch.export.export(Call(), make_inputs(name, device, 33), strict=strict), file)
    program, inputs = torch.export.load(file), make_inputs(name, device, 33)
    assert "torch.ops.mmkernels." in program.graph_module.code
    assert_equal(program.module()(*inputs), Call()(*inputs))


@names
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_dtypes_of_eager(name, low, device):
    inputs, results = make_inputs(name, device, 33), {}
    for back_end in ("fused", "reference"):
        with mmkernels.backend(back_end):
            results[back_end] = differentiate(torch.autocast(device, low)(CALLS[name][0]), inputs)
    outputs, grads = results["fused"]
    is_product = name.startswith(("routed", "attention", "dense"))
    assert {out.dtype for out in outputs} == {low if is_product else torch.float32}
    assert {grad.dtype for grad in grads} == {torch.float32}
    for actual, expected in zip(*map(tree_leaves, results.values()), strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).abs().max() <= 4 * torch.finfo(low).eps * expected.abs().max()


@names
def test_results_repeat_bit_for_bit(name, device, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    inputs = make_inputs(name, device, 257)
    first = differentiate(CALLS[name][0], inputs)
    for _ in range(3):
        assert_equal(differentiate(CALLS[name][0], inputs), first)


@names
def test_fp64_and_other_devices_take_the_reference(name):
    inputs = make_inputs(name, "cpu", 17, torch.float64)
    with mmkernels.trace() as ran:
        assert torch.autograd.gradcheck(CALLS[name][0], inputs, fast_mode=True)
        if "packed" not in name:  # whose reference reads the lengths
            CALLS[name][0](*make_inputs(name, "meta", 17))
    assert {where for op, where in ran if op != "route"} == {"reference"}  # a mask is bool in any precision


def test_forward_mode_and_vmap_take_the_reference():
    x, merge = torch.randn(2, 3, 16, 8), lambda x: mmkernels.window_merge(x, (4, 4), 2)
    torch.testing.assert_close(torch.func.jvp(merge, (x[0],), (x[1],))[1], merge(x[1]))
    torch.testing.assert_close(torch.vmap(merge)(x)[1], merge(x[1]))


def test_a_second_derivative_is_refused():
    q = torch.randn(1, 1, 9, 8, requires_grad=True)
    (grad,) = torch.autograd.grad(mmkernels.prefix_attention(q, q, q).square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="backend"):
        grad.sum().backward()


def test_attention_never_holds_s_by_s(device):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
            return result

    q = torch.randn(1, 1, 2000, 8, device=device, requires_grad=True)
    with Largest() as largest:
        out, scores = mmkernels.prefix_attention(q, q, q, key_mask=q[:, 0, :, 0] > 0, return_prefix_scores=True)
        (out.sum() + scores.square().sum()).backward()
    assert largest.elements == q.numel()


@pytest.mark.cuda
@names
def test_cuda_graph_follows_new_inputs_and_masks(name):
    static, side = make_inputs(name, "cuda", 257, torch.bfloat16), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        differentiate(CALLS[name][0], static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        captured = differentiate(CALLS[name][0], static)
    fresh = make_inputs(name, "cuda", 257, torch.bfloat16)
    for target, source in zip(static, fresh, strict=True):
        target.data.copy_(source)
    graph.replay()
    torch.testing.assert_close(captured, differentiate(CALLS[name][0], fresh))


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@names
def test_tensors_on_another_gpu(name):
    inputs = make_inputs(name, "cuda:1", 33)
    actual = differentiate(CALLS[name][0], inputs)
    assert torch.cuda.current_device() == 0
    expected = differentiate(CALLS[name][0], [x.detach().cuda(0).requires_grad_(x.requires_grad) for x in inputs])
    torch.testing.assert_close(actual, expected, check_device=False)

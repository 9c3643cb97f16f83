"""No call, through the functions or torch.ops, crashes or leaves its tensors. The sanitizer build runs this too."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.data import DataLoader

import mmkernels
from mmkernels.runtime import gemm
from tests.support.calls import CALLS, differentiate, make_inputs, record_ops


def damage(value, draw):
    """Another argument of the same type: wrong in size, dtype, strides or values."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, (int, float)):
        return draw.choice([0, -1, value + 1, 2 * value, 2**31 - 1, 2**40])
    if not torch.is_tensor(value):
        return value
    dim = draw.randrange(value.dim())
    options = [
        lambda: value.narrow(dim, 0, value.shape[dim] // 2).clone(),
        lambda: value.narrow(dim, 0, 0).clone(),
        lambda: torch.cat((value, value), dim),
        lambda: value.select(dim, 0).clone(),
        lambda: value[None],
        lambda: value.flatten()[:1].clone().expand(value.shape),
        lambda: value.flatten().clone().as_strided(value.shape, [1] * value.dim()),
        lambda: value.to(draw.choice([torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.bool])),
        lambda: torch.randint(-(2**31), 2**31, value.shape).to(value.dtype),
        lambda: torch.randint(0, 40, value.shape).to(value.dtype),
        lambda: None,
    ]
    return draw.choice(options)()


@pytest.mark.parametrize("name", CALLS)
def test_damaged_arguments_raise_or_run(back_end, name):
    if back_end.name == "reference" or back_end.device == "cuda":
        pytest.skip("on a GPU a bad index ends the process by design; the simulator checks those kernels' addresses")
    draw, outcomes = random.Random(name), set()
    for op, args in record_ops(name, "cpu"):
        for _ in range(15 if back_end.name == "gpu" else 150):
            leaves, structure = tree_flatten(args)
            leaves = [leaf.detach() if torch.is_tensor(leaf) else leaf for leaf in leaves]
            for index in draw.sample(range(len(leaves)), min(draw.choice([1, 1, 2]), len(leaves))):
                leaves[index] = damage(leaves[index], draw)
            outcome = "raised"
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                op(*tree_unflatten(leaves, structure))
                outcome = "ran"
            outcomes.add(outcome)
    assert outcomes == {"raised", "ran"}


@pytest.mark.parametrize(
    ("order", "count"), [([0, 1, 9], 1), ([0, -1, 2], 1), ([1, 1, 2], 1), ([0, 1, 2], 4), ([0, 1, 2], -1)]
)
@pytest.mark.parametrize("kernel", [False, True])
def test_a_forged_plan_is_refused(order, count, kernel, monkeypatch):
    monkeypatch.setattr(gemm, "takes_kernel", lambda *_: kernel)
    plan = mmkernels.RoutingPlan(torch.tensor([order], dtype=torch.int32), torch.tensor([count], dtype=torch.int32))
    with pytest.raises(ValueError, match="each token exactly once"):
        mmkernels.routed_linear(torch.randn(1, 3, 8), plan, torch.randn(4, 8), torch.randn(4, 8))


@pytest.mark.parametrize("size", [0, 64])
def test_a_tensor_whose_storage_was_shrunk_is_refused(size):
    x = torch.randn(2, 17, 8)[:, 1:]
    x.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="storage"):
        mmkernels.window_merge(x, (4, 4), 2)


def run_all(inputs):
    return tree_leaves([differentiate(CALLS[name][0], inputs[name]) for name in CALLS])


def test_threads():
    inputs = {name: make_inputs(name, "cpu", 257) for name in CALLS}
    expected = run_all(inputs)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(run_all, [inputs] * 8):
            torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-3)


def test_forked_data_loader_workers():
    q = torch.randn(2, 4, 300, 32)

    def work(_):
        return mmkernels.window_merge(mmkernels.prefix_attention(q, q, q)[0], (15, 20), 2)

    expected = work(None)  # starts the parent's thread pool
    results = list(DataLoader(range(4), collate_fn=work, num_workers=2, multiprocessing_context="fork", timeout=60))
    torch.testing.assert_close(results, [expected] * 4, rtol=0, atol=0)


def test_the_back_end_belongs_to_one_thread():
    x = torch.randn(1, 4, 8)
    with mmkernels.backend("reference"), mmkernels.trace() as ran, ThreadPoolExecutor(1) as pool:
        pool.submit(mmkernels.window_merge, x, (2, 2), 2).result()
        mmkernels.window_merge(x, (2, 2), 2)
    assert [where == "reference" for _, where in ran] == [False, True]

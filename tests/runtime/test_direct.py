"""Eager calls skip the dispatcher. Whatever needs it must still get it, also after the same shapes went direct."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import mmkernels
from mmkernels.runtime import direct, registry
from tests.support.calls import CALLS, differentiate, make_inputs


def merge(x):
    return mmkernels.window_merge(x, (4, 4), 2)


@pytest.fixture
def x(device):
    x = torch.randn(2, 16, 8, device=device)
    merge(x)
    return x


@pytest.mark.parametrize("name", CALLS)
def test_both_routes_give_the_same_bits(name, device, monkeypatch):
    inputs = make_inputs(name, device, 33)
    with monkeypatch.context() as patch:
        for op in registry.OPS.values():
            patch.setattr(op, "overload", None)
        actual = differentiate(CALLS[name][0], inputs)
    monkeypatch.setattr(direct, "is_unobserved", lambda: False)
    expected = differentiate(CALLS[name][0], inputs)
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=0, atol=0)


def test_lazily_negated_and_zero_tensors(x):
    assert torch.equal(merge(x._neg_view()), -merge(x))
    assert not torch.autograd.grad(merge(x.requires_grad_()).sgn().sum(), x)[0].any()  # its gradient has no memory


def test_batched_gradients(x):
    out, grads = merge(x.requires_grad_()), torch.randn(3, 2, 4, 8, device=x.device)
    (batched,) = torch.autograd.grad(out, x, grads, retain_graph=True, is_grads_batched=True)
    assert torch.equal(batched[1], torch.autograd.grad(out, x, grads[1])[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda x: make_fx(merge)(x), lambda x: torch.jit.trace(merge, x, check_trace=False)])
def test_tracers_see_the_op(x, trace):
    assert torch.equal(trace(x)(x + 1), merge(x + 1))


def test_profiles_list_the_op(x):
    with torch.autograd.profiler.profile() as profile:
        merge(x)
    assert "mmkernels::window_merge" in {event.name for event in profile.function_events}


def test_inference_mode_leaves_no_trace(device):
    x = torch.randn(3, 16, 5, device=device)
    with torch.inference_mode():
        assert merge(x).is_inference()
    assert not merge(x).is_inference()


def test_each_call_gets_new_memory_and_each_change_is_checked(x):
    first, second = merge(x), merge(x + 1)
    torch.testing.assert_close(second, first + 1)
    with pytest.raises(ValueError, match="tokens"):
        merge(x[:, 1:])
    with pytest.raises(TypeError, match="dtype"):
        merge(x.int())


def test_remembered_signatures_are_bounded():
    for channels in range(1, 600):
        merge(torch.ones(1, 16, channels))
    assert 0 < len(registry.OPS["window_merge"]._plans) <= 256

import pytest
import torch

from mmkernels.ops.low_rank import dropout
from mmkernels.ops.low_rank.op import low_rank_linear
from mmkernels.runtime import native
from tests.support.accuracy import LAYOUTS, check_op, relayout

OPS = ("low_rank_linear", "low_rank_linear_backward")


def check(back_end, dtype, rows, depth, width, rank, drops, arrange=lambda x: x):
    if back_end.name == "gpu":
        pytest.skip("this op has no GPU kernel")
    x, kept = back_end.randn(*rows, depth, dtype=dtype), arrange(torch.rand(*rows, depth).round())
    shapes = (width, depth), (width,), (rank, depth), (width, rank)
    inputs = [x, *[back_end.randn(*shape, dtype=dtype, scale=shape[-1] ** -0.5) for shape in shapes]]

    def ours(x, *parameters):
        return low_rank_linear(x, *parameters, kept.to(x.dtype) if drops else None, 1.7)

    def oracle(x, weight, bias, down, up):
        return x @ weight.T + bias + (x * kept.to(x.dtype) if drops else x) @ down.T @ up.T * 1.7

    check_op(back_end, ours, oracle, list(map(arrange, inputs)), OPS)


@pytest.mark.parametrize(
    ("rows", "depth", "width", "rank", "drops"),
    [((1, 1), 200, 70, 8, False), ((2, 35), 401, 195, 16, True), ((97,), 33, 250, 53, False), ((40,), 5, 30, 1, True)],
    ids=str,
)
def test_low_rank_linear(back_end, dtype, rows, depth, width, rank, drops):
    check(back_end, dtype, rows, depth, width, rank, drops)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_on_several_threads(back_end, layout, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(3)
    check(back_end, torch.bfloat16, (333,), 210, 230, 6, True, lambda x: relayout(x, layout))


@pytest.mark.parametrize("count", [1, 312, 5001])
def test_dropout_makes_torchs_draws(back_end, dtype, count, monkeypatch):
    """Also from an odd place in the stream, and up to the end of a block of it."""
    if not back_end.name.startswith("cpu/"):
        pytest.skip("only the CPU has this kernel")
    probe = torch.Generator().manual_seed(0)
    if not torch.equal(torch.empty(99).bernoulli_(0.5, generator=probe) > 0, torch.rand(99, dtype=torch.float64) < 0.5):
        pytest.skip("this build of torch draws in another way, so the kernel stands aside")

    def draws(function):
        torch.manual_seed(3)
        return [(function(torch.empty(count, dtype=dtype), chance), torch.rand(1)) for chance in (0.95, 0.5, 0.01)]

    expected = draws(torch.Tensor.bernoulli_)
    assert dropout.kernel_draws_as_torch()
    monkeypatch.setattr(torch.Tensor, "bernoulli_", None)
    torch.testing.assert_close(draws(dropout.draw_kept), expected, rtol=0, atol=0)


def test_dropout_does_not_repeat_what_another_thread_drew(monkeypatch):
    call, drawn = native.call, []
    dropout.kernel_draws_as_torch()
    monkeypatch.setattr(native, "call", lambda *args: (call(*args), drawn.append(torch.empty(99).bernoulli_(0.5))))
    kept = dropout.draw_kept(torch.empty(99), 0.5)
    torch.manual_seed(0)
    torch.testing.assert_close([*drawn, kept], [torch.empty(99).bernoulli_(0.5) for _ in range(len(drawn) + 1)])

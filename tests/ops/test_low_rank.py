import pytest
import torch

from mmkernels.ops.low_rank.op import low_rank_linear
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

"""What only a card shows of the ops: the values of their machine code at real shapes, and races."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import mmkernels
from mmkernels.runtime.accuracy import compare
from tests.runtime.test_first_use import start_afresh
from tests.support.calls import differentiate
from tests.support.real_calls import REAL_CALLS

pytestmark = pytest.mark.cuda


@pytest.mark.filterwarnings("error::mmkernels.runtime.gpu_calls.KernelRefused")
@pytest.mark.parametrize("name", REAL_CALLS)
def test_values_at_real_shapes_repeat_bit_for_bit(name, monkeypatch, tmp_path):
    function, inputs = REAL_CALLS[name]()
    problems = compare(function, mmkernels.backend("reference")(function), inputs)[1]
    with mmkernels.trace() as ran:
        first = tree_leaves(differentiate(function, inputs))
    assert {where for _, where in ran} == {"gpu"}

    # Enough rounds to reach the shortcut. Products on another stream shift the timing, which is what shows a race.
    side, load, differences = torch.cuda.Stream(), torch.zeros(4096, 4096, dtype=torch.bfloat16, device="cuda"), 0
    for round_number in range(30):
        with torch.cuda.stream(side):
            for _ in range(round_number % 3):
                load @ load
        differences += not all(map(torch.equal, tree_leaves(differentiate(function, inputs)), first))
    torch.cuda.synchronize()
    assert (problems, differences) == ([], 0)

    # Kernels that are right must pass their first-use check too.
    monkeypatch.setenv("MMKERNELS_VERIFY", "1")
    monkeypatch.setenv("MMKERNELS_TABLES", str(tmp_path))
    start_afresh()
    differentiate(function, inputs)
    assert list(tmp_path.rglob("*.json"))

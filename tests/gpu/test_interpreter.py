"""The op tests again, on the GPU kernels. The interpreter must be chosen before Triton is imported."""

import pytest

from tests.support.subsuite import run_tests


@pytest.mark.parametrize(
    "path",
    [f"tests/ops/test_{name}.py" for name in ("merge", "routed", "inject", "attention", "tower_ops", "dense", "tiles")]
    + ["tests/ops/test_hopper_attention.py", "tests/runtime/test_safety.py"],
)
def test_gpu_kernels_without_a_gpu(path):
    result = run_tests(path, "-k", "simulated", TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stdout[-6000:]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiles", "hopper_attention"])
def test_the_other_tiles_without_a_gpu(name):
    result = run_tests(f"tests/ops/test_{name}.py", "-k", "simulated", "-m", "slow", TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stdout[-6000:]

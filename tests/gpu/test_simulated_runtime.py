"""The first-use check and mixed dtypes, on the GPU kernels in the interpreter."""

import pytest

from tests.support.subsuite import run_tests


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_without_a_gpu(marks):
    paths = ["tests/runtime/test_first_use.py", "tests/runtime/test_mixed.py"]
    result = run_tests(*paths, "-k", "simulated", "-m", marks, TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stdout[-6000:]

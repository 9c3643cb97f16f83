"""Each test file in tests/null_gpu, in a process of its own on the null GPU."""

import pytest

from tests.null_gpu import build
from tests.support.subsuite import run_tests


@pytest.mark.parametrize("name", sorted(path.name for path in build.HERE.glob("test_*.py")))
def test_on_the_null_gpu(name):
    if reason := build.obstacle():
        pytest.skip(reason)
    _run(name, "not slow")


@pytest.mark.slow
def test_slow_cases_on_the_null_gpu():
    if reason := build.obstacle():
        pytest.skip(reason)
    _run("", "slow")


def _run(name, marks):
    result = run_tests(build.HERE / name, "-m", marks, NULL_DEVICES="2", **build.environment())
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]

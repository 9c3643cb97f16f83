"""The op tests again, on CPU kernels built with sanitizers, and on AVX-512 builds that this CPU may not run."""

import platform
import subprocess
from pathlib import Path

import pytest

from mmkernels.runtime import native
from tests.support.subsuite import build_kernels, run_tests

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
KERNEL_TESTS = ("tests/ops", "tests/runtime/test_safety.py", "-k", "cpu/")


@pytest.mark.skipif(platform.system() != "Linux", reason="preloads the sanitizer's runtime")
def test_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += [*AVX2, "-DMMK_AVX2"] if "avx2" in native.instruction_sets() else []
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1"}
    result = run_tests(
        *KERNEL_TESTS, "-s", MMKERNELS_TEST_BUILD=build_kernels(tmp_path, "sanitized", flags), **environment
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in native.instruction_sets(), reason="emulates AVX-512 on AVX2")
@pytest.mark.parametrize(
    "defines", [["-DMMK_AVX512"], ["-DMMK_AVX512", "-DMMK_AVX512_BF16"]], ids=["avx512", "avx512_bf16"]
)
def test_avx512_builds_under_emulation(defines, tmp_path):
    flags = ["-O1", *AVX2, *defines, f"-I{Path(__file__).with_name('emulated')}"]
    result = run_tests(*KERNEL_TESTS, MMKERNELS_TEST_BUILD=build_kernels(tmp_path, "emulated", flags))
    assert result.returncode == 0, result.stdout[-6000:]

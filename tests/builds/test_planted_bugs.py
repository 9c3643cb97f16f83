"""The suite must fail when a kernel is wrong. Each case plants one bug in a copy of the tree."""

import shutil

import pytest

from tests.support.subsuite import ROOT, build_kernels, run_tests

TRITON = "mmkernels/ops/{}/kernels.py"
HOPPER = "mmkernels/_native/cuda/attention.cu"
EDGE = ("run.width - left < window_width ? run.width - left : window_width", "window_width")
BUGS = {
    "Triton: dropped edge mask": ("attention", TRITON.format("attention"), "    elif PARTIAL:", "    elif False:"),
    "Triton: swapped experts": (
        "routed",
        TRITON.format("routed"),
        "+ visual.to(tl.int32)",
        "+ 1 - visual.to(tl.int32)",
    ),
    "Triton: skipped prefix key": ("attention", TRITON.format("attention"), "    if PEELED:\n", "    if False:\n"),
    "CUDA: dropped edge mask": ("merge", "mmkernels/_native/cuda/merge.cu", "if (i < left) ", ""),
    "CUDA: unzeroed prefix": ("merge", "mmkernels/_native/cuda/merge.cu", "if (token == 0)", "if (false)"),
    "CUDA: unmasked keys": ("hopper_attention", HOPPER, ">= real_keys", ">= real_keys + 16"),
    "CUDA: slot given back early": (
        "hopper_attention",
        HOPPER,
        "await_products<0>(out);\n    values.release();",
        "values.release();\n    __shfl_sync(~0u, 0, 0);\n    await_products<0>(out);",
    ),
    "C++: dropped edge mask": ("merge", "csrc/window_geometry.h", *EDGE),
    "C++: swapped experts": (
        "routed",
        "csrc/cpu/routed.cpp",
        "next[visual[i] != 0]++",
        "(next[visual[i] != 0]++ + 1) % tokens",
    ),
    "C++: spans not rescaled": ("decoder_step", "csrc/cpu/cached_attention.h", "std::exp2(span.top - top)", "1"),
    "C++: skipped prefix key": (
        "attention",
        "csrc/cpu/attention.h",
        "int64_t token = span.first;",
        "int64_t token = span.first + 1;",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_the_suite_catches(name, tmp_path):
    op, path, right, wrong = BUGS[name]
    for folder in ("mmkernels", "csrc", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    source = (tmp_path / path).read_text()
    assert source.count(right) == 1
    (tmp_path / path).write_text(source.replace(right, wrong))
    if name.startswith("C++"):
        environment = {"MMKERNELS_TEST_BUILD": build_kernels(tmp_path / "built", "planted", ["-O0"], tmp_path / "csrc")}
    else:
        environment = {"TRITON_INTERPRET": "1"}
    selection = "values_and_gradients or test_linear or random_layers"
    result = run_tests(f"tests/ops/test_{op}.py", "-k", selection, cwd=tmp_path, **environment)
    assert "assert not problems" in result.stdout or result.returncode < 0, result.stdout[-3000:]

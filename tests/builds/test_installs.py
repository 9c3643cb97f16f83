"""Installs into clean environments outside the checkout. Needs a package index."""

import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.support.subsuite import ROOT

pytestmark = pytest.mark.slow
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """An sdist of the last commit, and a wheel built from it under isolation."""
    folder = tmp_path_factory.mktemp("dist")
    run("git", "clone", "-q", ROOT, "source", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", folder, "source", cwd=folder)
    return folder


def try_out(folder):
    assert "routed_qkv" in run(folder / "venv/bin/mmkernels", "demo", "--offline", cwd=folder)
    assert "54 passed, 0 failed" in run(folder / "venv/bin/mmkernels", "check", cwd=folder)


def pip(folder, *arguments):
    run(folder / "venv/bin/pip", *arguments, cwd=folder)


def test_the_archives_are_whole(dist):
    wheel = zipfile.ZipFile(next(dist.glob("*.whl"))).namelist()
    for name in (
        "py.typed",
        "_native/cuda/merge.cu",
        "_native/cuda/hopper.h",
        "_native/window_geometry.h",
        "runtime/tables/sm_90.json",
        "training/recipes/both.toml",
    ):
        assert f"mmkernels/{name}" in wheel
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if name.endswith(".so")]


def test_wheel_then_sdist_then_git(dist, tmp_path):
    """One clean environment serves all three: only mmkernels itself differs between them."""
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    for source in (*dist.glob("*.whl"), *dist.glob("*.tar.gz"), f"git+file://{ROOT}"):
        pip(tmp_path, "install", "--no-compile", source)
        try_out(tmp_path)
        pip(tmp_path, "uninstall", "-y", "mmkernels")


def test_the_same_wheel_on_the_oldest_torch_and_without_triton(dist, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip(tmp_path, "install", "--no-compile", "-c", ROOT / "tests/oldest.txt", *dist.glob("*.whl"))
    try_out(tmp_path)
    pip(tmp_path, "uninstall", "-y", "triton", "cuda-python", "cuda-bindings")
    try_out(tmp_path)

"""Builds the null GPU for this Python's torch, and gives the environment in which a process runs on it."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
SITE = Path(find_spec("torch").origin).parents[1]
_HEADERS = [SITE / "nvidia/cu13/include", SITE / "triton/backends/nvidia/include"]
_TORCH_LIBRARIES = [
    SITE / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
]
_TRITON_NEEDS = {
    "cuInit",
    "cuCtxGetLimit",
    "cuCtxSetLimit",
    "cuFuncSetAttribute",
    "cuFuncSetCacheConfig",
    "cuModuleUnload",
    "cuOccupancyMaxActiveClusters",
    "cuPointerGetAttributes",
    "cuTensorMapEncodeTiled",
    "cuTensorMapEncodeIm2col",
}


def obstacle():
    """Why there can be no null GPU here, or None."""
    if sys.platform != "linux":
        return "the null GPU needs Linux"
    if not all(path.exists() for path in (*_TORCH_LIBRARIES, *_HEADERS)):
        return "the null GPU needs a build of torch for CUDA 13, and Triton"
    if missing := [tool for tool in ("cc", "nm") if not shutil.which(tool)]:
        return f"the null GPU needs {' and '.join(missing)}"
    return None


def _symbols(*arguments):
    listing = subprocess.run(["nm", "-D", *arguments], check=True, capture_output=True, text=True).stdout
    return set(re.findall(r" (_*cu(?:da|blas|(?!File)[A-Z])\w*)", listing))


def _compile(target, sources):
    flags = [
        "-O2",
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic",
        "-Wl,-soname,libcuda.so.1",
        *[f"-I{path}" for path in _HEADERS],
    ]
    subprocess.run(["cc", *flags, *sources, "-o", target, "-ldl", "-lpthread"], check=True)


def _build():
    """The folder of the library. It is kept, with Triton's and Inductor's caches."""
    sources = sorted(HERE.glob("*.c"))
    inputs = [path.read_bytes() for path in (*sources, HERE / "null.h", SITE / "torch/version.py")]
    name = hashlib.sha256(b"".join([bytes(SITE), *inputs])).hexdigest()[:12]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmkernels-null-gpu" / name
    if not (folder / "libcuda.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            library, link, rest = (Path(scratch, name) for name in ("libcuda.so.1", "libcuda.so", "rest.c"))
            _compile(library, sources)
            # Every other entry point that torch or Triton links just succeeds.
            wanted = _symbols("--undefined-only", *_TORCH_LIBRARIES) | _TRITON_NEEDS
            missing = sorted(wanted - _symbols("--defined-only", library))
            rest.write_text("".join(f"int {symbol}(void) {{ return 0; }}\n" for symbol in missing))
            _compile(library, [*sources, rest])
            link.symlink_to(library.name)
            for path in (library, link):
                path.replace(folder / path.name)
    return folder


def _path(*entries):
    return os.pathsep.join(str(entry) for entry in entries if entry)


def environment():
    """The variables to add. Nothing measured or checked here may reach the caches and tables of a real GPU."""
    folder = _build()
    return {
        "NULL_GPU": "1",
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": _path(folder, *sorted(SITE.glob("nvidia/*/lib")), os.environ.get("LD_LIBRARY_PATH")),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "MMKERNELS_TABLES": str(folder / "tables"),
        "MMKERNELS_VERIFY": os.environ.get("MMKERNELS_VERIFY", "0"),  # kernels that do nothing would fail it
        "TRANSFORMERS_DISABLE_TORCH_CHECK": "1",  # its checks read values that no kernel has written
        "CUDA_CACHE_DISABLE": "1",
        "PYTHONPATH": _path(HERE / "site", HERE.parents[1], os.environ.get("PYTHONPATH")),
    }

"""The fastest CPU matrix product for this machine: one of torch's, or the kernel in csrc/cpu/project.cpp."""

import torch
from torch import Tensor

from mmkernels.runtime import native

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# torch's default fp32 GEMM is MKL, which leaves AVX-512 unused on AMD.
PREFER_ONEDNN = _HAS_ONEDNN and _CAPABILITY == "AVX512"
NATIVE_DTYPES = {torch.float32}
if _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported():
    NATIVE_DTYPES.add(torch.bfloat16)
if _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_fp16_supported():
    NATIVE_DTYPES.add(torch.float16)
FEW_ROWS = 4  # up to here, reading the weight once is all that counts
SMALL_WORK = 2**19  # multiplications; below this, the cost of a call is all that counts
_BELOW_ONEDNN_CALL = 2**22  # the kernel is done with this many in about the time that a call to oneDNN takes


def takes_kernel(rows: int, weight_size: int) -> bool:
    """With AVX2 it is near the libraries on many rows and ahead on fewer. Other CPUs have not been measured, so there
    it gets only what is not bound by arithmetic."""
    build = native.instruction_set
    if build == "avx2" or torch.compiler.is_compiling():  # where a test of sizes would cost a recompile
        return build == "avx2"
    if build == "portable":
        return rows * weight_size < SMALL_WORK
    return rows <= FEW_ROWS or rows * weight_size < _BELOW_ONEDNN_CALL


def beats_default(dtype: torch.dtype) -> bool:
    """Whether `library_linear`, in `product_dtype`, does better than torch.nn.functional.linear on many rows."""
    return PREFER_ONEDNN if dtype == torch.float32 else dtype not in NATIVE_DTYPES


def describe(dtype: torch.dtype) -> str:
    if native.instruction_set == "avx2":
        return "mmkernels' kernel" + ", and torch's GEMM on many rows" * (dtype == torch.float32)
    if not beats_default(dtype):
        return "torch's default GEMM"
    library = "oneDNN" if PREFER_ONEDNN else "torch's default GEMM"
    return library if dtype == torch.float32 else f"{library} in fp32, since this CPU has no instructions for that type"


def product_dtype(dtype: torch.dtype, rows: int) -> torch.dtype:
    """Without hardware for a 16-bit type, converting to fp32 is several times faster than torch's fallback."""
    return dtype if dtype in NATIVE_DTYPES or rows <= FEW_ROWS else torch.float32


def _takes_onednn(x: Tensor) -> bool:
    return PREFER_ONEDNN and x.dtype == torch.float32 and min(x.shape) > FEW_ROWS and not torch.compiler.is_compiling()


def library_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weight.T + bias`` for a matrix `x`, in the dtype of `x` and without autograd."""
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype).contiguous()
    if _takes_onednn(x):
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def library_linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """Without a copy where the library allows it. `x` may be wider than the others."""
    if x.dtype != out.dtype or _takes_onednn(x):
        out.copy_(library_linear(x, weight, bias))
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)

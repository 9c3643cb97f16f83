"""The fastest CPU matrix product for this machine: the kernel in csrc/cpu/project.cpp, or torch's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmkernels.runtime import native

NATIVE_DTYPES = {torch.float32}
if torch.backends.mkldnn.is_available():
    NATIVE_DTYPES |= {torch.bfloat16} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else set()
    NATIVE_DTYPES |= {torch.float16} if torch.ops.mkldnn._is_mkldnn_fp16_supported() else set()
FEW_ROWS = 4  # up to here, reading the weight once is all that counts
SMALL_WORK = 2**19  # multiplications; below this, the cost of a call is all that counts
_IS_AMD = bool(torch.cpu.get_capabilities().get("sse4a"))  # no other maker has that extension
_BELOW_ONEDNN_CALL = 2**22  # the kernel is done with this many in about the time that a call to oneDNN takes
_MANY_ROWS = 600  # from here on, torch's fp32 GEMM is a few percent ahead of the AVX2 kernel


def kernels_lead() -> bool:
    """Whether this is a kind of CPU on which the kernels were measured level with the best library, or ahead. Intel's
    AVX-512 CPUs are left to MKL and AMX."""
    build = native.instruction_set
    return build == "avx2" or (_IS_AMD and build != "portable")


def takes_kernel(rows: int, weight_size: int) -> bool:
    """Elsewhere the kernel gets only what is not bound by arithmetic."""
    if kernels_lead() or torch.compiler.is_compiling():  # where a test of sizes would cost a recompile
        return kernels_lead()
    if native.instruction_set == "portable":
        return rows * weight_size < SMALL_WORK
    return rows <= FEW_ROWS or rows * weight_size < _BELOW_ONEDNN_CALL


def describe(dtype: torch.dtype) -> str:
    if kernels_lead():
        shares = native.instruction_set == "avx2" and dtype == torch.float32
        return "mmkernels' kernel" + ", and torch's GEMM on many rows" * shares
    return "torch's GEMM" + " in fp32, since this CPU has no instructions for that type" * (dtype not in NATIVE_DTYPES)


def product_dtype(dtype: torch.dtype, rows: int) -> torch.dtype:
    """Without hardware for a 16-bit type, converting to fp32 is several times faster than torch's fallback."""
    return dtype if dtype in NATIVE_DTYPES or rows <= FEW_ROWS else torch.float32


def library_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weight.T + bias`` in the dtype of `x`."""
    return torch.nn.functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    """Fills each contiguous output with one linear layer of `x`. All have one dtype."""
    count = x.numel() // x.shape[-1]
    is_behind = count > _MANY_ROWS and native.instruction_set == "avx2" and x.dtype is torch.float32
    if takes_kernel(count, weights[0].numel()) and not is_behind:
        return native.call("project", x, None, None, weights, biases, None, None, False, outputs)
    rows = x.reshape(count, -1).to(product_dtype(x.dtype, count))
    for weight, bias, output in zip(weights, biases, outputs, strict=True):
        if rows.dtype != output.dtype:
            output.view(count, -1).copy_(library_linear(rows, weight, bias))
        elif bias is None:
            torch.mm(rows, weight.T, out=output.view(count, -1))
        else:
            torch.addmm(bias, rows, weight.T, out=output.view(count, -1))

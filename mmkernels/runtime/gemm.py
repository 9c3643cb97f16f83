"""Whether a CPU matrix product runs on the kernel in csrc/cpu/project.cpp, or on torch's GEMM.

It stays with torch unless a measurement says otherwise: the tuner's, for this CPU and thread count, or the one that
mmkernels ships, which holds for Zen 3 to 5 on up to two threads.

A key is ``cpu_linear/dtype/threads/rows/weights``, and ``cpu_linear_grad/...`` where the weight is read transposed.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mmkernels.runtime import cpu, gpu, native, tuning
from mmkernels.runtime.listeners import listening

NATIVE_DTYPES = {torch.float32}
if torch.backends.mkldnn.is_available():
    NATIVE_DTYPES |= {torch.bfloat16} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else set()
    NATIVE_DTYPES |= {torch.float16} if torch.ops.mkldnn._is_mkldnn_fp16_supported() else set()
FEW_ROWS = 4  # up to here, reading the weight once is all that counts
ROW_CLASSES = (1, FEW_ROWS, 16, 64, 256, 1024)  # each ends a class, but the last has no end
MEASURED_THREADS = 2


class Product(NamedTuple):
    """``[rows, depth]`` times a ``[width, depth]`` weight."""

    rows: int
    depth: int
    width: int
    dtype: torch.dtype
    is_transposed: bool = False  # the weight's columns are dense, as in backward

    def class_key(self) -> str:
        """Stands for weights of every size."""
        return _class_key(self.rows, self.dtype, self.is_transposed)

    def key(self) -> str:
        return f"{self.class_key()}/weights{gpu.power_of_two(self.depth * self.width)}"


def _class_key(rows: int, dtype: torch.dtype, is_transposed: bool) -> str:
    row_class = next((most for most in ROW_CLASSES if rows <= most), ROW_CLASSES[-1])
    route = "cpu_linear_grad" if is_transposed else "cpu_linear"
    return f"{route}/{str(dtype).removeprefix('torch.')}/threads{torch.get_num_threads()}/rows{row_class}"


def is_shipped_machine() -> bool:
    """Whether the shipped measurement, by which the kernel is level with torch's GEMM or ahead, holds here."""
    has_simd = native.instruction_set not in (None, "portable")
    return has_simd and torch.get_num_threads() <= MEASURED_THREADS and cpu.is_zen_3_to_5()


class _Choices:
    """What holds for one thread count, until the tables change."""

    def __init__(self) -> None:
        self.generation, self.default = tuning.generation, is_shipped_machine()
        self.tables = tuning.cpu_routes()
        self.tuned = {
            key: not entry["library"]
            for entries in reversed(self.tables)
            for key, entry in entries.items()
            if f"threads{torch.get_num_threads()}" in key.split("/")
        }
        on_many_rows = [ours for key, ours in self.tuned.items() if _is_bound_by_arithmetic(key)]
        self.leads = self.default or (bool(on_many_rows) and all(on_many_rows))
        self.answers: dict[object, bool] = {}

    def answer(self, question: object, key: str) -> bool:
        if len(self.answers) > _MAX_REMEMBERED:
            self.answers.clear()
        entry = tuning.find(self.tables, key)
        ours = self.answers[question] = self.default if entry is None else not entry["library"]
        return ours


_by_threads: dict[int, _Choices] = {}
_listeners: list[list[Product]] = []
_MAX_REMEMBERED = 4096


def _is_bound_by_arithmetic(key: str) -> bool:
    return key.startswith("cpu_linear/") and any(f"rows{rows}" in key.split("/") for rows in ROW_CLASSES[3:])


def _choices() -> _Choices:
    choices = _by_threads.get(threads := torch.get_num_threads())
    if choices is None or choices.generation != tuning.generation:
        choices = _by_threads[threads] = _Choices()
    return choices


def kernels_lead() -> bool:
    """Whether the kernel was measured level with torch's GEMM, or ahead, where arithmetic is the limit."""
    return _choices().leads


def serves_few_rows(dtype: torch.dtype) -> bool:
    """Whether the kernel takes a decode step's products: one row, and weights that come from memory."""
    choices = _choices()
    ours = choices.answers.get(dtype)
    return choices.answer(dtype, _class_key(1, dtype, False)) if ours is None else ours


# What torch.compiler.assume_constant_result does, without loading the compiler. It guards the thread count itself.
vars(kernels_lead)["_dynamo_marked_constant"] = vars(serves_few_rows)["_dynamo_marked_constant"] = True


def takes_kernel(rows: int, weight: Tensor, dtype: torch.dtype) -> bool:
    """For ``[rows, K]`` times `weight`, which is ``[N, K]``, in `dtype`."""
    if is_compiling():  # where a test of sizes would cost a recompile
        return kernels_lead()
    choices = _choices()
    if not (choices.tables or _listeners):
        return choices.default
    question = rows, weight.shape[1], weight.shape[0], dtype, weight.stride(1) != 1
    for products in _listeners:
        products.append(Product(*question))
    ours = choices.answers.get(question)
    return choices.answer(question, Product(*question).key()) if ours is None else ours


def listen() -> AbstractContextManager[list[Product]]:
    """Collect the products that any thread asks about in eager mode."""
    return listening(_listeners, [])


def describe(dtype: torch.dtype) -> str:
    """What runs the products of this type, and why."""
    choices, threads = _choices(), torch.get_num_threads()
    library = "torch's GEMM" + " in fp32" * (dtype not in NATIVE_DTYPES)
    default = "mmkernels' kernel" if choices.default else library
    on_threads = f"on {threads} thread{'s' * (threads > 1)}"
    tuned = [ours for key, ours in choices.tuned.items() if str(dtype).removeprefix("torch.") in key.split("/")]
    if tuned:
        return (
            f"mmkernels' kernel in {sum(tuned)} and {library} in {len(tuned) - sum(tuned)} of the classes of shape "
            f"that were tuned {on_threads} ({tuning.cpu_path()}); {default} in any other"
        )
    if choices.default:
        return f"{default}, as measured on Zen 3 to 5 with up to {MEASURED_THREADS} threads"
    return f"{default}, since nothing was measured for this CPU {on_threads}; `mmkernels tune` does that"


def product_dtype(dtype: torch.dtype, rows: int) -> torch.dtype:
    """Without hardware for a 16-bit type, converting to fp32 is several times faster than torch's fallback."""
    return dtype if dtype in NATIVE_DTYPES or rows <= FEW_ROWS else torch.float32


def library_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weight.T + bias`` in the dtype of `x`."""
    return torch.nn.functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    """Fills each contiguous output with one linear layer of `x`. All have one dtype."""
    count = x.numel() // x.shape[-1]
    if takes_kernel(count, weights[0], x.dtype):
        return native.call("project", x, None, None, weights, biases, None, None, False, outputs)
    rows = x.reshape(count, -1).to(product_dtype(x.dtype, count))
    for weight, bias, output in zip(weights, biases, outputs, strict=True):
        if rows.dtype != output.dtype:
            output.view(count, -1).copy_(library_linear(rows, weight, bias))
        elif bias is None:
            torch.mm(rows, weight.T, out=output.view(count, -1))
        else:
            torch.addmm(bias, rows, weight.T, out=output.view(count, -1))

"""The first-use check: before a kernel variant first serves a user, it is compared with fp64 on a small input.

Which variants a call takes depends on its sizes, strides and tiles. So the launcher is run without launching, first on
the user's call and then on growing samples, until one takes the same variants. The expected values come from the CPU:
they cost the GPU no memory, and depend on none of its settings.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmkernels.runtime import accuracy, gpu, launches, private_torch, probes, tuning, verdicts
from mmkernels.runtime.launches import Variant, first_tensor, listed
from mmkernels.runtime.probes import Noise, Probe
from mmkernels.runtime.verdicts import Verdict

# The error allowed, as a share of the values' size, on top of the result's rounding. It is that of the coarsest step
# inside a kernel, or for fp32 that of a long sum.
_TF32_STEP = 2**-7
_FP32_STEP = 2**-15


class Unchecked(Exception):
    """A launcher came to a variant that has not passed the check, and did not launch it."""


class Gate(launches.Watch):
    def admits(self, variant: Variant) -> bool:
        # The tuner compares its candidates' values itself.
        if variant.trusted or os.environ.get("MMKERNELS_VERIFY") == "0" or tuning.trial:
            return True
        raise Unchecked


class _DryRun(launches.Watch):
    def __init__(self) -> None:
        self.variants: list[Variant] = []

    def admits(self, variant: Variant) -> bool:
        self.variants.append(variant)
        return False


class Subject(NamedTuple):
    """An op's GPU code."""

    launcher: Callable[..., None]
    allocate: Callable[..., Any]
    probe: Probe

    def variants(self, args: Sequence[Any], outputs: Sequence[Tensor]) -> list[Variant]:
        (dry_run := _DryRun()).run(self.launcher, args, outputs)
        return dry_run.variants


def judge(subject: Subject, args: Sequence[Any], variants: Sequence[Variant]) -> Verdict | None:
    """On the `variants` that the call with `args` takes; None if that is not known and can't be found out now."""
    device, name = first_tensor(args).device, "\n".join(variant.description for variant in variants)
    if device.type == "meta":
        return Verdict(None)
    if verdict := verdicts.read(device, name):
        return verdict
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return None
    with torch.no_grad(), private_torch.without_autocast():
        verdict = Verdict("; ".join(_problems(subject, args, _sample_for(subject, args, variants))) or None)
    verdicts.write(device, name, verdict)
    return verdict


def _sample_for(subject: Subject, args: Sequence[Any], variants: Sequence[Variant]) -> Sequence[Any]:
    """The first sample that takes these variants, or else the call's own shapes. A sample's strides may fit 32 bits
    where the user's do not."""

    def forms(found: Sequence[Variant]) -> list[str]:
        return [variant.description.replace("'i64'", "'i32'") for variant in found]

    for sample in subject.probe.samples(*args):
        trial = _each(_on_device, args, sample)
        if forms(subject.variants(trial, listed(subject.allocate(*trial)))) == forms(variants):
            return sample
    return args


def _problems(subject: Subject, args: Sequence[Any], sample: Sequence[Any]) -> list[str]:
    generator = probes.generator()

    def draw(like: Tensor, item: Tensor | Noise) -> Tensor:
        if isinstance(item, Tensor) and not item.is_floating_point():
            return item.cpu()
        values = torch.randn(tuple(item.shape), generator=generator, dtype=torch.float32, device="cpu")
        return values.mul_(item.scale if isinstance(item, Noise) else 1).to(like.dtype).double()

    values: Sequence[Any] = _each(draw, args, sample)
    if subject.probe.prepare:
        values = subject.probe.prepare(*values)
    inputs = _each(lambda like, item: _on_device(like, item).copy_(item.to(like.dtype)), args, values)
    outputs = listed(subject.allocate(*inputs))
    for output in outputs:
        output.fill_(torch.nan if output.is_floating_point() else -1)
    launches.Watch().run(subject.launcher, inputs, outputs)

    step = _step(inputs)
    problems: list[str] = []
    for index, (output, exact) in enumerate(zip(outputs, listed(subject.probe.plain(*values)), strict=True)):
        actual = output.cpu()
        if actual.is_floating_point():
            problems += accuracy.excess_errors(f"output {index}", actual, exact.to(actual.dtype), exact, 3, step)
        elif not torch.equal(actual, exact):
            problems.append(f"output {index} differs")
    return problems


def _step(inputs: Sequence[Any]) -> float:
    tensors = [item for arg in inputs for item in (arg if isinstance(arg, list) else [arg]) if isinstance(item, Tensor)]
    steps = [torch.finfo(tensor.dtype).eps for tensor in tensors if tensor.is_floating_point()]
    is_tf32 = gpu.arithmetic(tensors[0].dtype) == "tf32"
    return max([*steps, _TF32_STEP if is_tf32 else _FP32_STEP])


def _each(function: Callable[[Tensor, Any], Tensor], args: Sequence[Any], sample: Sequence[Any]) -> list[Any]:
    """The sample, with `function(the user's tensor, the sample's item)` in the place of each tensor."""
    found = []
    for like, item in zip(args, sample, strict=True):
        if isinstance(like, Tensor):
            item = function(like, item)
        elif isinstance(like, list) and like and isinstance(like[0], Tensor):
            item = _each(function, like, item)
        found.append(item)
    return found


def _on_device(like: Tensor, item: Tensor | Noise) -> Tensor:
    """A tensor of the item's shape that a launcher can't tell from `like`. Its strides come in the same order, leave
    gaps in the same places and, like its address, have the same remainders by 16. Only indices and masks get values."""
    shape, strides, extent, like_extent = tuple(item.shape), [0] * like.dim(), 1, 1
    for dim in sorted(range(like.dim()), key=lambda dim: (like.stride(dim) == 0, like.stride(dim), -dim)):
        gap = (like.stride(dim) - extent) % 16 or 16 * (like.stride(dim) != like_extent)
        strides[dim] = extent if like.is_contiguous() else extent + gap
        extent = strides[dim] * shape[dim] if shape[dim] > 1 else extent
        like_extent = like.stride(dim) * like.shape[dim] if like.shape[dim] > 1 else like_extent
    offset = like.data_ptr() % 16 // like.element_size()
    tensor = like.new_empty(offset + extent).as_strided(shape, strides, offset)
    return tensor.copy_(item) if isinstance(item, Tensor) and not item.is_floating_point() else tensor

"""Registers ops under ``torch.ops.mmkernels``.

An op is a ``check`` and an ``allocate``, which both take its arguments. Together they are its fake rule, and they also
run before each real kernel, so fake and real outputs cannot differ and no pointer is used unchecked. The function of
the op's name in the ``cpu`` or ``gpu`` module of its package then gets the arguments, followed by the outputs to fill.

The check runs once for each signature, and plain eager calls skip the dispatcher; see `direct`. A GPU call that keeps
coming skips its launcher too; see `shortcuts`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from itertools import compress
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.compiler import is_compiling

from mmkernels.runtime import backends, direct, native, private_torch
from mmkernels.runtime.casts import Cast, autocast_dtype, cast_down
from mmkernels.runtime.gpu_calls import GpuCalls, Repeats
from mmkernels.runtime.launches import first_tensor, listed

__all__ = ["OPS", "Op", "autocast_dtype", "cast_down", "reference_grads"]

_library = torch.library.Library("mmkernels", "DEF")
OPS: dict[str, "Op"] = {}
_MAX_PLANS = 256


@cache
def _kernel(package: str, module: str, name: str) -> Callable[..., None]:
    return getattr(import_module(f"{package}.{module}"), name)


def _no_second_derivative(name: str, *_: Any) -> None:
    raise NotImplementedError(
        f"mmkernels::{name} has no derivative. For gradients of gradients, use mmkernels.backend('reference')."
    )


def reference_grads(
    function: Callable[..., Tensor], args: Sequence[Any], needed: Sequence[bool], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of `function`'s arguments by plain PyTorch, so that they can be differentiated again."""
    # Fresh views, or an argument that was computed from another would add its gradient to that one's.
    args = [arg.view_as(arg) if wanted else arg for arg, wanted in zip(args, needed, strict=True)]
    with backends.backend("reference"):
        found = iter(torch.autograd.grad(function(*args), list(compress(args, needed)), grad, create_graph=True))
    return tuple(next(found) if wanted else None for wanted in needed)


class _Plan(NamedTuple):
    """What the checks and the allocation gave for one signature."""

    kernel: Callable[..., None]
    allocators: list[Callable[[], Tensor]]  # on the CPU
    tensors: list[int]  # which arguments can need a gradient
    container: type | None  # of several outputs
    repeats: Repeats | None  # on a GPU


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    new = partial(like.new_empty(0).new_empty_strided, tuple(like.shape), like.stride())
    return (lambda: native.with_huge_pages(new())) if native.wants_huge_pages(like) else new


class Op:
    """A custom op. Calling it runs the kernel where there is one, and otherwise the reference."""

    def __init__(
        self,
        package: str,
        schema: str,
        check: Callable[..., None],
        allocate: Callable[..., Any],
        reference: Callable[..., Any] | None = None,
        cast: Cast | None = None,
    ) -> None:
        self.name = schema.partition("(")[0]
        self.package, self.check, self.allocate, self.reference, self.cast = package, check, allocate, reference, cast
        self._plans: dict[Any, _Plan] = {}
        self._gpu = GpuCalls(package, self.name, allocate)
        self._apply: Callable[..., Any] | None = None
        OPS[self.name] = self
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.mmkernels, self.name).default
        torch.library.register_fake(self.overload, self._outputs, lib=_library)
        for device_type, key in (("cpu", "CPU"), ("cuda", "CUDA")):
            _library.impl(self.name, partial(self.run, device_type), key)
            if cast is not None:
                _library.impl(self.name, partial(self._autocast, device_type), f"Autocast{key}")
        if reference is None:  # a backward op
            self.differentiate(partial(_no_second_derivative, self.name))

    def differentiate(self, backward: Callable[..., Any], save: Callable[..., None] | None = None) -> None:
        torch.library.register_autograd(self.overload, backward, setup_context=save, lib=_library)
        with_autograd = torch.library.get_kernel(self.overload, "AutogradCPU").call_boxed
        _library.impl(self.name, partial(self._skip_autograd, with_autograd), "AutogradCPU", with_keyset=True)

        def forward(ctx: Any, *args: Any) -> Any:
            outputs = self._gpu.shortcuts.run(args, None) if self._gpu.shortcuts.by_shape else None
            if outputs is None:
                outputs = self._call(args)
            if save is not None:
                save(ctx, args, outputs)
            return outputs

        if self.reference is not None:
            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            self._apply = direct.plain_apply(type(f"mmkernels_{self.name}", (torch.autograd.Function,), methods))

    def __call__(self, *args: Any) -> Any:
        if is_compiling():
            return self._dispatch(args)
        if private_torch.is_any_autocast_enabled():
            args = self._cast(args)
        shortcuts = self._gpu.shortcuts
        # Profiles list an op only if it goes through the dispatcher.
        if shortcuts.by_shape and not (backends.choice.reference or private_torch.is_profiling()):
            if not torch.is_grad_enabled():
                outputs = shortcuts.run(args, None)
            else:
                outputs = None if self.reference is None else shortcuts.run(args, self._apply)
            if outputs is not None:
                return outputs
        return self._call(args)

    def main_output(self, *args: Any) -> Tensor:
        """For an op whose second output serves only backward. In inference, a CPU kernel gets None for it."""
        if torch.is_grad_enabled() or is_compiling() or not args[0].is_cpu or private_torch.is_any_autocast_enabled():
            return self(*args)[0]
        if private_torch.is_profiling() or not (plan := self._direct_plan(args)) or plan.repeats:
            return self(*args)[0]
        plan.kernel(*args, output := plan.allocators[0](), None)
        if backends.traces:
            self._record_cpu()
        return output

    def overwrite(self, *args: Any) -> Tensor:
        """For an elementwise op whose first argument is no longer needed: where it can, the result takes its memory."""
        if torch.is_grad_enabled() or is_compiling():
            return self(*args)
        if private_torch.is_any_autocast_enabled():
            args = self._cast(args)
        shortcuts, profiles = self._gpu.shortcuts_in_place, private_torch.is_profiling()
        if shortcuts.by_shape and not (backends.choice.reference or profiles) and shortcuts.run(args, None) is not None:
            return args[0]
        if not (args[0].is_contiguous() and (plan := self._direct_plan(args))):
            return self(*args)
        with profiler.record_function(f"mmkernels::{self.name}") if profiles else nullcontext():
            if plan.repeats:
                return self._gpu.run(plan.kernel, plan.repeats, args, in_place=True)
            plan.kernel(*args, args[0])
        self._record_cpu()
        return args[0]

    def run(self, device_type: str, *args: Any) -> Any:
        """The implementation for one device type, as the dispatcher calls it."""
        if self._gpu.shortcuts.by_shape and (outputs := self._gpu.shortcuts.run(args, None)) is not None:
            return outputs
        signature = direct.signature(args)
        if plan := self._plans.get(signature):
            return self._execute(plan, args)
        self.check(*args)
        first = first_tensor(args)
        if first.dtype == torch.float64 or not backends.has_kernels(first.device):
            raise TypeError(
                f"torch.ops.mmkernels.{self.name} has no kernel for {first.dtype} on {first.device}; "
                "the functions in mmkernels use the reference there"
            )
        if first.numel() == 0:  # whatever is not empty itself is an empty sum
            outputs = self.allocate(*args)
            for buffer in listed(outputs):
                buffer.zero_()
            return outputs
        return self._execute(self._new_plan(signature, device_type, args), args)

    def forget(self) -> None:
        """Drop all that was remembered about earlier calls."""
        self._plans, self._gpu = {}, GpuCalls(self.package, self.name, self.allocate)

    def _skip_autograd(self, with_autograd: Callable[..., Any], keys: object, *args: Any) -> Any:
        """Compiled code calls every op without gradients, and so needs only one of the dispatcher's Python layers."""
        if not torch.is_grad_enabled() and (plan := self._direct_plan(args)):
            return self._execute(plan, args)
        return with_autograd(keys, *args)

    def _cast(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        dtype = autocast_dtype(args[0]) if self.cast and isinstance(args[0], Tensor) else None
        return tuple(self.cast(dtype, args)) if self.cast and dtype else args

    def _call(self, args: tuple[Any, ...]) -> Any:
        """An eager call that no shortcut took."""
        if self._gpu.refused and self.reference is not None and args[0].device in self._gpu.refused:
            return self._by_reference(args)
        if private_torch.is_profiling() or not (plan := self._direct_plan(args)):
            return self._dispatch(args)
        if torch.is_grad_enabled():
            if self.reference is None:
                return self.overload(*args)
            for index in plan.tensors:
                if args[index].requires_grad:
                    return self._apply(*args) if self._apply else self.overload(*args)
        return self._execute(plan, args)

    def _dispatch(self, args: tuple[Any, ...]) -> Any:
        if self.reference is None or backends.use_kernels(args[0]):
            return self.overload(*args)
        return self._by_reference(self._cast(args))

    def _by_reference(self, args: Sequence[Any]) -> Any:
        assert self.reference is not None
        self.check(*args)
        if not is_compiling():
            backends.record(self.name, "reference")
        return self.reference(*args)

    def _direct_plan(self, args: Sequence[Any]) -> _Plan | None:
        if backends.choice.reference or not direct.is_unobserved() or (signature := direct.signature(args)) is None:
            return None
        plan = self._plans.get(signature)
        if plan is None and backends.use_kernels(first := first_tensor(args)) and first.numel():
            self.check(*args)
            return self._new_plan(signature, first.device.type, args)
        return plan

    def _new_plan(self, signature: Any, device_type: str, args: Sequence[Any]) -> _Plan:
        module = backends.MODULES[device_type]
        outputs = self.allocate(*args) if module == "cpu" else ()
        plan = _Plan(
            _kernel(self.package, module, self.name),
            [_allocator(buffer) for buffer in listed(outputs)],
            [index for index, arg in enumerate(args) if isinstance(arg, Tensor)],
            None if isinstance(outputs, Tensor) else type(outputs),
            Repeats() if module == "gpu" else None,
        )
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        if signature is not None and first_tensor(args).device.type == device_type:
            self._plans[signature] = plan
        return plan

    def _execute(self, plan: _Plan, args: Sequence[Any]) -> Any:
        if plan.repeats:
            return self._gpu.run(plan.kernel, plan.repeats, args)
        if private_torch.is_any_autocast_enabled():  # or a kernel's own fp32 products would be lowered again
            with private_torch.without_autocast():
                return self._execute(plan, args)
        outputs: Any
        if plan.container is None:
            plan.kernel(*args, outputs := plan.allocators[0]())
        else:
            plan.kernel(*args, *(outputs := plan.container(map(call, plan.allocators))))
        if backends.traces:
            self._record_cpu()
        return outputs

    def _record_cpu(self) -> None:
        backends.record(self.name, f"cpu/{native.instruction_set}")

    def _outputs(self, *args: Any) -> Any:
        self.check(*args)
        return self.allocate(*args)

    def _autocast(self, device_type: str, *args: Any) -> Any:
        assert self.cast is not None
        cast = self.cast(torch.get_autocast_dtype(device_type), args)
        with torch.autocast(device_type, enabled=False):
            return self.overload(*cast)

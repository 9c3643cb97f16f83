"""Compiles the GPU kernels through their real launch path, on meta tensors, and records the launches.

Reading a meta tensor raises, so whatever runs here is also free of host synchronisation.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime import _allocation

from mmkernels.runtime import backends, gpu, registry
from tests.support.fake_driver import FakeDriver, install_driver

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
_RUN = triton.JITFunction.run


@dataclass
class Launch:
    name: str
    programs: int
    cubin: bytes
    kernel: object = None  # Triton's compiled kernel

    def _dump(self, flag):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            return subprocess.run([tool, flag, file.name], check=True, capture_output=True, text=True).stdout

    @cached_property
    def sass(self):
        return self._dump("-sass").split(f"Function : {self.name}\n")[1].split("Function : ")[0]

    @cached_property
    def resources(self):
        line = self._dump("-res-usage").split(f"Function {self.name}:\n")[1].splitlines()[0]
        return {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}

    def ptxas_log(self):
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/k.ptx", "w") as file:
                file.write(self.kernel.asm["ptx"])
            command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "k.ptx", "-o", "k.cubin"]
            return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr


def narrow_offsets(ir):
    """Lines of Triton IR that add to a pointer a 32-bit product of a token's place and a stride."""
    places, small, scaled, found = set(), set(), set(), []
    for line in ir.splitlines():
        if match := re.match(r"\s*(%\w+) = (\S+) (.*?)(?: loc\(.*)?$", line):
            result, op, operands = match[1], match[2], set(re.findall(r"%\w+", match[3]))
            if not re.search(r"i32>?$", match[3]) and op != "tt.load":
                continue
            for names in (places, small, scaled):  # branches reuse names
                names.discard(result)
            if op == "arith.constant" and abs(int(re.search(r"-?\d+", match[3])[0])) <= 256:
                small.add(result)  # a tile size; a larger or unknown factor is a stride
            elif op == "tt.addptr":
                found += [line] * bool(operands & scaled)
            elif op in ("tt.get_program_id", "tt.load") or operands & places:
                places.add(result)
                if op != "tt.load" and (operands & scaled or (op == "arith.muli" and not operands & small)):
                    scaled.add(result)
    return found


class Recorder(FakeDriver, TorchDispatchMode):
    """Stands in for both drivers, and while active sends mmkernels' ops on meta tensors to their GPU code."""

    def __init__(self, architecture):
        FakeDriver.__init__(self)
        TorchDispatchMode.__init__(self)
        self.architecture, self.launches = architecture, []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[device]},
            load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "mmkernels":
            return registry.OPS[function._opname].run("cuda", *args)
        return function(*args, **(kwargs or {}))

    def run(self, module, name, blocks, threads, shared_bytes, parameters):
        self.launches.append(Launch(name, blocks, module))

    def get_current_device(self):
        return self.architecture  # Triton caches kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def launcher_cls(self, source, metadata):
        return lambda *_: None


def install(monkeypatch, architecture):
    recorder = Recorder(architecture)

    def record(self, *args, grid, **kwargs):
        kernel = _RUN(self, *args, grid=grid, **kwargs)
        assert len(grid) == 1
        assert 0 < grid[0] < 2**31
        if size := kernel.metadata.global_scratch_size:  # Triton's default allocator raises
            assert _allocation._allocator.get()(size, 128, 0).nbytes == size
        recorder.launches.append(Launch(kernel.name, grid[0], kernel.asm["cubin"], kernel))

    install_driver(monkeypatch, recorder)
    monkeypatch.setattr(triton.runtime.driver, "_active", recorder)
    monkeypatch.setattr(triton.JITFunction, "run", record)
    monkeypatch.setattr(gpu, "architecture", lambda device: architecture)
    monkeypatch.setattr(gpu, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(backends, "has_kernels", lambda device: True)
    return recorder

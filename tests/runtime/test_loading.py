"""What `import mmkernels` needs and loads, each in a fresh interpreter."""

import os
import subprocess
import sys

USE = """import torch, mmkernels
with mmkernels.trace() as ran:
    mmkernels.window_merge(torch.ones(1, 4, 8), (2, 2), 2)
print(ran)"""


def run(code, **environment):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)


def test_import_loads_no_heavy_library():
    heavy = "{'transformers', 'triton', 'cuda.bindings', 'torch._dynamo'}"
    result = run(f"import sys, torch\nbefore = set(sys.modules)\n{USE}\nprint({heavy} & (set(sys.modules) - before))")
    assert result.stdout.endswith("set()\n"), result
    assert result.stderr == ""


def test_runs_without_triton_or_cuda_python():
    assert "'cpu/" in run(f"import sys\nsys.modules['triton'] = sys.modules['cuda'] = None\n{USE}").stdout


def test_a_broken_extension_gives_the_reference_and_one_warning():
    result = run(f"import sys\nsys.modules['mmkernels._native._C'] = None\n{USE}\n{USE}")
    assert result.stdout.count("'reference'") == 2
    assert result.stderr.count("extension did not load (import of mmkernels._native._C halted") == 1


def test_the_instruction_set_can_be_chosen():
    assert "cpu/portable" in run(USE, MMKERNELS_CPU="portable").stdout
    assert "this CPU runs only portable" in run(USE, MMKERNELS_CPU="sse9").stderr

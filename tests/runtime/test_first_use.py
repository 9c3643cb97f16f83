"""The first-use check, on the GPU kernels in the simulator or on a card."""

import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import mmkernels
from mmkernels.runtime import gpu, nvrtc, probes, registry, verdicts, verify
from mmkernels.runtime.gpu_calls import KernelRefused
from tests.support.calls import CALLS, differentiate, make_inputs

pytestmark = pytest.mark.filterwarnings("error::mmkernels.runtime.gpu_calls.KernelRefused")
names = pytest.mark.parametrize("name", [name for name in CALLS if name != "dense_linear"])
# name: the call, the op that is refused, its package, and a line of its kernels with a bug for it
BUGS = {
    "edge mask": ("attention", "prefix_attention", "attention", "    elif PARTIAL:", "    elif False:"),
    "attention's gradient": (
        "attention",
        "prefix_attention_backward",
        "attention",
        "(grad_weights - delta), keys",
        "grad_weights, keys",
    ),
    "swapped experts": (
        "routed_linear",
        "routed_linear",
        "routed",
        "+ visual.to(tl.int32)",
        "+ 1 - visual.to(tl.int32)",
    ),
    "dropped bias": ("add_norm", "add_layer_norm", "add_norm", "    if bias is not None:", "    if False:"),
    "unwritten gradient": (
        "gated",
        "gated_activation_backward",
        "activation",
        "flow * result, real)",
        "flow * result, real & (rows < 64))",
    ),
    "3% off": ("rope", "apply_rope", "rope", "return own * cosine", "return own * 1.03 * cosine"),
    "failed build": ("inject", "inject_prefix", "inject", "    row = view\n", "    row = missing\n"),
}


def start_afresh():
    """As a new process would."""
    gpu._kernels.clear()
    nvrtc._variant.cache_clear()
    for op in registry.OPS.values():
        op.forget()


@pytest.fixture
def device(back_end, monkeypatch, tmp_path):
    if back_end.name != "gpu":
        pytest.skip("only GPU kernels are checked")
    monkeypatch.setenv("MMKERNELS_VERIFY", "1")
    monkeypatch.setenv("MMKERNELS_TABLES", str(tmp_path / "tables"))
    if back_end.device == "cpu":
        monkeypatch.setattr(probes, "_SHORTEST", 0)  # the interpreter is slow
    start_afresh()
    yield back_end.device
    start_afresh()


@pytest.fixture
def checks(monkeypatch):
    """A list that grows with each comparison."""
    done, problems = [], verify._problems
    monkeypatch.setattr(verify, "_problems", lambda *args: done.append(args[2]) or problems(*args))
    return done


@pytest.fixture
def plant(monkeypatch, tmp_path):
    def plant(package, right, wrong):
        launcher = importlib.import_module(f"mmkernels.ops.{package}.gpu")
        source = Path(launcher.kernels.__file__).read_text()
        assert right in source
        (path := tmp_path / "planted.py").write_text(source.replace(right, wrong))
        spec = importlib.util.spec_from_file_location("planted", path)
        monkeypatch.setitem(sys.modules, "planted", planted := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(planted)
        monkeypatch.setattr(launcher, "kernels", planted)

    return plant


def run(name, device, dtype=torch.bfloat16, function=None):
    """Asserts that the values are right, and returns what ran."""
    inputs = make_inputs(name, device, 33, dtype)
    with mmkernels.trace() as ran:
        actual = differentiate(function or CALLS[name][0], inputs)
    with mmkernels.backend("reference"):
        expected = differentiate(CALLS[name][0], inputs)
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (found - wanted).abs().max() <= max(4 * torch.finfo(dtype).eps, 1e-4) * wanted.abs().max()
    return ran


@pytest.mark.parametrize("name", ["merge_packed", "routed_linear", "attention_packed", "add_norm", "gated"])
def test_right_kernels_pass(name, device, checks):
    assert {where for _, where in run(name, device)} == {"gpu"}
    assert checks


@pytest.mark.slow
@names
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16])
def test_all_right_kernels_pass(name, device, kind):
    assert {where for _, where in run(name, device, kind)} == {"gpu"}


@names
def test_every_op_has_a_stand_in(name, device, monkeypatch):
    monkeypatch.setattr(verify, "judge", lambda *_: None)  # as during capture
    assert {where for _, where in run(name, device, torch.float32)} == {"reference"}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_gives_one_warning_and_the_reference(bug, device, plant):
    name, op, *change = BUGS[bug]
    plant(*change)
    with pytest.warns(KernelRefused) as caught:
        ran = run(name, device) + run(name, device)
    assert sum(f"for {op} " in str(warning.message) for warning in caught) == 1
    assert ran[op, "reference"] >= 2
    assert not ran[op, "gpu"]


def test_a_bug_in_the_cuda_source_is_caught(device, monkeypatch):
    launch = nvrtc.launch
    monkeypatch.setattr(nvrtc, "launch", lambda *args: launch(*args[:3], max(args[3] - 1, 1), *args[4:]))
    with pytest.warns(KernelRefused, match="wrong values"):
        mmkernels.window_merge(torch.ones(1, 4, 512, device=device), (2, 2), 2)


def test_compiled_code_is_checked_too(device, plant):
    plant(*BUGS["dropped bias"][2:])
    compiled = torch.compile(mmkernels.add_layer_norm, fullgraph=True, backend="aot_eager")
    with pytest.warns(KernelRefused):
        ran = run("add_norm", device, function=compiled)
    assert set(ran) == {("add_layer_norm", "reference"), ("add_layer_norm_backward", "gpu")}


def test_a_bug_in_one_variant_is_found_when_that_variant_comes(device, plant):
    plant("attention", "    if PEELED:\n", "    if False:\n")
    mmkernels.prefix_attention(*torch.randn(3, 2, 2, 64, 16, device=device))
    with pytest.warns(KernelRefused):
        mmkernels.prefix_attention(*torch.randn(3, 2, 2, 65, 16, device=device))


def test_a_variant_is_checked_once_and_remembered(device, checks):
    for length in (33, 40):
        mmkernels.rms_norm(torch.randn(length, 24, device=device), torch.ones(24, device=device))
    assert len(checks) == 1
    run("rms_norm", device)
    start_afresh()
    assert {where for _, where in run("rms_norm", device)} == {"gpu"}
    assert len(checks) == 3


def test_a_refusal_is_remembered_and_a_new_source_is_checked_again(device, checks, plant, monkeypatch):
    plant(*BUGS["3% off"][2:])
    for source, count in (("old", 1), ("old", 1), ("new", 2)):
        monkeypatch.setattr(verdicts, "_source", lambda source=source: source)
        start_afresh()
        with pytest.warns(KernelRefused):
            run("rope", device)
        assert len(checks) == count


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"subject": "another", "problem": null}', None])
def test_a_damaged_or_unwritable_cache_costs_only_a_check(device, checks, damage, tmp_path):
    run("merge", device)
    files = list((tmp_path / "tables").rglob("*.json"))
    assert [json.loads(path.read_text())["problem"] for path in files] == [None, None]
    if damage is None:
        (tmp_path / "tables" / "verdicts").rename(tmp_path / "moved")
        (tmp_path / "tables" / "verdicts").touch()
    for path in files if damage is not None else []:
        path.write_text(damage)
    start_afresh()
    assert {where for _, where in run("merge", device)} == {"gpu"}
    assert len(checks) == 4


def test_it_leaves_the_users_state_alone(device, checks):
    x, packed = torch.randn(9, 24, device=device, requires_grad=True), []

    def states():
        return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if device == "cuda" else [])]

    before = states()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        mmkernels.bias_activation(x, None, "gelu").sum().backward()
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        mmkernels.bias_activation(x, None, "silu")
    assert all(map(torch.equal, states(), before))
    assert (len(checks), len(packed)) == (3, 1)


def test_threads_share_one_check(device, checks):
    x = torch.randn(1, 4, 8, device=device)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: mmkernels.window_merge(x, (2, 2), 2), range(4)))
    assert len(checks) == 1


def test_it_can_be_turned_off(device, checks, monkeypatch):
    monkeypatch.setenv("MMKERNELS_VERIFY", "0")
    assert {where for _, where in run("merge", device)} == {"gpu"}
    assert not checks

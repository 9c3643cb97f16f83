"""The values of a replayed tower. Without a GPU, a stand-in graph keeps what a real one keeps: tensors, not Python.

Only the device's part is stood in for. tests/null_gpu/test_replay.py runs that part.
"""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

import mmkernels
from mmkernels.hf.speed import graphs, replay
from tests.hf.test_lifecycle import trained
from tests.support.models import assert_differs, assert_same, conversation, encode, picture


class TracedGraphs(graphs.Graphs):
    device_type = "cpu"
    is_tracing = False

    def __init__(self, device):
        self.held_bytes = 0

    @classmethod
    def is_capturing(cls):
        return cls.is_tracing

    def capture(self, function, inputs):
        static, TracedGraphs.is_tracing = [tensor.clone() for tensor in inputs], True
        try:
            return graphs.Graph(make_fx(lambda: tree_leaves(function(static)))(), static, function(static))
        finally:
            TracedGraphs.is_tracing = False

    def replay(self, captured, inputs):
        for target, source in zip(captured.inputs, inputs, strict=True):
            target.copy_(source)
        for target, value in zip(tree_leaves(captured.output), captured.graph(), strict=True):
            if value is not None:
                target.copy_(value)
        return tree_map_only(torch.Tensor, torch.Tensor.clone, captured.output)


@pytest.fixture
def captures(device, monkeypatch):
    kind, found = TracedGraphs if device == "cpu" else graphs.Graphs, []
    capture = kind.capture
    monkeypatch.setattr(replay, "Graphs", kind)
    monkeypatch.setattr(kind, "capture", lambda *args: (graph := capture(*args), found.append(1)) and graph)
    monkeypatch.setattr(kind, "may_capture", staticmethod(lambda: True))  # earlier tests may have left threads
    return found


@pytest.mark.parametrize("family", ["llava", "gemma3", "idefics3"])
def test_replays_follow_inputs_weights_settings_and_hooks(family, device, captures):
    model, processor = trained(family)
    mmkernels.patch(model.to(device), cuda_graphs=True)

    def check(seed, model=model):
        inputs = encode(processor, conversation([picture(seed=seed), "What?" * seed])).to(device)
        with torch.no_grad():
            logits = model(**inputs).logits
        assert_same(logits, model(**inputs).logits)  # gradients turn replay off
        return logits

    for seed in range(1, 7):
        before = check(seed)
    assert len(captures) == 1

    layer = next(module for name, module in model.named_modules() if name.endswith("encoder.layers.0"))
    layer.mlp.fc2.weight.data = -layer.mlp.fc2.weight.data
    for _ in range(5):
        assert_differs(after := check(6), before)
    assert len(captures) == 2

    twin = copy.deepcopy(model)
    layer.self_attn.scale /= 8
    assert_differs(check(6), after)
    assert_same(check(6, twin), after)

    calls, count = [], len(captures)
    layer.mlp.fc2.register_forward_hook(lambda *_: calls.append(1))
    check(6), check(6), check(6)
    assert (len(calls), len(captures)) == (6, count)


@torch.no_grad()
def test_a_replay_never_overwrites_an_earlier_output(device, captures):
    model = trained(merge_window=1)[0].to(device)
    mmkernels.patch(model, cuda_graphs=True)
    tower = model.model.vision_tower
    batches = [torch.randn(views, 3, 24, 24, device=device) for views in (1, 2, 1, 2, 1, 2)]
    outputs = [tower(pixels).last_hidden_state for pixels in batches]
    assert len(captures) == 2
    with mmkernels.backend("reference"), torch.enable_grad():
        for pixels, output in zip(batches, outputs, strict=True):
            assert_same(output, tower(pixels).last_hidden_state)

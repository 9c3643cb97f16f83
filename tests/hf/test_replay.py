"""Tower inference as a CUDA graph. Without a GPU, a stand-in graph keeps what a real one keeps: tensors, not Python."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import mmkernels
from mmkernels.hf.methods import towers
from mmkernels.hf.speed import replay
from mmkernels.runtime import gpu
from tests.hf.test_lifecycle import trained
from tests.support.models import assert_differs, assert_same, conversation, encode, picture


class TracedGraph:
    def __init__(self, run):
        self.output = run()
        self.traced = make_fx(lambda: tree_leaves(run()))()

    def replay(self):
        for target, value in zip(tree_leaves(self.output), self.traced(), strict=True):
            if value is not None:
                target.copy_(value)

    def pool(self):
        return None


@pytest.fixture
def captures(device, monkeypatch):
    found, capture = [], replay.capture
    if device == "cpu":
        monkeypatch.setattr(towers, "may_replay", lambda x: not torch.is_grad_enabled())
        monkeypatch.setattr(gpu, "current_stream", lambda device: 0)

        def capture(run, *_):
            graph = TracedGraph(run)
            return graph, graph.output

    monkeypatch.setattr(replay, "capture", lambda *args: found.append(1) or capture(*args))
    return found


@pytest.mark.parametrize("family", ["llava", "gemma3", "idefics3"])
def test_replays_follow_inputs_weights_and_hooks(family, device, captures):
    model, processor = trained(family)
    model.to(device)

    def check(seed):
        inputs = encode(processor, conversation([picture(seed=seed), "What?" * seed])).to(device)
        with torch.no_grad():
            logits = model(**inputs).logits
        assert_same(logits, model(**inputs).logits)  # gradients turn replay off
        return logits

    for seed in range(1, 5):
        before = check(seed)
    assert len(captures) == 1

    layer = next(module for name, module in model.named_modules() if name.endswith("encoder.layers.0.mlp.fc2"))
    layer.weight.data = -layer.weight.data
    for _ in range(3):
        assert_differs(check(4), before)
    assert len(captures) == 2

    calls = []
    layer.register_forward_hook(lambda *_: calls.append(1))
    check(4), check(4)
    assert (len(calls), len(captures)) == (4, 2)
    assert copy.deepcopy(model) is not model


@torch.no_grad()
def test_a_replay_never_overwrites_an_earlier_output(device, captures):
    tower = trained(merge_window=1)[0].model.vision_tower.to(device)
    batches = [torch.randn(views, 3, 24, 24, device=device) for views in (1, 2, 1, 2, 1, 2)]
    outputs = [tower(pixels).last_hidden_state for pixels in batches]
    assert len(captures) == 2
    with mmkernels.backend("reference"), torch.enable_grad():
        for pixels, output in zip(batches, outputs, strict=True):
            assert_same(output, tower(pixels).last_hidden_state)

"""Two real processes on gloo. Rank 0 sees only text while rank 1 has an image."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import mmkernels
from tests.hf.test_lifecycle import trained
from tests.support import models
from tests.support.models import build, conversation, encode, picture


def launch(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def batch(processor, rank, step):
    inputs = encode(processor, conversation([picture(seed=step)] * rank + ["What?" * (step + 1)], "Yes."))
    return {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["prompt_mask"], -100), "use_cache": False}


def assert_gradients(model, expected):
    for (name, weight), wanted in zip(model.named_parameters(), expected, strict=True):
        if wanted is not None:
            grad = weight.grad.full_tensor() if isinstance(weight.grad, DTensor) else weight.grad
            torch.testing.assert_close(grad, wanted, rtol=1e-3, atol=1e-5, msg=lambda text: f"{name}: {text}")  # noqa: B023


def one_process_gradients(model, batches):
    model.zero_grad()
    (sum(model(**inputs).loss for inputs in batches) / len(batches)).backward()
    return [weight.grad for weight in model.parameters()]


def data_parallel(kind):
    model, processor = trained()
    single = copy.deepcopy(model)
    if kind == "ddp":  # as in stock LLaVA, the tower's last layer is unused
        wrapped = torch.nn.parallel.DistributedDataParallel(model.train(), find_unused_parameters=True)
    else:
        base, mesh = model.train().model, dist.init_device_mesh("cpu", (2,))
        for part in (*base.vision_tower.encoder.layers, *base.language_model.layers, base.prompt_adapter, model):
            fully_shard(part, mesh=mesh)
        wrapped = model
    for step in range(3):
        model.zero_grad()
        wrapped(**batch(processor, dist.get_rank(), step)).loss.backward()
        assert_gradients(model, one_process_gradients(single, [batch(processor, rank, step) for rank in range(2)]))


def tensor_parallel(folder):
    from transformers.distributed import DistributedConfig

    sharded = {"distributed_config": DistributedConfig(tp_size=2)}
    for name in ("full", "low_rank", "stock"):
        single, processor = mmkernels.from_pretrained(f"{folder}/{name}")
        if name == "stock":  # sharded first, patched afterwards
            model = type(single).from_pretrained(f"{folder}/{name}", **sharded)
            for each in (single, model):
                torch.manual_seed(0)
                mmkernels.patch(each, processor, **models.ALL_METHODS, expert_output=True)
        else:
            model, _ = mmkernels.from_pretrained(f"{folder}/{name}", **sharded)
        expert = model.model.language_model.layers[0].self_attn.q_expert
        assert isinstance(getattr(expert, "up", expert).weight, DTensor)
        for has_image in range(2):
            inputs = batch(processor, has_image, 0)
            model.zero_grad()
            model(**inputs).loss.backward()
            assert_gradients(model, one_process_gradients(single, [inputs]))


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_ranks_with_different_modalities(kind):
    assert launch("-m", "tests.hf.test_distributed", kind).count("matched") == 2


def test_tensor_parallel_plan(tmp_path):
    options = {**models.ALL_METHODS, "expert_output": True}
    for name, parts in (
        ("full", trained(**options)),
        ("low_rank", trained(**options, expert_rank=4)),
        ("stock", build("llava")),
    ):
        for part in parts:
            part.save_pretrained(tmp_path / name)
    assert launch("-m", "tests.hf.test_distributed", tmp_path).count("matched") == 2


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    (data_parallel if sys.argv[1] in ("ddp", "fsdp2") else tensor_parallel)(sys.argv[1])
    print("matched", flush=True)
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort the interpreter's shutdown

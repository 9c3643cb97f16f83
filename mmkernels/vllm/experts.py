"""Visual experts in vLLM's decoder layers.

An expert is a sibling of vLLM's own layer and is sharded by the same class. The step's routing lies in buffers that
never move, so compiled code and CUDA graphs read the current step's, and the host never reads it back.
"""

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import (
    LinearBase,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.models.llama import LlamaAttention, LlamaModel

from mmkernels.hf.core.overrides import override
from mmkernels.hf.options import Options
from mmkernels.ops.routed.op import routed_linear
from mmkernels.ops.routed.plan import RoutingPlan, route

WEIGHT = re.compile(r"layers\.(\d+)\.self_attn\.([qkvo])_expert\.(?:(down|up)\.)?(weight|bias)$")


class Routing:
    """Which of a step's tokens are visual. Under `all_text` the buffers are not read."""

    def __init__(self, max_tokens: int) -> None:
        self.visual = torch.zeros(max_tokens, dtype=torch.bool)
        self.order = torch.arange(max_tokens, dtype=torch.int32)
        self.text_count = torch.zeros(1, dtype=torch.int32)
        self.all_text = False

    def mark(self, visual: Tensor | None) -> None:
        self.visual.zero_()
        if visual is not None:
            self.visual[: len(visual)].copy_(visual, non_blocking=True)

    def prepare(self, tokens: int) -> None:
        """`tokens` counts the padding too, which only the model's forward sees."""
        plan = route(self.visual[None, :tokens])
        self.order[:tokens].copy_(plan.order[0])
        self.text_count.copy_(plan.text_count)

    def plan(self, tokens: int) -> RoutingPlan | None:
        return None if self.all_text else RoutingPlan(self.order[None, :tokens], self.text_count)


class LowRank(nn.Module):
    def __init__(self, down: LinearBase, up: LinearBase) -> None:
        super().__init__()
        self.down, self.up = down, up

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(x))


def add_experts(attention: LlamaAttention, options: Options, routing: Routing) -> None:
    qkv, out, rank = attention.qkv_proj, attention.o_proj, options.expert_rank
    heads = qkv.head_size, qkv.total_num_heads, qkv.total_num_kv_heads
    bare = {"bias": False, "return_bias": False}
    if rank is None:
        attention.qkv_expert = QKVParallelLinear(qkv.input_size, *heads, bias=qkv.bias is not None, return_bias=False)
    else:  # the three pairs as one, whose `up` is block-diagonal
        down = ReplicatedLinear(qkv.input_size, 3 * rank, **bare)
        attention.qkv_expert = LowRank(down, QKVParallelLinear(3 * rank, *heads, **bare))
    _route(qkv, attention.qkv_expert, routing)
    if not options.expert_output:
        return
    partial_sums = {"reduce_results": False, "return_bias": False}
    if rank is None:
        has_bias = out.bias is not None
        attention.o_expert = RowParallelLinear(out.input_size, out.output_size, has_bias, return_bias=False)
        attention.o_expert.reduce_results = False  # vLLM refuses this at construction if there is a bias
    else:
        down = RowParallelLinear(out.input_size, rank, bias=False, **partial_sums)
        attention.o_expert = LowRank(down, ReplicatedLinear(rank, out.output_size, **bare))
    _route(out, attention.o_expert, routing)


def _route(text: LinearBase, expert: LinearBase | LowRank, routing: Routing) -> None:
    is_fused = type(text.quant_method) is UnquantizedLinearMethod and not isinstance(expert, LowRank)
    for layer in (text, expert) if is_fused else ():
        vars(layer)["_cpu_skip_gemm_dispatch"] = True  # on a CPU, vLLM would repack the weight and drop it
    override(text, "forward", _project, expert, routing, is_fused)


def _project(
    text: LinearBase, stock: Callable[..., object], expert: LinearBase, routing: Routing, is_fused: bool, x: Tensor
) -> tuple[Tensor, None]:
    """A row-parallel layer gives partial sums. They are routed first, so there is still one all-reduce."""
    is_row = isinstance(text, RowParallelLinear)
    adds_bias = not is_row or text.tp_rank == 0
    if is_fused:
        biases = (text.bias, expert.bias) if adds_bias else (None, None)
        out = routed_linear(x[None], routing.plan(x.shape[0]), text.weight, expert.weight, *biases)[0]
    else:
        out = text.quant_method.apply(text, x, text.bias if adds_bias else None)
        if not routing.all_text:
            from_expert = out + expert(x) if isinstance(expert, LowRank) else expert(x)
            out = torch.where(routing.visual[: x.shape[0], None], from_expert, out)
    return tensor_model_parallel_all_reduce(out) if is_row and text.tp_size > 1 else out, None


def load_weight(decoder: LlamaModel, name: re.Match[str], weight: Tensor) -> None:
    """Put one of a checkpoint's expert tensors, whose name `WEIGHT` matched, into this rank's shard."""
    index, letter, part, kind = name.groups()
    expert = getattr(decoder.layers[int(index)].self_attn, "o_expert" if letter == "o" else "qkv_expert")
    target = getattr(getattr(expert, part) if part else expert, kind)
    if letter == "o":
        target.weight_loader(target, weight)
    elif part == "down":
        target.data.chunk(3)["qkv".index(letter)].copy_(weight)
    elif part == "up":
        blocks = [weight if other == letter else torch.zeros_like(weight) for other in "qkv"]
        target.weight_loader(target, torch.cat(blocks, dim=1), letter)
    else:
        target.weight_loader(target, weight, letter)

"""The routed products' rival: one cuBLAS call for each run of text or visual tokens.

cuBLAS needs the runs on the host, so a plan is read back, once for all the layers that share it. A layer takes this
route only where a tuned table says that it is faster, and never in compiled, traced or captured code.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.weak import WeakIdKeyDictionary

from mmkernels.ops import routes
from mmkernels.ops.routed.arguments import Biases, Projection
from mmkernels.ops.routed.op import Norm, finish_qkv, routed_linear, routed_qkv
from mmkernels.ops.routed.plan import RoutingPlan, check_plan
from mmkernels.runtime.casts import autocast_dtype
from mmkernels.runtime.private_torch import count_edits, has_modes

Runs = tuple[int, ...]  # lengths: of text, of visual tokens, of text again, and so on

_read_plans = WeakIdKeyDictionary()  # a plan's order -> its number of edits, and its runs then


def runs_of(visual_mask: Tensor) -> Runs:
    """There are at least two, perhaps empty, so that an idle expert gets a zero gradient."""
    is_visual, counts = visual_mask.flatten().cpu().unique_consecutive(return_counts=True)
    runs = (0,) * bool(is_visual[:1].any()) + tuple(counts.tolist())
    return runs + (0,) * (2 - len(runs))


def project_runs(x: Tensor, runs: Runs, projection: Projection) -> Tensor:
    """`routed_linear` for the plan that has these `runs`."""
    pieces, weights, biases = x.flatten(0, 1).split(runs), projection[:2], projection[2:]
    if torch.is_grad_enabled() or autocast_dtype(x):
        out = torch.cat([linear(piece, weights[i % 2], biases[i % 2]) for i, piece in enumerate(pieces)])
        return out.unflatten(0, x.shape[:2])
    out = x.new_empty(*x.shape[:2], len(projection.text_weight))
    for i, (piece, target) in enumerate(zip(pieces, out.flatten(0, 1).split(runs), strict=True)):
        if (bias := biases[i % 2]) is None:
            torch.mm(piece, weights[i % 2].T, out=target)
        else:
            torch.addmm(bias, piece, weights[i % 2].T, out=target)
    return out


def _winning_runs(x: Tensor, plan: RoutingPlan | None, weights: Sequence[Tensor]) -> Runs | None:
    if not isinstance(plan, RoutingPlan) or torch.compiler.is_compiling() or x.is_cpu or x.dim() != 3:
        return None
    most = routes.runs_for_cublas(x, tuple([weight.shape[0] for weight in weights]), torch.is_grad_enabled())
    if not most or has_modes() or torch.cuda.is_current_stream_capturing():
        return None
    check_plan(x, *plan)
    edits = count_edits(plan.order)
    if (known := _read_plans.get(plan.order)) is None or known[0] != edits:
        known = _read_plans[plan.order] = edits, runs_of(plan.visual_mask)
    runs = known[1]
    return runs if len(runs) <= most else None


def fastest_linear(
    x: Tensor,
    plan: RoutingPlan | None,
    text_weight: Tensor,
    visual_weight: Tensor,
    text_bias: Tensor | None = None,
    visual_bias: Tensor | None = None,
) -> Tensor:
    """`routed_linear`, by the route that the tables give."""
    if (runs := _winning_runs(x, plan, (text_weight,))) is None:
        return routed_linear(x, plan, text_weight, visual_weight, text_bias, visual_bias)
    return project_runs(x, runs, Projection(text_weight, visual_weight, text_bias, visual_bias))


def fastest_qkv(
    x: Tensor,
    plan: RoutingPlan | None,
    text_weights: Sequence[Tensor],
    visual_weights: Sequence[Tensor],
    *,
    head_dim: int,
    text_biases: Biases,
    visual_biases: Biases,
    rope: tuple[Tensor, Tensor] | None = None,
    qk_norm: tuple[Norm, Norm] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`routed_qkv`, by the route that the tables give."""
    if (runs := _winning_runs(x, plan, text_weights)) is None:
        return routed_qkv(
            x,
            plan,
            text_weights,
            visual_weights,
            head_dim=head_dim,
            text_biases=text_biases,
            visual_biases=visual_biases,
            rope=rope,
            qk_norm=qk_norm,
        )
    layers = zip(text_weights, visual_weights, text_biases, visual_biases, strict=True)
    return finish_qkv([project_runs(x, runs, Projection(*layer)) for layer in layers], head_dim, rope, qk_norm)

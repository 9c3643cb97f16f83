"""Visual experts. Text layers stay as they are, under their own names, and each expert is a sibling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmkernels.nn.plain import copy_linear, is_plain, project_qkv
from mmkernels.ops.routed.op import finish_qkv, routed_qkv
from mmkernels.ops.routed.plan import RoutingPlan, check_plan
from mmkernels.ops.routed.runs import fastest_linear, fastest_qkv

Rope = tuple[Tensor, Tensor]


class LowRankExpert(nn.Module):
    """What visual tokens add to the text layer's output, as in InternLM-XComposer2. It starts at zero."""

    def __init__(self, in_features: int, out_features: int, rank: int, **factory: Any) -> None:
        if rank < 1:
            raise ValueError(f"rank must be at least 1, got {rank}")
        super().__init__()
        self.down = nn.Linear(in_features, rank, bias=False, **factory)
        self.up = nn.Linear(rank, out_features, bias=False, **factory)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(x))


def make_expert(layer: Any, rank: int | None = None, like: Tensor | None = None) -> nn.Module:
    """An expert that gives what `layer` gives, until it is trained."""
    if rank is None:
        return copy_linear(layer, like)
    like = layer.weight if like is None else like
    return LowRankExpert(layer.in_features, layer.out_features, rank, device=like.device, dtype=like.dtype)


def route_layers(x: Tensor, plan: RoutingPlan | None, text: Any, expert: Any) -> Tensor:
    if is_plain(text) and is_plain(expert):
        return fastest_linear(x, plan, text.weight, expert.weight, text.bias, expert.bias)
    return _add_expert(x, plan, text(x), expert)


def _add_expert(x: Tensor, plan: RoutingPlan | None, from_text: Tensor, expert: nn.Module) -> Tensor:
    """For layers that must be called. Both run on all tokens, which keeps shapes static and ranks in step."""
    if plan is None:
        idle = torch.is_grad_enabled() and any([weight.requires_grad for weight in expert.parameters()])  # noqa: C419
        return from_text + expert(x[:, :1])[:0].sum() if idle else from_text  # a zero gradient, not None
    check_plan(x, *plan)
    from_expert = expert(x).to(from_text.dtype)
    is_addend = any([isinstance(module, LowRankExpert) for module in expert.modules()])  # noqa: C419 (PEFT may wrap it)
    return torch.where(plan.visual_mask[..., None], from_text + from_expert if is_addend else from_expert, from_text)


def route_qkv(holder: Any, x: Tensor, plan: RoutingPlan | None, rope: Rope | None) -> tuple[Tensor, Tensor, Tensor]:
    """For any module with q_proj, q_expert and so on, head_dim, and perhaps q_norm and k_norm."""
    texts = (holder.q_proj, holder.k_proj, holder.v_proj)
    experts = (holder.q_expert, holder.k_expert, holder.v_expert)
    norms = None if getattr(holder, "q_norm", None) is None else (holder.q_norm, holder.k_norm)
    if not all([is_plain(layer) for layer in texts + experts]):  # noqa: C419
        outputs = [
            _add_expert(x, plan, out, expert) for out, expert in zip(project_qkv(x, texts), experts, strict=True)
        ]
        return finish_qkv(outputs, holder.head_dim, rope, norms)
    return fastest_qkv(
        x,
        plan,
        [layer.weight for layer in texts],
        [layer.weight for layer in experts],
        head_dim=holder.head_dim,
        text_biases=[layer.bias for layer in texts],
        visual_biases=[layer.bias for layer in experts],
        rope=rope,
        qk_norm=norms,
    )


class RoutedLinear(nn.Module):
    """A linear layer with a second weight for visual tokens, or with `rank`, a low-rank addition for them."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, rank: int | None = None, **factory: Any
    ) -> None:
        super().__init__()
        self.text: nn.Module = nn.Linear(in_features, out_features, bias, **factory)
        self.visual = make_expert(self.text, rank)

    @classmethod
    def from_linear(
        cls, text: nn.Module, visual: nn.Module | None = None, *, rank: int | None = None
    ) -> "RoutedLinear":
        """Without `visual`, the expert starts as a copy of `text`."""
        routed = cls(1, 1, device="meta")
        routed.text, routed.visual = text, make_expert(text, rank) if visual is None else visual
        return routed

    def forward(self, x: Tensor, plan: RoutingPlan | None) -> Tensor:
        return route_layers(x, plan, self.text, self.visual)


class RoutedQKV(nn.Module):
    """Q, K and V projections with visual experts and RoPE. Gives q, k and v, each ``[B, heads, T, head_dim]``."""

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        bias: bool = False,
        rank: int | None = None,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim or width // heads
        counts = (heads, kv_heads or heads, kv_heads or heads)
        self._adopt([nn.Linear(width, count * self.head_dim, bias, **factory) for count in counts], None, rank)

    def _adopt(self, texts: Sequence[nn.Module], experts: Sequence[nn.Module] | None, rank: int | None) -> None:
        for i, name in enumerate("qkv"):
            self.add_module(f"{name}_proj", texts[i])
            self.add_module(f"{name}_expert", make_expert(texts[i], rank) if experts is None else experts[i])

    @classmethod
    def from_linears(
        cls,
        q_proj: nn.Module,
        k_proj: nn.Module,
        v_proj: nn.Module,
        *,
        head_dim: int,
        experts: Sequence[nn.Module] | None = None,
        rank: int | None = None,
        qk_norm: tuple[nn.Module, nn.Module] | None = None,
    ) -> "RoutedQKV":
        """Without `experts`, they start as copies. `qk_norm` is applied to each head before RoPE, as in Qwen3."""
        routed = cls(1, 1, head_dim=head_dim, device="meta")
        routed._adopt((q_proj, k_proj, v_proj), experts, rank)
        if qk_norm is not None:
            routed.q_norm, routed.k_norm = qk_norm
        return routed

    @classmethod
    def from_packed(
        cls, text: nn.Module, visual: nn.Module | None = None, *, head_dim: int, kv_heads: int | None = None
    ) -> "RoutedQKV":
        """From layers whose output is q, k and v side by side, as CogVLM's language and vision experts are."""
        return _PackedQKV(text, copy_linear(text) if visual is None else visual, head_dim, kv_heads)

    def forward(self, x: Tensor, plan: RoutingPlan | None, rope: Rope | None = None) -> tuple[Tensor, Tensor, Tensor]:
        return route_qkv(self, x, plan, rope)


class _PackedQKV(RoutedQKV):
    def __init__(self, text: Any, visual: nn.Module, head_dim: int, kv_heads: int | None) -> None:
        nn.Module.__init__(self)
        self.text, self.visual, self.head_dim = text, visual, head_dim
        kv_width = text.out_features // 3 if kv_heads is None else kv_heads * head_dim
        self.widths = [text.out_features - 2 * kv_width, kv_width, kv_width]
        if any(width < 1 or width % head_dim for width in self.widths):
            raise ValueError(f"{text.out_features} outputs do not split into q, k and v heads of size {head_dim}")

    def forward(self, x: Tensor, plan: RoutingPlan | None, rope: Rope | None = None) -> tuple[Tensor, Tensor, Tensor]:
        layers: tuple[Any, Any] = (self.text, self.visual)
        if not (is_plain(self.text) and is_plain(self.visual)):
            return finish_qkv(route_layers(x, plan, *layers).split(self.widths, -1), self.head_dim, rope, None)
        text, visual = [layer.weight.split(self.widths) for layer in layers]
        biases = [None if layer.bias is None else layer.bias.split(self.widths) for layer in layers]
        return routed_qkv(
            x, plan, text, visual, head_dim=self.head_dim, text_biases=biases[0], visual_biases=biases[1], rope=rope
        )

"""From the tower's width to the language model's."""

from typing import Any

from torch import Tensor, nn

KINDS = ("linear", "mlp", "resampler")


class Resampler(nn.Module):
    """A Perceiver resampler: a fixed number of learned queries attend to a view's tokens."""

    def __init__(self, width: int, heads: int, tokens: int, depth: int = 2) -> None:
        super().__init__()
        self.queries = nn.Embedding(tokens, width)
        options: dict[str, Any] = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, 4 * width, **options) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        queries = self.queries.weight.expand(x.shape[0], -1, -1)
        for layer in self.layers:
            queries = layer(queries, x)
        return queries


def make_projector(kind: str, tower_width: int, heads: int, llm_width: int, tokens: int) -> nn.Sequential:
    """Each starts with a norm, since a tower's inner hidden states are not normed and have large outliers."""
    if kind not in KINDS:
        raise ValueError(f"projector must be one of {', '.join(KINDS)}, got {kind!r}")
    before = [Resampler(tower_width, heads, tokens), nn.LayerNorm(tower_width)] if kind == "resampler" else []
    after = [nn.GELU(), nn.Linear(llm_width, llm_width)] if kind == "mlp" else []
    return nn.Sequential(nn.LayerNorm(tower_width), *before, nn.Linear(tower_width, llm_width), *after)

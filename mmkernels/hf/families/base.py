"""What `patch` needs to know about a kind of multimodal model. Subclasses hold only what differs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mmkernels.hf.core.overrides import override
from mmkernels.hf.methods import prompts
from mmkernels.hf.options import Options
from mmkernels.hf.processing.placeholders import Patched
from mmkernels.hf.speed.install import Speed
from mmkernels.nn import VisualMerger


class Layout(NamedTuple):
    """Where views and frames begin among one modality's placeholders, counted through the whole batch.

    Either every view is a frame of `per_view` tokens, or both lists are given. A view may point anywhere in its image.
    """

    per_view: int = 0
    views: Sequence[int] = ()
    frames: Sequence[int] = ()

    def view_starts(self, count: int, device: torch.device) -> Tensor:
        return (
            torch.arange(count, device=device) * self.per_view
            if self.per_view
            else torch.tensor(self.views, device=device)
        )

    def starts_frame(self, ordinal: Tensor) -> Tensor:
        return ordinal % self.per_view == 0 if self.per_view else torch.isin(ordinal, ordinal.new_tensor(self.frames))


class Family:
    """One instance for each patched model. The defaults describe a model that gives each view one grid of tokens."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]] = ()
    # Paths from the base model.
    tower_path: ClassVar[str] = "vision_tower"
    projector_path: ClassVar[str] = "multi_modal_projector"
    language_model_path: ClassVar[str] = "language_model"
    inputs: ClassVar[dict[str, str]] = {"image": "pixel_values"}  # modality -> the argument with its pixels
    unsupported: ClassVar[dict[str, str]] = {}  # option -> why
    processor_mixin: ClassVar[type] = Patched
    global_view: ClassVar[int] = 0  # which of an image's views shows all of it

    def __init__(self, config: Any) -> None:
        self.config = config
        self.merger = VisualMerger(1)
        self.options = Options()
        self.speed = Speed()

    def current_options(self) -> Options:
        """The merger owns the window, since users may set it there."""
        return replace(self.options, merge_window=self.merger.window)

    def meet(self, processor: Any) -> None:
        """Called with each processor that is patched for this model."""

    def towers(self, base: Any) -> list[Any]:
        return [base.get_submodule(self.tower_path)]

    def language_model(self, base: Any) -> Any:
        return base.get_submodule(self.language_model_path)

    def token_id(self, modality: str) -> int:
        return getattr(self.config, f"{modality}_token_id")

    def modalities(self, inputs: dict[str, Any]) -> list[str]:
        """Those that this call brings, as pixels or already encoded."""
        encoded = inputs.get("mm_encoder_outputs", inputs.get("image_hidden_states"))
        encoded = {"image": encoded} if isinstance(encoded, Tensor) else encoded or {}
        return [
            name for name, key in self.inputs.items() if inputs.get(key) is not None or encoded.get(name) is not None
        ]

    def image_size(self) -> tuple[int, int]:
        return _pair(self.config.vision_config.image_size)

    def patch_grid(self) -> tuple[int, int]:
        (height, width), patch = self.image_size(), _pair(self.config.vision_config.patch_size)
        return height // patch[0], width // patch[1]

    def grid(self) -> tuple[int, int]:
        """One view's tokens as they enter the projector."""
        return self.patch_grid()

    def kept_prefix(self) -> int:
        """Tokens before the grid that reach the language model, such as a CLS. They are not pooled."""
        return 0

    def stock_tokens_per_view(self) -> int:
        rows, cols = self.grid()
        return self.kept_prefix() + rows * cols

    def tokens_per_view(self) -> int:
        rows, cols = self.merger.merged_grid(self.grid())
        return self.kept_prefix() + rows * cols

    def merged_count(self, stock_count: int) -> int:
        """How many placeholders stand for `stock_count` of the unpatched model's."""
        if self.merger.window == (1, 1):
            return stock_count
        views, rest = divmod(stock_count, self.stock_tokens_per_view())
        if rest:
            raise ValueError(f"the processor gives {stock_count} placeholders, but the model's views are {self.grid()}")
        return views * self.tokens_per_view()

    def layout(self, modality: str, inputs: dict[str, Any]) -> Layout:
        return Layout(self.tokens_per_view())

    def install_merger(self, base: Any) -> None:
        override(
            base.get_submodule(self.projector_path), "forward", _pool, self.merger, self.grid(), self.kept_prefix()
        )

    def prompt_width(self, base: Any) -> int:
        return self.config.get_text_config().hidden_size

    def encode_prompts(self, base: Any, turns: prompts.Turns) -> Tensor:
        return prompts.encode_turns(self.language_model(base), turns)

    def shown_part(self, image: Image.Image) -> Image.Image:
        """What the global view shows of an image."""
        return image

    def blank_image(self) -> dict[str, Tensor]:
        """The smallest arguments that get_image_features takes."""
        return {"pixel_values": torch.ones(1, 3, *self.image_size())}


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _pool(projector: Any, stock: Any, merger: VisualMerger, grid: tuple[int, int], prefix: int, x: Tensor) -> Tensor:
    if merger.window == (1, 1):
        return stock(x)
    merged = merger(x, grid, prefix=prefix)
    return stock(torch.cat((x[:, :prefix], merged), dim=1) if prefix else merged)

"""What the methods need to know about a kind of multimodal model. Subclasses hold only what differs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from mmkernels.hf.core.overrides import is_overridden_by, override
from mmkernels.hf.core.private_transformers import attention_name
from mmkernels.hf.core.structure import Owner, copies
from mmkernels.hf.options import Options
from mmkernels.hf.processing.placeholders import Patched
from mmkernels.hf.processing.turns import Turns
from mmkernels.nn import VisualMerger

Inputs = Mapping[str, Any]  # the arguments of a call, by name
Grid = tuple[int, int]


class Layout(NamedTuple):
    """Where views and frames begin among one modality's placeholders, counted through the whole batch.

    Either every view is a frame of `per_view` tokens, or both lists are given. A view may point anywhere in its image.
    """

    per_view: int = 0
    views: Sequence[int] = ()
    frames: Sequence[int] = ()

    def view_starts(self, count: int, device: torch.device) -> Tensor:
        if self.per_view:
            return torch.arange(count, device=device) * self.per_view
        return torch.tensor(self.views, device=device)

    def starts_frame(self, ordinal: Tensor) -> Tensor:
        return ordinal % self.per_view == 0 if self.per_view else torch.isin(ordinal, ordinal.new_tensor(self.frames))


class Family:
    """One instance for each patched model. The defaults describe a model that gives each view one grid of tokens.

    In every method, `base` is the model without its LM head.
    """

    name: str
    model_types: ClassVar[tuple[str, ...]] = ()
    # Paths from the base model. Without one, transformers' get_encoder and get_decoder find the part.
    tower_path: ClassVar[str | None] = None
    projector_path: ClassVar[str] = "multi_modal_projector"
    language_model_path: ClassVar[str | None] = None
    inputs: ClassVar[dict[str, str]] = {"image": "pixel_values"}  # modality -> the argument with its pixels
    unsupported: ClassVar[dict[str, str]] = {}  # option -> why
    processor_mixin: ClassVar[type[Patched]] = Patched
    global_view: ClassVar[int] = 0  # which of an image's views shows all of it
    answer_token_type: ClassVar[int] = 0  # an answer's value in token_type_ids

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.merger = VisualMerger(1)
        self.options = Options()

    @classmethod
    def variant(cls, config: PreTrainedConfig) -> "type[Family] | None":
        """The description that fits this config, where one model type covers several kinds. None if none does."""
        return cls

    def set_options(self, options: Options) -> None:
        self.options, self.merger.window = options, options.merge_window

    def current_options(self) -> Options:
        """The merger owns the window, since users may set it there."""
        return replace(self.options, merge_window=self.merger.window)

    def read_processor(self, processor: ProcessorMixin) -> None:
        """Called with each processor that is patched for this model."""

    # The parts.

    def tower(self, base: PreTrainedModel) -> PreTrainedModel:
        return base.get_encoder(modality="image") if self.tower_path is None else base.get_submodule(self.tower_path)

    def language_model(self, base: PreTrainedModel) -> PreTrainedModel:
        path = self.language_model_path
        return base.get_decoder() if path is None else base.get_submodule(path)

    def projector_paths(self, base: PreTrainedModel) -> list[str]:
        """The main projector first."""
        return [self.projector_path]

    def inner_projector_paths(self, base: PreTrainedModel) -> list[str]:
        """Those that the tower itself calls."""
        tower = self.tower(base)
        tower_path = next(path for path, module in base.named_modules() if module is tower)
        return [path for path in self.projector_paths(base) if path.startswith(f"{tower_path}.")]

    def logits(self, model: PreTrainedModel, states: Tensor) -> Tensor:
        """What `model`, with its LM head, makes of the base model's output."""
        return model.get_output_embeddings()(states)

    # The inputs.

    def token_id(self, modality: str) -> int:
        return getattr(self.config, f"{modality}_token_id")

    def encoded(self, inputs: Inputs) -> Inputs:
        """What this call brings already encoded, by modality."""
        encoded = inputs.get("mm_encoder_outputs", inputs.get("image_hidden_states"))
        return {"image": encoded} if isinstance(encoded, Tensor) else encoded or {}

    def modalities(self, inputs: Inputs) -> list[str]:
        """Those that this call brings, as pixels or already encoded."""
        encoded = self.encoded(inputs)
        return [
            name for name, key in self.inputs.items() if inputs.get(key) is not None or encoded.get(name) is not None
        ]

    def blank_image(self) -> dict[str, Tensor]:
        """The smallest arguments that get_image_features takes."""
        return {"pixel_values": torch.ones(1, 3, *self.image_size())}

    def shown_part(self, image: Image.Image) -> Image.Image:
        """What the global view shows of an image."""
        return image

    # The tokens of a view.

    def image_size(self) -> Grid:
        return _pair(self.config.vision_config.image_size)

    def patch_grid(self) -> Grid:
        (height, width), patch = self.image_size(), _pair(self.config.vision_config.patch_size)
        return height // patch[0], width // patch[1]

    def grid(self) -> Grid:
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

    def layout(self, modality: str, inputs: Inputs) -> Layout:
        return Layout(self.tokens_per_view())

    def install_merger(self, base: PreTrainedModel) -> None:
        """Make the projector pool its input."""
        for projector in copies(base, self.projector_path):
            innermost = projector.get_base_layer() if hasattr(projector, "get_base_layer") else projector  # type: ignore[operator]
            for module in {projector, innermost}:
                _add_pool(module, base, self)
            if isinstance(innermost, nn.Linear):
                for modality in self.inputs:
                    override(base, f"get_{modality}_features", _follow_lora, self)

    # The prompt.

    def packed_lengths(self, tower_inputs: Inputs) -> list[int] | None:
        """Each view's number of patches, if the tower packs all views into one sequence."""
        return None

    def prompt_width(self, base: PreTrainedModel) -> int:
        return self.config.get_text_config().hidden_size

    @torch.no_grad()
    def encode_prompts(self, base: PreTrainedModel, turns: Turns) -> Tensor:
        """The hidden state of every token of `turns.ids`, flat."""
        language_model, ids, positions = self.language_model(base), turns.ids, turns.positions
        if "flash" in (attention_name(language_model.config) or ""):  # which unpacks only a batch of one
            ids, positions = ids.reshape(1, -1), positions.reshape(1, -1)
        return language_model(input_ids=ids, use_cache=False, **self.prompt_arguments(positions))[0].flatten(0, 1)

    def prompt_arguments(self, positions: Tensor) -> dict[str, Any]:
        """What makes the language model read plain text causally, at these positions."""
        return {"position_ids": positions}


def _pair(size: int | Sequence[int]) -> Grid:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _add_pool(projector: nn.Module, base: PreTrainedModel, family: Family) -> None:
    if not is_overridden_by(projector, _pool):
        override(projector, "forward", _pool, Owner(base), family.grid(), family.kept_prefix())


def _pool(
    projector: nn.Module, stock: Callable[..., Tensor], base: Owner, grid: Grid, prefix: int, x: Tensor, **kwargs: Any
) -> Tensor:
    merger: VisualMerger = base.model.visual_merger  # type: ignore[assignment]
    rows, cols = merger.merged_grid(grid)
    if x.shape[1] == prefix + rows * cols:  # the window is 1, or a LoRA layer around this one has pooled
        return stock(x, **kwargs)
    merged = merger(x, grid, prefix=prefix)
    return stock(torch.cat((x[:, :prefix], merged), dim=1) if prefix else merged, **kwargs)


def _follow_lora(base: PreTrainedModel, stock: Callable[..., Any], family: Family, /, *args: Any, **kwargs: Any) -> Any:
    """A projector that is one linear layer may be wrapped by LoRA at any time, and the wrapper must pool too."""
    if not torch.compiler.is_compiling():
        _add_pool(base.get_submodule(family.projector_path), base, family)
    return stock(*args, **kwargs)

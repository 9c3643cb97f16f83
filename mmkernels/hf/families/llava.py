import copy
from functools import cached_property
from typing import ClassVar

import torch
from PIL import Image, ImageOps
from transformers import AutoModel, PreTrainedConfig

from mmkernels.hf.core.parts import model_type
from mmkernels.hf.core.structure import count_leading_tokens
from mmkernels.hf.families.base import Family
from mmkernels.hf.families.pixtral import LlavaWithPixtral


class Llava(Family):
    name = "LLaVA"
    model_types: ClassVar[tuple[str, ...]] = ("llava",)

    @classmethod
    def variant(cls, config: PreTrainedConfig) -> type[Family]:
        return LlavaWithPixtral if cls is Llava and model_type(config.vision_config) == "pixtral" else cls

    @cached_property
    def leading_tokens(self) -> int:
        """Counted in an empty tower, since a processor has only the config."""
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            tower = AutoModel.from_config(copy.deepcopy(self.config.vision_config), attn_implementation="eager")
        return count_leading_tokens(tower)

    def kept_prefix(self) -> int:
        return max(self.leading_tokens - (self.config.vision_feature_select_strategy == "default"), 0)

    def shown_part(self, image: Image.Image) -> Image.Image:
        """LLaVA itself crops the centre. The families built on it resize the whole image."""
        return ImageOps.fit(image, (min(image.size),) * 2) if model_type(self.config) == "llava" else image

from typing import ClassVar

from PIL import Image, ImageOps

from mmkernels.hf.core.parts import model_type
from mmkernels.hf.families.base import Family
from mmkernels.hf.methods.towers import TOWERS


class Llava(Family):
    name = "LLaVA"
    model_types: ClassVar[tuple[str, ...]] = ("llava",)

    def kept_prefix(self) -> int:
        tower = self.config.vision_config
        leading = (TOWERS[model_type(tower)].cls is not None) + getattr(tower, "num_register_tokens", 0)
        return max(leading - (self.config.vision_feature_select_strategy == "default"), 0)

    def shown_part(self, image: Image.Image) -> Image.Image:
        """LLaVA itself crops the centre. The families built on it resize the whole image."""
        return ImageOps.fit(image, (min(image.size),) * 2) if model_type(self.config) == "llava" else image

from collections.abc import Sequence
from typing import Any

from mmkernels.hf.families.llava import Llava


class InternVL(Llava):
    name = "InternVL"
    model_types = ("internvl",)
    global_view = -1

    def grid(self) -> tuple[int, int]:
        """After the pixel shuffle."""
        rows, cols = self.patch_grid()
        return int(rows * self.config.downsample_ratio), int(cols * self.config.downsample_ratio)

    def feature_layers(self, inputs: dict[str, Any]) -> Sequence[int] | None:
        layers = super().feature_layers(inputs)
        return None if layers == [-1] else layers  # -1 means the tower's normed output here

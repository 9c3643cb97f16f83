from torch import Tensor

from mmkernels.hf.families.base import Family


class Idefics3(Family):
    name = "Idefics3 / SmolVLM"
    model_types = ("idefics3", "smolvlm")
    projector_path = "connector.modality_projection"
    global_view = -1

    def grid(self) -> tuple[int, int]:
        """After the pixel shuffle."""
        rows, cols = self.patch_grid()
        return rows // self.config.scale_factor, cols // self.config.scale_factor

    def blank_image(self) -> dict[str, Tensor]:
        return {"pixel_values": super().blank_image()["pixel_values"][None]}

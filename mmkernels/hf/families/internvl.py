from mmkernels.hf.families.llava import Llava


class InternVL(Llava):
    name = "InternVL"
    model_types = ("internvl",)
    global_view = -1

    def grid(self) -> tuple[int, int]:
        """After the pixel shuffle."""
        rows, cols = self.patch_grid()
        return int(rows * self.config.downsample_ratio), int(cols * self.config.downsample_ratio)

import re
from collections.abc import Iterable

from torch import Tensor
from vllm.model_executor.models import llava
from vllm.multimodal import MULTIMODAL_REGISTRY

from mmkernels.vllm.model import WithFamily, WithFixedViews
from mmkernels.vllm.prompts import WithPrompts


class Info(WithFamily, llava.LlavaProcessingInfo):
    def get_num_image_tokens(self, **size: int) -> int:
        return self.family.merged_count(super().get_num_image_tokens(**size))


class Processor(WithPrompts, llava.LlavaMultiModalProcessor):
    pass


@MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=llava.LlavaDummyInputsBuilder)
class Llava(WithFixedViews, llava.LlavaForConditionalGeneration):
    decoder_path = "language_model.model"
    tower_path = "vision_tower.vision_model"
    projector_path = "multi_modal_projector"

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """vLLM's towers keep an inner `vision_model`, which transformers 5 leaves out of the names."""
        outer = re.compile(r"(?<=vision_tower\.)(?!vision_model\.)")
        return super().load_weights((outer.sub("vision_model.", name), weight) for name, weight in weights)

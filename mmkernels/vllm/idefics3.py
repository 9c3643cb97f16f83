from typing import Any

from vllm.model_executor.models import idefics3, smolvlm
from vllm.multimodal import MULTIMODAL_REGISTRY

from mmkernels.vllm.model import WithFamily, WithFixedViews
from mmkernels.vllm.prompts import WithPrompts


class Info(WithFamily, idefics3.Idefics3ProcessingInfo):
    def get_image_repl(self, *, processor: Any, **kwargs: Any) -> str:
        token, count = processor.image_token, processor.image_seq_len
        text = super().get_image_repl(processor=processor, **kwargs)
        return text.replace(token * count, token * self.family.merged_count(count))

    def get_num_image_tokens(self, **kwargs: Any) -> int:
        return self.family.merged_count(super().get_num_image_tokens(**kwargs))


class SmolVLMInfo(Info, smolvlm.SmolVLMProcessingInfo):
    pass


class Processor(WithPrompts, idefics3.Idefics3MultiModalProcessor):
    pass


@MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=idefics3.Idefics3DummyInputsBuilder)
class Idefics3(WithFixedViews, idefics3.Idefics3ForConditionalGeneration):
    decoder_path = "model.text_model"
    tower_path = "model.vision_model"
    projector_path = "model.connector.modality_projection"


@MULTIMODAL_REGISTRY.register_processor(Processor, info=SmolVLMInfo, dummy_inputs=idefics3.Idefics3DummyInputsBuilder)
class SmolVLM(Idefics3):
    pass

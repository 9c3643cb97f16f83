"""The original model, which answers each question once, and the students that share its weights."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel, ProcessorMixin

from mmkernels.hf import patch
from mmkernels.hf.core.state import family_in
from mmkernels.training.distill.answerer import Answerer, Reply, Setup
from mmkernels.training.distill.questions import Question
from mmkernels.training.distill.store import Store, weights_digest
from mmkernels.training.stages import parts_of
from mmkernels.training.twins import twin

MAX_NEW_TOKENS = 32
VISUAL_PARTS = ("projector", "experts", "adapter")  # text alone passes through none of them


class Teacher(Answerer):
    """Patches and freezes the model. No student changes it.

    Args:
        model: A model of a family that has the merger.
        processor: Its processor, with the settings that it is to keep.
        cache: A folder for the tower's outputs and the answers. Any number of models and runs may share one.
        max_new_tokens: The longest answer.
        workers: Processes that decode and preprocess images; 0 for none.
        frames: How many to take from a video file.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        processor: ProcessorMixin,
        cache: str | Path,
        max_new_tokens: int = MAX_NEW_TOKENS,
        workers: int = 0,
        frames: int = 30,
    ) -> None:
        if not isinstance(processor, ProcessorMixin):
            raise ValueError(
                f"distilling needs a model that answers questions about images, got {type(model).__name__}"
            )
        patch(model.eval().requires_grad_(False), processor)
        family = family_in(model)
        if reason := family.unsupported.get("merge_window"):
            raise ValueError(f"{family.name} can't be distilled: {reason}")
        if model.get_output_embeddings() is None:
            raise ValueError(f"distilling needs a model with an LM head, got {type(model).__name__}")
        if not all(weight.is_floating_point() for weight in model.parameters()) or getattr(
            model, "is_quantized", False
        ):
            raise ValueError("the model is quantised; distil the original, and quantise the result")
        super().__init__(model, processor, Setup(Path(cache), weights_digest(model), max_new_tokens, workers, frames))
        generation = model.generation_config.to_json_string()
        self._replies = Store(Path(cache), "answers", self.settings, self.family.options, generation, max_new_tokens)

    def teach(self, questions: Sequence[Question]) -> None:
        """Answer the questions that have no stored answer."""
        new = [question for question in questions if question.key not in self._replies]
        for question, reply in self.replies(new, "The original answers"):
            self._replies[question.key] = reply._asdict()

    def reply(self, question: Question) -> Reply:
        """After `teach`."""
        return Reply(**self._replies[question.key])

    def answer(self, questions: Sequence[Question]) -> list[str]:
        self.teach(questions)
        return [self.text(self.reply(question)) for question in questions]

    def student(
        self, processor: ProcessorMixin | None = None, *, train: Sequence[str] | None = None, **options: Any
    ) -> Answerer:
        """A patched model on this one's weights, with copies of only those that it trains.

        Args:
            processor: The student's own, if it is to see other pixels.
            train: Of a stage's parts. By default the projector, the experts and the adapter, which leave answers to
                text alone as they are. The LM head never trains.
            **options: For `mmkernels.patch`.
        """
        head = set(self.model.get_output_embeddings().parameters())

        def trained(model: PreTrainedModel) -> list[nn.Parameter]:
            parts = parts_of(model)
            return [weight for part in train or VISUAL_PARTS for weight in parts.get(part, ()) if weight not in head]

        model, processor = twin(self.model, own=trained(self.model)), copy.copy(processor or self.processor)
        patch(model, processor, **options)
        if missing := [part for part in train or () if part not in parts_of(model)]:
            raise ValueError(f"the student has no {', '.join(missing)} to train; it has {', '.join(parts_of(model))}")
        model.requires_grad_(False)
        for weight in trained(model):
            weight.requires_grad_(True)
        return Answerer(model, processor, self.setup)

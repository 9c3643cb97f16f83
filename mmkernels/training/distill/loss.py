"""The divergence of the student's next-token distribution from the teacher's, at the answers' positions only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mmkernels.hf.core.state import family_in
from mmkernels.hf.speed import loss as labelled_loss
from mmkernels.training.distill import tower
from mmkernels.training.distill.answerer import Answerer, Batch, Reply
from mmkernels.training.distill.questions import Question


@dataclass
class Lesson:
    """A batch of prompts that the teacher's answers follow."""

    batch: Batch
    predicts: Tensor  # bool [B, T]: the positions from which a token of an answer is predicted
    targets: Tensor  # [positions, width]: the teacher's states there
    weights: Tensor  # [positions]: they sum to 1, and every answer has the same share

    @classmethod
    def of(cls, student: Answerer, questions: Sequence[Question], replies: Sequence[Reply]) -> "Lesson":
        batch = student.batch(questions, [reply.tokens[:-1] for reply in replies])
        mask, lengths = batch.inputs["attention_mask"], torch.tensor([len(reply.tokens) for reply in replies])
        predicts = (mask != 0) & (torch.arange(mask.shape[1]) >= (mask.sum(1) - lengths)[:, None])
        weights = (1 / (lengths * len(lengths))).repeat_interleave(lengths)
        return cls(batch, predicts, torch.cat([reply.states for reply in replies]), weights)


def answer_states(model: PreTrainedModel, lesson: Lesson) -> Tensor:
    """The model's counterpart of `lesson.targets`."""
    with tower.replaying(model, lesson.batch.records):
        states = model.base_model(**tower.to_model(model, lesson.batch.inputs), use_cache=False)[0]
    return states.flatten(0, 1)[lesson.predicts.flatten().nonzero()[:, 0].to(states.device)]


def _chunks(model: PreTrainedModel, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(labelled_loss.CHUNK_LOGITS // model.config.get_text_config().vocab_size, 1)
    return zip(*[tensor.split(rows) for tensor in tensors], strict=True)


def _log_probabilities(model: PreTrainedModel, states: Tensor) -> Tensor:
    return family_in(model).logits(model, states).float().log_softmax(-1)


def divergence(model: PreTrainedModel, lesson: Lesson) -> Tensor:
    """KL(teacher, student), in nats a token.

    The head is frozen, so each chunk's logits are turned into the gradient of its states at once, and dropped.
    """
    states, needs_grad = answer_states(model, lesson), torch.is_grad_enabled()
    losses: list[Tensor] = []
    slopes: list[Tensor] = []
    for own, target in _chunks(model, states.detach(), tower.to_model(model, lesson.targets)):
        wanted = _log_probabilities(model, target)
        found = _log_probabilities(model, own.requires_grad_(needs_grad))
        loss = torch.nn.functional.kl_div(found, wanted, reduction="none", log_target=True).sum(1)
        if needs_grad:
            slopes += torch.autograd.grad(loss.sum(), own)
        losses.append(loss.detach())
        del wanted, found, loss
    per_token = torch.cat(losses)
    if needs_grad:  # adds zero, with the gradient that was found
        per_token = per_token + ((states - states.detach()).float() * torch.cat(slopes)).sum(1)
    return (per_token * lesson.weights.to(per_token.device)).sum()


@torch.no_grad()
def same_next_token(model: PreTrainedModel, lesson: Lesson) -> float:
    """The share of the teacher's answers' positions at which both models find the same token the likeliest."""
    logits, states = family_in(model).logits, answer_states(model, lesson)
    chunks = _chunks(model, states, tower.to_model(model, lesson.targets))
    agrees = torch.cat([logits(model, own).argmax(-1) == logits(model, target).argmax(-1) for own, target in chunks])
    return float(lesson.weights[agrees.cpu()].sum())

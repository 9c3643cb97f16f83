"""The LM head and loss on labelled positions only, in chunks. Most of an MLLM's tokens are visual and have no label."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mmkernels.hf.core.state import call_with
from mmkernels.hf.methods.prompts import IGNORED

CHUNK_LOGITS = 2**26  # 256 MB in fp32


def _summed_loss(head: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    logits = head(hidden[None])[0].float()
    return torch.nn.functional.cross_entropy(logits, targets.to(logits.device), ignore_index=IGNORED, reduction="sum")


def labelled_loss(model: Any, stock: Any, inputs: dict[str, Any]) -> Any:
    """The stock forward's output, with its loss and without logits."""
    inputs = {**inputs}
    labels, targets, return_dict = (
        inputs.pop("labels"),
        inputs.pop("shift_labels", None),
        inputs.pop("return_dict", None),
    )
    collected: list[Tensor] = []
    output = call_with({"hidden_states": collected}, stock, **{**inputs, "logits_to_keep": 1, "return_dict": True})
    if targets is None:
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    hidden, targets = collected[-1].flatten(0, 1), targets.flatten().to(collected[-1].device)
    labelled = targets != IGNORED
    if not torch.compiler.is_compiling():  # which needs static shapes
        hidden, targets = hidden[labelled], targets[labelled]

    head, rows = model.get_output_embeddings(), max(CHUNK_LOGITS // output.logits.shape[-1], 1)
    *earlier, last = zip(hidden.split(rows), targets.split(rows), strict=True)
    # Backward starts with the last chunk, so only the earlier ones' logits need to be dropped and made again.
    losses = [checkpoint(_summed_loss, head, *chunk, use_reentrant=False) for chunk in earlier]
    total = torch.stack([*losses, _summed_loss(head, *last)]).sum()
    count = inputs.get("num_items_in_batch")
    loss = total / torch.as_tensor(labelled.sum() if count is None else count, device=total.device)
    result = type(output)(**{**output, "loss": loss, "logits": None})
    return result.to_tuple() if return_dict is False else result

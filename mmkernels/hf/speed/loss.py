"""The LM head and loss on labelled positions only, in chunks. Most of an MLLM's tokens are visual and have no label."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss

from mmkernels.hf.core.overrides import has_stock_forward, override, override_by_keyword
from mmkernels.hf.core.probe import Checked, Probe, Unrecognised, agree, probing, still_holds
from mmkernels.hf.report import Report
from mmkernels.runtime.private_torch import pass_through

CHUNK_LOGITS = 2**26  # 256 MB in fp32
_IGNORED = -100


class _Collector(threading.local):
    def __init__(self) -> None:
        self.hidden_states: list[Tensor] | None = None


_collector = _Collector()


def _summed_loss(head: nn.Module, hidden: Tensor, targets: Tensor, ignored: int) -> Tensor:
    logits = head(hidden[None])[0].float()
    return nn.functional.cross_entropy(logits, targets.to(logits.device), ignore_index=ignored, reduction="sum")


def _loss(head: nn.Module, hidden: Tensor, vocabulary: int, inputs: dict[str, Any]) -> Tensor:
    targets, ignored = inputs.get("shift_labels"), inputs.get("ignore_index", _IGNORED)
    if targets is None:
        targets = nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=ignored)
    hidden, targets = hidden.flatten(0, 1), targets.flatten().to(hidden.device)
    labelled = targets != ignored
    if not torch.compiler.is_compiling():  # which needs static shapes
        hidden, targets = hidden[labelled], targets[labelled]

    rows = max(CHUNK_LOGITS // vocabulary, 1)
    *earlier, last = zip(hidden.split(rows), targets.split(rows), strict=True)
    # Backward starts with the last chunk, so only the earlier ones' logits need to be dropped and made again.
    losses = [checkpoint(_summed_loss, head, *chunk, ignored, use_reentrant=False) for chunk in earlier]
    total = torch.stack([*losses, _summed_loss(head, *last, ignored)]).sum()
    count = inputs.get("num_items_in_batch")
    return total / torch.as_tensor(labelled.sum() if count is None else count, device=total.device)


def _applies(model: Any, checked: Checked, inputs: dict[str, Any]) -> bool:
    """Without gradients the caller is evaluating, and may need the logits."""
    return (
        inputs.get("labels") is not None
        and torch.is_grad_enabled()
        and model.loss_function is ForCausalLMLoss
        and not inputs.get("output_router_logits")
        and isinstance(kept := inputs.get("logits_to_keep", 0), int)
        and kept == 0
        and still_holds(model, checked)
    )


def _forward(model: Any, stock: Callable[..., Any], checked: Checked, inputs: dict[str, Any]) -> Any:
    """The stock forward's output, with its loss and without logits."""
    if not _applies(model, checked, inputs):
        return stock(**inputs)
    others = {name: inputs[name] for name in inputs if name not in ("labels", "shift_labels", "ignore_index")}
    collected: list[Tensor] = []
    outer, _collector.hidden_states = _collector.hidden_states, collected
    try:
        output = stock(**{**others, "logits_to_keep": 1, "return_dict": True})
    finally:
        _collector.hidden_states = outer
    loss = _loss(model.get_output_embeddings(), collected[-1], output.logits.shape[-1], inputs)
    result = type(output)(**{**output, "loss": loss, "logits": None})
    return result.to_tuple() if inputs.get("return_dict") is False else result


@pass_through
def _collect(base: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _collector.hidden_states is not None and "logits_to_keep" in kwargs:  # Gemma 4's last layers would skip tokens
        kwargs = {**kwargs, "logits_to_keep": 0}
    output = stock(*args, **kwargs)
    if _collector.hidden_states is not None:
        _collector.hidden_states.append(output[0])
    return output


class _BaseOutput(dict[str, Tensor]):
    """Stands for any base model's output: hidden states, and None for every other field."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self.get(name)

    def __missing__(self, index: int) -> Tensor:
        return self["last_hidden_state"]


def _recognise(model: Any) -> Checked:
    names = {child: name for name, child in model.named_children()}
    probe, vocabulary = Probe(model), model.config.get_text_config().vocab_size
    hidden, labels = probe.rows(8), torch.tensor([[_IGNORED, 1, 0, 1, _IGNORED, 1]] * 2)
    probe.stub(names[model.base_model], lambda *args, **kwargs: _BaseOutput(last_hidden_state=hidden))
    probe.stub(names[model.get_output_embeddings()], head := probe.mixer(vocabulary))
    probe.stand_in.loss_function = ForCausalLMLoss
    for inputs in ({"labels": labels}, {"labels": labels, "num_items_in_batch": 3}):
        expected = probe.run_stock(input_ids=labels.clamp(min=0), return_dict=True, **inputs).loss
        if not agree(_loss(head, hidden, vocabulary, inputs)[None], expected[None]):  # type: ignore[arg-type]
            raise Unrecognised("its loss is another")
    checked = probe.checked()  # but for the loss function, which each call looks at
    return checked._replace(settings=tuple(item for item in checked.settings if "loss_function" not in item[0][0]))


def check(model: Any) -> Checked | None:
    """Refuses a model whose loss is not the cross-entropy of its LM head. None if another library has its forward."""
    if model.get_output_embeddings() is None:
        raise ValueError(f"labelled_loss needs a model with an LM head, got {type(model).__name__}")
    if not has_stock_forward(model):
        return None
    try:
        with probing():
            return _recognise(model)
    except Unrecognised as reason:
        raise ValueError(
            f"labelled_loss does not support this {type(model).__name__}: its loss is not the plain cross-entropy of "
            "its LM head, as with logit softcapping, a logit scale or a router's loss"
        ) from reason


def install(model: Any, report: Report) -> None:
    if (checked := check(model)) is None:
        report.notes.append("the loss is left as it is: the model's forward is not transformers' own")
        return
    override(model.base_model, "forward", _collect)
    override_by_keyword(model, "forward", _forward, checked)
    report.changes.append("loss: on labelled positions only; a training step returns no logits")

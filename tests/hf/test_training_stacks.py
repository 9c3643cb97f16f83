"""A patched model under checkpointing, autocast, LoRA, quantisation, Trainer and torch.compile."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch._dynamo.utils import counters

import mmkernels
from mmkernels.hf.speed import loss
from tests.hf.test_lifecycle import logits, trained
from tests.hf.test_parity import assert_same_gradients, run
from tests.support import models
from tests.support.models import (
    FAMILIES,
    assert_differs,
    assert_same,
    build,
    conversation,
    encode,
    picture,
    sample_batch,
)


def labelled(processor, question="What?", size=(40, 28)):
    inputs = encode(processor, conversation([picture(*size), question], "Yes."), conversation("Only text", "No."))
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for row, ids in zip(inputs["labels"], inputs["input_ids"], strict=True):
        row[: (ids == processor.tokenizer.convert_tokens_to_ids(":")).nonzero().max() + 1] = -100
    return inputs


def gradients(model, *batches, **options):
    model.zero_grad()
    total = sum(model(**batch, use_cache=False, **options).loss for batch in batches)
    total.backward()
    return {"loss": total.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen3_vl"])
def test_checkpointing_with_two_forwards_and_one_backward(family, reentrant):
    model, processor = trained(family)
    batches = labelled(processor), labelled(processor, "A longer question?", (20, 50))
    expected = gradients(model.train(), *batches)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with mmkernels.trace() as ran:
        actual = gradients(model, *batches)
    assert sum(count for (op, _), count in ran.items() if op == "routed_qkv") == 8  # each layer ran twice a batch
    assert_same_gradients({name: actual[name] for name in expected}, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("patched_first", [False, True])
def test_a_fused_tower_is_checkpointed_whichever_came_first(patched_first, reentrant):
    stock = models.randomize(hf.AutoModel.from_config(models.TOWERS["clip"]())).train()
    model, pixels = copy.deepcopy(stock), torch.randn(2, 3, stock.config.image_size, stock.config.image_size)
    steps = [lambda: model.gradient_checkpointing_enable({"use_reentrant": reentrant}), lambda: mmkernels.patch(model)]
    for step in reversed(steps) if patched_first else steps:
        step()
    with mmkernels.trace() as ran:
        for each in (stock, model):
            each(pixels).last_hidden_state.sin().sum().backward()
    assert sum(count for (op, _), count in ran.items() if op == "add_layer_norm") == 2 * stock.config.num_hidden_layers
    assert_same_gradients(
        *[{name: p.grad for name, p in each.named_parameters() if p.grad is not None} for each in (model, stock)]
    )


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "smolvlm"])  # stock 5.17 fails on it
def test_bf16_autocast(family, device):
    model, processor = trained(family)
    model, inputs = model.to(device), labelled(processor).to(device)
    exact, errors = gradients(model, inputs), {}
    for name in ("fused", "reference"):
        model.zero_grad()
        with mmkernels.backend(name):
            with torch.autocast(device, torch.bfloat16):
                output = model(**inputs)
            output.loss.backward()
        assert output.logits.dtype == torch.bfloat16
        errors[name] = torch.stack(
            [(p.grad - exact[key]).norm() for key, p in model.named_parameters() if key in exact]
        ).norm()
    assert errors["fused"] <= 3 * errors["reference"]


def with_lora(model, targets=("q_proj", "v_proj", "fc1"), **options):
    torch.manual_seed(5)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, **options))


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_is_never_skipped(order):
    stock, processor = build("llava")
    expected, expected_grads = run(with_lora(stock), sample_batch(processor))
    model = with_lora(build("llava")[0]) if order == "before" else build("llava")[0]
    mmkernels.patch(model)
    model = model if order == "before" else with_lora(model)
    actual, grads = run(model, sample_batch(processor))
    assert_same(actual, expected)
    assert_same_gradients(grads, expected_grads)
    assert_same(logits(model.merge_and_unload(), processor), logits(stock, processor))


def test_an_expert_made_after_lora_starts_from_the_merged_weight():
    model, processor = build("llava_onevision")  # whose projections have biases
    model = with_lora(model)
    expected = logits(model, processor)
    mmkernels.patch(model, processor, visual_experts=True)
    assert_same(logits(model, processor), expected)
    assert_same(logits(model.merge_and_unload(), processor), expected)


@pytest.mark.parametrize(("target", "changes_text"), [("q_proj", True), ("q_expert", False)])
def test_lora_acts_on_its_own_modality(target, changes_text):
    model, processor = trained()
    text = encode(processor, conversation("Only text"))
    before, before_text = logits(model, processor), model(**text).logits
    model = with_lora(model, [target])
    expected = logits(model, processor)
    assert_differs(expected, before)
    (assert_differs if changes_text else assert_same)(model(**text).logits, before_text)
    assert_same(logits(model.merge_and_unload(), processor), expected)


@pytest.mark.parametrize("rank", [None, 2])
def test_lora_saves_the_new_modules(rank, tmp_path):
    def fresh():
        model, processor = build("llava")
        return model, processor, mmkernels.patch(model, processor, **models.ALL_METHODS, expert_rank=rank)

    model, processor, report = fresh()
    model = models.train_new_weights(with_lora(model, modules_to_save=[*report.new_modules, "multi_modal_projector"]))
    for name, weight in model.named_parameters():
        weight.data.add_(0.1 * torch.randn_like(weight) * ("modules_to_save" in name))
    model.save_pretrained(tmp_path / "adapter")
    expected = logits(model, processor)
    loaded = peft.PeftModel.from_pretrained(fresh()[0], tmp_path / "adapter")
    assert_same(logits(loaded, processor), expected)
    assert torch.equal(
        loaded.generate(**sample_batch(processor, "left")), model.generate(**sample_batch(processor, "left"))
    )
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same(logits(mmkernels.from_pretrained(tmp_path / "merged")[0], processor), expected)


class Int8Linear(nn.Linear):
    """Like bitsandbytes' layers: a subclass whose `weight` is not the weight."""

    def __init__(self, source):
        super().__init__(source.in_features, source.out_features, bias=False, device="meta")
        self.step, self.bias = source.weight.abs().max().item() / 127, source.bias
        self.weight = nn.Parameter((source.weight / self.step).round().to(torch.int8), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.step, self.bias)


def hooked(layer):
    """A layer whose weight is right only after its pre-forward hook has run."""
    true = layer.weight.data.clone()
    layer.weight.data.zero_()
    layer.register_forward_pre_hook(lambda module, _: setattr(module.weight, "data", true))
    layer.register_forward_hook(lambda module, *_: setattr(module.weight, "data", torch.zeros_like(true)))
    return layer


@pytest.mark.parametrize("convert", [Int8Linear, hooked])
def test_quantised_and_hooked_layers_run_their_own_forward(convert):
    model, processor = build("llava")
    for module in list(model.modules()):
        for name in {"q_proj", "k_proj", "v_proj", "o_proj", "fc1"} & set(module._modules):
            setattr(module, name, convert(getattr(module, name)))
    expected = logits(model, processor)
    mmkernels.patch(model, processor, visual_experts=True, expert_output=True)
    assert_same(logits(model, processor), expected)


@pytest.mark.parametrize("family", models.cases([name for name in models.EVERY_FAMILY if name != "paligemma"]))
def test_labelled_loss(family, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 3 * 320)
    model, processor = build(family)
    stock, inputs = copy.deepcopy(model), labelled(processor)
    mmkernels.patch(model, labelled_loss=True)
    rows = []
    model.lm_head.register_forward_hook(lambda _, args, out: rows.append(out.shape[:2].numel()))
    assert model(**inputs).logits is None
    assert sum(rows) == (inputs["labels"] != -100).sum() + 2
    assert_same_gradients(gradients(model, inputs), gradients(stock, inputs))
    assert_same(model(**inputs, num_items_in_batch=5).loss, stock(**inputs, num_items_in_batch=5).loss)


def test_trainer(tmp_path):
    model, processor = trained()
    inputs = labelled(processor)
    start = model(**inputs).loss
    arguments = hf.TrainingArguments(
        tmp_path, max_steps=8, learning_rate=3e-3, bf16=True, use_cpu=True, remove_unused_columns=False
    )
    trainer = hf.Trainer(model, arguments, lambda _: labelled(processor), list(range(8)), processing_class=processor)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    loaded, _ = mmkernels.from_pretrained(tmp_path / "final")
    assert loaded(**inputs).loss < start / 2


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_compile_adds_no_graph_breaks(family):
    """These stock models break their own graphs. For one that does not, see the next test."""

    def compile_and_run(model, processor):
        graphs, inputs = [], labelled(processor)
        expected = model(**inputs).logits
        torch.compiler.reset()
        counters.clear()
        assert_same(
            torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(**inputs).logits, expected
        )
        return graphs, set(counters["graph_break"])

    (stock_graphs, stock_breaks), (graphs, breaks) = compile_and_run(*build(family)), compile_and_run(*trained(family))
    assert breaks <= stock_breaks
    assert any("mmkernels.routed_qkv" in graph.code for graph in graphs)
    assert len(compile_and_run(*trained(family, merge_window=1))[0]) <= len(stock_graphs)


@pytest.mark.skipif(
    torch.__version__ < "2.12", reason="torch 2.11 can't compile the stock model's masked_scatter backward"
)
def test_inductor_training_step(device):
    model, processor = trained()
    model, inputs = model.to(device).train(), labelled(processor).to(device)
    expected = gradients(model, inputs)
    torch.compiler.reset()
    model.compile(fullgraph=True)
    actual = gradients(model, inputs)
    # The tower's unread last layer is among a compiled graph's outputs, so it gets zeros in place of no gradient.
    assert not any(actual.pop(name).any() for name in actual.keys() - expected.keys())
    assert_same_gradients(actual, expected)

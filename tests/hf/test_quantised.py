"""With bitsandbytes and torchao, before or after patching, the new weights train and what is saved loads."""

import peft
import pytest
import torch
import transformers as hf

import mmkernels
from mmkernels.hf.adapters import NEW_WEIGHT
from tests.hf.test_adapters import NEW_MODULES, base, logits, lora  # noqa: F401
from tests.hf.test_auto_classes import TRUST, module_cache  # noqa: F401
from tests.support import models
from tests.support.models import ALL_METHODS, assert_differs, assert_same, sample_batch


def quantisation(kind):
    if kind == "torchao":
        return hf.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    pytest.importorskip("bitsandbytes")
    return hf.BitsAndBytesConfig(**{f"load_in_{kind}": True}, bnb_4bit_quant_type="nf4")


def is_quantised(layer):
    return type(layer.weight) is not torch.nn.Parameter


def take_a_step(model, processor):
    """Checks that every new weight which should train gets a gradient."""
    inputs = models.encode(processor, models.conversation([models.picture(), "What?"], "Yes."))
    labels = inputs["input_ids"].masked_fill(torch.arange(inputs["input_ids"].shape[1]) < 20, -100)
    model.train()(**inputs, labels=labels).loss.backward()
    new = {n: w for n, w in model.named_parameters() if NEW_WEIGHT.search(n) and "original_module" not in n}
    assert len(new) >= 14
    for name, weight in new.items():
        is_last_query = "layers.1.self_attn.q_expert" in name  # only the logits at visual tokens depend on it
        assert weight.grad is not None and (is_last_query or weight.grad.any()), name
    torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.05).step()


@pytest.mark.parametrize("rank", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("kind", ["4bit", "8bit", "torchao"])
def test_quantised_models_train_save_and_load(kind, patch_first, rank, base, tmp_path):  # noqa: F811
    def load(path):
        return mmkernels.from_pretrained(path, quantization_config=quantisation(kind), device_map="cpu")

    model, processor = mmkernels.from_pretrained(base) if patch_first else load(base)
    mmkernels.patch(model, processor, **ALL_METHODS, expert_rank=rank)
    models.train_new_weights(model)
    if patch_first:
        exact = logits(model, processor)
        for part in (model, processor):
            part.save_pretrained(tmp_path / "float")
        model, processor = load(tmp_path / "float")
        assert 0 < (logits(model, processor) - exact).norm() < (0.5 if kind == "4bit" else 0.05) * exact.norm()
    assert is_quantised(model.model.language_model.layers[0].self_attn.q_proj)
    assert not is_quantised(model.lm_head)

    before = logits(model, processor)
    model.save_pretrained(tmp_path / "quantised")
    loaded = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "quantised", device_map="cpu", **TRUST)
    assert_same(loaded(**sample_batch(processor)).logits, before)

    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora(modules_to_save=NEW_MODULES))
    take_a_step(model, processor)
    assert_differs(logits(model, processor), before)
    model.save_pretrained(tmp_path / "adapter")
    assert_same(logits(*load(tmp_path / "adapter")), logits(model, processor))


@pytest.mark.parametrize("patch_first", [True, False])
def test_torchao_in_place(patch_first, base, tmp_path):  # noqa: F811
    torchao = pytest.importorskip("torchao.quantization")

    def prepare():
        model, processor = mmkernels.from_pretrained(base)
        mmkernels.patch(model, processor, **(ALL_METHODS if patch_first else {}))
        torchao.quantize_(models.train_new_weights(model), torchao.Int8WeightOnlyConfig())
        mmkernels.patch(model, processor, **ALL_METHODS)
        return model if patch_first else models.train_new_weights(model), processor

    model, processor = prepare()
    before = logits(model, processor)
    model = peft.get_peft_model(model, lora(modules_to_save=NEW_MODULES))
    assert_same(logits(model, processor), before)
    take_a_step(model, processor)
    model.save_pretrained(tmp_path)
    assert_same(logits(peft.PeftModel.from_pretrained(prepare()[0], tmp_path), processor), logits(model, processor))

"""On a real engine, trained checkpoints give transformers' tokens and log-probabilities."""

import gc

import numpy as np
import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import mmkernels
from tests.support.models import ALL_METHODS, conversation, encode, picture
from tests.vllm.checkpoints import save

NEW_TOKENS = 6
MERGED = {"merge_window": 2, "visual_experts": True}
# Steps of 16 tokens cut through images, and mix one request's prefill with others' decoding.
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,
    "enable_prefix_caching": True,
    "block_size": 32,
}
CASES = {
    "llava": ({"family": "llava", **ALL_METHODS, "expert_output": True}, {}),
    "llava_siglip_low_rank": (
        {"family": "llava", "parts": ("siglip", "qwen3"), **ALL_METHODS, "expert_rank": 2, "expert_output": True},
        {},
    ),
    "smolvlm": ({"family": "smolvlm", **ALL_METHODS, "merge_window": (1, 2)}, {}),
    "qwen2_5_vl": ({"family": "qwen2_5_vl", **MERGED, "prompt_cls": True}, {}),
    "qwen3_vl": ({"family": "qwen3_vl", **MERGED, "prompt_cls": True, "expert_output": True}, {}),
    "idefics3_two_ranks": (
        {"family": "idefics3", "text": {"attention_bias": True}, **ALL_METHODS, "expert_output": True},
        {"tensor_parallel_size": 2},
    ),
    "low_rank_two_ranks": (
        {"family": "llava", "text": {"num_key_value_heads": 1}, **MERGED, "expert_rank": 2, "expert_output": True},
        {"tensor_parallel_size": 2},
    ),
}


class Pair:
    """One checkpoint in vLLM and in transformers."""

    def __init__(self, folder, checkpoint, engine):
        self.model, self.processor = save(folder, **checkpoint)
        self.engine, self.is_local = LLM(str(folder), **ENGINE | engine), "tensor_parallel_size" not in engine
        self.media_tokens = [token for token in self.processor.tokenizer.added_tokens_decoder if token > 2]

    def check(self, *chats):
        """Runs the chats as one batch."""
        requests = []
        for chat in chats:
            images = [part["image"] for turn in chat for part in turn["content"] if part["type"] == "image"]
            text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
            requests.append({"prompt": text, "multi_modal_data": {"image": images} if images else {}})
        outputs = self.generate(requests)
        for chat, output in zip(chats, outputs, strict=True):
            self.compare(encode(self.processor, chat), output)
        return outputs

    def generate(self, requests):
        banned = dict.fromkeys(self.media_tokens, -100.0)
        greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=5, ignore_eos=True, logit_bias=banned)
        return self.engine.generate(requests, greedy, use_tqdm=False)

    def compare(self, inputs, output):
        settings = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "suppress_tokens": self.media_tokens}
        expected = self.model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
        (answer,) = output.outputs
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert list(answer.token_ids) == expected.sequences[0, -NEW_TOKENS:].tolist()
        for found, logits in zip(answer.logprobs, expected.logits, strict=True):
            actual = torch.tensor([entry.logprob for entry in found.values()])
            torch.testing.assert_close(actual, logits[0].log_softmax(0)[list(found)], rtol=0, atol=2e-4)


@pytest.fixture(scope="module", params=CASES)
def pair(request, tmp_path_factory):
    made = Pair(tmp_path_factory.mktemp(request.param), *CASES[request.param])
    yield made
    made.engine.llm_engine.engine_core.shutdown()
    del made.engine
    cleanup_dist_env_and_memory()
    gc.collect()


def test_a_mixed_batch_in_small_steps(pair):
    pair.check(
        conversation([picture(), "What?"]),
        conversation("Only text, but long enough to take a few steps."),
        conversation(["Is ", picture(70, 66, 1), " like ", picture(20, 50, 2), "?"]),
        conversation([picture(seed=3), "Who?"], "Me.", ["And here?", picture(30, 30, 4)]),
        conversation("Hi"),
        conversation([picture(), "What?"], "A cat.", "Are you sure?"),
    )


def test_one_image_under_two_prompts_and_from_the_prefix_cache(pair):
    """The prompts differ only after several whole blocks, so a key on the image alone would share those."""
    image, start = picture(seed=5), "Look at this closely, and take as much time as you need for it. " * 2
    first, second = (conversation([image, start + question]) for question in ("What colour?", "How many?"))
    pair.check(first)
    (other,) = pair.check(second)
    assert (other.num_cached_tokens > 0) != hasattr(pair.model.model, "prompt_adapter")
    assert all(again.num_cached_tokens >= 96 for again in pair.check(first, second))


def test_a_video(pair):
    if "video" not in pair.engine.llm_engine.renderer.mm_processor.info.supported_mm_limits:
        pytest.skip("vLLM takes only images for this family")
    frames = np.stack([np.asarray(picture(24, 40, seed)) for seed in range(4)])
    metadata = {"fps": 2.0, "duration": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
    text = pair.processor.apply_chat_template(conversation([frames, "What moves?"]), add_generation_prompt=True)
    media = {"video": (frames, metadata | {"do_sample_frames": False})}
    (output,) = pair.generate([{"prompt": text, "multi_modal_data": media}])
    pair.compare(pair.processor(text=text, videos=[frames], video_metadata=[metadata], return_tensors="pt"), output)


def test_memory_is_planned_for_merged_images(pair):
    processor = pair.engine.llm_engine.renderer.mm_processor
    planned = processor.info.get_mm_max_tokens_per_item(512, {"image": 1})
    planned = planned["image"] if planned else _dummy_tokens(processor)
    sizes = [(512, 512), (8, 512), (24, 168), (72, 56)]
    batches = [encode(pair.processor, conversation([picture(*size), "?"]))["input_ids"] for size in sizes]
    assert planned == max(int((ids == pair.model.config.image_token_id).sum()) for ids in batches)


def _dummy_tokens(processor):
    (place,) = processor.get_dummy_mm_inputs({"image": 1})["mm_placeholders"]["image"]
    return place.get_num_embeds()


def test_our_ops_ran(pair):
    if not pair.is_local:
        pytest.skip("the ranks are other processes")
    request = {"prompt": pair.processor.apply_chat_template(conversation([picture(), "Hi"]))}
    with mmkernels.trace() as ran:
        pair.engine.generate(request | {"multi_modal_data": {"image": picture(seed=6)}}, SamplingParams(max_tokens=1))
    ops = {op for op, _ in ran}
    assert any(op.startswith("window_merge") for op in ops)
    is_low_rank = hasattr(pair.model.get_decoder().layers[0].self_attn.q_expert, "up")
    assert is_low_rank or "routed_linear" in ops

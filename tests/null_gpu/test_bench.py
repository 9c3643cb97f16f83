"""`mmkernels bench` through the whole CUDA path, at the size of LLaVA-1.5-7B."""

import json
import resource

import transformers as hf

from mmkernels.cli import main


def test_a_7b_model_with_random_weights(tmp_path):
    hf.LlavaConfig(text_config={"vocab_size": 32064}).save_pretrained(tmp_path)
    options = ["--random-weights", "--rounds", "1", "--max-new-tokens", "2", "--visual-experts", "--merge-window", "2"]
    assert main(["bench", str(tmp_path), *options, "--cuda-graphs", "--json", str(tmp_path / "out.json")]) == 0
    stock, patched, methods = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (stock["prompt_tokens"], methods["prompt_tokens"]) == (32 + 576, 32 + 144)
    assert 14e9 < stock["inference_peak_bytes"] < 2 * 14e9 < stock["training_peak_bytes"]
    assert not stock["kernels"]
    assert patched["kernels"]["rms_norm (gpu)"] > 32
    assert (methods["kernels"]["routed_qkv (gpu)"], methods["kernels"]["window_merge (gpu)"]) == (32, 1)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 4 * 2**20  # KiB; device memory is never touched

"""Speed targets, as a peer's time or memory over ours: `python -m benchmarks.targets RESULTS` says which are met."""

import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import measured
from benchmarks.report.text import span, table


class Target(NamedTuple):
    work: str
    pattern: str  # matches the names of the cases
    peers: tuple[str, ...]  # the fastest of them counts
    ratio: float
    ours: str = "mmkernels"
    measure: str = "seconds"


_FORWARD = r"(?!tiny).*forward\]"
_PREFILL = r"(?!tiny).*(contiguous|scattered), forward\]"
_DENSE = ("dense", "dense, compiled RoPE", "dense oneDNN, compiled RoPE")
_EAGER_MERGE = ("eager, with transposes",)
_STOCK = ("stock", "stock, fp32")
_ENGINES = (*_STOCK, "OpenVINO", "llama.cpp")
_TODAY = ("eager", *_EAGER_MERGE, "SDPA", "gather/scatter", *_STOCK)
_WITH_LIGER = "mmkernels + Liger-Kernel"
_ATTENTION = ("cuDNN", "flash", "FlexAttention")

TARGETS = {
    "cpu": [
        Target("first token", "test_generate", _ENGINES, 1.15),
        Target("first token, experts", "test_generate", _ENGINES, 1.15, "mmkernels, experts"),
        Target("decode", "test_generate", _ENGINES, 1.05, measure="seconds_per_token"),
        Target("decode, experts", "test_generate", _ENGINES, 1.05, "mmkernels, experts", "seconds_per_token"),
        Target("LoRA step, bf16", r"lora_step\[bf16", _STOCK, 1.8),
        Target("Qwen2.5-VL's tower, bf16", r"qwen_tower\[bf16", _STOCK, 1.8),
        Target("compiled, against compiled stock", "compiled", _STOCK, 1),
        # The rest are set for x86 with AVX-512 and its bf16 instructions.
        Target("merge", rf"merge\[\w+-{_FORWARD}", _EAGER_MERGE, 8),
        Target("merge, bf16", rf"merge\[bf16-{_FORWARD}", ("torch.compile",), 1.3),
        Target("merge, fp32", rf"merge\[fp32-{_FORWARD}", ("torch.compile",), 1),
        Target("merge backward", r"merge\[.*backward", _EAGER_MERGE, 4),
        Target("attention forward, bf16", rf"test_attention\[bf16-{_FORWARD}", ("SDPA",), 4),
        Target("attention forward, fp32", rf"test_attention\[fp32-{_FORWARD}", ("SDPA",), 2.2),
        Target("attention forward", rf"test_attention\[\w+-{_FORWARD}", ("OpenVINO",), 1.1),
        Target("attention forward + backward, bf16", r"test_attention\[bf16.*backward", ("SDPA",), 2.5),
        Target("attention forward + backward, fp32", r"test_attention\[fp32.*backward", ("SDPA",), 2),
        Target("routed QKV + RoPE", rf"routed_qkv\[\w+-{_PREFILL}", ("dense",), 1),
        Target("routed QKV + RoPE", rf"routed_qkv\[\w+-{_PREFILL}", _DENSE, 1),
        Target("routed QKV + RoPE", rf"routed_qkv\[\w+-{_PREFILL}", ("gather/scatter",), 1.2),
        Target("SmolVLM prefill, fp32", r"smolvlm_prefill\[fp32", ("stock",), 2.2),
        Target("SmolVLM prefill, bf16", r"smolvlm_prefill\[bf16", ("stock",), 1.6),
        Target("SmolVLM prefill, fp32", r"smolvlm_prefill\[fp32", ("stock, compiled tower",), 2),
        Target("SmolVLM prefill, bf16", r"smolvlm_prefill\[bf16", ("stock, compiled tower",), 1.4),
        Target("decode with experts", r"test_decode", ("stock",), 0.97),
        Target("training step, fp32", r"training_step\[fp32", ("stock",), 2),
        Target("training step, bf16", r"training_step\[bf16", ("stock",), 1.5),
        Target("training step, activation memory", r"training_step", ("stock",), 1 / 0.7, measure="saved_bytes"),
        Target("every case, tiny inputs included", r"", _TODAY, 0.95),
        Target("split_image", r"split_image", ("PIL",), 2),
    ],
    "cuda": [
        Target("merge, 256 frames", r"merge\[.*, 256,", _EAGER_MERGE, 3),
        Target("merge, 1 to 13 views", r"merge\[bf16-CLIP.*, (1|13), 2, forward", (*_EAGER_MERGE, "torch.compile"), 2),
        Target("routed QKV + RoPE from 8k tokens", r"8B, (8192|32768), \w+, forward\]", _DENSE, 1 / 1.05),
        Target("routed QKV + RoPE, 1k tokens", r"8B, 1024", _DENSE, 1 / 1.2),
        Target("routed QKV + RoPE, forward + backward", r"8B.*backward", _DENSE, 1 / 1.2),
        Target("routed QKV + RoPE, 1k tokens", r"8B, 1024", ("gather/scatter",), 2),
        Target("routed QKV + RoPE from 8k tokens", r"8B, (8192|32768)", ("gather/scatter",), 1.3),
        Target("attention forward, 257 tokens", r"attention\[bf16-CLIP-L/224.*forward\]", _ATTENTION, 1.5),
        Target(
            "attention forward, 577 and 1025",
            r"attention\[bf16-(CLIP-L/336|InternViT-300M).*forward\]",
            _ATTENTION,
            1.2,
        ),
        Target("attention forward + backward, D 64", r"attention\[bf16-CLIP.*backward", _ATTENTION, 1.15),
        Target("attention, every shape", r"test_attention\[", _ATTENTION, 0.97),
        Target("a default patch", r"default_patch", ("stock",), 0.97),
        Target("a default patch, memory", r"default_patch", ("stock",), 1, measure="peak_bytes"),
        Target("ViT-L/14-336 tower", r"clip_tower", ("stock",), 2, "mmkernels, graphs"),
        Target("ViT-L/14-336 tower", r"clip_tower", ("stock, compiled",), 1.2, "mmkernels, graphs"),
        Target("first token, window 3", r"merger_windows", ("window 1",), 6, "window 3"),
        Target("prompt CLS, 128 tokens", r"prompt_cls\[1-128", ("plain CLS",), 1 / 1.014, "prompt CLS"),
        Target("prompt CLS, half the tokens", r"prompt_cls\[16", ("plain CLS",), 1.24, "prompt CLS, half the tokens"),
        Target("training step", r"training_step", ("stock",), 1.3, _WITH_LIGER),
        Target("training step", r"training_step", ("Liger-Kernel",), 1.1, _WITH_LIGER),
        Target("training step, activation memory", r"training_step", ("stock",), 2.5, _WITH_LIGER, "saved_bytes"),
        Target("every case, tiny inputs included", r"", _TODAY, 0.95),
    ],
}


def summary(results: measured.Results) -> str:
    rows = []
    for target in TARGETS[results.machine["device"]]:
        cases = results.matching(target.pattern)
        found = [case.speedups(target.peers, target.measure, target.ours) for case in cases]
        if medians := [statistics.median(ratios) for ratios in found if ratios]:
            met = f"{sum(median >= target.ratio for median in medians)} of {len(medians)}"
            peers = [peer for peer in target.peers if any(peer in case.providers() for case in cases)]
            rows.append([target.work, "; ".join(peers), span([target.ratio]), span(medians), met])
    return table(["work", "against the fastest of", "target", "measured", "cases that meet it"], rows)


if __name__ == "__main__":
    print(summary(measured.read(Path(sys.argv[1]), least_processes=1)))

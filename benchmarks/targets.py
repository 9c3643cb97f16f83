"""Speed targets, as a peer's time or memory over ours in one run. The report prints each beside what was measured."""

from typing import NamedTuple


class Target(NamedTuple):
    work: str
    pattern: str  # matches the ids of the cases
    peers: tuple[str, ...]  # the fastest of them counts
    ratio: float
    ours: str = "mmkernels"
    measure: str = "seconds"


_FORWARD = r"(?!tiny).*forward\]"
_PREFILL = r"(?!tiny).*(contiguous|scattered), forward\]"
_DENSE = ("dense", "dense, compiled RoPE", "dense oneDNN, compiled RoPE")
_TODAY = ("eager", "SDPA", "gather/scatter", "stock")
_WITH_LIGER = "mmkernels + Liger-Kernel"
_ATTENTION = ("cuDNN", "flash", "FlexAttention")

TARGETS = {
    # Set for x86 with AVX-512 and its bf16 instructions.
    "cpu": [
        Target("merge", rf"merge\[\w+-{_FORWARD}", ("eager",), 8),
        Target("merge, bf16", rf"merge\[bf16-{_FORWARD}", ("torch.compile",), 1.3),
        Target("merge, fp32", rf"merge\[fp32-{_FORWARD}", ("torch.compile",), 1),
        Target("merge backward", r"merge\[.*backward", ("eager",), 4),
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
        Target("merge, 256 frames", r"merge\[.*, 256,", ("eager",), 3),
        Target("merge, 1 to 13 views", r"merge\[bf16-CLIP.*, (1|13), 2, forward", ("eager", "torch.compile"), 2),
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
        Target("ViT-L/14-336 tower", r"clip_tower", ("stock",), 2),
        Target("ViT-L/14-336 tower", r"clip_tower", ("stock, compiled",), 1.2),
        Target("training step", r"training_step", ("stock",), 1.3, _WITH_LIGER),
        Target("training step", r"training_step", ("Liger-Kernel",), 1.1, _WITH_LIGER),
        Target("training step, activation memory", r"training_step", ("stock",), 2.5, _WITH_LIGER, "saved_bytes"),
        Target("every case, tiny inputs included", r"", _TODAY, 0.95),
    ],
}

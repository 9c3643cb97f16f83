"""The configurations that the tuner tries for each kernel, besides the one that the tables give."""

from mmkernels.runtime.tuning import Config


def _attention(own: int, swept: int, warps: int, stages: int, **more: int) -> Config:
    return {"BLOCK_OWN": own, "BLOCK_SWEPT": swept, "num_warps": warps, "num_stages": stages, **more}


def _hopper(groups: int, keys: int, blocks: int = 1, overlap: bool = False, turns: bool = False) -> Config:
    """The CUDA kernel. Triton's tiles serve the strides that it can't."""
    return _attention(64, 64, 4, 3, GROUPS=groups, KEYS=keys, BLOCKS=blocks, OVERLAP=overlap, TURNS=turns)


def _product(m: int, n: int, k: int, warps: int, stages: int, **more: int) -> Config:
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages, **more}


# A multiprocessor has 65,536 registers: a cap of 128 fits 16 warps, and one of 168 fits 12.
_ATTENTION_FORWARD = [
    _attention(64, 64, 4, 3),
    _attention(64, 64, 4, 2, maxnreg=168),
    _attention(64, 64, 4, 2, maxnreg=128),
    _attention(64, 128, 4, 2),
    _attention(128, 64, 4, 3),
    _attention(128, 64, 8, 3),
    _attention(128, 64, 8, 3, maxnreg=128),
    _attention(128, 128, 8, 2),
]
_ATTENTION_SPECIALIZED = [
    _attention(128, 64, 4, 3, WARP_SPECIALIZE=True),
    _attention(128, 128, 4, 2, WARP_SPECIALIZE=True),
]
# By the class of the head size, since the output's registers grow with it.
_ATTENTION_HOPPER = {
    "d64": [
        _hopper(3, 128, overlap=True),
        _hopper(3, 128, overlap=True, turns=True),
        _hopper(3, 96, overlap=True),
        _hopper(3, 96, overlap=True, turns=True),
        _hopper(3, 128),
        _hopper(3, 192),
        _hopper(3, 192, turns=True),
        _hopper(4, 96),
        _hopper(4, 96, turns=True),
        _hopper(4, 64, overlap=True),
        _hopper(2, 192, overlap=True, turns=True),
        _hopper(2, 128, overlap=True, turns=True),
        _hopper(2, 80, blocks=2),
        _hopper(5, 48),
    ],
    "d96": [
        _hopper(3, 128),
        _hopper(3, 96, overlap=True),
        _hopper(3, 96, overlap=True, turns=True),
        _hopper(2, 128, overlap=True, turns=True),
        _hopper(4, 64),
    ],
    "d128": [
        _hopper(2, 128, overlap=True),
        _hopper(2, 128, overlap=True, turns=True),
        _hopper(3, 96),
        _hopper(3, 64, overlap=True, turns=True),
    ],
}
_ATTENTION_BACKWARD = [
    _attention(64, 32, 4, 3),
    _attention(64, 32, 4, 2, maxnreg=168),
    _attention(64, 64, 4, 3),
    _attention(64, 64, 4, 2, maxnreg=168),
    _attention(64, 128, 4, 2),
    _attention(128, 32, 8, 3),
    _attention(128, 64, 8, 3),
]
_ATTENTION_WINDOWS = [
    _attention(64, 32, 4, 1),
    _attention(64, 32, 4, 1, maxnreg=128),
    _attention(64, 64, 4, 1),
    _attention(64, 64, 4, 1, maxnreg=128),
    _attention(64, 64, 4, 1, maxnreg=168),
    _attention(64, 64, 4, 2),
]
_ATTENTION_FP32 = [
    _attention(32, 16, 8, 2),
    _attention(32, 32, 4, 2),
    _attention(64, 16, 4, 2),
    _attention(64, 32, 4, 2),
]

_PRODUCT_POINTERS = [
    _product(64, 64, 64, 4, 5),
    _product(64, 128, 64, 4, 4),
    _product(128, 128, 32, 8, 5),
    _product(128, 128, 64, 8, 3),
    _product(128, 256, 32, 8, 4),
    _product(128, 256, 64, 8, 3),
]
_PRODUCT_TMA = [
    _product(64, 128, 64, 4, 5, TMA=True),
    _product(64, 256, 64, 8, 4, TMA=True),
    _product(128, 128, 64, 4, 4, TMA=True),
    _product(128, 128, 64, 8, 5, TMA=True),
    _product(128, 256, 64, 8, 3, TMA=True),
    _product(128, 256, 64, 8, 4, TMA=True),
]
_DENSE_SPECIALIZED = [
    _product(128, 128, 64, 4, 5, TMA=True, WARP_SPECIALIZE=True),
    _product(128, 256, 64, 4, 3, TMA=True, WARP_SPECIALIZE=True),
]
_PRODUCT_FP32 = [_product(32, 128, 16, 8, 3), _product(64, 64, 16, 8, 3), _product(64, 128, 32, 8, 3)]


def for_key(key: str, architecture: int) -> list[Config]:
    """Triton specialises a loop's warps on sm_90 only if TMA does all its loads, which rules out masks and gathers."""
    kernel, arithmetic, *classes = key.split("/")
    if not kernel.startswith("attention"):
        if arithmetic != "half":
            return _PRODUCT_FP32
        can_specialize = kernel == "dense_forward" and architecture == 90
        return _PRODUCT_POINTERS + _PRODUCT_TMA * (architecture >= 90) + _DENSE_SPECIALIZED * can_specialize
    if arithmetic != "half":
        return _ATTENTION_FP32
    if "windows" in classes:
        return _ATTENTION_WINDOWS
    if kernel != "attention_forward":
        return _ATTENTION_BACKWARD
    if "plain" not in classes or architecture != 90:
        return _ATTENTION_FORWARD
    return _ATTENTION_FORWARD + _ATTENTION_SPECIALIZED + _ATTENTION_HOPPER[classes[0]]

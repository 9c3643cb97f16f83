import torch
from torch import Tensor

from mmkernels.runtime.checks import check_values


def check_bounds(cu_seqlens: Tensor | None, tokens: int) -> None:
    if cu_seqlens is not None:
        ends = torch.stack((cu_seqlens[0] == 0, cu_seqlens[-1] == tokens))
        valid = torch.cat((ends, cu_seqlens[1:] >= cu_seqlens[:-1])).all()
        check_values(valid, f"cu_seqlens must start at 0, never decrease, and end at the token count {tokens}")

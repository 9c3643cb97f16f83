"""Patch embeddings as matrix products, which are faster on a CPU and leave the tokens' channels dense."""

from collections.abc import Callable

from torch import Tensor, nn

from mmkernels.nn.plain import has_torch_forward
from mmkernels.ops.dense.op import linear
from mmkernels.runtime import backends

_MAX_COLOURS = 4


def is_patch_embedding(module: nn.Module) -> bool:
    """A convolution that cuts pixels into patches."""
    return (
        isinstance(module, (nn.Conv2d, nn.Conv3d))
        and has_torch_forward(module)
        and module.stride == module.kernel_size
        and module.kernel_size[-1] > 1
        and (module.padding == "valid" or not any(module.padding))
        and {*module.dilation, module.groups} == {1}
        and module.in_channels <= _MAX_COLOURS
    )


def embed_patches(convolution: nn.Conv2d | nn.Conv3d, stock: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    weight, patches = convolution.weight, input
    if not input.is_cpu or input.dim() != weight.dim() or type(weight) is not nn.Parameter:
        return stock(input)
    if not backends.use_kernels(input) or not is_patch_embedding(convolution):
        return stock(input)
    for dim, size in enumerate(weight.shape[2:], 2):
        patches = patches.unfold(dim, size, size)
    grid_dims = weight.dim() - 2
    rows = patches.movedim(1, grid_dims + 1).flatten(grid_dims + 1)  # [B, *grid, colours * pixels]
    return linear(rows, weight.flatten(1), convolution.bias).movedim(-1, 1)

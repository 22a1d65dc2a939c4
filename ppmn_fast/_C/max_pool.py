"""The max-pool for inference on the CPU. Maps are contiguous [N, H, W, C]."""

from torch import Tensor

from ppmn_fast._C.library import launch, maps


def max_pool(x: Tensor, size: int, stride: int, padding: int, relu: bool, out: Tensor) -> None:
    launch("max_pool", x.dtype, maps(x), (x.shape[2], out.shape[2], size, stride, padding), relu, maps(out))

"""The light head's kernels on the CPU."""

from torch import Tensor

from ppmn_fast._C.library import described, launch, maps
from ppmn_fast.kernels.geometry import Pairs, Pooling


def pointwise_forward(
    pairs: Pairs, packed: Tensor, bias: Tensor, pooling: Pooling, out: Tensor, winners: Tensor | None
) -> None:
    weights = packed.data_ptr(), bias.data_ptr()
    launch("pointwise_forward", out.dtype, described(pairs), *weights, pooling, maps(out), maps(winners))


def pointwise_backward(
    pairs: Pairs, weight: Tensor, pooling: Pooling, grad: Tensor, winners: Tensor, sums: tuple[Tensor, Tensor, Tensor]
) -> None:
    """Adds to `sums`, the float32 gradients of a, b and the weight ([outputs, 1, channels])."""
    matrix = weight.flatten(1).to(grad.dtype).float().contiguous()[None]
    targets = maps(sums[0]), maps(sums[1]), maps(sums[2].transpose(0, 1))
    launch(
        "pointwise_backward", grad.dtype, described(pairs), maps(matrix), pooling, maps(grad), maps(winners), *targets
    )

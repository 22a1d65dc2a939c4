"""Moving any network's convolutions onto our kernels."""

from torch import nn

from ppmn_fast.nn.layers import Conv2d, Module, unlike_same_conv
from ppmn_fast.ops import policy


def reason_to_leave(conv: nn.Conv2d) -> str | None:
    return unlike_same_conv(conv) or policy.against_weights([conv.weight])


def accelerate(net: Module, verbose: bool = False) -> Module:
    """Moves each convolution that can gain onto our kernels, in place, and returns the network.

    A layer stays the same object, so the state_dict, hooks and optimisers carry on. On each call it still takes
    PyTorch's own kernel if that is faster for the input. `verbose` prints each layer's fate, with the reason.

    >>> net = accelerate(nn.Sequential(nn.Conv2d(3, 64, 3, 2), nn.Conv2d(64, 64, 3, padding=1)), verbose=True)
    0: left, because it has a stride
    1: moved
    """
    for name, conv in net.named_modules():
        if isinstance(conv, nn.Conv2d):
            reason = reason_to_leave(conv)
            if reason is None:
                conv.__class__ = Conv2d
            if verbose:
                print(f"{name}: left, because {reason}" if reason else f"{name}: moved")
    return net

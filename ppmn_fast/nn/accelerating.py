"""Moving any network's convolutions onto our kernels."""

from torch import nn

from ppmn_fast.nn.layers import Conv2d, unlike_same_conv
from ppmn_fast.nn.siblings import Siblings, groups_in
from ppmn_fast.ops import policy


def reason_to_leave(conv: nn.Conv2d) -> str | None:
    return unlike_same_conv(conv) or policy.against_weights([conv.weight])


def accelerate[Module: nn.Module](net: Module, verbose: bool = False) -> Module:
    """Moves each convolution that can gain onto our kernels, in place, and returns the network.

    A layer stays the same object, so the state_dict, hooks and optimisers carry on. On each call it still takes
    PyTorch's own kernel if that is faster for the input. `verbose` prints each layer's fate, with the reason.

    >>> net = accelerate(nn.Sequential(nn.Conv2d(3, 64, 3, 2), nn.Conv2d(64, 64, 3, padding=1)), verbose=True)
    0: left, because it has a stride
    1: moved
    """
    convs = {name: conv for name, conv in net.named_modules() if isinstance(conv, nn.Conv2d)}
    reasons = {conv: reason_to_leave(conv) for conv in convs.values()}
    moved = {conv for conv, reason in reasons.items() if reason is None}
    joined = {conv: group for group in groups_in(net, moved) for conv in group}
    for name, conv in convs.items():
        fate = f"left, because {reasons[conv]}"
        if conv in moved:
            conv.__class__, fate = Conv2d, "moved"
        if conv in joined and isinstance(conv, Conv2d):
            conv.siblings, fate = Siblings(joined[conv]), f"moved, as one of a pyramid of {len(joined[conv])}"
        if verbose:
            print(f"{name}: {fate}")
    return net

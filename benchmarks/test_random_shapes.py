"""Whether `auto` is ever slower than PyTorch, on convolutions that nobody tuned for."""

import copy
import math
import random
import statistics
from collections import defaultdict

import pytest
import torch
from torch import nn

from benchmarks.cases import DTYPES, calls, with_backward
from benchmarks.conftest import DEVICE, check_result, seconds_of_each
from ppmn_fast import accelerate, explain

COUNT, SLOWEST_ALLOWED = 200, 0.95
OPERATIONS = 2e7, 3e9  # of a forward pass; the first takes about a tenth of a millisecond


def random_layers():
    draw = random.Random(0)

    def between(low, high):
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    while True:
        channels, width = (between(2, 64) * draw.choice([8, 8, 8, 7]) for _ in range(2))
        size, rate = draw.choice([3, 3, 3, 5]), draw.choice([1, 1, 1, 2, 3, 6, 12])
        shape = between(1, 64), channels, between(4, 112), between(4, 112)
        if OPERATIONS[0] < 2 * math.prod(shape) * width * size**2 < OPERATIONS[1]:
            layout = draw.choice([torch.channels_last, torch.contiguous_format])
            yield nn.Conv2d(channels, width, size, padding=rate * (size // 2), dilation=rate), shape, layout


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_shapes(note, dtype):
    ratios, on_kernels = defaultdict(list), defaultdict(list)
    for _, (plain, shape, layout) in zip(range(COUNT), random_layers()):
        x = torch.randn(shape).to(DEVICE, getattr(torch, dtype), memory_format=layout).requires_grad_()
        plain.to(DEVICE, x.dtype, memory_format=layout)
        layers = accelerate(copy.deepcopy(plain)), plain
        forward = calls(layers, x)
        works = {
            "forward": [torch.no_grad()(one) for one in forward],
            "forward and backward": [
                with_backward(one, [x, *layer.parameters()]) for one, layer in zip(forward, layers)
            ],
        }
        for name, forms in works.items():
            check_result(f"{name} of {plain}", forms[1](), forms[0](), dtype, is_part=False)
            ours, theirs = seconds_of_each(forms, 0.02).values()
            if theirs / ours < SLOWEST_ALLOWED:  # a second look, so that a slow spell of the machine does not count
                ours, theirs = seconds_of_each(forms, 0.2).values()
            ratios[name].append(theirs / ours)
            with explain(layers[0]) as choices:
                forms[0]()
            if any(choice.backend != "reference" for choice in choices):
                on_kernels[name].append(theirs / ours)
            if theirs / ours < SLOWEST_ALLOWED:
                print(f"{theirs / ours:.2f}x, {1e3 * theirs:.2f} ms: {name} of {plain} on {shape}, {layout}")
    for name, found in ratios.items():
        slow = sum(ratio < SLOWEST_ALLOWED for ratio in found)
        text = f"{slow} lose over 5%, and the worst has {min(found):.2f}x"
        if ours := on_kernels[name]:
            text += (
                f". The {len(ours)} that take our kernels have {min(ours):.2f}x at worst, "
                f"{statistics.median(ours):.2f}x at the median and {max(ours):.2f}x at best"
            )
        note(f"`accelerate` on {COUNT} random layers, {dtype}, {name}", text)

"""Muon (Jordan et al., 2024) for convolutions: momentum, with each update made nearly orthogonal.

torch.optim.Muon takes only 2-D parameters, and on a CPU its whole-matrix products cost a sixth of a step.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
BLOCK = 128  # rows that are made orthogonal together


def _two_steps(gram: Tensor) -> Tensor:
    """What two Newton-Schulz steps multiply a matrix by, from its Gram matrix. More would be unstable in bfloat16."""

    def factor(gram: Tensor) -> Tensor:
        out = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        out.diagonal(0, 1, 2).add_(3.4445)
        return out

    first = factor(gram)
    return factor(first @ gram @ first) @ first


def orthogonalised(batches: Sequence[Tensor]) -> list[Tensor]:
    """Pushes the singular values of wide matrices [n, rows, any] towards 1. They share the work on Gram matrices."""
    counts = [len(x) for x in batches]
    gram = torch.cat([x @ x.mT for x in batches])
    size = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-30
    halfway = [factor @ x for factor, x in zip((_two_steps(gram / size) * size.rsqrt()).split(counts), batches)]
    factors = _two_steps(torch.cat([x @ x.mT for x in halfway])).split(counts)
    return [factor @ x for factor, x in zip(factors, halfway)]


def _blocks(update: Tensor) -> Tensor:
    """[blocks, output channels of a block, the rest]"""
    count = next(n for n in range(math.ceil(len(update) / BLOCK), len(update) + 1) if len(update) % n == 0)
    return update.movedim(1, -1).reshape(count, len(update) // count, -1)


def directions(updates: Sequence[Tensor]) -> list[Tensor]:
    """Each weight's update with its output channels made orthogonal, block by block."""
    blocks, results = [_blocks(update) for update in updates], list(updates)
    # Matrices of one shape go in one batch, and batches of one height share the work on Gram matrices.
    alike: dict[int, dict[torch.Size, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, x in enumerate(blocks):
        alike[min(x.shape[1:])][x.shape[1:]].append(number)
    for side, by_shape in alike.items():
        batches = [
            torch.cat([blocks[n] for n in numbers]) if numbers[1:] else blocks[numbers[0]]
            for numbers in by_shape.values()
        ]
        wide = orthogonalised([x if x.shape[1] == side else x.mT for x in batches])
        for (shape, numbers), batch in zip(by_shape.items(), wide):
            parts = (batch if shape[0] == side else batch.mT).split([len(blocks[n]) for n in numbers])
            for number, part in zip(numbers, parts):
                results[number] = part.reshape(updates[number].movedim(1, -1).shape).movedim(-1, 1)
    return results


def _cast(tensors: list[Any], dtype: torch.dtype) -> list[Tensor]:
    """In one launch on a GPU."""
    if tensors[0].dtype == dtype:
        return tensors
    out = [torch.empty_like(x, dtype=dtype) for x in tensors]
    torch._foreach_copy_(out, tensors)
    return out


def _lengths(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(list(tensors)))
    flat = [x.movedim(1, -1).flatten() for x in tensors]
    return torch.stack([x.dot(x) for x in flat]).sqrt()  # five times as fast as `norm` on a CPU


class Muon(torch.optim.Optimizer):
    """A weight keeps its norm, and `lr` is the step's length as a share of it.

    So one rate suits fresh and pretrained layers, whose norms differ tenfold, and no weight decay is needed.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        rates = {w: group["lr"] for group in self.param_groups for w in group["params"] if w.grad is not None}
        weights = list(rates)
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["average"] = torch.zeros_like(weight)
        grads, averages = [w.grad for w in weights], [self.state[w]["average"] for w in weights]
        torch._foreach_lerp_(averages, grads, 1 - MOMENTUM)
        torch._foreach_lerp_(grads, averages, MOMENTUM)
        torch._foreach_copy_(grads, directions(_cast(grads, self.dtype)))
        norms = _lengths(weights)
        steps = -torch.stack([torch.as_tensor(rate) for rate in rates.values()]) * norms / (_lengths(grads) + 1e-12)
        torch._foreach_addcmul_(weights, grads, list(steps))
        torch._foreach_mul_(weights, list(norms / (_lengths(weights) + 1e-30)))

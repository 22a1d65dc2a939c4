"""Each op on a small fixed problem, against its reference. `ppmn info` prints the results."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ppmn_fast._C import library
from ppmn_fast.ops import color_texture_maps, fuse_pairs, pyramid_conv2d
from ppmn_fast.ops.backend import KERNELS
from ppmn_fast.ops.chooser import fault
from ppmn_fast.ops.dispatch import Route


def cpu_build() -> str:
    return library.instruction_set()


def faults(backend: str, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, str | None]]:
    """The ops that a back end has, each with what is wrong with it."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    images = torch.randint(256, (2, 3, 46, 87), dtype=torch.uint8, generator=generator).to(device)
    maps, pairing = values(24, 64, 10, 5), fuse_pairs.Pairing(None, 2, symmetric=True)
    problems = {
        color_texture_maps.NAME: color_texture_maps.problem(images, 3, False, dtype),
        pyramid_conv2d.NAME: pyramid_conv2d.problem([maps], [values(64, 64, 3, 3)] * 2, (1, 2)),
        fuse_pairs.NAME: fuse_pairs.problem(pairing, values(4, 64, 10, 5), maps, values(64, 64, 1, 1), values(64)),
    }
    for op, problem in problems.items():
        if op in KERNELS[backend].ops:
            yield op, fault(problem, Route(backend))

"""What follows from a pyramid's shapes alone. It is worked out once, for it costs more Python than a small launch."""

from collections import defaultdict
from functools import lru_cache

import torch

from ppmn_fast.kernels.geometry import Branch
from ppmn_fast.ops import policy
from ppmn_fast.ops.backend import Branches, product_kernels
from ppmn_fast.ops.dispatch import Route


@lru_cache(maxsize=1024)
def product_dtype(
    backend: str, branches: Branches, channels: int, inputs: int, dtype: torch.dtype, frozen: bool
) -> torch.dtype:
    """What the kernels multiply in when `dtype` is asked for. The `channels` are shared among `inputs` maps."""
    is_dilated = any(branch.rate > 1 for branch in branches)
    if dtype == torch.int8 and is_dilated and channels % 4:
        return torch.float32
    depths = [channels // inputs, *(branch.width for branch in branches)]
    if frozen:  # no gradient sums over the outputs, and a stem's padded rows may have any length
        depths = [] if channels < 16 and not is_dilated else depths[:1]
    return product_kernels(backend).compute_dtype(dtype, *depths)


@lru_cache(maxsize=1024)
def by_algorithm(
    route: Route, branches: Branches, shape: policy.Shape, dtype: torch.dtype, frozen: bool, joined: bool
) -> dict[str, Branches]:
    """The branches that take each algorithm, the direct ones first. `joined` is whether there are two inputs."""

    def algorithm(branch: Branch) -> str:
        if route.algorithm != "auto":
            return route.algorithm if (branch.size, branch.stride) == (3, 1) else "direct"
        if frozen and shape[3] % 2 and dtype == torch.bfloat16 and route.backend == "cpp":
            return "padded"
        return policy.algorithm_for(route.backend, branch, shape, dtype, frozen, joined)

    groups: dict[str, Branches] = defaultdict(tuple)
    for branch in branches:
        groups[algorithm(branch)] += (branch,)
    return dict(sorted(groups.items()))

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppmn_fast.kernels.geometry import branches_of
from ppmn_fast.nn.layers import folded, same_conv
from ppmn_fast.nn.pyramid_conv2d import Branches
from ppmn_fast.ops.backends import check_module_backend
from ppmn_fast.ops.conventions import check_maps, in_format_of
from ppmn_fast.ops.fuse_pairs import LARGEST_POOL, Chosen, fuse_pairs
from ppmn_fast.ops.pyramid_conv2d import FrozenPyramid, convolve


def checked_indices(probes: Any, gallery: Any, sizes: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Two lists of indices as int64 tensors that the kernels can trust."""
    probes, gallery = (torch.as_tensor(indices, device=device) for indices in (probes, gallery))
    if probes.dim() != 1 or probes.shape != gallery.shape:
        raise ValueError(
            f"pass two flat lists of indices of one length, not {list(probes.shape)} and {list(gallery.shape)}"
        )
    for indices in (probes, gallery):
        if indices.numel() and (indices.is_floating_point() or indices.dtype == torch.bool):
            raise TypeError(f"indices must be integers, not {indices.dtype}")
    probes, gallery = probes.long(), gallery.long()
    inside = ((probes >= 0) & (probes < sizes[0]) & (gallery >= 0) & (gallery < sizes[1])).all()
    if torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(inside, "an index of a pair is out of range")  # a graph cannot branch on values
        return probes.clamp(0, sizes[0] - 1), gallery.clamp(0, sizes[1] - 1)
    if not inside:
        raise IndexError(f"probe indices must lie in 0..{sizes[0] - 1} and gallery indices in 0..{sizes[1] - 1}")
    return probes, gallery


def _unit_positions(maps: Tensor) -> Tensor:
    """Scales each position's channels to a mean square of 1."""
    lengths = torch.linalg.vector_norm(maps, dim=1, keepdim=True, dtype=torch.promote_types(maps.dtype, torch.float32))
    return maps * (lengths.square() / maps.shape[1] + 1e-4).rsqrt().to(maps.dtype)


class PyramidMatching(nn.Module):
    """The paper's head: a pyramid over two maps joined on channels, ReLU, a fusion conv, ReLU and a max-pool.

    The pyramid is linear in the pair, so `all_pairs` and `pairs` project each map once.
    `norm` adds batch norm to each side's projection. `tied` gives the two sides the weights W and -W.
    With `unit` too, they share one norm and each position is scaled to one length, so a pair compares directions.
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (512, 256, 256),
        rates: Sequence[int] = (1, 2, 3),
        fused_channels: int = 1024,
        fusion_kernel: int = 3,
        pool: int = 3,
        norm: bool = False,
        backend: str = "auto",
        *,
        tied: bool = False,
        unit: bool = False,
    ) -> None:
        super().__init__()
        if fusion_kernel < 1 or fusion_kernel % 2 == 0 or not 1 <= pool <= LARGEST_POOL:
            raise ValueError(f"fusion_kernel must be odd and pool in 1..{LARGEST_POOL}, not {fusion_kernel} and {pool}")
        if unit and not tied:
            raise ValueError("unit=True needs tied=True")
        self.in_channels, self.pool, self.norm, self.tied, self.unit = in_channels, pool, norm, tied, unit
        self.backend = check_module_backend(backend, ["pyramid_conv2d", "fuse_pairs"])
        self.branches = Branches.of(in_channels * (1 if tied else 2), widths, rates)
        self.norms = nn.ModuleList(
            nn.BatchNorm2d(sum(widths)) if norm else nn.Identity() for _ in range(1 if unit else 2)
        )
        self.fuse = same_conv(sum(widths), fused_channels, fusion_kernel)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Pairs (a[n], b[n]): [N, in_channels, H, W] twice -> [N, fused_channels, H', W']."""
        self._check(a, b)
        if a.shape[0] != b.shape[0]:
            raise ValueError(f"a has {a.shape[0]} maps and b has {b.shape[0]}; pass as many, or call all_pairs")
        each = torch.arange(a.shape[0], device=a.device)
        if self.norm or self.tied:
            return in_format_of(self._fused(*self._project(a, b), (each, each)), a, b)
        hidden = convolve([a, b], *self.branches.arguments(), relu=True, backend=self.backend)
        return in_format_of(self._fused(hidden, hidden.new_zeros(1, *hidden.shape[1:]), (each, each * 0)), a, b)

    def all_pairs(self, a: Tensor, b: Tensor) -> Tensor:
        """[Q, in_channels, H, W] and [G, in_channels, H, W] -> [Q, G, fused_channels, H', W']."""
        self._check(a, b)
        return in_format_of(self._fused(*self._project(a, b), None), a, b).unflatten(0, (a.shape[0], b.shape[0]))

    def pairs(self, a: Tensor, b: Tensor, probes: Tensor | Sequence[int], gallery: Tensor | Sequence[int]) -> Tensor:
        """Pairs (a[probes[n]], b[gallery[n]]) -> [N, fused_channels, H', W'], with no copies of the maps."""
        self._check(a, b)
        chosen = checked_indices(probes, gallery, (a.shape[0], b.shape[0]), a.device)
        return in_format_of(self._fused(*self._project(a, b), chosen), a, b)

    def among(self, maps: Tensor, probes: int, chosen: Chosen) -> Tensor:
        """`pairs` of the first `probes` maps and the rest, or all of them. It never waits for a GPU.

        So indices out of range are clamped, where `pairs` refuses them.
        """
        a, b = maps.split([probes, maps.shape[0] - probes])
        if chosen is not None:
            chosen = chosen[0].clamp(0, a.shape[0] - 1), chosen[1].clamp(0, b.shape[0] - 1)
        return self._fused(*(self._directions(maps, probes) if self.unit else self._project(a, b)), chosen)

    def _check(self, a: Tensor, b: Tensor) -> None:
        check_maps("a", a, self.in_channels)
        check_maps("b", b, self.in_channels)
        if a.shape[2:] != b.shape[2:]:
            raise ValueError(f"a and b must have one height and width, not {list(a.shape[2:])} and {list(b.shape[2:])}")

    def _project(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if self.unit:
            return self._directions(torch.cat([a, b]), a.shape[0])
        weights, biases, rates = self.branches.arguments()
        if self.tied:
            both = convolve([torch.cat([a, -b])], weights, None, rates, backend=self.backend)
            a, b = both.split([a.shape[0], b.shape[0]])
            a = a + torch.cat([bias for bias in biases if bias is not None]).to(a.dtype)[:, None, None]
        else:
            for_a, for_b = zip(*(weight.chunk(2, 1) for weight in weights))
            a = convolve([a], for_a, biases, rates, backend=self.backend)
            b = convolve([b], for_b, None, rates, backend=self.backend)
        return self.norms[0](a), self.norms[1](b)

    def _directions(self, maps: Tensor, probes: int) -> tuple[Tensor, Tensor]:
        both = _unit_positions(self.norms[0](convolve([maps], *self.branches.arguments(), backend=self.backend)))
        a, b = both.split([probes, maps.shape[0] - probes])
        return a, -b

    def _fused(self, a: Tensor, b: Tensor, chosen: Chosen) -> Tensor:
        assert self.fuse.bias is not None
        return fuse_pairs(a, b, chosen, self.fuse.weight, self.fuse.bias, self.pool, backend=self.backend)

    def extra_repr(self) -> str:
        return f"pool={self.pool}, tied={self.tied}, unit={self.unit}, backend={self.backend!r}"


class FrozenProjection:
    """A head's projection of probes (side 0) and of a gallery (side 1) in evaluation mode.

    A side's weights are folded on first use, or with `snapshot` at once.
    """

    def __init__(self, head: PyramidMatching, dtype: torch.dtype, snapshot: bool) -> None:
        self.head, self.dtype, self.unit = head, dtype, head.unit
        self.layers: dict[int, FrozenPyramid] = {}
        if snapshot:
            self.layers = {side: self._folded(side) for side in range(1 if self.unit else 2)}
            del self.head

    def _layer(self, side: int) -> FrozenPyramid:
        if side not in self.layers:
            self.layers[side] = self._folded(side)
        return self.layers[side]

    def _folded(self, side: int) -> FrozenPyramid:
        head, dtype = self.head, self.dtype
        weights, biases, rates = head.branches.arguments()
        if head.tied:
            weights = [-weight for weight in weights] if side else weights
        else:
            weights = [weight.chunk(2, 1)[side] for weight in weights]
        layers = [
            folded(weight, None if side else bias, head.norms[side], branch.channels)
            for weight, bias, branch in zip(weights, biases, branches_of(weights, rates))
        ]
        return FrozenPyramid([w for w, _ in layers], [bias for _, bias in layers], rates, False, dtype, head.backend)

    def __call__(self, maps: Tensor, sides: Sequence[int]) -> list[Tensor]:
        if not self.unit:
            return [self._layer(side)(maps) for side in sides]
        directions = _unit_positions(self._layer(0)(maps))
        return [-directions if side else directions for side in sides]

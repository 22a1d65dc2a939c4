from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppmn_fast.nn.layers import OnKernels
from ppmn_fast.nn.packed import EachSide, PackedFusion, PackedPyramid
from ppmn_fast.nn.projections import Projection, Tied, Unit, Untied
from ppmn_fast.ops.backend import check_module_backend
from ppmn_fast.ops.conventions import check_maps, in_format_of
from ppmn_fast.ops.fuse_pairs import LARGEST_POOL, Chosen, Pairing, fuse_pairs
from ppmn_fast.ops.pyramid_conv2d import convolve
from ppmn_fast.ops.unit_rows import unit_rows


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


class Fusion(OnKernels, nn.Conv2d):
    """The fusion layer. Given pairs, it also makes their hidden maps, and pools."""

    def forward(self, x: Tensor, b: Tensor | None = None, pairing: Pairing | None = None) -> Tensor:
        if b is None or pairing is None:
            return super().forward(x)
        assert self.bias is not None
        return fuse_pairs(x, b, pairing, self.weight, self.bias, backend=self.backend_for("fuse_pairs"))


class PyramidMatching(OnKernels):
    """The paper's head: a pyramid over two maps joined on channels, ReLU, a fusion conv, ReLU and a max-pool.

    The pyramid is linear in the pair, so `all_pairs` and `pairs` project each map once. Each option needs the last:
    `tied` gives the two sides the weights W and -W; with `unit` they share one projection, whose positions are scaled
    to one length; and `symmetric` takes the absolute difference in place of ReLU, so a pair's order does not matter.
    `norm` adds batch norm to each projection.

    >>> head = PyramidMatching(8, widths=(4, 4), rates=(1, 2), fused_channels=6)
    >>> head.all_pairs(torch.zeros(2, 8, 10, 5), torch.zeros(3, 8, 10, 5)).shape
    torch.Size([2, 3, 6, 5, 2])
    """

    branches: Any  # a Projection, or once frozen an EachSide
    fuse: Any  # a Fusion, or once frozen a PackedFusion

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
        symmetric: bool = False,
    ) -> None:
        super().__init__()
        if fusion_kernel < 1 or fusion_kernel % 2 == 0 or not 1 <= pool <= LARGEST_POOL:
            raise ValueError(f"fusion_kernel must be odd and pool in 1..{LARGEST_POOL}, not {fusion_kernel} and {pool}")
        if (unit and not tied) or (symmetric and not unit):
            raise ValueError("unit=True needs tied=True, and symmetric=True needs both")
        self.in_channels, self.projected_channels, self.pool = in_channels, sum(widths), pool
        self.norm, self.tied, self.unit, self.symmetric = norm, tied, unit, symmetric
        kind: type[Projection] = Unit if unit else Tied if tied else Untied
        self.branches = kind.of(in_channels * kind.INPUTS, widths, rates)
        self.norms = nn.ModuleList(nn.BatchNorm2d(sum(widths)) if norm else nn.Identity() for _ in range(kind.SIDES))
        self.fuse = Fusion(sum(widths), fused_channels, fusion_kernel, padding=fusion_kernel // 2)
        self.backend = check_module_backend(backend, ["pyramid_conv2d", "fuse_pairs"])

    @property
    def backend(self) -> str:  # type: ignore[override]
        return self.fuse.backend

    @backend.setter
    def backend(self, name: str) -> None:
        self.branches.backend = self.fuse.backend = name

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Pairs (a[n], b[n]): [N, in_channels, H, W] twice -> [N, fused_channels, H', W']."""
        self._check(a, b)
        if a.shape[0] != b.shape[0]:
            raise ValueError(f"a has {a.shape[0]} maps and b has {b.shape[0]}; pass as many, or call all_pairs")
        each = torch.arange(a.shape[0], device=a.device)
        if self.norm or not isinstance(self.branches, Untied):
            return in_format_of(self.compare(*self._project_both(a, b), (each, each)), a, b)
        # One convolution of both maps is the whole hidden map, so its partner is a map of zeros.
        hidden = convolve([a, b], *self.branches.arguments(), relu=True, backend=self.backend_for("pyramid_conv2d"))
        return in_format_of(self.compare(hidden, hidden.new_zeros(1, *hidden.shape[1:]), (each, each * 0)), a, b)

    def all_pairs(self, a: Tensor, b: Tensor) -> Tensor:
        """[Q, in_channels, H, W] and [G, in_channels, H, W] -> [Q, G, fused_channels, H', W']."""
        self._check(a, b)
        fused = self.compare(*self._project_both(a, b), None)
        return in_format_of(fused, a, b).view(a.shape[0], b.shape[0], *fused.shape[1:])

    def pairs(self, a: Tensor, b: Tensor, probes: Tensor | Sequence[int], gallery: Tensor | Sequence[int]) -> Tensor:
        """Pairs (a[probes[n]], b[gallery[n]]) -> [N, fused_channels, H', W'], with no copies of the maps."""
        self._check(a, b)
        chosen = checked_indices(probes, gallery, (a.shape[0], b.shape[0]), a.device)
        return in_format_of(self.compare(*self._project_both(a, b), chosen), a, b)

    def project(self, maps: Tensor, sides: Sequence[int]) -> list[Tensor]:
        """The maps' projection for each of these sides: 0 for probes, and 1 for a gallery."""
        if not self.unit:
            return [self.norms[side](self.branches(maps, side)) for side in sides]
        positions = self.norms[0](self.branches(maps, 0)).permute(0, 2, 3, 1)
        scaled = unit_rows(positions, 1 / self.projected_channels, 1e-4, self.backend_for("unit_rows"))
        directions = scaled.permute(0, 3, 1, 2)
        return [self.other_side(directions) if side else directions for side in sides]

    def compare(self, a: Tensor, b: Tensor, chosen: Chosen, averages_rows: bool = False) -> Tensor:
        """The head's output for pairs of projections. The indices must be in range, for nothing checks them."""
        return self.fuse(a, b, Pairing(chosen, self.pool, self.symmetric, averages_rows))

    def pack(self, dtype: torch.dtype) -> None:
        """Folds the norms in, and swaps the layers for packed ones."""
        sides = [self.branches.with_norm(side, norm) for side, norm in enumerate(self.norms)]
        self.branches = EachSide(PackedPyramid(weights, biases, rates, dtype) for weights, biases, rates in sides)
        self.norms = nn.ModuleList(nn.Identity() for _ in sides)
        self.fuse = PackedFusion(self.fuse.weight, self.fuse.bias, dtype)

    def other_side(self, directions: Tensor) -> Tensor:
        """With `unit`, a projection for either side as one for the other."""
        return directions if self.symmetric else -directions

    def _project_both(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        if not self.unit:
            return self.project(a, [0])[0], self.project(b, [1])[0]
        # The one norm takes its statistics from both.
        a, b = self.project(torch.cat([a, b]), [0])[0].split([a.shape[0], b.shape[0]])
        return a, self.other_side(b)

    def _check(self, a: Tensor, b: Tensor) -> None:
        check_maps("a", a, self.in_channels)
        check_maps("b", b, self.in_channels)
        if a.shape[2:] != b.shape[2:]:
            raise ValueError(f"a and b must have one height and width, not {list(a.shape[2:])} and {list(b.shape[2:])}")

    def extra_repr(self) -> str:
        options = f"tied={self.tied}, unit={self.unit}, symmetric={self.symmetric}"
        return f"pool={self.pool}, {options}, backend={self.backend!r}"

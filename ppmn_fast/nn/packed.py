"""The leaves of a frozen network. Each holds its own copy of its weights, and packs them on first use."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppmn_fast.nn.layers import OnKernels
from ppmn_fast.ops import policy
from ppmn_fast.ops.conventions import maps_dtype
from ppmn_fast.ops.fuse_pairs import FrozenFusion, Pairing
from ppmn_fast.ops.max_pool import Window, frozen_max_pool
from ppmn_fast.ops.pyramid_conv2d import FrozenPyramid, joined_biases


class Prepares(OnKernels):
    """Keeps what it prepares for the kernels out of copies and pickles, and forgets it when the weights move."""

    _prepared: Any = None

    def prepare(self) -> Any:
        raise NotImplementedError

    def prepared(self) -> Any:
        if "_prepared" not in self.__dict__:
            self.__dict__.setdefault("_prepared", self.prepare())  # if threads race, all use the first
        return self._prepared

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_prepared"}

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self.__dict__.pop("_prepared", None)
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *arguments: Any) -> None:  # type: ignore[override]
        self.__dict__.pop("_prepared", None)
        super()._load_from_state_dict(*arguments)


class _Packed(Prepares):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, stored = dtype, maps_dtype(dtype)
        self.register_buffer("weight", weight.detach().to(stored, memory_format=torch.channels_last, copy=True))
        self.register_buffer("bias", None if bias is None else bias.detach().to(stored, copy=True))

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, dtype={self.dtype}"


class PackedPyramid(_Packed):
    """Convolutions of one input, then a shortcut's sum if one is given, then ReLU on request."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        rates: Sequence[int],
        dtype: torch.dtype,
        relu: bool = False,
        stride: int = 1,
    ) -> None:
        super().__init__(torch.cat(list(weights)), joined_biases(biases, weights), dtype)
        self.widths, self.rates, self.relu, self.stride = [len(weight) for weight in weights], rates, relu, stride

    def prepare(self) -> FrozenPyramid:
        stored = maps_dtype(self.dtype)
        biases = [None] * len(self.widths) if self.bias is None else self.bias.to(stored).split(self.widths)
        return FrozenPyramid(self.weight.to(stored).split(self.widths), biases, self.rates, self.dtype, self.stride)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        return self.prepared()(x, shortcut, self.relu, self.backend_for("pyramid_conv2d"))


class PackedLinear(PackedPyramid):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, relu: bool = False) -> None:
        super().__init__([weight[..., None, None]], [bias], [1], dtype, relu)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x[..., None, None]).flatten(1)


class PackedExactLinear(PackedLinear):
    """Off the CPU's kernel it stays a matrix product, for cuDNN would round a convolution's inputs to TF32."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if x.is_cpu and self.backend != "reference":
            return super().forward(x)
        return F.linear(x, self.weight.flatten(1), self.bias)


class PackedFusion(_Packed):
    def prepare(self) -> FrozenFusion:
        assert self.bias is not None
        return FrozenFusion(self.weight.to(maps_dtype(self.dtype)), self.bias.to(maps_dtype(self.dtype)), self.dtype)

    def forward(self, a: Tensor, b: Tensor, pairing: Pairing) -> Tensor:
        return self.prepared()(a, b, pairing, self.backend_for("fuse_pairs"))


class PackedPool(OnKernels):
    """A max-pool, then ReLU on request. After `conv`, a CPU takes a few pictures at a time to stay in its cache."""

    def __init__(self, window: Window, relu: bool, conv: nn.Module | None = None) -> None:
        super().__init__()
        self.window, self.relu, self.conv = window, relu, conv

    def forward(self, x: Tensor) -> Tensor:
        if self.conv is None:
            return self._pooled(x)
        if not policy.pools_in_parts(x):
            return self._pooled(self.conv(x))
        return torch.cat([self._pooled(self.conv(part)) for part in x.split(policy.PICTURES_IN_CACHE)])

    def _pooled(self, x: Tensor) -> Tensor:
        return frozen_max_pool(x, self.window, self.relu, self.backend_for("max_pool"))


class EachSide(OnKernels, nn.ModuleList):
    """A head's packed projections."""

    def forward(self, maps: Tensor, side: int) -> Tensor:
        return self[side](maps)

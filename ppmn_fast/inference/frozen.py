"""Freezing: a copy of the network whose blocks have folded themselves, and whose leaves are packed."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ppmn_fast.inference.encoding import Encoding
from ppmn_fast.inference.folding import folded_network
from ppmn_fast.inference.replay import Replays
from ppmn_fast.inference.scorer import Scorer
from ppmn_fast.models.embedding import Embedding
from ppmn_fast.models.head import Hidden, Output
from ppmn_fast.models.ppmn import Network
from ppmn_fast.models.trunks import Trunk
from ppmn_fast.nn.layers import Layers, set_backend
from ppmn_fast.nn.packed import Prepares
from ppmn_fast.nn.pyramid_matching import PyramidMatching
from ppmn_fast.ops.backend import obstacle
from ppmn_fast.ops.conventions import maps_dtype

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8)
MOST_REPLAYED_PICTURES = 12
MOST_REPLAYED_BYTES = 2 << 20  # of maps over all pairs, for a replay has to copy its inputs


def evaluation_copy(network: Network) -> Network:
    """The same tensors under new modules, so that changing their mode or their layers leaves the original alone."""
    shared = {id(x): x for x in (*network.parameters(), *network.buffers(), network.seen)}
    return copy.deepcopy(network, shared).eval()


def _packed(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    if isinstance(module, Trunk):
        module.net, module.dtype = folded_network(module.net, dtype), maps_dtype(dtype)
        return module
    if isinstance(module, Layers):
        return folded_network(module, dtype)
    if isinstance(module, Hidden | Output):
        return module.packed(dtype)
    if isinstance(module, PyramidMatching | Embedding):
        module.pack(dtype)
    for name, child in module.named_children():
        setattr(module, name, _packed(child, dtype))
    return module


@torch.no_grad()
def frozen_network(network: Network, dtype: torch.dtype) -> Network:
    if dtype not in DTYPES:
        raise ValueError(f"a model freezes in float32, bfloat16, float16, float64 or int8, not {dtype}")
    if dtype == torch.int8 and network.backend == "reference":
        raise ValueError("int8 runs only on the cpp back end")
    if dtype == torch.int8 and (reason := obstacle("pyramid_conv2d", "cpp", network.score_weights.device, dtype)):
        raise ValueError(f"int8 runs only on the cpp back end, and {reason}")
    copied = copy.deepcopy(network, {id(network.seen): network.seen}).eval().requires_grad_(False)
    # Folding, the last layer and the score's own weights stay wide.
    _packed(copied.to(torch.float64 if dtype == torch.float64 else torch.float32), dtype)
    return set_backend(copied, network.backend).eval()


class FrozenPPMN(Scorer, Prepares):
    """A snapshot for inference, with `encode`, `embed`, `score` and `score_pairs`. Threads may share it.

    It can be moved, copied and pickled. For another precision, freeze the model again.
    """

    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        super().__init__(frozen_network(network, dtype), maps_dtype(dtype))
        self.precision, self.backend = dtype, network.backend
        self.eval()

    def prepare(self) -> Replays:
        return Replays()

    def train(self, mode: bool = True) -> "FrozenPPMN":
        return super().train(False)  # a snapshot inside a model that trains must not change

    def encode_batch(self, images: Tensor, sides: Sequence[str]) -> Encoding:
        plain = super().encode_batch
        if torch.compiler.is_compiling() or self.backend == "reference":
            return plain(images, sides)
        # Each replayed size keeps its buffers, so of the large ones only a CPU's whole batch is.
        is_whole_batch = images.is_cpu and len(images) == self.batch
        if not is_whole_batch and not 0 < len(images) <= MOST_REPLAYED_PICTURES:
            return plain(images, sides)
        key = "encode", self.backend, *sides
        *maps, embedding, evidence = self.prepared()(key, lambda x: plain(x, sides).tensors(), [images])
        probe_maps = len(self.channels) if "probe" in sides else 0
        return Encoding(tuple(maps[:probe_maps]), tuple(maps[probe_maps:]), embedding, evidence)

    def score_all(self, a: Encoding, b: Encoding, by: str = "both") -> Tensor:
        plain = super().score_all
        if torch.compiler.is_compiling() or by == "embedding" or self.backend == "reference":
            return plain(a, b, by)
        if len(a) * len(b) * self.bytes_per_side > MOST_REPLAYED_BYTES:
            return plain(a, b, by)
        count = len(a.tensors())

        def function(*tensors: Tensor) -> list[Tensor]:
            return [plain(a.with_tensors(tensors[:count]), b.with_tensors(tensors[count:]), by)]

        return self.prepared()(("score", self.backend, by), function, [*a.tensors(), *b.tensors()])[0]

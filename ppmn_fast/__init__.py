"""Person re-identification with MC-PPMN, on Triton, CUDA and C++ kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppmn_fast import functional, metrics
    from ppmn_fast.data.datasets import open_dataset
    from ppmn_fast.data.pictures import read_pictures
    from ppmn_fast.models.ppmn import PPMN, load
    from ppmn_fast.nn import ColorTextureMaps, PyramidConv2d, PyramidMatching
    from ppmn_fast.ops.backends import last_backends
    from ppmn_fast.retrieval.building import update_index
    from ppmn_fast.retrieval.evaluation import evaluate
    from ppmn_fast.retrieval.index import Index
    from ppmn_fast.training.run import train

__all__ = [
    "PPMN",
    "ColorTextureMaps",
    "Index",
    "PyramidConv2d",
    "PyramidMatching",
    "evaluate",
    "functional",
    "last_backends",
    "load",
    "metrics",
    "open_dataset",
    "read_pictures",
    "train",
    "update_index",
]
_HOMES = {
    "data.datasets": ["open_dataset"],
    "data.pictures": ["read_pictures"],
    "models.ppmn": ["PPMN", "load"],
    "nn": ["ColorTextureMaps", "PyramidConv2d", "PyramidMatching"],
    "ops.backends": ["last_backends"],
    "retrieval.building": ["update_index"],
    "retrieval.evaluation": ["evaluate"],
    "retrieval.index": ["Index"],
    "training.run": ["train"],
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `ppmn --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'ppmn_fast' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"ppmn_fast.{home}"), name)
    return importlib.import_module(f"ppmn_fast.{name}")


def __dir__() -> list[str]:
    return __all__

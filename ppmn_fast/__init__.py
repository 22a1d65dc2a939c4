"""Person re-identification with MC-PPMN, on Triton, CUDA and C++ kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # ruff: noqa: F401
    from ppmn_fast import functional, metrics
    from ppmn_fast.data.datasets import open_dataset
    from ppmn_fast.data.own import open_test_set
    from ppmn_fast.data.pictures import read_pictures
    from ppmn_fast.inference.encoding import Encoding
    from ppmn_fast.inference.frames import crop
    from ppmn_fast.inference.model import PPMN, load
    from ppmn_fast.nn import ColorTextureMaps, PyramidConv2d, PyramidMatching
    from ppmn_fast.nn.accelerating import accelerate
    from ppmn_fast.nn.explaining import explain
    from ppmn_fast.nn.layers import set_backend
    from ppmn_fast.ops.dispatch import last_backends
    from ppmn_fast.retrieval.building import update_index
    from ppmn_fast.retrieval.evaluation import evaluate
    from ppmn_fast.retrieval.gallery import Gallery
    from ppmn_fast.retrieval.index import Index
    from ppmn_fast.training.run import train

_MODULES = ("functional", "metrics")
_HOMES = {
    "ColorTextureMaps": "nn",
    "Encoding": "inference.encoding",
    "Gallery": "retrieval.gallery",
    "Index": "retrieval.index",
    "PPMN": "inference.model",
    "PyramidConv2d": "nn",
    "PyramidMatching": "nn",
    "accelerate": "nn.accelerating",
    "crop": "inference.frames",
    "evaluate": "retrieval.evaluation",
    "explain": "nn.explaining",
    "last_backends": "ops.dispatch",
    "load": "inference.model",
    "open_dataset": "data.datasets",
    "open_test_set": "data.own",
    "read_pictures": "data.pictures",
    "set_backend": "nn.layers",
    "train": "training.run",
    "update_index": "retrieval.building",
}
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `ppmn --help` does not wait for torch.
    if name in _MODULES:
        return importlib.import_module(f"ppmn_fast.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"ppmn_fast.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ppmn_fast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""The documented home of `export_onnx`."""

from ppmn_fast.inference.export import export_onnx

__all__ = ["export_onnx"]

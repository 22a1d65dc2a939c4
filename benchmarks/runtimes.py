"""Our ONNX export in OpenVINO and in ONNX Runtime, at fixed shapes."""

import os
import sys

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization

# Without these, OpenVINO and its quantiser would report their use to their makers.
sys.modules["openvino_telemetry"] = None
os.environ["NNCF_CI"] = "1"
onnxruntime.disable_telemetry_events()

OPENVINO_TYPES = {"float32": "f32", "bfloat16": "bf16", "int8": "f32"}  # of what is not quantised


def _as_function(run, names):
    def function(*inputs):
        return [torch.from_numpy(out) for out in run({name: x.numpy() for name, x in zip(names, inputs)})]

    return function


def openvino(path, example, precision):
    """A function of contiguous tensors shaped like `example`. In int8, those also calibrate it."""
    import openvino as ov

    core = ov.Core()
    graph = core.read_model(path)
    names = [port.any_name for port in graph.inputs]
    graph.reshape({name: list(x.shape) for name, x in zip(names, example)})
    if precision == "int8":
        import nncf

        # Only the products are quantised, or the histograms' integer arithmetic would be too.
        others = {op.get_type_name() for op in graph.get_ops()} - {"Convolution", "MatMul", "Add", "Relu", "MaxPool"}
        feed, scope = (
            {name: x.numpy() for name, x in zip(names, example)},
            nncf.Scope(types=sorted(others), validate=False),
        )
        graph = nncf.quantize(graph, nncf.Dataset([feed]), subset_size=1, ignored_scope=scope)
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": OPENVINO_TYPES[precision],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # which would also pin the thread that the other sides run on
    }
    request = core.compile_model(graph, "CPU", options).create_infer_request()
    return _as_function(lambda feed: request.infer(feed, share_inputs=True).values(), names)


class _OneBatch(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def onnx_runtime(path, example, precision):
    """The same. ONNX Runtime has no bfloat16 on a CPU, so that runs in float32."""
    inputs, options = onnx.load(path).graph.input, onnxruntime.SessionOptions()
    names = [one.name for one in inputs]
    if precision == "int8":
        feed = _OneBatch({name: np.asarray(x) for name, x in zip(names, example)})
        source, path = path, path.with_suffix(".int8.onnx")
        settings = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
        kinds = ["Conv", "Gemm", "MatMul", "Relu", "MaxPool"]
        quantization.quantize_static(source, path, feed, op_types_to_quantize=kinds, **settings)
    for one, x in zip(inputs, example):
        options.add_free_dimension_override_by_name(one.type.tensor_type.shape.dim[0].dim_param, len(x))
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would spin while the next side runs
    session = onnxruntime.InferenceSession(path, options)
    return _as_function(lambda feed: session.run(None, feed), names)


RUNTIMES = {"openvino": openvino, "onnx_runtime": onnx_runtime}

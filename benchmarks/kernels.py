"""How many kernels ONNX Runtime launches for a graph in FP16 on CUDA, counted without a GPU.

It counts the nodes that are left after ONNX Runtime's fusions, except those that only rename memory, and a Conv's or a
Gemm's bias as one more. For the released graphs this is within 1% of the counts on an H100. Attention is taken as
three: a product, its bias, and a fused kernel. That has not been seen on a GPU; unfused, it would be six.
"""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper

VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
ONLY_ON_CPU = ["GemmActivationFusion", "ConvActivationFusion"]


def _widen(graph: onnx.GraphProto) -> int:
    """To FP32, since a CPU fuses nothing else. Returns how many casts that has made needless."""
    kinds = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    varies, casts = {value.name for value in graph.input}, set()
    for node in graph.node:
        if varies.intersection(node.input):
            varies.update(node.output)
            pair = {kinds.get(node.input[0], TensorProto.FLOAT16), kinds.get(node.output[0])}
            if node.op_type == "Cast" and pair == {TensorProto.FLOAT, TensorProto.FLOAT16}:
                casts.add(node.input[0])
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT16:
            node.attribute[0].i = TensorProto.FLOAT
    for tensor in (*graph.initializer, *(each.t for node in graph.node for each in node.attribute)):
        if tensor.data_type == TensorProto.FLOAT16:
            array = numpy_helper.to_array(tensor)
            if array.ndim == 0 and array == np.float16(2**0.5):  # by which GELU is recognised
                array = np.array(2**0.5)
            tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float32), tensor.name))
    graph.ClearField("value_info")
    return len(casts)


def kernels(bundle: Path, graph: str) -> Counter[str]:
    path = next(bundle.glob(f"onnx/{graph}.fp16.fused.onnx"), bundle / f"onnx/{graph}.fp16.onnx")
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    casts = _widen(model.graph)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/fused.onnx"
        source, providers = model.SerializeToString(), ["CPUExecutionProvider"]
        onnxruntime.InferenceSession(source, options, providers, disabled_optimizers=ONLY_ON_CPU)
        nodes = onnx.load(options.optimized_model_filepath).graph.node
    found = Counter(node.op_type for node in nodes if node.op_type not in VIEWS)
    found.update(bias=sum(node.op_type in ("Conv", "Gemm") and len(node.input) > 2 for node in nodes), Cast=casts)
    found["Attention"] *= 3
    return found

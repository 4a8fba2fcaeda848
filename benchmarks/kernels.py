"""How many kernels ONNX Runtime launches for a graph in FP16 on CUDA, counted without a GPU.

It counts the nodes that are left after ONNX Runtime's fusions, except those that only rename memory. For the released
graphs this is within 1% of the counts on an H100.
"""

import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime

VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
ONLY_ON_CPU = ["GemmActivationFusion", "ConvActivationFusion"]


def _casts(path: Path) -> int:
    graph = onnx.load(path, load_external_data=False).graph
    varies, casts = {value.name for value in graph.input}, set()
    for node in graph.node:
        if varies.intersection(node.input):
            varies.update(node.output)
            if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT16:
                casts.add(node.input[0])
    return len(casts) + len(graph.output)


def kernels(bundle: Path, graph: str) -> Counter[str]:
    """A CPU fuses only FP32, so that graph is counted, and FP16's casts are added."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/fused.onnx"
        source = bundle / f"onnx/{graph}.fp32.onnx"
        onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], disabled_optimizers=ONLY_ON_CPU)
        nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
    found = Counter(node.op_type for node in nodes if node.op_type not in VIEWS)
    found["bias"] = sum(node.op_type in ("Conv", "Gemm") and len(node.input) > 2 for node in nodes)
    found["Cast"] += _casts(bundle / f"onnx/{graph}.fp16.onnx")
    return found

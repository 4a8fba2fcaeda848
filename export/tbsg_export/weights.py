"""ONNX graphs with their weights in a file beside them, which has no 2 GB limit and is mapped, not parsed."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from tbsg_export.tracing import write_onnx
from tbsg_runtime.backends.base import Signature
from tbsg_runtime.bundles.bundle import WEIGHTS_SUFFIX

INLINE_BYTES = 1024  # Shape inference reads small constants, and only those inside the graph.
ALIGNMENT = 4096


def trace_apart(
    module: nn.Module, example: dict[str, Tensor], signature: Signature, folder: Path
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A tower's graph without its weights, and those."""
    axes = {name: {0: str(each.shape[0])} for name, each in (signature.inputs | signature.outputs).items()}
    with tempfile.TemporaryDirectory(dir=folder) as scratch, torch.no_grad():
        write_onnx(module, example, list(signature.outputs), axes, Path(scratch, "tower.onnx"))
        whole = onnx.load(Path(scratch, "tower.onnx"))
    weights = {tensor.name: numpy_helper.to_array(tensor).copy() for tensor in whole.graph.initializer}
    whole.graph.ClearField("initializer")
    return onnx.ModelProto.FromString(whole.SerializeToString()), weights  # Only a new message frees the memory.


def save_apart(graph: onnx.ModelProto, weights: Mapping[str, np.ndarray], path: Path) -> None:
    """With the weights that it reads."""
    model, beside = onnx.ModelProto(), path.with_name(path.name + WEIGHTS_SUFFIX)
    model.CopyFrom(graph)
    read = {name for node in model.graph.node if node.op_type != "Identity" for name in node.input}
    read |= {each.name for each in model.graph.output}
    for node in reversed(list(model.graph.node)):
        if node.op_type == "Identity":
            read.add(node.input[0]) if node.output[0] in read else model.graph.node.remove(node)
    path.parent.mkdir(exist_ok=True)
    with beside.open("wb") as file:
        for name, array in weights.items():
            if name in read and array.nbytes <= INLINE_BYTES:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
            elif name in read:
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
                tensor.data_location = onnx.TensorProto.EXTERNAL
                file.write(bytes(-file.tell() % ALIGNMENT))
                for key, value in {"location": beside.name, "offset": file.tell(), "length": array.nbytes}.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(np.ascontiguousarray(array).data)
    path.write_bytes(model.SerializeToString())

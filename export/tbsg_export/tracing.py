"""PyTorch graphs to ONNX files.

This uses the TorchScript exporter, which takes under a second a graph where the torch.export one takes ten or more.
The model reads no run-time shape, so the files have no Shape nodes and every node can be captured in a CUDA graph.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from tbsg.model.backend import TorchBackend, as_tensor
from tbsg.model.network import Graphs
from tbsg_export.buckets import buckets
from tbsg_runtime.backends.base import Signature, TensorSpec
from tbsg_runtime.bundles.reference import Case
from tbsg_runtime.core.arrays import Array
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.scene.graph import NODE_FEATURES

OPSET = 18
OTHER_AXES = {"scene": "blocks", "video": "rows", "query": "points", "probe": "queries"}
INPUT_AXES = {
    **{name: f"{name.split('_')[0]}s" for name in NODE_FEATURES},
    "labels": "labels",
    "clip_index": "clips",
    "text": "queries",
}
OUTPUT_AXES = {
    "scene": ["clips"],
    "video": ["points"],
    "query": ["queries", "candidates"],
    "probe": ["queries"],
}

Examples = dict[str, dict[str, Tensor]]


class _Recorder(TorchBackend):
    def __init__(self, graphs: Graphs) -> None:
        super().__init__(graphs)
        self.examples: Examples = {}

    def run(self, graph: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self.examples[graph] = {name: as_tensor(array, self.device).clone() for name, array in inputs.items()}
        return super().run(graph, inputs)


def record_examples(graphs: Graphs, pipeline: Pipeline, case: Case) -> Examples:
    """What each of the model's graphs is given when the pipeline answers one case."""
    recorder = _Recorder(graphs)
    case.answer(Pipeline(pipeline.spec, recorder, pipeline.tokeniser, pipeline.phrases))
    return {name: inputs for name, inputs in recorder.examples.items() if name != "text"}


class _Traced(nn.Module):
    def __init__(self, graphs: Graphs, name: str, inputs: list[str]) -> None:
        super().__init__()
        self.graphs, self.name, self.inputs = graphs, name, inputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.graphs.functions[self.name](dict(zip(self.inputs, tensors, strict=True))).values())


def _spec(tensor: Tensor, axes: list[str]) -> TensorSpec:
    return TensorSpec(dtype=str(tensor.dtype).removeprefix("torch."), shape=(*axes, *tensor.shape[len(axes) :]))


def write_onnx(
    module: nn.Module, example: dict[str, Tensor], outputs: list[str], named_axes: dict[str, dict[int, str]], path: Path
) -> None:
    path.parent.mkdir(exist_ok=True)
    with warnings.catch_warnings(action="ignore"):  # Tracing warns of every Python number; parity checks the result.
        torch.onnx.export(
            module.eval(),
            tuple(example.values()),
            str(path),
            dynamo=False,
            opset_version=OPSET,
            input_names=list(example),
            output_names=outputs,
            dynamic_axes=named_axes,
        )


@torch.no_grad()
def trace(graphs: Graphs, name: str, example: dict[str, Tensor], path: Path) -> Signature:
    inputs = {key: _spec(tensor, [INPUT_AXES.get(key, OTHER_AXES[name])]) for key, tensor in example.items()}
    outputs = {key: _spec(tensor, OUTPUT_AXES[name]) for key, tensor in graphs.functions[name](example).items()}
    named_axes = {
        key: {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for key, spec in (inputs | outputs).items()
    }
    write_onnx(_Traced(graphs, name, list(inputs)), example, list(outputs), named_axes, path)
    used = {value.name for value in onnx.load(path).graph.input}  # An ablated model leaves some inputs unread.
    inputs = {key: spec for key, spec in inputs.items() if key in used}
    return Signature(inputs=inputs, outputs=outputs, buckets=tuple(buckets(graphs.model)[name]))

"""INT8 for an encoder's tower, by rewriting its ONNX graph, so that any open_clip model gets it.

A few tokens and a few channels of a transformer are hundreds of times larger than the rest. Calibration finds the
channels, and part of their size is moved into the weights (as in SmoothQuant). For the tokens there are two forms:

- On a CPU each token gets its own range as it passes, so a row depends on nothing else in its call.
- TensorRT takes only fixed ranges. Only a norm's output keeps to one on pictures unseen, so other layers stay in FP32.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto, helper

from tbsg_calibration.int8_layer import LEVELS, weight_scales

NARROWEST = 64
SMOOTHING = 0.5  # the share of a channel's size that is moved
ACTIVATION_FLOOR = 0.175  # GELU and its relatives never go further below zero
ACTIVATION_ZERO = 20  # so their zero is stored as this byte, which leaves the rest for what is above it
TABLE_ROWS = 10_000  # a longer table that is only gathered from is a vocabulary

# Runs a graph on the calibration inputs, and gives the named outputs of each call.
Runner = Callable[[onnx.ModelProto, list[str]], Iterable[list[np.ndarray]]]


@dataclass(frozen=True)
class Seen:
    largest: torch.Tensor  # the size of each input channel
    is_activation: bool
    is_normed: bool


class _Editor:
    """A graph whose nodes are written out again, one by one. Its weights are kept apart, as arrays."""

    def __init__(self, model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> None:
        self.model, self.weights, self.nodes = model, weights, list[NodeProto]()
        self.old = list(model.graph.node)
        self.producers = {name: node for node in self.old for name in node.output}
        self.readers = Counter(name for node in self.old for name in node.input)
        self._names = (f"int8_{start}_{number}" for start in [len(weights)] for number in count())

    def constant(self, value: Any, dtype: type | None = None) -> str:
        self.weights[name := next(self._names)] = np.asarray(value, dtype)
        return name

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [output := output or next(self._names)], **attributes))
        return output

    def array(self, name: str) -> np.ndarray | None:
        """The exporter stores equal weights once, and names the others with an Identity."""
        source = self.producers.get(name)
        return self.array(source.input[0]) if source and source.op_type == "Identity" else self.weights.get(name)

    def matrix(self, node: NodeProto) -> torch.Tensor | None:
        """A linear layer's weights [inputs, outputs], if it is one that gains from INT8."""
        weight = self.array(node.input[1]) if node.op_type in ("MatMul", "Gemm") else None
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if weight is None or weight.ndim != 2 or min(weight.shape) < NARROWEST or settings.get("transA"):
            return None
        if settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
            return None
        return torch.from_numpy(weight.T if settings.get("transB") else weight)

    def is_normed(self, name: str) -> bool:
        return name in self.producers and self.producers[name].op_type == "LayerNormalization"

    def layers(self) -> list[NodeProto]:
        """All but the last, whose errors nothing would average out."""
        return [node for node in self.old if self.matrix(node) is not None][:-1]

    def rewritten(self, outputs: Iterable[onnx.ValueInfoProto] = ()) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        model.graph.ClearField("node")
        model.graph.node.extend(self.nodes)
        model.graph.output.extend(outputs)
        return model


def observe(model: onnx.ModelProto, weights: dict[str, np.ndarray], run: Runner, spared: int) -> dict[str, Seen]:
    """The inputs of the linear layers, by their names. Of the first `spared`, only those after a norm are taken."""
    graph = _Editor(model, weights)
    layers = [node for place, node in enumerate(graph.layers()) if place >= spared or graph.is_normed(node.input[0])]
    inputs = {node.input[0]: len(matrix) for node in layers if (matrix := graph.matrix(node)) is not None}
    graph.nodes, names = list(graph.old), []
    for name, width in inputs.items():
        rows = graph.add("Reshape", name, graph.constant([-1, width], np.int64))
        axes = graph.constant([0], np.int64)
        names += [graph.add(operator, rows, axes, keepdims=0) for operator in ("ReduceMin", "ReduceMax")]
    if not names:
        return {}
    probed = graph.rewritten(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    found = [torch.from_numpy(np.stack(each)) for each in zip(*run(probed, names), strict=True)]
    seen = {}
    for name, low, high in zip(inputs, found[::2], found[1::2], strict=True):
        largest = torch.maximum(-low, high).amax(0)
        is_activation = bool(low.min() >= -ACTIVATION_FLOOR and high.max() > -2 * low.min())
        seen[name] = Seen(largest.clamp(min=largest.median() / 4 + 1e-8), is_activation, graph.is_normed(name))
    return seen


def quantise(
    model: onnx.ModelProto, weights: dict[str, np.ndarray], seen: Mapping[str, Seen], for_cpu: bool
) -> onnx.ModelProto:
    """The INT8 graph. Its new weights are added to `weights`."""
    graph = _Editor(model, weights)
    for node in graph.old:
        matrix, table = graph.matrix(node), graph.array(node.input[0]) if node.op_type == "Gather" else None
        inputs = seen.get(node.input[0]) if matrix is not None else None
        if matrix is not None and inputs and (for_cpu or inputs.is_normed):
            _layer(graph, node, matrix, inputs, for_cpu)
        elif table is not None and table.ndim == 2 and len(table) > TABLE_ROWS:
            _vocabulary(graph, node, table, for_cpu)
        else:
            graph.nodes.append(copy := NodeProto())
            copy.CopyFrom(node)
    quantised = graph.rewritten()
    if for_cpu and all(each.domain != "com.microsoft" for each in quantised.opset_import):
        quantised.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return quantised


def _vocabulary(graph: _Editor, node: NodeProto, table: np.ndarray, in_bytes: bool) -> None:
    """It gains no speed, but it is most of a text tower's size."""
    kind = helper.np_dtype_to_tensor_dtype(table.dtype)
    if not in_bytes:
        rows = graph.add("Gather", graph.constant(torch.from_numpy(table).half()), node.input[1])
        graph.add("Cast", rows, output=node.output[0], to=kind)
        return
    scales, parts = [], []
    for part in torch.from_numpy(table).split(4096):
        scales.append(part.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / LEVELS)
        parts.append((part / scales[-1]).round().to(torch.int8))
    rows, scale = (graph.add("Gather", graph.constant(torch.cat(each)), node.input[1]) for each in (parts, scales))
    scaled = graph.add("Mul", graph.add("Cast", rows, to=TensorProto.FLOAT), scale)
    graph.add("Cast", scaled, output=node.output[0], to=kind)


def _smoothed(graph: _Editor, name: str, size: torch.Tensor) -> str:
    """The input divided by `size`, which costs nothing where a norm that only this layer reads can do it."""
    norm = next((node for node in reversed(graph.nodes) if name in node.output), None)
    if norm and norm.op_type == "LayerNormalization" and graph.readers[name] == 1:
        arrays = [graph.array(each) for each in norm.input[1:]]
        if all(each is not None for each in arrays):
            norm.input[1:] = [graph.constant(each / size.numpy()) for each in arrays]
            return name
    return graph.add("Mul", name, graph.constant(1 / size))


def _layer(graph: _Editor, node: NodeProto, matrix: torch.Tensor, seen: Seen, for_cpu: bool) -> None:
    x, size = node.input[0], torch.ones(len(matrix))
    if not seen.is_activation:  # Which of those channels are large depends on the picture.
        size = seen.largest**SMOOTHING / matrix.abs().amax(1).clamp(min=1e-8) ** (1 - SMOOTHING)
        x, matrix = _smoothed(graph, x, size), matrix * size[:, None]
    scales = weight_scales(matrix)
    weight, weight_scale = graph.constant((matrix / scales).round().to(torch.int8)), graph.constant(scales)
    bias = node.input[2:]
    output = "" if bias else node.output[0]
    if for_cpu:
        zero = ACTIVATION_ZERO if seen.is_activation else 128
        least = ACTIVATION_FLOOR * (255 - zero) / zero if seen.is_activation else 1e-12
        largest = graph.add(
            "ReduceMax", x if seen.is_activation else graph.add("Abs", x), graph.constant([-1], np.int64)
        )
        largest = graph.add("Max", largest, graph.constant(least, np.float32))
        step, zero_point = graph.constant(1 / (255 - zero), np.float32), graph.constant(zero, np.uint8)
        rounded = graph.add("QuantizeLinear", graph.add("Div", x, largest), step, zero_point)
        y = graph.add("MatMulIntegerToFloat", rounded, weight, step, weight_scale, zero_point, domain="com.microsoft")
        y = graph.add("Mul", y, largest, output=output)
    else:
        step, zero_point = graph.constant((seen.largest / size).max() / LEVELS), graph.constant(0, np.int8)
        x = graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, step, zero_point), step, zero_point)
        zeros = graph.constant(np.zeros(len(scales)), np.int8)
        y = graph.add("MatMul", x, graph.add("DequantizeLinear", weight, weight_scale, zeros, axis=1), output=output)
    if bias:
        graph.add("Add", y, bias[0], output=node.output[0])

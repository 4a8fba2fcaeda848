"""A causal text tower in ONNX Runtime's own transformer operators, which take half the kernels on CUDA.

TensorRT cannot read them, so this is a second graph beside the plain FP16 one, over the same file of weights.
"""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from tbsg.encoders.blocks import Block, quick_gelu
from tbsg.encoders.text_towers import ClipText
from tbsg.model.layers import MASKED

MARKS = 8  # Copies of the start mark, of which only one is seen: fused attention takes a multiple of eight tokens.
CONTRIBUTED = ("Attention", "SkipLayerNormalization", "QuickGelu", "BiasGelu")


class _Writer:
    def __init__(self, tower: nn.Module, plain: onnx.ModelProto) -> None:
        self.nodes, self.constants, self._numbers = list[onnx.NodeProto](), dict[str, TensorProto](), count()
        stored = {tensor.name: tensor for tensor in plain.graph.initializer}
        self._stored = {id(weight): stored.get(name) for name, weight in tower.named_parameters()}

    def _input(self, value: Any) -> str:
        """A node's output, a weight that the plain graph has stored, or another constant."""
        if isinstance(value, str):
            return value
        tensor = self._stored.get(id(value))
        if tensor is None:
            array = np.asarray(value.detach() if isinstance(value, Tensor) else value)
            tensor = numpy_helper.from_array(array, f"constant_{next(self._numbers)}")
        self.constants[tensor.name] = tensor
        return tensor.name

    def several(self, outputs: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [f"{operator}_{next(self._numbers)}" for _ in range(outputs)]
        domain = "com.microsoft" if operator in CONTRIBUTED else None
        self.nodes.append(
            helper.make_node(operator, list(map(self._input, inputs)), names, domain=domain, **attributes)
        )
        return names

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def add_and_norm(self, x: str, y: str, bias: Tensor | None, norm: nn.LayerNorm) -> tuple[str, str]:
        """The sum, and its norm."""
        normed, _, _, total = self.several(
            4, "SkipLayerNormalization", y, x, norm.weight, norm.bias, bias, epsilon=norm.eps
        )
        self.nodes[-1].output[1:3] = "", ""
        return total, normed


def _ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def write_fused(tower: ClipText, plain_file: Path, target: Path) -> None:
    """`tower` is in FP16, and `plain_file` is its traced graph."""
    model = onnx.load(plain_file, load_external_data=False)
    node, hidden = _Writer(tower, model), np.float16(MASKED)
    x = node("Add", node("Gather", tower.table, "tokens"), node("Gather", tower.positions, "positions"))
    x = node("Concat", (tower.table[-2] + tower.positions[0]).repeat(MARKS, 1), x, axis=0)
    x = node("Unsqueeze", x, _ints(0))

    place = node("Slice", "reach", _ints(0), _ints(1), _ints(1))
    first, last = node.several(2, "Split", node("Transpose", "reach"), num_outputs=2)
    visible = node("And", node("LessOrEqual", first, place), node("LessOrEqual", place, last))
    mask = node("Pad", node("Where", visible, np.float16(0), hidden), _ints(MARKS, MARKS - 1, 0, 0), hidden)
    mask = node("Unsqueeze", node("Pad", mask, _ints(0, 1, 0, 0)), _ints(0, 1))

    blocks = [block for block in tower.blocks if isinstance(block, Block)]
    norm, *later_norms = *(block.attention_norm for block in blocks), tower.norm
    normed = node("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)
    for block, norm in zip(blocks, later_norms, strict=True):
        y = node("Attention", normed, block.qkv.weight, block.qkv.bias, "", "", mask, num_heads=block.heads, scale=1.0)
        x, normed = node.add_and_norm(x, node("MatMul", y, block.out.weight), block.out.bias, block.mlp_norm)
        y = node("MatMul", normed, block.expand.weight)
        if block.style.activation is quick_gelu:
            y = node("QuickGelu", node("Add", y, block.expand.bias), alpha=1.702)
        else:
            y = node("BiasGelu", y, block.expand.bias)
        x, normed = node.add_and_norm(x, node("MatMul", y, block.contract.weight), block.contract.bias, norm)

    y = node("Gather", node("Squeeze", normed, _ints(0)), node("Add", "ends", np.int32(MARKS)))
    y = node("Cast", node("MatMul", y, tower.projection.weight), to=TensorProto.FLOAT)
    node("Div", y, node("Sqrt", node("ReduceSum", node("Mul", y, y), _ints(-1))))
    node.nodes[-1].output[0] = "embeddings"
    graph = helper.make_graph(node.nodes, "text", model.graph.input, model.graph.output, list(node.constants.values()))
    opsets = [*model.opset_import, helper.make_opsetid("com.microsoft", 1)]
    target.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version).SerializeToString())

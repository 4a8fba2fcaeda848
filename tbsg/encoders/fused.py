"""Steps that ONNX Runtime has one operator for. TensorRT has not, so they are exported as such only on request."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FUSING = ContextVar("fusing", default=False)


@contextmanager
def fusing(wanted: bool) -> Iterator[None]:
    token = _FUSING.set(wanted)
    try:
        yield
    finally:
        _FUSING.reset(token)


def attention(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """Each is [items, tokens, width], and the queries are already scaled."""
    return (_Attention.apply if _FUSING.get() else _attention)(queries, keys, values, heads)


def tanh_gelu(x: Tensor) -> Tensor:
    return _TanhGelu.apply(x) if _FUSING.get() else F.gelu(x, approximate="tanh")


def _attention(queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    count, width = map(int, queries.shape[1:])
    queries, keys, values = (x.reshape(-1, int(x.shape[1]), heads, width // heads) for x in (queries, keys, values))
    weights = (queries.transpose(1, 2) @ keys.permute(0, 2, 3, 1)).softmax(-1)
    return (weights @ values.transpose(1, 2)).transpose(1, 2).reshape(-1, count, width)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
        return _attention(queries, keys, values, heads)

    @staticmethod
    def symbolic(graph: Any, queries: Any, keys: Any, values: Any, heads: int) -> Any:
        node = graph.op("com.microsoft::MultiHeadAttention", queries, keys, values, num_heads_i=heads, scale_f=1.0)
        return node.setType(queries.type())


class _TanhGelu(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op("com.microsoft::FastGelu", x).setType(x.type())

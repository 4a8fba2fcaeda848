"""PyTorch as a backend of the runtime's pipeline, so that a run is evaluated by the same code that serves it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from tbsg.encoders.text_sources import LIMIT, Text
from tbsg.model.network import Graphs, TbsgNet
from tbsg_runtime.backends.base import Backend, Precision
from tbsg_runtime.core.arrays import Array
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.scene.clip_source import Phrases

UNLIMITED = 2**30


class TorchBackend(Backend):
    """On a GPU its arrays are torch tensors, which slice and report their length as the runtime's arrays do."""

    name = "torch"

    def __init__(self, graphs: Graphs, precision: Precision = "fp32") -> None:
        self.functions, self.precision = graphs.functions, precision
        self.device = next(iter(graphs.model.state_dict().values())).device
        self._text_device = next(graphs.text.parameters()).device

    @property
    def identity(self) -> str:
        return f"torch {torch.__version__} on {self.device}"

    def limit(self, graph: str) -> Mapping[str, int]:
        whole = dict.fromkeys(("labels", "objects", "relations"), UNLIMITED)
        return {**whole, "blocks": 1024, **LIMIT, "queries": 64}

    @torch.inference_mode()
    def run(self, graph: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        device = self._text_device if graph == "text" else self.device
        tensors = {name: as_tensor(array, device) for name, array in inputs.items()}
        return self.functions[graph](tensors)  # type: ignore[return-value]

    def fetch(self, array: Array) -> np.ndarray:
        return as_tensor(array, torch.device("cpu")).numpy()

    def join(self, arrays: list[Array]) -> Array:  # type: ignore[override]
        return torch.cat([as_tensor(array, self.device) for array in arrays])  # type: ignore[return-value]

    def take(self, array: Array, rows: np.ndarray) -> Array:
        return array[rows]  # type: ignore[index]

    def pad(self, array: Array, length: int) -> Array:
        tensor = as_tensor(array, self.device)
        return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])  # type: ignore[return-value]

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def as_tensor(array: object, device: torch.device) -> torch.Tensor:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.copy()  # torch has no read-only tensors
    return torch.as_tensor(array).to(device, non_blocking=device.type == "cuda")


class TorchPipeline(Pipeline):
    """Training makes one for each epoch, so the labels' embeddings are kept by `text`, which outlives them."""

    def __init__(self, model: TbsgNet, text: Text, phrases: Phrases | None) -> None:
        super().__init__(model.spec, TorchBackend(Graphs(model, text.encoder)), text.tokeniser, phrases)
        self._text = text

    def _embed(self, sentences: Sequence[str]) -> np.ndarray:
        return self._text.embed(sentences) if sentences else super()._embed(sentences)

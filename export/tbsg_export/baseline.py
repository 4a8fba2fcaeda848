"""What a user could do without this runtime: the bundle's own weights in PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tbsg.devices import has_gpu
from tbsg.encoders.text_towers import WordVectors
from tbsg.model.backend import TorchBackend, as_tensor
from tbsg.model.network import Graphs
from tbsg.training.parent import bundle_config
from tbsg.training.run import WEIGHTS, load_model
from tbsg_runtime.backends.base import Signature
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.arrays import Array
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.core.spec import GraphSpec
from tbsg_runtime.scene.constructor import Clips, Layout, construct
from tbsg_runtime.scene.graph import SceneGraph


class _Baseline(Pipeline):
    """`total` takes text already embedded, so the labels' embeddings are borrowed and no text encoder is loaded."""

    def __init__(self, retriever: Retriever, backend: TorchBackend) -> None:
        super().__init__(retriever.spec, backend, retriever.tokeniser, retriever.phrases)
        self._embed = retriever.embed  # type: ignore[method-assign]


class _Padded(_Baseline):
    def _clips(self, graph: SceneGraph, centres_s: np.ndarray, spec: GraphSpec) -> Clips:
        return construct(graph, centres_s, spec, Layout.padded(spec.rules))


def _graphs(retriever: Retriever) -> Graphs:
    bundle = retriever.bundle
    if retriever.backend == "cpu":
        torch.set_num_threads(retriever.engine.threads)  # type: ignore[attr-defined]
    elif not has_gpu():
        raise TbsgError("The baseline runs on the same device as the bundle, but this torch cannot use it.")
    model = load_model(bundle_config(bundle), retriever.spec, bundle.file(WEIGHTS))
    return Graphs(model.to("cpu" if retriever.backend == "cpu" else "cuda"), WordVectors(torch.zeros(1, 1)))


def eager(retriever: Retriever) -> Pipeline:
    """Eager FP32, with each clip padded to the caps, our constructor, and one encoding per video."""
    graphs = _graphs(retriever)
    if graphs.model.scene and retriever.spec.graph:
        graphs.model.scene.clips_per_block = Layout.padded(retriever.spec.graph.rules).clips
    return _Padded(retriever, TorchBackend(graphs))


class _CompiledBackend(TorchBackend):
    def __init__(self, graphs: Graphs, signatures: Mapping[str, Signature], options: dict[str, Any]) -> None:
        super().__init__(graphs, "fp16")
        self.signatures = signatures
        self.functions = {name: torch.compile(each, dynamic=False, **options) for name, each in self.functions.items()}

    def limit(self, graph: str) -> Mapping[str, int]:
        return self.signatures[graph].buckets[-1]

    def upload(self, array: Array) -> Any:
        return as_tensor(array, self.device)

    def run(self, graph: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        signature = self.signatures[graph]
        needed = {str(spec.shape[0]): len(inputs[name]) for name, spec in signature.inputs.items()}
        bucket = next(each for each in signature.buckets if all(each[axis] >= size for axis, size in needed.items()))
        padded: dict[str, Any] = {}
        for name, spec in signature.inputs.items():
            tensor = as_tensor(inputs[name], self.device)
            padded[name] = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, spec.at(bucket)[0] - len(tensor)))
        torch.compiler.cudagraph_mark_step_begin()
        outputs: dict[str, Any] = super().run(graph, padded)
        return {name: tensor.clone() for name, tensor in outputs.items()}  # The next replay overwrites them.


def compiled(retriever: Retriever, **options: Any) -> Pipeline:
    """`torch.compile` with CUDA graphs in FP16, given our packing and buckets too."""
    graphs = _graphs(retriever).to_half()
    return _Baseline(
        retriever, _CompiledBackend(graphs, retriever.bundle.manifest.graphs, options or {"mode": "reduce-overhead"})
    )


def rivals(retriever: Retriever) -> dict[str, Callable[[Retriever], Pipeline]]:
    return {"baseline": eager} if retriever.backend == "cpu" else {"baseline": eager, "compiled_baseline": compiled}

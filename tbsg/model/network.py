"""TBSG-Net as a whole, and the five graphs that it is served as."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from tbsg.config import Config, FastConfig, PaperConfig
from tbsg.encoders.text_towers import TextEncoder
from tbsg.model.fast.localiser import WindowLocaliser
from tbsg.model.layers import Dense
from tbsg.model.localiser import Localiser
from tbsg.model.paper.pyramid import PyramidLocaliser
from tbsg.model.scene import SceneEncoder
from tbsg.model.zero_shot.localiser import TrainingFreeLocaliser
from tbsg_runtime.core.spec import CLIP_SOURCE, GraphSpec, ModelSpec, Origin, RowSpec


class TbsgNet(nn.Module):
    def __init__(self, config: Config, rows: RowSpec, graph: GraphSpec | None, text_width: int, origin: Origin) -> None:
        super().__init__()
        self.config = config
        self.scene = SceneEncoder(config.graph, graph, text_width) if graph else None
        scene_width = 2 * config.graph.width if graph else 0
        self.localiser: Localiser
        derived = bool(graph and graph.source == CLIP_SOURCE)
        if isinstance(config.model, PaperConfig):
            self.localiser = PyramidLocaliser(config.model, rows, scene_width, text_width)
        elif not isinstance(config.model, FastConfig):
            self.localiser = TrainingFreeLocaliser(text_width)
        elif config.model.from_zero_shot:
            from tbsg.model.fast.spans import SpanLocaliser  # which loads Numba

            self.localiser = SpanLocaliser(config.model, rows, scene_width, text_width, derived)
        else:
            clip_text = config.text.encoder == "clip"
            self.localiser = WindowLocaliser(config.model, rows, scene_width, text_width, clip_text, derived)
        self.spec = ModelSpec(
            origin=origin,
            rows=rows,
            graph=graph,
            text=config.text.encoder,
            text_width=text_width,
            row_multiple=self.localiser.row_multiple,
            window_rows=self.localiser.window_rows,
            decoding=config.decoding,
            confidence=self.localiser.confidence,
            spans=self.localiser.decodes_spans,
        )

    @classmethod
    def like(cls, config: Config, spec: ModelSpec) -> "TbsgNet":
        return cls(config, spec.rows, spec.graph, spec.text_width, spec.origin)

    @property
    def parameter_count(self) -> int:
        return sum(tensor.numel() for tensor in self.state_dict().values())


class Graphs(nn.Module):
    """The model and its text encoder, as the named graphs that a backend runs. Float inputs and outputs are FP32."""

    def __init__(self, model: TbsgNet, text: TextEncoder) -> None:
        super().__init__()
        self.model, self.text = model, text
        self.eval()

    @property
    def functions(self) -> dict[str, Callable[[Mapping[str, Tensor]], dict[str, Tensor]]]:
        scene = {"scene": self._scene} if self.model.scene else {}
        return {**scene, "video": self._video, "text": self._text, "query": self._query, "probe": self._probe}

    def _scene(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert self.model.scene
        return {"scene": self.model.scene(inputs).float()}

    def _video(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scene = inputs["scene"][None] if self.model.scene else None
        encoded = self.model.localiser.encode(inputs["rows"][None], scene, inputs["positions"][None])
        return {name: tensor.reshape(-1, int(tensor.shape[-1])).float() for name, tensor in encoded.items()}

    def _text(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"embeddings": self.text(**inputs)}

    def _query(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        encoded = {name: tensor[None] for name, tensor in inputs.items() if name != "text"}
        return {"candidates": self.model.localiser.candidates(encoded, inputs["text"])}

    def _probe(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.model.localiser.probe(inputs["text"])

    def to_half(self) -> "Graphs":
        """Switch the model to FP16, in place. Norms, times and the duration weight stay in FP32."""
        parts = [self.model.scene, self.model.localiser if self.model.localiser.takes_half else None]
        for module in (module for part in parts if part for module in part.modules()):
            if isinstance(module, SceneEncoder | Localiser):
                module.dtype = torch.float16
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if tensor.is_floating_point() and name != "sensitivity":
                    tensor.data = tensor.data.half()
            if isinstance(module, Dense):  # Stored the other way round, an FP16 product on a CPU is 100 times slower.
                module.weight.data = module.weight.data.T.contiguous().T
        return self

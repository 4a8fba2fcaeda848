"""What an encoder's own similarity says about each row, on one scale for every encoder.

Everything here is measured from the encoder with the sentences in `phrases.toml`, except the weights in `weights.json`.
`benchmarks/zero_shot` fits those.
"""

import json
import tomllib
from importlib.resources import files

import torch
from torch import Tensor, nn

from tbsg.encoders.text_sources import Text
from tbsg.model.layers import unit
from tbsg_runtime.core.spans import MOST_MATCH
from tbsg_runtime.core.spans.cues import CUES

PHRASES = {
    kind: listed.splitlines()
    for kind, listed in tomllib.loads(files(__package__).joinpath("phrases.toml").read_text("utf-8")).items()
}
SENTENCES = [sentence for listed in PHRASES.values() for sentence in listed]
FITTED = json.loads(files(__package__).joinpath("weights.json").read_bytes())
CONFIDENCE: tuple[float, ...] = tuple(FITTED["confidence"])
GATES = ("any", "topic", "action", "instant")  # how far a sentence is of each kind, from -1 to 1

UNIT_LOGITS = 3.7  # one unit of match, in the logits that the encoder was trained with
NEAREST_PHRASES, HUB_SHARE = 16, 0.8
MEANING_WIDTH, SKETCH_WIDTH = 32, 64  # the two parts of a look


def table(weights: dict[str, dict[str, float]], columns: tuple[str, ...]) -> Tensor:
    return torch.tensor([[weights.get(gate, {}).get(column, 0.0) for column in columns] for gate in GATES])


class Evidence(nn.Module):
    phrases: Tensor
    phrase_mean: Tensor
    to_meaning: Tensor
    to_sketch: Tensor
    to_gates: Tensor
    gate_bias: Tensor
    scale: Tensor
    weights: Tensor

    def __init__(self, width: int) -> None:
        """Until `measure`, the maps are random."""
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        sketch = torch.randn(width, SKETCH_WIDTH, generator=generator)
        buffers = {
            "phrases": unit(torch.randn(len(SENTENCES), width, generator=generator)),
            "phrase_mean": torch.zeros(width),
            "to_meaning": torch.randn(width, MEANING_WIDTH, generator=generator),
            "to_sketch": sketch * (1.2 / SKETCH_WIDTH**0.5),
            "to_gates": torch.zeros(width, len(GATES)),
            "gate_bias": torch.tensor([20.0, -0.7, -1.3, 0.0]),
            "scale": torch.tensor(100 / UNIT_LOGITS),
            "weights": table(FITTED["weights"], (*CUES, "present")),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def measure(self, text: Text) -> None:
        self.scale.fill_(text.logit_scale / UNIT_LOGITS)
        self.phrases.copy_(torch.from_numpy(text.embed_kept(SENTENCES)))
        self.phrase_mean.copy_(self.phrases.mean(0))
        _, sizes, axes = torch.linalg.svd(self.phrases - self.phrase_mean, full_matrices=False)
        self.to_meaning.copy_((axes.T * sizes)[:, :MEANING_WIDTH])
        # A ridge regression from a sentence to its kind.
        centred = unit(self.phrases - self.phrase_mean)
        kinds = torch.eye(len(PHRASES)).repeat_interleave(torch.tensor(list(map(len, PHRASES.values()))), 0)
        fit = centred.T @ torch.linalg.solve(centred @ centred.T + torch.eye(len(centred)), kinds - kinds.mean(0))
        to = dict(zip(PHRASES, fit.T, strict=True))
        self.to_gates[:, 1:] = torch.stack([6 * to["topic"], 6 * to["action"], 3 * (to["instant"] - to["sight"])], 1)

    def encode(self, rows: Tensor) -> dict[str, Tensor]:
        """`hub` is the match that a row has with almost any sentence. Some, such as blank ones, match them all."""
        rows = unit(rows)
        cosines = rows @ self.phrases.T
        nearest = cosines.topk(NEAREST_PHRASES, -1).values.mean(-1, keepdim=True)
        hub = HUB_SHARE * nearest + (1 - HUB_SHARE) * cosines.mean(-1, keepdim=True)
        looks = torch.cat([0.6 * unit(rows @ self.to_meaning), rows @ self.to_sketch], -1)
        return {"units": rows, "hub": hub * self.scale, "looks": looks}

    def probe(self, text: Tensor) -> Tensor:
        return text * self.scale

    def match(self, rows: Tensor, hub: Tensor, text: Tensor) -> Tensor:
        """[queries, rows, 1]. Unrelated rows get about -1.5, and a clear match 3. It levels off towards either side."""
        return MOST_MATCH * torch.tanh((rows @ self.probe(text)[..., None] - hub) / MOST_MATCH)

    def gates(self, text: Tensor) -> Tensor:
        return torch.tanh(unit(text - self.phrase_mean) @ self.to_gates + self.gate_bias)

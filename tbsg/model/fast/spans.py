"""`fast` for rows that share a space with text: the training-free model's logit for each span, plus what is learnt.

What is learnt starts at nothing, and counts in serving only as far as `trust` says. So few annotations leave the
training-free model's answers as they are.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbsg.config import FastConfig, LossConfig
from tbsg.model.fast.localiser import KEY_SHARPNESS, WindowLocaliser
from tbsg.model.layers import MASKED, Dense, unit
from tbsg.model.localiser import Encoded, Targets, lies_in, span_iou
from tbsg.model.zero_shot.evidence import CONFIDENCE, Evidence
from tbsg.model.zero_shot.localiser import row_columns
from tbsg_runtime.core.spans import cues
from tbsg_runtime.core.spec import RowSpec

TARGET_TEMPERATURE = 0.07
NOTHING = 5.0  # the logit that a span must pass to be likelier than the sentence's being absent, before any training
PHRASE_SHARE = 0.3  # of the absent sentences that training makes up; the rest are about another video
ABSENT_WEIGHT = 0.5
KEY_WEIGHT = 0.2  # of the learnt match in a library's shortlist, beside the encoder's own
LENGTH_CUES = [cues.CUES.index(name) for name in ("length", "long", "short")]


class SpanLocaliser(WindowLocaliser):
    decodes_spans = True
    trust: Tensor
    to_cues: Tensor

    def __init__(self, config: FastConfig, rows: RowSpec, scene_width: int, text_width: int, derived: bool) -> None:
        super().__init__(config, rows, scene_width, text_width, True, derived)
        self.step_s, self.evidence = rows.time.step_s, Evidence(text_width)
        del self.grid, self.length_bias
        self.cue_shift, self.bias = nn.Parameter(torch.zeros(cues.COUNT)), nn.Parameter(torch.zeros(()))
        self.to_lengths = Dense(self.condition.weight.shape[1] - 2 * self.width, len(LENGTH_CUES), bias=False)
        for parameter in (self.to_lengths.weight, self.out.weight):
            nn.init.zeros_(parameter)
        self.register_buffer("trust", torch.zeros(()))
        self.register_buffer("to_cues", torch.eye(cues.COUNT)[LENGTH_CUES], persistent=False)

    @property
    def confidence(self) -> tuple[float, ...]:
        """Training makes a moment's merit its log odds, so that takes the place of the training-free score."""
        trust = float(self.trust)
        learnt = (-NOTHING, 0, 1, 0)
        return tuple((1 - trust) * free + trust * each for free, each in zip(CONFIDENCE, learnt, strict=True))

    def sizes(self, rows: int) -> tuple[int, int]:
        return rows, rows

    def encode(self, rows: Tensor, scene: Tensor | None, positions: Tensor) -> dict[str, Tensor]:
        encoded = super().encode(rows, scene, positions)
        del encoded["standout"]
        return encoded | self.evidence.encode(rows[..., self.matching.shared_columns])

    def probe(self, text: Tensor) -> dict[str, Tensor]:
        keys = unit(unit(text - self.matching.query_mean) @ self.matching.key_map)
        return {"keys": keys * (KEY_WEIGHT * KEY_SHARPNESS * self.trust), "units": self.evidence.probe(text)}

    def _learnt(self, encoded: Encoded, text: Tensor, correction: Tensor | None) -> tuple[Tensor, Tensor]:
        """What each row adds to a span, as its first, its last and its mean [queries, rows, 3]; and to the weights."""
        query = unit(text - self.matching.query_mean)
        parts, lengths, present = self._read(encoded, query, self._matches(encoded, query, correction))
        parts = parts + F.pad(present + 4 * self.bias, (2, 0))
        return parts, 4 * self.cue_shift + self.to_lengths(lengths[:, 0]) @ self.to_cues

    def candidates(self, encoded: Encoded, text: Tensor) -> Tensor:
        match = self.evidence.match(encoded["units"], encoded["hub"], text)
        parts, shift = self._learnt(encoded, text, None)
        weights = self.evidence.gates(text) @ self.evidence.weights + F.pad(shift * self.trust, (0, 1))
        return row_columns(match, encoded["at"], F.pad(parts * self.trust, (0, 1)), weights)

    def loss(self, encoded: Encoded, targets: Targets, config: LossConfig) -> Tensor:
        """A softmax over the spans and "nothing". For each query, one more is made up that nothing should answer."""
        count, videos, width = len(targets.text), len(encoded["at"]), len(self.matching.query_mean)
        is_phrase = torch.rand(count, device=targets.text.device) < (PHRASE_SHARE if videos > 1 else 1)
        phrases = self.evidence.phrases[torch.randint_like(targets.video, len(self.evidence.phrases))]
        absent = torch.where(is_phrase[:, None], F.pad(phrases, (0, targets.text.shape[1] - width)), targets.text)
        other = (targets.video + torch.randint_like(targets.video, 1, max(2, videos))) % videos
        video, (text, correction) = (
            torch.cat([targets.video, other]),
            torch.cat([targets.text, absent]).tensor_split([width], 1),
        )

        asked = {name: tensor.index_select(0, video) for name, tensor in encoded.items() if name != "looks"}
        parts, shift = self._learnt(asked, text, correction if correction.numel() else None)
        match = self.evidence.match(asked["units"], asked["hub"], text)[..., 0]
        first, last, values = self._describe(match, encoded, video, targets.shots)
        weights = (self.evidence.gates(text) @ self.evidence.weights)[:, :-1] + shift
        opens, closes, inside = parts.unbind(-1)
        sums = F.pad(inside.cumsum(1), (1, 0))
        logits = (
            (values @ weights[..., None])[..., 0] + opens.gather(1, first) + closes.gather(1, (last - 1).clamp(min=0))
        )
        logits = logits + (sums.gather(1, last) - sums.gather(1, first)) / (last - first).clamp(min=1)
        logits = logits - NOTHING + (last == 0) * MASKED

        start, end = first[:count, :, None] - 0.5, last[:count, :, None] - 0.5
        overlap = span_iou(start, end, targets.right[:, None, :, 0], targets.right[:, None, :, 1])[0].amax(-1)
        target = (overlap / TARGET_TEMPERATURE + (last[:count] == 0) * MASKED).softmax(-1)
        anything = logits.logsumexp(-1)
        placing = (anything[:count] - (target * logits[:count]).sum(-1)) * targets.has_right
        wrong = (logits[:count] + ~(lies_in(start, end, targets.wrong) & (overlap < 0.5)) * MASKED).logsumexp(-1)
        telling = F.softplus(-anything[:count]) * targets.has_right + F.softplus(anything[count:])
        telling = ABSENT_WEIGHT * telling + F.softplus(wrong)
        return (config.regression_weight * placing + config.classification_weight * telling).mean()

    def _describe(self, match: Tensor, encoded: Encoded, video: Tensor, shots: Tensor) -> list[Tensor]:
        """Each query's spans, as serving proposes them: their two borders, and their cues. Padding ends at border 0."""
        looks, counts = encoded["looks"].cpu().numpy(), (encoded["at"] > 0).sum((1, 2)).tolist()
        cuts = np.pad(np.diff(shots.cpu().numpy()) != 0, ((0, 0), (1, 1))).astype(np.float32)
        cuts[np.arange(len(cuts)), counts] = 0
        found = [
            cues.describe(
                cues.Signals(curve[: counts[at]], looks[at, : counts[at]], cuts[at, : counts[at] + 1], self.step_s)
            )
            for curve, at in zip(match.cpu().numpy(), video.tolist(), strict=True)
        ]
        columns = zip(*((spans.first, spans.last, spans.cues) for spans in found), strict=True)
        return [nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, each)), True).to(match.device) for each in columns]

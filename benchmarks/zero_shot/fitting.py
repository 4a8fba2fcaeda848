"""A softmax over each example's spans, fitted so that those near a right span are likely."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from benchmarks.zero_shot.examples import Example
from tbsg.model.zero_shot.evidence import GATES
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.core.spans.cues import CUES
from tbsg_runtime.core.spans.decode import spans_of

# Every cue has a weight. These have one more, which counts as far as the sentence is of that kind.
BY_KIND = {
    "topic": (
        "instant",
        "at edge",
        "change inside",
        "steadily above scene",
        "loosely near peak",
        "unlike flanks",
        "ragged ends",
        "cuts at ends",
        "spread",
    ),
    "action": ("at edge", "steadily above scene", "peak's shot", "above flanks", "unlike flanks", "plateau"),
    "instant": ("motion", "fairly near peak", "loosely near peak", "peak's shot"),
}
TERMS = [("any", cue) for cue in CUES]
TERMS += [(kind, cue) for kind, cues in BY_KIND.items() for cue in ("mean", "length", "long", "short", *cues)]
TEMPERATURE = 0.07  # of the target, a softmax of IoU
RIDGE = 0.3


class Problem:
    def __init__(self, examples: Sequence[Example], weights: Sequence[float]) -> None:
        gate, cue = ([names.index(term[part]) for term in TERMS] for part, names in enumerate((GATES, CUES)))
        terms, targets = [], []
        for each in examples:
            spans = spans_of(each.match, each.looks, each.borders)
            start, end = each.borders.starts_s[spans.first, None], each.borders.ends_s[spans.last, None]
            overlap = iou(start, end, *each.spans.T).max(axis=1)
            target = np.exp(overlap / TEMPERATURE) * (overlap >= min(0.5, overlap.max()))
            terms.append(spans.cues[:, cue] * each.gates[gate])
            targets.append((target / target.sum()).astype(np.float32) @ terms[-1])
        self.terms, self.targets = terms, np.array(targets)
        self.weights, self.folds = np.array(weights), np.array([each.fold for each in examples])

    def fit(self, without_fold: int | None = None, start: np.ndarray | None = None) -> np.ndarray:
        """A weight for each of `TERMS`, by Newton's method."""
        kept, hessians = np.flatnonzero(self.folds != without_fold), {}

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient, hessian = RIDGE * weights @ weights / 2, RIDGE * weights, RIDGE * np.eye(len(weights))
            for index in kept:
                terms, share = self.terms[index], self.weights[index]
                logits = terms @ weights.astype(np.float32)
                chances = np.exp(logits - logits.max())
                value += share * (logits.max() + np.log(chances.sum()) - self.targets[index] @ weights)
                chances /= chances.sum()
                likely = chances > 1e-6
                mean, scaled = chances @ terms, terms[likely] * np.sqrt(chances[likely, None])
                gradient += share * (mean - self.targets[index])
                hessian += share * (scaled.T @ scaled - np.outer(mean, mean))
            hessians[weights.tobytes()] = hessian
            return value, gradient

        def curvature(weights: np.ndarray) -> np.ndarray:
            if weights.tobytes() not in hessians:
                loss(weights)
            return hessians[weights.tobytes()]

        first = np.zeros(len(TERMS)) if start is None else start
        return minimize(loss, first, jac=True, hess=curvature, method="trust-exact", options={"gtol": 0.05}).x


def by_gate(weights: np.ndarray) -> dict[str, dict[str, float]]:
    table: dict[str, dict[str, float]] = {gate: {} for gate in GATES}
    for (gate, cue), weight in zip(TERMS, weights, strict=True):
        table[gate][cue] = round(float(weight), 2)
    return table

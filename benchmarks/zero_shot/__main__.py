"""Fit the training-free localiser's constants, and score each part of the videos with those fitted on the rest.

python -m benchmarks.zero_shot SHARED --work DIR [--write]
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.footage import FOLDS, Data, after_another_video, opened
from benchmarks.zero_shot.examples import Example, Maker, simulated
from benchmarks.zero_shot.fitting import Problem, by_gate
from tbsg.model.zero_shot import evidence
from tbsg_calibration.confidence import fit_logistic
from tbsg_runtime.base.console import table
from tbsg_runtime.base.defaults import MIN_SCORE
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.core.encoder import BUILT_IN
from tbsg_runtime.core.spans.cues import CUES
from tbsg_runtime.core.spans.decode import WEIGHTS, decode
from tbsg_runtime.io.features import FeatureFile, read_features

MERIT_SHARE = 0.1  # of a moment's merit in its score, beside its own match at 1
FALSE_ANSWERS = 0.01  # the share of unrelated videos that reach the default threshold
ACTION_ALLOWANCE = 3.0  # logits. A single frame shows an action faintly, so most would otherwise go unanswered.


def labelled(data: Data, makers: dict[str, Maker]) -> dict[str, tuple[float, list[Example]]]:
    """Each set, with how much it counts."""
    sets = {"simulated": (0.8, list(map(simulated, range(300))))}
    for (backbone, make), share in zip(makers.items(), (1, 0.5), strict=True):
        for name, weight in (("edited", 1.2), ("unedited", 1)):
            sets[f"{name}, {backbone}"] = (share * weight, make.annotated(opened(data.table(backbone, name))))
        for name, weight, most_rows in (("whole clips", 1.2, 99), ("pieces of clips", 0.4, 8)):
            sets[f"{name} spliced, {backbone}"] = (
                share * weight,
                make.spliced(clips(data, backbone), data.captions, most_rows),
            )
    charades = opened(data.charades(data.folds))
    sets["Charades"] = (0.6, makers["clip"].annotated(charades))
    sets["Charades after another video"] = (0.4, makers["clip"].annotated(after_another_video(charades)))
    return sets


def clips(data: Data, backbone: str) -> dict[str, FeatureFile]:
    return {name: read_features(data.features(backbone, "clips") / f"{name}.npz") for name in data.captions}


def best(example: Example, weights: np.ndarray) -> tuple[float, bool]:
    """The first answer's strength, and whether it is right."""
    columns = np.zeros((len(example.match), WEIGHTS + len(CUES)), np.float32)
    columns[:, 0], columns[:, WEIGHTS:] = example.match, example.gates @ evidence.table(by_gate(weights), CUES).numpy()
    found = decode(columns, example.looks, example.borders)
    strength = np.where(found.share == 1, found.evidence @ [1, MERIT_SHARE, 0], -np.inf)
    first = strength.argmax()
    return strength[first], iou(found.start[first], found.end[first], *example.spans.T).max(initial=0) >= 0.5


def presence(data: Data, makers: dict[str, Maker], weights: np.ndarray) -> tuple[list[float], np.ndarray]:
    """The score's weights, and what each kind of sentence adds. Sentences are asked of their videos and of clips."""
    examples, rng = [], np.random.default_rng(0)
    for backbone, make in makers.items():
        others = list(clips(data, backbone).values())
        sets = [opened(data.table(backbone, name)) for name in ("edited", "unedited")]
        sets += [opened(data.charades(data.folds[:1]))] * (backbone == "clip")
        for each in sets:
            examples += make.annotated(each)[:150]
            for query in each.queries[:150]:
                for index in rng.integers(len(others), size=8):
                    examples += make(others[index], [query.text], [[]], 0) * (
                        others[index].path.stem != Path(query.video).stem
                    )
    strength = np.array([best(each, weights)[0] for each in examples])
    present, gates = np.array([len(each.spans) > 0 for each in examples]), np.array([each.gates for each in examples])
    # A kind of sentence is judged against what it scores in videos where it is absent.
    usual = np.linalg.lstsq(gates[~present], strength[~present], rcond=None)[0]
    strength -= gates @ usual
    _, slope = fit_logistic(strength[:, None], present, np.ones(len(present)))
    intercept = np.log(MIN_SCORE / (1 - MIN_SCORE)) - slope * np.quantile(strength[~present], 1 - FALSE_ANSWERS)
    allowance = ACTION_ALLOWANCE / 2 * np.isin(evidence.GATES, ["any", "action"])
    return [round(float(each), 3) for each in (intercept, slope, slope * MERIT_SHARE, 1)], allowance - slope * usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--write", action="store_true", help="replace the package's weights.json")
    options = parser.parse_args()
    data, makers = Data(options.shared, options.work), {name: Maker(each) for name, each in BUILT_IN.items()}

    sets = labelled(data, makers)
    sampled = [(weight, each[:: -(-len(each) // 750)]) for weight, each in sets.values()]
    problem = Problem(
        [x for _, each in sampled for x in each], [100 * w / len(each) for w, each in sampled for _ in each]
    )
    weights = problem.fit()
    without = [problem.fit(fold, weights) for fold in range(FOLDS)]
    rows = []
    for name, (_, each) in sets.items():
        hits = np.array([[best(x, without[x.fold])[1], best(x, weights)[1]] for x in each])
        rows.append([name, str(len(each)), *(f"{100 * share:.1f}" for share in hits.mean(axis=0))])
    print(table(["R@1 at IoU 0.5", "queries", "fitted on the other videos", "fitted on all"], rows))

    if options.write:
        confidence, offsets = presence(data, makers, weights)
        fitted = by_gate(weights)
        for gate, offset in zip(evidence.GATES, offsets, strict=True):
            fitted[gate]["present"] = round(float(offset), 2)
        text = json.dumps({"confidence": confidence, "weights": fitted}, indent=1)
        Path(evidence.__file__).with_name("weights.json").write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main()

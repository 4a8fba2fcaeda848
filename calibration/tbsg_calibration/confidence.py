"""Make a moment's score the chance that it is right, so that scores compare across videos and can say "not here".

A logistic model is fitted on the validation videos. Each query is asked of its own video and of one that is about
other things, so the score assumes even odds that the moment is in the video at all.
"""

import re
from collections import Counter

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import rankdata

from tbsg.data.dataset import Dataset
from tbsg.evaluation.predictions import encode
from tbsg.training.run import Run
from tbsg_runtime.base.console import log, progress
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.core.ranking import rank_window

RIGHT_FROM_IOU = 0.5
FEWEST_QUERIES = 30
COMMON_SHARE = 0.12  # a word in more of the sentences than this says nothing of their subject
ABSENT_DRAWS = 3


def unrelated_videos(data: Dataset, words: list[set[str]], rng: np.random.Generator) -> list[str | None]:
    """For each query, a video whose sentences share none of its `words`, if there is one."""
    about = {video: set[str]().union(*(words[i] for i in indices)) for video, indices in data.by_video.items()}
    names = list(about)

    def pick(index: int) -> str | None:
        tried = (names[i] for i in rng.permutation(len(names))[:200])
        return next((v for v in tried if v != data.queries[index].video and not about[v] & words[index]), None)

    return [pick(index) for index in range(len(words))]


def content_words(data: Dataset) -> list[set[str]]:
    """Each sentence's telling words, cut to four letters so that "open" matches "opens"."""
    stems = [{word[:4] for word in re.findall(r"\w{3,}", query.text.lower())} for query in data.queries]
    counts = Counter(stem for each in stems for stem in each)
    return [{stem for stem in each if counts[stem] <= COMMON_SHARE * len(stems)} for each in stems]


def _examples(pipeline: Pipeline, data: Dataset, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The evidence for top moments, whether each is right, and its weight."""
    rng, words = np.random.default_rng(0), content_words(data)
    absent: dict[str | None, list[int]] = {video: [] for video in [None, *data.by_video]}
    for _ in range(ABSENT_DRAWS):
        for index, other in enumerate(unrelated_videos(data, words, rng)):
            absent[other].append(index)
    evidence, right, weight = [], [], []
    for video, own in progress(list(data.by_video.items()), "Calibrating confidence"):
        encoded = encode(pipeline, data, video)
        for window, found in zip(
            encoded.windows, pipeline.candidates(encoded, embeddings[own + absent[video]]), strict=True
        ):
            moments, kinds = rank_window(pipeline.spec, encoded, window, found, 1)
            evidence.append(kinds)
            for row, index in enumerate(own):
                spans = np.array(data.queries[index].spans)
                right.append(iou(*moments[row, 0, :2], *spans.T).max() >= RIGHT_FROM_IOU)
            right += [False] * len(absent[video])
            weight += [1.0] * len(own) + [1 / ABSENT_DRAWS] * len(absent[video])
    return np.concatenate(evidence).astype(float), np.array(right, float), np.array(weight)


def fit_logistic(evidence: np.ndarray, right: np.ndarray, weight: np.ndarray) -> tuple[float, ...]:
    """An intercept, then a weight for each kind of evidence. More evidence can never lower the score."""
    mean, spread = evidence.mean(axis=0), evidence.std(axis=0) + 1e-6
    inputs = np.column_stack([np.ones(len(evidence)), (evidence - mean) / spread])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logit = inputs @ weights
        value = weight @ (np.logaddexp(0, logit) - right * logit) + 0.25 * weights @ weights
        return value, inputs.T @ (weight * (expit(logit) - right)) + 0.5 * weights

    bounds = [(None, None)] + [(0.01, None)] * len(mean)
    intercept, *slopes = minimize(loss, np.full(len(bounds), 0.1), jac=True, bounds=bounds).x
    return (float(intercept - slopes @ (mean / spread)), *(slopes / spread).tolist())


def calibrate(run: Run, data: Dataset) -> None:
    """Fit the run's confidence model on its validation videos, and store it in the run."""
    _, validation = run.split(data)
    if run.record.spec.spans:  # Its training calibrates it.
        return
    if len(validation.queries) < FEWEST_QUERIES and run.record.spec.confidence:
        log.info("Scores keep the calibration of the run that this one fine-tunes.")
        return
    if len(validation.queries) < FEWEST_QUERIES:
        log.warning(
            "Scores are not calibrated: that takes %d validation queries, and there are %d.",
            *(FEWEST_QUERIES, len(validation.queries)),
        )
        return
    embeddings = run.text.embed_queries(validation.queries)
    weights = fit_logistic(*_examples(run.pipeline(), validation, embeddings))
    run.update(spec=run.record.spec.model_copy(update={"confidence": weights}))


def auroc(positive: np.ndarray, negative: np.ndarray) -> float:
    ranks = rankdata(np.concatenate([positive, negative]))
    return float((ranks[: len(positive)].mean() - (len(positive) + 1) / 2) / len(negative))

import numpy as np
import pytest

from tbsg.data.sample import OBJECTS, sample
from tbsg.evaluation import metrics
from tbsg.evaluation.predictions import encode, predict
from tbsg_calibration import confidence


def test_the_logistic_fit_recovers_known_odds():
    rng = np.random.default_rng(0)
    evidence = rng.normal(3, 2, (20000, 2))
    right = rng.random(20000) < 1 / (1 + np.exp(-(evidence @ [1.5, 0.5] - 5)))
    assert confidence.fit_logistic(evidence, right, np.ones(20000)) == pytest.approx([-5, 1.5, 0.5], rel=0.06)


def test_auroc_worked_by_hand():
    assert confidence.auroc(np.array([0.9, 0.5, 0.2]), np.array([0.5, 0.1])) == pytest.approx(4.5 / 6)


def test_unrelated_videos_share_no_word(data):
    words = [{thing for thing in OBJECTS if thing in query.text} for query in data.queries]
    for own, video in zip(words, confidence.unrelated_videos(data, words, np.random.default_rng(0)), strict=True):
        assert not any(own & words[index] for index in data.by_video[video])


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_calibration_keeps_the_ranking(runs, preset):
    run, data = runs(preset), sample(40, seed=5)
    pipeline, raw = run.pipeline(), run.pipeline()
    raw.spec = raw.spec.model_copy(update={"confidence": None})
    found = predict(pipeline, data)
    assert pipeline.spec.confidence and metrics.score(found, data.queries) == metrics.score(
        predict(raw, data), data.queries
    )


def test_absent_queries_score_lower(runs):
    """Only `fast` is trained with absent queries."""
    pipeline, data = runs("fast").pipeline(), sample(40, seed=5)
    found = predict(pipeline, data)
    words = [{thing for thing in OBJECTS if thing in query.text} for query in data.queries]
    others = confidence.unrelated_videos(data, words, np.random.default_rng(0))
    absent = [
        pipeline.find(encode(pipeline, data, v), q.text, 1)[0].score for q, v in zip(data.queries, others, strict=True)
    ]
    assert confidence.auroc(np.array([moments[0].score for moments in found]), np.array(absent)) > 0.7

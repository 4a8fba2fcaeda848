import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tbsg_runtime.core import decoding, suppression, windows
from tbsg_runtime.core.timebase import TimeBase


def plain_soft_nms(candidates, top_k, sigma):
    left, picked = [list(each) for each in candidates], []
    while left and len(picked) < top_k:
        best = max(left, key=lambda each: each[0])
        left.remove(best)
        picked.append(best)
        for each in left:
            shared = max(0, min(each[2], best[2]) - max(each[1], best[1]))
            each[0] *= math.exp(-((shared / (each[2] - each[1] + best[2] - best[1] - shared)) ** 2) / sigma)
    return picked


def rank(candidates, top_k, most=200, consensus=False, sigma=0.5, weights=(), clock=(1.0, 0.0, 100.0)):
    candidates, weights = np.asarray(candidates, np.float32), np.array(weights, float)
    return suppression.rank(candidates, clock, (most, consensus, sigma), top_k, weights)


def plain_agreement(one, others):
    return sum(each[0] * np.clip((decoding.iou(*one[1:], *each[1:]) - 0.4) / 0.4, 0, 1) for each in others)


@given(
    seed=st.integers(0, 10**6),
    count=st.integers(1, 30),
    top_k=st.integers(1, 12),
    most=st.integers(1, 40),
    consensus=st.booleans(),
    sigma=st.sampled_from([0.1, 0.5]),
)
def test_ranking_equals_a_plain_loop(seed, count, top_k, most, consensus, sigma):
    rng = np.random.default_rng(seed)
    start, score = rng.uniform(0, 20, (3, count)), rng.uniform(0.1, 1, (3, count))
    candidates = np.stack([score if consensus else score.round(1), start, start + rng.uniform(1, 10, (3, count))], -1)
    for found, each in zip(rank(candidates, top_k, most, consensus, sigma)[0], candidates, strict=True):
        best = sorted(each.tolist(), key=lambda one: -one[0])[:most]
        merits = [[plain_agreement(one, best), *one[1:]] for one in best] if consensus else best
        np.testing.assert_allclose(found[:, [2, 0, 1]], plain_soft_nms(merits, top_k, sigma), rtol=1e-4)


def test_consensus_prefers_the_window_that_others_agree_with():
    candidates = [[[0.3, 20, 28], [0.24, 0, 8], [0.23, 1, 9], [0.23, 2, 10]]]
    assert [rank(candidates, 1, consensus=each)[0][0, 0, 0] for each in (False, True)] == [20, 1]


def test_repeated_and_empty_windows_are_never_listed():
    (moments,), _ = rank([[[0.9, 3, 3], [0.5, 0, 8], [0.4, 0, 8], [0.1, 9, 12], [0, 20, 30]]], 4)
    assert moments[moments[:, 2] > 0, 0].tolist() == [0, 9]
    assert not rank(np.zeros((1, 6, 4)), 3, consensus=True, weights=(1, 1, 1))[0].any()


def test_moments_are_in_seconds_inside_the_video_and_scored_by_the_confidence_model():
    weights = (0.3, 1.7, -0.9)
    (moments,), evidence = rank([[[0.2, 30, 50, 7], [0.8, -9, 8, -2]]], 2, weights=weights, clock=(0.5, 1.0, 20.1))
    np.testing.assert_allclose(evidence, [[-2, -math.log(1 + math.exp(2))]], rtol=1e-6)
    (chance,) = decoding.chance(evidence, weights)
    np.testing.assert_allclose(moments, [[0, 5, chance], [16, 20.1, chance / 4]], rtol=1e-6)
    assert moments[1, 1] <= 20.1
    np.testing.assert_allclose(rank([[[0.8, 0, 8]]], 1)[1], [[math.log(4)]], rtol=1e-6)


@given(rows=st.integers(1, 3000), window_rows=st.integers(3, 400))
def test_windows_cover_the_video_and_own_each_row_once(rows, window_rows):
    parts = windows.split(rows, window_rows)
    assert all(part.last - part.first == min(rows, window_rows) and part.last <= rows for part in parts)
    for row in range(0, rows, 7):
        (owner,) = [part for part in parts if part.owns_from <= row < part.owns_to]
        assert owner.first <= row < owner.last
    assert len(parts) <= 2 + 2 * rows / window_rows


def test_the_time_bases_worked_example():
    time = TimeBase(step_s=4 / 24, offset_s=8 / 24)
    assert time.to_rows(5.0) == pytest.approx(28) and time.to_seconds(28) == pytest.approx(5)
    assert time.duration_s(177) == pytest.approx(30)  # 720 frames give (720 - 16) / 4 + 1 rows


@pytest.mark.parametrize("consensus", [False, True])
def test_a_query_decodes_alone_to_the_same_bits_as_among_others(consensus):
    rng, weights = np.random.default_rng(0), (0.3, 1.7, -0.9)
    candidates = rng.random((200, 60, 4), np.float32)
    candidates[..., decoding.END] += candidates[..., decoding.START]

    def decoded(rows):
        return rank(rows, 5, consensus=consensus, weights=weights)[0].tolist()

    assert decoded(candidates) == [decoded(row[None])[0] for row in candidates]

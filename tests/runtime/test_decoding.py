import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tbsg_runtime.core import decoding, windows
from tbsg_runtime.core.spec import Decoding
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


@given(
    seed=st.integers(0, 10**6), count=st.integers(1, 30), top_k=st.integers(1, 12), sigma=st.sampled_from([0.1, 0.5])
)
def test_soft_nms_equals_a_plain_loop(seed, count, top_k, sigma):
    rng = np.random.default_rng(seed)
    start = rng.uniform(0, 20, (3, count))
    candidates = np.stack([rng.uniform(0.1, 1, (3, count)), start, start + rng.uniform(1, 10, (3, count))], -1)
    ranked = decoding.rank(candidates, Decoding(sigma=sigma), top_k)
    found = np.stack([ranked.merit, ranked.start, ranked.end], -1)
    np.testing.assert_allclose(found, [plain_soft_nms(each, top_k, sigma) for each in candidates])


def test_consensus_prefers_the_window_that_others_agree_with():
    candidates = np.array([[[0.3, 20, 28], [0.24, 0, 8], [0.23, 1, 9], [0.23, 2, 10]]])
    assert decoding.rank(candidates, Decoding(), 1).start[0, 0] == 20
    assert decoding.rank(candidates, Decoding(consensus=True), 1).start[0, 0] == 1


def test_repeated_and_empty_windows_are_never_listed():
    ranked = decoding.rank(np.array([[[0.9, 3, 3], [0.5, 0, 8], [0.4, 0, 8], [0.1, 9, 12]]]), Decoding(), 4)
    assert ranked.start[ranked.merit > 0].tolist() == [0, 9]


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
        ranked = decoding.rank(rows, Decoding(consensus=consensus), 5)
        return np.stack([ranked.start, ranked.end, decoding.confidence(ranked, weights)], -1).tolist()

    assert decoded(candidates) == [decoded(row[None])[0] for row in candidates]

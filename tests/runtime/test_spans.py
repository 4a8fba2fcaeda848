"""The training-free model on synthetic rows, whose right answers are plain."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tbsg import Library, Retriever
from tbsg_runtime.base.defaults import MIN_SCORE
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.core.spans import cues
from tbsg_runtime.core.spans.decode import WEIGHTS, Borders, decode, spans_of
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile, write_features
from tbsg_runtime.results.occurrences import occurrences, timeline

SENTENCE = "a giraffe eats a leaf"


@pytest.fixture(scope="module")
def retriever(zero_shot_clip):
    with Retriever("zero-shot:clip") as retriever:
        yield retriever


def footage(retriever, count, spans, step_s=1.0, cuts_s=None, strength=0.45):
    """One place throughout, and in each span of rows something that looks like the sentence and like no other."""
    rng = np.random.default_rng(0)
    sentence, *others = retriever.embed([SENTENCE, "person holding the box", "a red car", "the news"])
    usual = unit_rows(np.mean(others, axis=0))
    place = unit_rows(rng.standard_normal(512))
    place = unit_rows(place - place @ sentence * sentence)
    rows = place + rng.standard_normal((count, 512)) / 150
    for first, last in spans:
        rows[first:last] += strength * unit_rows(sentence - sentence @ usual * usual)
    return FeatureFile("synthetic", rows.astype(np.float32), TimeBase(step_s=step_s), count * step_s, cuts_s=cuts_s)


def found(retriever, file, top_k=20):
    (moments,) = occurrences(retriever, retriever.encode(file), [SENTENCE], top_k, MIN_SCORE)
    return moments


@pytest.mark.parametrize(
    ("count", "span", "step_s"),
    [
        (30, (10, 11), 1),
        (80, (41, 43), 0.25),
        (30, (10, 14), 1),
        (60, (0, 45), 1),
        (60, (20, 31), 5),
        (700, (100, 420), 1),
        (3600, (0, 3600), 1),
    ],
)
def test_a_moment_of_any_length_is_found_whole_and_once(retriever, count, span, step_s):
    (moment,) = found(retriever, footage(retriever, count, [span], step_s))
    assert iou(moment.start, moment.end, *np.maximum(np.array(span) - 0.5, 0) * step_s) >= 0.9


def test_a_moment_ends_on_cuts_and_runs_across_one_inside_it(retriever):
    (moment,) = found(retriever, footage(retriever, 40, [(10, 22)], cuts_s=(3.0, 9.2, 15.6, 21.9, 33.3)))
    assert moment[:2] == (9.2, 21.9)


def test_every_occurrence_scores_as_it_would_alone_and_the_timeline_shows_it(retriever):
    spans = [(first, first + 4) for first in range(6, 150, 12)]  # The eleventh lies across two windows.
    (alone,) = found(retriever, footage(retriever, 160, spans[3:4]))
    moments = sorted(found(retriever, file := footage(retriever, 160, spans)))
    assert [(start + 0.5, end + 0.5) for start, end, _ in moments] == spans
    assert [moment.score for moment in moments] == pytest.approx([alone.score] * 12, rel=0.05)
    scores = timeline(retriever, retriever.encode(file), SENTENCE)
    assert [scores[int((start + 2) / 160 * len(scores))] for start, _, _ in moments] == [each.score for each in moments]
    assert scores[int(13 / 160 * len(scores))] < MIN_SCORE


@pytest.mark.parametrize("count", [1, 30, 2000])
def test_what_is_not_there_is_not_answered(retriever, count):
    assert found(retriever, footage(retriever, count, [])) == []


def test_a_library_ranks_videos_by_strength_and_follows_a_moment_beyond_its_shortlist(retriever, tmp_path):
    videos = {"faint": (40, (5, 15), 0.2), "long": (900, (100, 700), 0.45), "without": (50, (0, 0), 0)}
    for name, (count, span, strength) in videos.items():
        write_features(tmp_path / f"rows/{name}.npz", footage(retriever, count, [span], strength=strength), {})
    with Library(tmp_path / "library", "zero-shot:clip", create=True) as library:
        library.index(tmp_path / "rows")
        hits = library.search(SENTENCE, 2)
        assert [(hit.video[-9:], hit.start, hit.end) for hit in hits] == [
            ("/long.npz", 99.5, 699.5),
            ("faint.npz", 4.5, 14.5),
        ]
        assert library.search(SENTENCE, 1, shortlist=1)[0][:3] == hits[0][:3]


def random_signals(rows, seed):
    rng = np.random.default_rng(seed)
    borders = Borders.of(rows, TimeBase(step_s=0.5), rows * 0.5, tuple(rng.uniform(0, rows * 0.5, rows // 4)))
    match = (rng.standard_normal(rows).cumsum() / 2).clip(-7, 7).astype(np.float32)
    return match, rng.standard_normal((rows, 8)).astype(np.float32) / 6, borders


@given(rows=st.integers(1, 150), seed=st.integers(0, 999))
@settings(max_examples=25)
def test_cues_agree_with_plain_loops(rows, seed):
    match, looks, borders = random_signals(rows, seed)
    spans = spans_of(match, looks, borders)
    listed = set(zip(spans.first.tolist(), spans.last.tolist(), strict=True))
    assert {(0, rows), *((a, b) for a in range(rows) for b in range(a + 1, min(rows, a + 12) + 1))} <= listed
    for first, last, peak, values in list(zip(*spans, strict=True))[::37]:
        cue, best = dict(zip(cues.CUES, values, strict=True)), first + match[first:last].argmax()
        low, high = best, best + 1
        while low and match[low - 1] >= peak - cues.DROPS[1]:
            low -= 1
        while high < rows and match[high] >= peak - cues.DROPS[1]:
            high += 1
        expected = (
            match[best],
            match[first:last].mean(),
            iou(first, last, low, high),
            borders.cuts[[first, last]].sum(),
        )
        assert (peak, cue["mean"], cue["fairly near peak"], cue["cuts at ends"]) == pytest.approx(expected, abs=1e-4)


@given(rows=st.integers(1, 300), seed=st.integers(0, 999))
@settings(max_examples=25)
def test_occurrences_cover_every_row_once_whatever_the_weights(rows, seed):
    match, looks, borders = random_signals(rows, seed)
    columns = np.random.default_rng(seed).standard_normal((rows, WEIGHTS + cues.COUNT)).astype(np.float32)
    columns[:, 0] = match
    moments = decode(columns, looks, borders)
    times_s = np.arange(rows)[:, None] * 0.5 + 0.002
    assert (((moments.start <= times_s) & (times_s < moments.end) & (moments.share == 1)).sum(axis=1) == 1).all()
    assert np.isfinite(moments.evidence).all() and (moments.share <= 1).all()

"""Search, against the plain way: encode every file again, and ask each one."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tbsg import Library, Retriever, TbsgError
from tbsg.data.sample import sample
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.library import catalogue, row_codes
from tbsg_runtime.library.keys import Keys
from tbsg_runtime.library.search import Request
from tbsg_runtime.results.occurrences import distinct
from tests.helpers import once, write_sample

SENTENCES = ["a person opens the door.", "a person holds the cup.", "a person wipes the laptop."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("features"), sample(120, seed=11))


@pytest.fixture(scope="module")
def libraries(bundles, folder, tmp_path_factory):
    def make(preset):
        with Library(location := tmp_path_factory.mktemp(preset), bundles(preset), "cpu", create=True) as library:
            assert str(library.index(folder)) == "120 added, 0 changed, 0 removed, 0 unchanged, 0 failed"
        return location

    return once(make)


def one_by_one(bundle, folder, sentences, top_k):
    found = [[] for _ in sentences]
    with Retriever(bundle, "cpu") as retriever:
        for path in folder.glob("*.npy"):
            video = retriever.encode(path, path.with_suffix(".safetensors"))
            for hits, moments in zip(found, retriever.find_many(video, sentences, 10), strict=True):
                hits += [(str(path), *moment) for moment in distinct(moments, top_k)]
    return [sorted(hits, key=lambda hit: -hit[3])[:top_k] for hits in found]


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_a_full_shortlist_gives_what_asking_every_video_gives(bundles, libraries, folder, preset):
    with Library(libraries(preset), backend="cpu") as library:
        for sentence, expected in zip(SENTENCES, one_by_one(bundles(preset), folder, SENTENCES, 10), strict=True):
            hits = library.search(sentence, shortlist=120)
            assert [hit.video for hit in hits] == [each[0] for each in expected]
            np.testing.assert_allclose([hit[1:] for hit in hits], [each[1:] for each in expected], atol=1e-4)


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_the_shortlist_keeps_the_top_ten(libraries, preset):
    with Library(libraries(preset), backend="cpu") as library:
        kept = [
            len(set(library.search(sentence)) & set(library.search(sentence, shortlist=120)))
            for sentence in (f"a person {v} the {o}." for v in ("opens", "holds") for o in ("door", "laptop", "box"))
        ]
    assert np.mean(kept) >= 9  # A fifth of the videos are localised in, so chance would keep 2.


def test_a_search_among_some_videos_shortlists_only_those(libraries):
    with Library(libraries("fast"), backend="cpu") as library:
        everything = library.search(SENTENCES[0], 1000, shortlist=120)
        poorest = list(dict.fromkeys(hit.video for hit in everything))[-3:]
        ids = frozenset([*map(library.store.video_id, poorest), "unknown"])
        some, none = library.answer([Request(SENTENCES[0], 2, shortlist=3, among=x) for x in (ids, frozenset())])
    assert some == [hit for hit in everything if hit.video in poorest][:2] and len(some) == 2 and none == []


def test_hits_are_the_annotated_moments(libraries):
    truth = {q.video: q.spans[0] for q in sample(120, seed=11).queries if q.text.endswith("door.")}
    with Library(libraries("fast"), backend="cpu") as library:
        hits = library.search(SENTENCES[0])
    assert sum(iou(hit.start, hit.end, *truth.get(Path(hit.video).stem, (-2, -1))) >= 0.5 for hit in hits) >= 8


def test_every_backend_searches_a_library_made_on_another(libraries, backend):
    with Library(libraries("fast"), backend="cpu") as library:
        expected = library.search(SENTENCES[0])
    with Library(libraries("fast"), backend=backend, precision="fp32") as library:
        hits = library.search(SENTENCES[0])
    assert [hit.video for hit in hits] == [hit.video for hit in expected]
    np.testing.assert_allclose([hit[1:] for hit in hits], [hit[1:] for hit in expected], atol=1e-3)


def test_every_backend_indexes_for_the_cpu(bundle, data, tmp_path, backend):
    folder = write_sample(tmp_path / "features", data, list(data.videos)[:6])
    with Library(tmp_path / "library", bundle, backend, "fp32", create=True) as library:
        library.index(folder)
    with Library(tmp_path / "library", backend="cpu") as library:
        hits = library.search(SENTENCES[0], 3)
    expected = one_by_one(bundle, folder, SENTENCES[:1], 3)[0]
    np.testing.assert_allclose([hit[1:] for hit in hits], [each[1:] for each in expected], atol=1e-3)


def test_batches_and_threads_change_no_answer(libraries):
    requests = [Request(sentence, top_k, least) for sentence in SENTENCES for top_k, least in ((3, 0), (40, 0.2))]
    with Library(libraries("fast"), backend="cpu") as library, ThreadPoolExecutor(4) as pool:
        alone = [library.search(*request[:3]) for request in requests]
        assert library.answer(requests) == alone == list(pool.map(lambda each: library.search(*each[:3]), requests))
    assert [len(hits) for hits in alone[::2]] == [3] * 3 and all(hit.score >= 0.2 for hit in alone[1])


def test_each_occurrence_in_a_long_video_is_listed_once(zero_shot, tmp_path):
    rng, spans = np.random.default_rng(0), [(100, 108), (451, 457), (1290, 1298)]
    (tmp_path / "features").mkdir()
    with Library(tmp_path / "library", "zero-shot", create=True) as library:
        sentence, generic = library.retriever.embed(["a giraffe eats a leaf", "person holding the box."])
        for name, planted in {"long": spans, "other": []}.items():
            rows = rng.standard_normal(768) / 22 + rng.standard_normal((1500, 768)) / 100
            for start, end in planted:
                rows[start : end + 1] += 0.4 * (sentence - generic) / np.linalg.norm(sentence - generic)
            np.save(tmp_path / f"features/{name}.npy", rows)
        library.index(tmp_path / "features")
        hits = library.search("a giraffe eats a leaf", min_score=0.02)
        video, again = library.encoded(hits[0].video), library.retriever.encode(hits[0].video)
        kept, fresh = (library.retriever.find(each, "a giraffe") for each in (video, again))
        np.testing.assert_allclose(kept, fresh, rtol=0.01)  # The library's rows are float16.
    assert [Path(hit.video).stem for hit in hits] == ["long"] * 3
    assert all(iou(hit.start, hit.end, *span) > 0.6 for hit, span in zip(sorted(hits), spans, strict=True))


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9), st.booleans()), min_size=1, max_size=6),
    st.integers(1, 130),
    st.integers(0, 2**32 - 1),
)
def test_the_scan_gives_the_scores_of_exact_arithmetic_whatever_the_padding(windows, width, seed):
    rng = np.random.default_rng(seed)
    probe, stored, expected = 100 * rng.standard_normal(width) / width**0.5, [], []
    for points, padding, alike in windows:
        keys = np.resize(rng.standard_normal((1 if alike else points, width)) / 100, (points, width))
        stored.append(np.pad(keys, ((0, padding), (0, 0))))
        expected.append(np.log(np.exp(keys @ probe).mean()))
    np.testing.assert_allclose(Keys.of(stored).scores(probe), expected, atol=0.05)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.integers(256, 800), st.integers(0, 2**32 - 1))
@settings(deadline=None, max_examples=25)
def test_row_codes_give_the_matches_of_exact_arithmetic_however_uneven_the_columns(lengths, width, seed):
    rng = np.random.default_rng(seed)
    sizes = np.where(np.arange(width) == 0, 8, 1)
    windows = [unit_rows(sizes * rng.standard_normal((count, width)).cumsum(0)) for count in lengths]
    windows.append(np.zeros((3, width)))
    probe, hubs = unit_rows(sizes * rng.standard_normal(width)), [rng.random(len(each)) for each in windows]
    codes = row_codes.RowCodes.of(list(map(row_codes.encode, windows, hubs)), width)
    matches, peaks = codes.matches(row_codes.Probe.of(probe))
    expected = [rows @ probe - hub for rows, hub in zip(windows, hubs, strict=True)]
    assert np.sqrt(np.mean((matches[: codes.borders[-1]] - np.concatenate(expected)) ** 2)) < 0.03
    assert peaks.tolist() == [each.max() for each in np.split(matches, codes.borders[1:])[:-1]]


def test_an_hour_long_match_hides_no_other_video(zero_shot, tmp_path):
    rng, sentence = np.random.default_rng(0), "a giraffe eats a leaf"
    (folder := tmp_path / "features").mkdir()
    with Library(tmp_path / "library", "zero-shot", create=True) as library:
        wanted = unit_rows(np.subtract(*library.retriever.embed([sentence, "person holding the box."])))
        for name, (rows, part, strength) in {
            "hour": (4400, slice(300, 4000), 0.4),
            "brief": (900, slice(50, 60), 0.3),
        }.items():
            values = rng.standard_normal(768) / 22 + rng.standard_normal((rows, 768)) / 300
            values[part] += strength * wanted
            np.save(folder / f"{name}.npy", values)
        library.index(folder)
        hits, expected = (library.search(sentence, 2, shortlist=size) for size in (None, 1000))
    assert [Path(hit.video).stem for hit in hits] == [Path(hit.video).stem for hit in expected] == ["hour", "brief"]


def test_the_shortlist_of_rows_keeps_the_top_ten_as_the_library_changes(zero_shot, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "FEATURE_ROWS_PER_BLOCK", 500)
    rng, sentence = np.random.default_rng(0), "a giraffe eats a leaf"

    def add(name):
        (tmp_path / name).mkdir()
        for index in range(20):
            rows = rng.standard_normal(768) / 22 + rng.standard_normal((rng.integers(20, 500), 768)) / 100
            start = rng.integers(len(rows))
            rows[start : start + rng.integers(1, 20)] += rng.uniform(0.1, 0.4) * wanted
            np.save(tmp_path / name / f"{index}.npy", rows)
        library.index(tmp_path / name)

    with Library(tmp_path / "library", "zero-shot", create=True) as library:
        wanted = unit_rows(np.subtract(*library.retriever.embed([sentence, "person holding the box."])))
        for change in (lambda: add("a"), lambda: add("b"), lambda: library.forget(tmp_path / "a")):
            change()
            found, expected = (library.search(sentence, shortlist=size) for size in (None, 1000))
            assert sum(any(x.video == y.video and iou(*x[1:3], *y[1:3]) > 0.5 for x in found) for y in expected) >= 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((" ",), "empty"), (("x" * 5000,), "limit"), (("a", 0), "top_k"), (("a", 1, 2), "min_score"), ((7,), "string")],
)
def test_bad_searches_are_refused(libraries, arguments, message):
    with Library(libraries("fast"), backend="cpu") as library, pytest.raises(TbsgError, match=message):
        library.search(*arguments)


def test_the_command(tbsg, libraries):
    status, out, _ = tbsg("search", libraries("fast"), SENTENCES[0], "--top-k", 4, "--json", "--backend", "cpu")
    with Library(libraries("fast"), backend="cpu") as library:
        same = {"query": SENTENCES[0], "matched": "picture", "words": ""}
        expected = [same | hit._asdict() for hit in library.search(SENTENCES[0], 4)]
    assert (status, json.loads(out)) == (0, expected)
    status, out, err = tbsg("search", libraries("fast"), SENTENCES[0], "--min-score", 1)
    assert (status, out) == (0, "Nothing matches.\n") and "--min-score 0" in err
    status, _, err = tbsg("search", "nowhere", "a door")
    assert status == 1 and "does not exist" in err and not Path("nowhere").exists()

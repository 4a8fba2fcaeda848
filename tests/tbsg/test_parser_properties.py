"""Each reader returns what another writer wrote, and answers any bytes with a result or a TbsgError."""

import csv
import io
import json

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tbsg import TbsgError
from tbsg.data.annotations import Query, read_annotations, read_durations
from tbsg.evaluation.predictions import read_predictions
from tbsg_runtime.io.features import read_features

few = settings(max_examples=30)
IDS = st.sampled_from(["00607", "1E234", "v_a-b", "été à Nice", "v1.2", "a,b;c", 'say "hi"', "[2020] trip", "日本"])
WORDS = st.text("aé1 ,;|\"'#{}:\\日", max_size=12).map(lambda text: " ".join(f"a {text}".split()))
HUNDREDTHS = st.integers(0, 800_000)
ROWS = st.lists(st.tuples(IDS, WORDS, HUNDREDTHS, HUNDREDTHS), min_size=1, max_size=4, unique_by=lambda row: row[0])
SPREADSHEETS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "lineterminator": st.sampled_from(["\n", "\r\n", "\r"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)
TIMES = st.sampled_from(
    [
        lambda n: str(n / 100),
        lambda n: f"{n // 100},{n % 100:02}",
        lambda n: f"{n // 6000}:{n // 100 % 60:02}.{n % 100:02}",
        lambda n: f"{n // 360000}:{n // 6000 % 60:02}:{n // 100 % 60:02},{n % 100:02}",
    ]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def spreadsheet(rows, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def by_video(rows, key):
    return {video: {"annotations": [{"segment": [a, b], key: text}]} for video, text, a, b in rows}


def jsonl(rows, key, score=()):
    return "\n".join(json.dumps({"vid": video, "query": text, key: [[a, b, *score]]}) for video, text, a, b in rows)


WRITERS = {
    "charades": lambda rows: "".join(f"{video} {a} {b}##{text}\n" for video, text, a, b in rows),
    "jsonl": lambda rows: jsonl(rows, "relevant_windows"),
    "activitynet": lambda rows: json.dumps({v: {"timestamps": [[a, b]], "sentences": [t]} for v, t, a, b in rows}),
    "unimd": lambda rows: json.dumps({"database": by_video(rows, "label")}, indent=1),
    "snag": lambda rows: json.dumps({"val": by_video(rows, "sentence")}, ensure_ascii=False),
    "csv": lambda rows: spreadsheet([["video", "query", "start", "end"], *rows]),
}


def in_seconds(rows):
    return [(video, text, a / 100, b / 100) for video, text, a, b in rows]


def read_rows(path):
    return [(query.video, query.text, *query.spans[0]) for query in read_annotations([path])]


def as_queries(rows):
    return [Query(0, video, text, ((a, b),), None, "here") for video, text, a, b in rows]


@few
@given(rows=ROWS.map(in_seconds))
def test_annotations_round_trip(folder, rows):
    for form, write in WRITERS.items():
        assert read_rows(saved(folder / form, write(rows))) == rows


@given(rows=ROWS, dialect=SPREADSHEETS, time=TIMES, order=st.permutations(range(5)), title=st.booleans())
def test_spreadsheets_round_trip(folder, rows, dialect, time, order, title):
    table = [
        ["Video", "QUERY", "start", "End", "length"],
        *([v, t, time(a), time(b), time(b + 1)] for v, t, a, b in rows),
    ]
    table = [["Mes vidéos"], []] * title + [[row[column] for column in order] for row in table]
    path = saved(folder / "sheet", "\ufeff" * title + spreadsheet(table, **dialect))
    assert read_rows(path) == in_seconds(rows)
    assert read_durations(path) == {video: (b + 1) / 100 for video, _, _, b in rows}


@few
@given(rows=ROWS.map(in_seconds), data=st.data())
def test_predictions_round_trip_in_any_order(folder, rows, data):
    path = saved(folder / "predictions", jsonl(data.draw(st.permutations(rows)), "pred_relevant_windows", [0.5]))
    assert read_predictions(path, as_queries(rows)) == [[[a, b, 0.5]] for _, _, a, b in rows]


def write_matrix(path, matrix):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=matrix, compression="gzip" if len(matrix) % 2 else None)
    elif path.suffix == ".pt":
        torch.save(torch.from_numpy(matrix), path)
    else:
        (np.save if path.suffix == ".npy" else np.savez_compressed)(path, matrix)
    return path


MATRICES = st.sampled_from([np.float16, np.float32, np.float64]).flatmap(
    lambda dtype: arrays(dtype, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.integers(-999, 999))
)
FEATURE_FILES = ["a.npy", "a.npz", "a.h5", "a.pt"]


@few
@given(matrix=MATRICES, view=st.sampled_from([np.asarray, np.transpose, lambda m: m[1:, ::2]]))
def test_matrices_round_trip(folder, matrix, view):
    for name in FEATURE_FILES:
        np.testing.assert_array_equal(read_features(write_matrix(folder / name, view(matrix))).rows, view(matrix))


def damaged(good):
    """Arbitrary bytes seldom get past a parser's first check, so most of these are a good file with a few changes."""
    pieces = st.binary(max_size=3) | st.sampled_from([*(bytes([each]) for each in b'",:\n{}[]#-'), b"1e999", b"null"])

    def apply(edits):
        content = bytearray(good)
        for at, piece, removed in edits:
            content[at : at + (len(piece) if removed is None else removed)] = piece
        return bytes(content)

    edit = st.tuples(st.integers(0, len(good)), pieces, st.none() | st.integers(0, 8))
    return st.lists(edit, min_size=1, max_size=3).map(apply) | st.binary(max_size=40)


def result_or_none(read, path):
    try:
        return read(path)
    except TbsgError as error:
        assert str(path) in str(error)
        return None


GOOD = [("A", "one", 1.5, 2.0), ("B", "two, three", 0.0, 9.0)]


@pytest.mark.parametrize("form", WRITERS)
@given(data=st.data())
def test_any_bytes_are_annotations_or_are_refused(folder, form, data):
    path = saved(folder / form, data.draw(damaged(WRITERS[form](GOOD).encode())))
    for video, text, *span in result_or_none(read_rows, path) or ():
        assert video and text and np.isfinite(span).all()


@given(content=damaged(b'id;length\nA;1,5\n"B";1:02\n'))
def test_any_bytes_are_durations_or_are_refused(folder, content):
    durations = result_or_none(read_durations, saved(folder / "durations", content)) or {}
    assert all(0 < seconds < np.inf for seconds in durations.values())


@given(content=damaged(jsonl(GOOD, "pred_relevant_windows", [0.5]).encode()))
def test_any_bytes_are_predictions_or_are_refused(folder, content):
    found = result_or_none(lambda path: read_predictions(path, as_queries(GOOD)), saved(folder / "found", content))
    assert found is None or len(found) == len(GOOD)


@pytest.mark.parametrize("name", FEATURE_FILES)
@given(data=st.data())
def test_any_bytes_are_features_or_are_refused(folder, name, data):
    good = folder / f"good-{name}"
    if not good.exists():
        write_matrix(good, np.arange(12, dtype=np.float32).reshape(3, 4))
    if file := result_or_none(read_features, saved(folder / name, data.draw(damaged(good.read_bytes())))):
        assert file.rows.ndim == 2 and file.rows.size and np.isfinite(file.rows).all()

"""Whatever is written is read back the same, and any other bytes give a result or a TbsgError."""

import json
import pickle
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from tbsg import SceneGraph, TbsgError
from tbsg.config import PRESETS, resolve
from tbsg.encoders.text_sources import read_glove
from tbsg.extraction.settings import read_words
from tbsg.importers.command import OBJECT_PICKLE, PERSON_PICKLE, import_graphs, is_uniform
from tbsg.importers.inputs import load, read_frame_list
from tbsg.training.run import RECORD, Run
from tbsg_runtime.bundles.bundle import MANIFEST, Bundle, Manifest
from tbsg_runtime.io.storage import read_record, write_record
from tests.helpers import random_graph
from tests.imports import sttran_entry

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning", "ignore::DeprecationWarning")

SEEDS = st.integers(0, 2**32 - 1)
NAMES = st.text("abcXYZ019é走", min_size=1, max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)
ARRAYS = st.builds(
    lambda seed, shape, dtype, scale: (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype),
    SEEDS,
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u4", "?"]),
    st.sampled_from([1, 100]),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@st.composite
def mutated(draw, original):
    """A few edits, each at a seeded place: left to itself, hypothesis would favour the first bytes."""
    data, rng = bytearray(original), np.random.default_rng(draw(SEEDS))
    for _ in range(draw(st.integers(1, 3))):
        at, new = rng.integers(len(data) + 1), draw(st.binary(max_size=4))
        data[at : at + draw(st.sampled_from([len(new), len(new), 0, 1, len(data)]))] = new
    return bytes(data)


@st.composite
def with_one_value_changed(draw, tree, values=JSON):
    if not isinstance(tree, dict | list) or not tree or draw(st.integers(0, 9)) == 9:
        return draw(values)
    key, changed = draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree)))), tree.copy()
    changed[key] = draw(with_one_value_changed(tree[key], values))
    return changed


def damaged(original):
    return mutated(original) | mutated(original) | st.binary(max_size=50)


def about(graph):
    return graph.labels, graph.source, graph.settings, graph.leaks_answers, graph.object_threshold


@given(seed=SEEDS, frames=st.integers(1, 5), source=st.text(), threshold=st.floats(0, 1, width=32))
def test_scene_graphs_round_trip(folder, seed, frames, source, threshold):
    columns = random_graph(np.random.default_rng(seed), frames).columns
    graph = SceneGraph(**columns, labels=list("abcdeé"), source=source, object_threshold=np.float32(threshold))
    graph.save(folder / "graph")
    loaded = SceneGraph.load(folder / "graph")
    np.testing.assert_equal(loaded.columns, graph.columns)
    assert about(loaded) == about(graph)


@given(data=st.data())
def test_damaged_scene_graphs(folder, data):
    graph, path = random_graph(np.random.default_rng(1), 2), folder / "graph"
    graph.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        stored = file.metadata()
    column = data.draw(st.sampled_from(list(graph.columns)))
    for content in (
        data.draw(damaged(path.read_bytes())),
        safetensors.numpy.save(graph.columns | {column: np.array(data.draw(ARRAYS))}, stored),
        safetensors.numpy.save(
            graph.columns, {"tbsg": json.dumps(data.draw(with_one_value_changed(json.loads(stored["tbsg"]))))}
        ),
    ):
        path.write_bytes(content)
        with suppress(TbsgError):
            assert list(map(type, about(SceneGraph.load(path)))) == [tuple, str, str, bool, float]


@given(array=ARRAYS, protocol=st.integers(2, 5), order=st.sampled_from("<>"), seed=SEEDS)
def test_pickled_arrays_round_trip(folder, array, protocol, order, seed):
    array = np.array(array).astype(array.dtype.newbyteorder(order))
    array = array.transpose(np.random.default_rng(seed).permutation(array.ndim))
    written = {"array": array, "scalar": array.sum(), "text": np.array(["é"]), "rest": [{1}, (None, "a")]}
    (folder / "a.pkl").write_bytes(pickle.dumps(written, protocol))
    np.testing.assert_equal(load(folder / "a.pkl", "a pickle"), written)


def imported(kind, path, folder):
    """Whatever is imported must open."""
    with suppress(TbsgError):
        import_graphs(kind, path, folder / "out", None, 10, None, overwrite=True)
    for written in folder.glob("out/*"):
        SceneGraph.load(written)
        written.unlink()


@pytest.mark.parametrize("suffix", [".npz", ".pt", ".pkl"])
@given(data=st.data())
def test_damaged_sttran_output(folder, suffix, data):
    entry, path = sttran_entry(), folder / f"a{suffix}"
    {
        ".npz": lambda: np.savez(path, **entry),
        ".pt": lambda: torch.save({key: torch.from_numpy(value) for key, value in entry.items()}, path),
        ".pkl": lambda: path.write_bytes(pickle.dumps(entry)),
    }[suffix]()
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    imported("sttran", path, folder)


@given(entry=with_one_value_changed(sttran_entry(), ARRAYS | JSON))
def test_sttran_output_with_a_wrong_value(folder, entry):
    (folder / "a.pkl").write_bytes(pickle.dumps(entry))
    imported("sttran", folder / "a.pkl", folder)


@given(data=st.data(), name=st.sampled_from([OBJECT_PICKLE, PERSON_PICKLE]))
def test_damaged_action_genome_annotations(folder, data, name):
    thing = {"class": "door", "visible": True, "bbox": [1, 2, 3, 4], "attention_relationship": ["unsure"]}
    thing |= {"spatial_relationship": ["in"], "contacting_relationship": None}
    files = {
        OBJECT_PICKLE: {"A.mp4/000001.png": [thing]},
        PERSON_PICKLE: {"A.mp4/000001.png": {"bbox": np.ones((1, 4)), "bbox_size": [10, 10]}},
    }
    for each, content in files.items():
        (folder / each).write_bytes(pickle.dumps(content))
    changed = with_one_value_changed(files[name], ARRAYS | JSON).map(pickle.dumps)
    (folder / name).write_bytes(data.draw(changed | mutated(pickle.dumps(files[name]))))
    imported("action-genome", folder, folder)


@pytest.mark.parametrize("video", ["../up", "/up", "..", "a\\..\\..\\up", "C:up", "a\0b"])
def test_a_video_id_cannot_leave_the_folder(tmp_path, video):
    (tmp_path / OBJECT_PICKLE).write_bytes(pickle.dumps({f"{video}.mp4/000001.png": []}))
    (tmp_path / PERSON_PICKLE).write_bytes(pickle.dumps({f"{video}.mp4/000001.png": {"bbox": [], "bbox_size": (1, 1)}}))
    with pytest.raises(TbsgError, match="not of the form"):
        import_graphs("action-genome", tmp_path, tmp_path / "out", None, 10, None, overwrite=False)


@given(
    listed=st.dictionaries(NAMES, st.sets(st.integers(1, 10**6), min_size=1), min_size=1),
    slash=st.sampled_from("/\\"),
    end=st.sampled_from(["\n", "\r\n", " \n\n"]),
    data=st.data(),
)
def test_frame_lists(folder, listed, slash, end, data):
    lines = (f"{video}.mp4{slash}{number:06}.png{end}" for video, numbers in listed.items() for number in numbers)
    (path := folder / "frames.txt").write_bytes("".join(lines).encode())
    assert {video: set(numbers) for video, numbers in read_frame_list(path).items()} == listed
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    with suppress(TbsgError):
        is_uniform(read_frame_list(path))


@given(
    words=st.lists(st.from_regex(r"[a-c]{1,4}([ /][a-cé]{1,4})?", fullmatch=True), min_size=1, unique=True),
    between=st.sampled_from(["\n", "\r\n", ", ", ";", "\t"]),
    data=st.data(),
)
def test_word_lists(folder, words, between, data):
    (path := folder / "words.txt").write_bytes(between.join(words).upper().encode())
    assert read_words(path) == ("person", *words)
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    with suppress(TbsgError):  # A word that a scene graph refuses would be found only after the detector had run.
        columns = random_graph(np.random.default_rng(0), 1, labels=1).columns
        labels = read_words(path)
        try:
            SceneGraph(**columns, labels=labels)
        except TbsgError as error:
            pytest.fail(str(error))


@given(vectors=st.dictionaries(NAMES.map(str.lower), st.tuples(*[st.integers(-9, 9)] * 2), min_size=1), data=st.data())
def test_word_vectors(folder, vectors, data):
    (path := folder / "glove.txt").write_bytes("".join(f"{w} {x} {y}\n" for w, (x, y) in vectors.items()).encode())
    words, found = read_glove(path)
    assert dict(zip(words, map(tuple, found.tolist()), strict=True)) == vectors
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    with suppress(TbsgError):
        words, found = read_glove(path)
        assert len(words) == len(found) and np.isfinite(found).all()


SETTINGS = {
    f"{section}.{key}": value
    for section, values in PRESETS["fast"].model_dump(exclude={"preset"}, exclude_none=True).items()
    for key, value in values.items()
}


@given(seed=st.integers(0, 2**63 - 1), rate=st.floats(1e-30, 1e30), enabled=st.booleans(), data=st.data())
def test_settings_from_options_and_from_toml(folder, seed, rate, enabled, data):
    values = SETTINGS | {"train.seed": seed, "train.learning_rate": rate, "graph.enabled": enabled}
    config = resolve("paper", None, [f"{key}={value}" for key, value in values.items()])
    assert {key: getattr(getattr(config, key.split(".")[0]), key.split(".")[1]) for key in values} == values
    (path := folder / "a.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
    assert resolve("paper", path, []) == config
    path.write_bytes(data.draw(damaged(b'preset = "fast"\n' + path.read_bytes())))
    with suppress(TbsgError):
        resolve(None, path, [])


@given(key=st.sampled_from([*SETTINGS, "train", "preset.a", "a." * 5000]) | st.text(), value=st.text() | JSON)
def test_any_setting(key, value):
    with suppress(TbsgError):
        resolve(None, None, [f"{key}={value}"] * 2)


@given(data=st.data())
def test_run_and_bundle_records(folder, runs, bundle, data):
    record, manifest = runs("fast").record, Bundle(bundle).manifest.model_copy(update={"files": {}}).sealed()
    record = record.model_copy(update={"fingerprint": data.draw(st.text())})
    write_record(folder / RECORD, record)
    write_record(folder / MANIFEST, manifest)
    assert (Run.open(folder).record, read_record(folder, MANIFEST, "bundle", Manifest)) == (record, manifest)
    for path in (folder / RECORD, folder / MANIFEST):
        changed = with_one_value_changed(json.loads(path.read_bytes())).map(lambda tree: json.dumps(tree).encode())
        path.write_bytes(data.draw(changed | damaged(path.read_bytes())))
    with suppress(TbsgError):
        Run.open(folder)
    with suppress(TbsgError):
        assert Bundle(folder).manifest == manifest

"""The built-in synthetic sample. It is made from a seed and shows that the tools work, nothing about real videos.

Each video has three events such as "a person holds the cup". Every event is in the scene graph. Events with some
objects also leave a mark on the feature rows; those with the others leave none, so only the graph can place them.
Some more videos hold a pair, "cup on box" and "box on cup", which only the direction of a relation tells apart.
"""

import zlib
from functools import cache

import numpy as np

from tbsg.data.annotations import Query
from tbsg.data.dataset import Dataset, Video
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.scene.graph import SceneGraph

VERBS = {"holds": "holding", "opens": "opening", "wipes": "wiping"}
VISIBLE_OBJECTS = ("door", "laptop", "box")
GRAPH_ONLY_OBJECTS = ("cup", "book", "bag")
OBJECTS = VISIBLE_OBJECTS + GRAPH_ONLY_OBJECTS
LABELS = ("person", "table", "near", *OBJECTS, *VERBS.values())
SPEC = RowSpec(backbone="synthetic", widths=(64,), time=TimeBase(step_s=1.0, offset_s=0.5))
VISUAL_WIDTH, FRAMES_PER_SECOND, EVENTS = 16, 4, 3
PAIRS, PAIR_LABELS = 60, (*LABELS, "on")
STACKED = (("cup", "box"), ("book", "bag"))
Made = tuple[np.ndarray, SceneGraph, list[tuple[str, float, float]]]  # rows, their graph, and each sentence's span


def built_in(fingerprint: str | None = None) -> Dataset:
    """What training uses when it is given no data. A run's `fingerprint` may be that of the sample without pairs."""
    data = sample(pairs=PAIRS)
    return data if fingerprint in (None, data.fingerprint) else sample()


def sample(videos: int = 200, seed: int = 0, pairs: int = 0) -> Dataset:
    @cache
    def make(name: str) -> Made:
        index = int(name.removeprefix("sample"))
        return (_video if index < videos else _pair)(np.random.default_rng([seed, index]))

    queries, entries = list[Query](), {}
    for name in (f"sample{index}" for index in range(videos + pairs)):
        rows, _, events = make(name)
        entries[name] = Video(len(rows), float(len(rows)), zlib.crc32(rows.data))
        for sentence, start, end in events:
            queries.append(Query(len(queries), name, sentence, ((start, end),), float(len(rows)), name))
    labels = PAIR_LABELS if pairs else LABELS
    return Dataset(queries, entries, SPEC, lambda name: make(name)[0], lambda name: make(name)[1], labels)


@cache
def _world() -> tuple[np.ndarray, np.ndarray]:
    """Each label's mark on the rows, and what it looks like as a node. They are the same in every video."""
    rng = np.random.default_rng(1234)
    return rng.standard_normal((len(LABELS), SPEC.width)), rng.standard_normal((len(LABELS), VISUAL_WIDTH))


def _background(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A video's rows before anything happens, and the times of its frames."""
    seconds = int(rng.integers(24, 41))
    rows = 2 * rng.standard_normal(SPEC.width) + rng.standard_normal((seconds, SPEC.width))
    return rows, (np.arange(seconds * FRAMES_PER_SECOND) + 0.5) / FRAMES_PER_SECOND


def _detected(rng: np.random.Generator, frame_times: np.ndarray, start: float, length: float) -> list[int]:
    during = (frame_times >= start) & (frame_times < start + length)
    return np.flatnonzero(during & (rng.random(len(frame_times)) < 0.85)).tolist()


def _video(rng: np.random.Generator) -> Made:
    (rows, frame_times), marks = _background(rng), _world()[0]
    row_times, events, triplets = SPEC.time.centres_s(len(rows)), [], []
    for thing in rng.choice(OBJECTS, EVENTS, replace=False).tolist():
        verb, length = str(rng.choice(list(VERBS))), rng.uniform(4, 10)
        start = rng.uniform(0, len(rows) - length)
        events.append((f"a person {verb} the {thing}.", round(start, 1), round(start + length, 1)))
        if thing in VISIBLE_OBJECTS:
            mark = marks[LABELS.index(thing)] + marks[LABELS.index(VERBS[verb])] / 2
            rows[(row_times >= start) & (row_times < start + length)] += mark
        triplets += [(frame, "person", VERBS[verb], thing) for frame in _detected(rng, frame_times, start, length)]
    return rows.astype(np.float32), _graph(rng, frame_times, triplets, LABELS), events


def _pair(rng: np.random.Generator) -> Made:
    """One thing is on another in one half of the video, and under it in the other.

    The sentences differ in a word and not just in order, to which small text encoders are nearly blind.
    """
    rows, frame_times = _background(rng)
    (thing, other), half, events, triplets = rng.choice(STACKED).tolist(), len(rows) / 2, [], []
    ways = (("on", thing, other), ("under", other, thing))
    for first, (word, top, bottom) in zip(rng.permutation([0, half]), ways, strict=True):
        length = rng.uniform(4, 10)
        start = first + rng.uniform(1, half - length - 1)
        events.append((f"the {thing} is {word} the {other}.", round(start, 1), round(start + length, 1)))
        triplets += [(frame, top, "on", bottom) for frame in _detected(rng, frame_times, start, length)]
    return rows.astype(np.float32), _graph(rng, frame_times, triplets, PAIR_LABELS), events


def _graph(
    rng: np.random.Generator, times: np.ndarray, triplets: list[tuple[int, str, str, str]], labels: tuple[str, ...]
) -> SceneGraph:
    """Every frame also has a person near a table."""
    frames = len(times)
    triplets = [(frame, "person", "near", "table") for frame in range(frames)] + triplets
    frame, subjects, predicates, targets = np.array([(at, *map(labels.index, words)) for at, *words in triplets]).T
    is_thing = subjects != labels.index("person")
    label = np.concatenate([np.zeros(frames, int), targets, subjects[is_thing]])  # the people, then the things
    return SceneGraph(
        frame_times_s=times,
        labels=labels,
        object_frame=np.concatenate([np.arange(frames), frame, frame[is_thing]]),
        object_label=label,
        object_score=rng.uniform(0.7, 1, len(label)),
        object_visual=_world()[1][label] + rng.standard_normal((len(label), VISUAL_WIDTH)),
        relation_subject=np.where(is_thing, frames + len(frame) + is_thing.cumsum() - 1, frame),
        relation_predicate=predicates,
        relation_object=frames + np.arange(len(frame)),
        relation_score=rng.uniform(0.7, 1, len(frame)),
        source="synthetic",
        object_threshold=0.7,
        relation_threshold=0.7,
    )

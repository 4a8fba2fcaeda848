"""What `tbsg import` does with its options."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tbsg.data.plain_text import field
from tbsg.importers import annotations, inputs, sttran
from tbsg.importers.inputs import Rates, frame_key, load, read_frame_list
from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import FileFault, TbsgError, naming, unnamed
from tbsg_runtime.base.limits import MAX_GRAPH_FRAMES, check_count
from tbsg_runtime.scene.graph import SUFFIX, SceneGraph

OBJECT_PICKLE, PERSON_PICKLE = "object_bbox_and_relationship.pkl", "person_bbox.pkl"
STTRAN_SUFFIXES = (".npz", ".pt", ".pth", ".pkl", ".pickle")
Makers = Iterator[tuple[str, Callable[[], SceneGraph]]]


def _action_genome(folder: Path, rates: Rates) -> Makers:
    folder = folder if folder.is_dir() else folder.parent
    objects, people = (load(folder / name, "Action Genome's annotations") for name in (OBJECT_PICKLE, PERSON_PICKLE))
    keys: dict[str, dict[int, str]] = defaultdict(dict)
    with naming(folder / OBJECT_PICKLE, "Action Genome's annotations"):
        for key in objects:
            video, number = frame_key(key)
            keys[video][number] = key

    def make(video: str) -> SceneGraph:
        numbers = sorted(keys[video])
        with naming(f"{folder} video {video}", "Action Genome's annotations"), unnamed():
            frames = [(objects[keys[video][number]], field(people, keys[video][number])) for number in numbers]
            return annotations.convert(frames, rates.times_s(video, np.array(numbers)))

    return ((video, partial(make, video)) for video in keys)


def is_uniform(frame_list: dict[str, np.ndarray]) -> bool:
    """Whether every video was sampled evenly from its start. Any other choice of frames may have used the answers."""
    gaps = ((np.diff(numbers), numbers[0]) for numbers in frame_list.values())
    return all(len(each) < 1 or (np.ptp(each) <= 1 and first <= each[0] + 1) for each, first in gaps) and any(
        len(numbers) > 2 for numbers in frame_list.values()
    )


def _by_video(path: Path) -> dict[str, Path]:
    inside = (file for file in path.glob("[!.]*") if file.suffix.lower() in STTRAN_SUFFIXES)
    files: dict[str, Path] = {}
    for file in sorted(inside) if path.is_dir() else [path]:
        if (other := files.setdefault(file.stem.removesuffix(".mp4"), file)) != file:
            raise TbsgError(f"{other} and {file} are of the same video. Remove one.")
    return files


def _sttran(path: Path, frame_list: Path | None, fps: float | None, videos: Path | None) -> Makers:
    if frame_list is None and fps is None:
        raise TbsgError("Say when STTran's frames were taken: --fps RATE for a uniform clock, or --frame-list FILE.")
    listed = read_frame_list(frame_list) if frame_list else None
    rates, leaks = Rates(fps, videos), listed is not None and not is_uniform(listed)

    def make(video: str, file: Path) -> SceneGraph:
        entry = load(file, "STTran's output")
        with naming(file, "STTran's output"):
            if listed is None:
                frames = float(inputs.numbers(entry, "boxes", 5)[:, 0].max(initial=0)) + 1
                check_count(frames, MAX_GRAPH_FRAMES, "frames")
                numbers = np.arange(int(frames)) + 1
            elif (numbers := listed.get(video, np.empty(0))).size == 0:
                raise FileFault(f"{frame_list} lists no frame of {video}")
            size = None if "frame_size" in entry else rates.size(video)
            with unnamed():
                return sttran.convert(entry, rates.times_s(video, numbers), size, leaks)

    return ((name, partial(make, name, file)) for name, file in _by_video(path).items())


def import_graphs(
    kind: str, path: Path, out: Path, frame_list: Path | None, fps: float | None, videos: Path | None, overwrite: bool
) -> tuple[int, int]:
    """Write a scene graph for each video. Returns how many were written, and how many failed."""
    makers = list(
        _sttran(path, frame_list, fps, videos) if kind == "sttran" else _action_genome(path, Rates(fps, videos))
    )
    if not makers:
        raise TbsgError(f"{path} holds nothing to import.")
    if not overwrite and (taken := next(filter(Path.exists, (out / f"{name}{SUFFIX}" for name, _ in makers)), None)):
        raise TbsgError(f"{taken} exists. Name another --out, or pass --overwrite.")
    failed = leaking = 0
    for name, make in progress(makers, "Importing"):
        try:
            graph = make()
        except TbsgError as error:
            log.error("%s", error)
            failed += 1
        else:
            graph.save(out / f"{name}{SUFFIX}")
            leaking += graph.leaks_answers
    if leaking:
        log.warning(
            "These graphs' frames were chosen using the answers, so train and eval take them only with --oracle."
        )
    return len(makers) - failed, failed

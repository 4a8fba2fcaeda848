"""What `tbsg extract` does: one feature file and one scene graph for each video, here or on a Ray cluster."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tbsg.extraction.makers import make, prepare
from tbsg.extraction.settings import MadeFrom, Settings
from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError, explain, is_full_disk, reading
from tbsg_runtime.io.features import write_features
from tbsg_runtime.io.folders import walk
from tbsg_runtime.io.storage import atomic_file, checksum, remove_leftovers
from tbsg_runtime.io.video.frames import is_video
from tbsg_runtime.scene.graph import SUFFIX


@dataclass(frozen=True)
class Job:
    video: Path
    out: Path
    settings: Settings
    overwrite: bool = False


@dataclass(frozen=True)
class Outcome:
    video: Path
    state: str  # extracted, skipped or failed
    reason: str = ""


def find_videos(paths: Sequence[Path]) -> list[Path]:
    """The files named, and the videos anywhere under the folders named."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise TbsgError(f"{path} does not exist.")
        found |= {file.resolve(): file for file in (filter(is_video, walk(path)) if path.is_dir() else [path])}
    if not found:
        raise TbsgError(f"There are no videos in {', '.join(map(str, paths))}.")
    named: dict[str, Path] = {}
    for video in found.values():
        if (other := named.setdefault(video.stem.casefold(), video)) != video:
            raise TbsgError(f"{other} and {video} would both be stored as '{video.stem}'. Rename one.")
    return list(found.values())


def _made_from(features: Path) -> MadeFrom | None:
    """What a feature file was extracted from, or None if `extract` did not write it."""
    try:
        with reading(features, "features"), np.load(features) as file:
            return MadeFrom.model_validate(json.loads(str(file["metadata_json"]))["made_from"])
    except TbsgError:
        return None


def _extract(job: Job, threads: int | None) -> str:
    settings, features, graph_file = (
        job.settings,
        job.out / f"{job.video.stem}.npz",
        job.out / f"{job.video.stem}{SUFFIX}",
    )
    with reading(job.video, "a video"):
        made_from = MadeFrom(sha256=checksum(job.video), settings=settings)
    earlier = _made_from(features)
    if earlier == made_from and (settings.graph == "none" or graph_file.is_file()):
        return "skipped"
    not_ours = [features, graph_file] if earlier is None else [graph_file] * (earlier.settings.graph == "none")
    if not job.overwrite and (theirs := next(filter(Path.exists, not_ours), None)):
        raise TbsgError(f"{theirs} was not written by `tbsg extract`. Name another --out, or pass --overwrite.")

    rows, graph = make(job.video, settings, threads)
    # Both are written before either is put in place, and the old graph goes first: rows never meet another's graph.
    with atomic_file(graph_file) if graph else nullcontext() as new_graph, atomic_file(features) as new_features:
        write_features(new_features, rows, made_from.model_dump(mode="json"))
        if graph and new_graph:
            graph.save(new_graph)
        graph_file.unlink(missing_ok=True)
    return "extracted"


def extract_one(job: Job, threads: int | None = None) -> Outcome:
    """A video that cannot be read is reported, and does not stop the others. A full disk stops them all."""
    try:
        return Outcome(job.video, _extract(job, threads))
    except (TbsgError, OSError) as error:
        if is_full_disk(error):
            raise
        return Outcome(job.video, "failed", explain(error) or "")


def _on_ray(jobs: Sequence[Job], address: str) -> Iterator[Outcome]:
    try:
        import ray
    except ImportError as error:
        raise TbsgError("--ray needs Ray. In a clone of tbsg: pip install '.[ray]'") from error
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise TbsgError(f"No Ray cluster answers at {address}: {error}") from error
    try:
        # max_calls=0 keeps workers, and the models that they have loaded, from one video to the next.
        task: Any = ray.remote(num_cpus=1, num_gpus=int(ray.cluster_resources().get("GPU", 0) > 0), max_calls=0)(
            extract_one
        )
        pending = {task.remote(job, 1): job for job in jobs}
        while pending:
            (done,), _ = ray.wait(list(pending))
            job = pending.pop(done)
            try:
                yield ray.get(done)
            except ray.exceptions.RayError as error:
                if is_full_disk(cause := getattr(error, "cause", error)):
                    raise cause from None
                yield Outcome(job.video, "failed", f"{job.video}: {str(error).strip().splitlines()[-1]}")
    finally:
        ray.shutdown()


def extract(
    paths: Sequence[Path], out: Path, settings: Settings, overwrite: bool = False, ray: str | None = None
) -> list[Outcome]:
    place: Callable[[Path], Path] = Path.absolute if ray else Path
    jobs = [Job(place(video), place(out), settings, overwrite) for video in find_videos(paths)]
    if not ray:
        prepare(settings)
    remove_leftovers(out)
    outcomes = []
    for outcome in progress(_on_ray(jobs, ray) if ray else map(extract_one, jobs), "Extracting", len(jobs)):
        if outcome.reason:
            log.error("%s", outcome.reason)
        outcomes.append(outcome)
    return outcomes

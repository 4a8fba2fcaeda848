"""What `tbsg extract` does: one feature file and one scene graph for each video, here or on a Ray cluster."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tbsg.extraction.makers import make, prepare
from tbsg.extraction.places import find_videos, origin, places
from tbsg.extraction.settings import MadeFrom, Settings
from tbsg_runtime.backends.cpu import default_threads
from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError, explain, is_full_disk, naming
from tbsg_runtime.base.threads import as_finished
from tbsg_runtime.encoders.image import files_at_once
from tbsg_runtime.io.features import read_features, write_features
from tbsg_runtime.io.folders import is_there
from tbsg_runtime.io.identity import made_from
from tbsg_runtime.io.storage import atomic_file, checksum, remove_leftovers
from tbsg_runtime.scene.graph import SUFFIX


@dataclass(frozen=True)
class Job:
    video: Path
    name: str  # its path under the folder that was given
    origin: Path
    features: Path
    settings: Settings
    overwrite: bool = False
    bundle: Path | None = None  # whose encoders to use in place of a built-in one's


@dataclass(frozen=True)
class Outcome:
    video: Path
    state: str  # extracted, skipped or failed
    reason: str = ""


def _extract(job: Job, threads: int | None) -> str:
    settings, features, graph_file = job.settings, job.features, job.features.with_suffix(SUFFIX)
    with naming(job.video, "a video"):
        wanted = MadeFrom(sha256=checksum(job.video), settings=settings)
    record = {**wanted.model_dump(mode="json"), "name": job.name, "path": job.origin.as_posix()}
    earlier = MadeFrom.of(recorded := made_from(features))
    if earlier == wanted and (settings.graph == "none" or graph_file.is_file()):
        if not is_there(recorded.get("path")):  # The video has moved, or its place was never recorded.
            write_features(features, read_features(features), record)
        return "skipped"
    not_ours = [features, graph_file] if earlier is None else [graph_file] * (earlier.settings.graph == "none")
    if not job.overwrite and (theirs := next(filter(Path.exists, not_ours), None)):
        raise TbsgError(f"{theirs} was not written by `tbsg extract`. Name another --out, or pass --overwrite.")

    rows, graph = make(job.video, settings, job.bundle, threads)
    # Both are written before either is put in place, and the old graph goes first: rows never meet another's graph.
    with atomic_file(graph_file) if graph else nullcontext() as new_graph, atomic_file(features) as new_features:
        write_features(new_features, rows, record)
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


def _size(job: Job) -> int:
    with suppress(OSError):  # The job will report it.
        return job.video.stat().st_size
    return 0


def _here(jobs: Sequence[Job], settings: Settings) -> AbstractContextManager[Iterator[Outcome]]:
    """PyTorch fills the cores by itself."""
    if settings.backbone == "vgg":
        return nullcontext(progress(map(extract_one, jobs), "Extracting", len(jobs)))
    return as_finished(extract_one, jobs, list(map(_size, jobs)), "Extracting", files_at_once(default_threads()))


def extract(
    paths: Sequence[Path],
    out: Path,
    settings: Settings,
    overwrite: bool = False,
    ray: str | None = None,
    bundle: Path | None = None,
) -> list[Outcome]:
    place: Callable[[Path], Path] = Path.absolute if ray else Path
    videos = find_videos(paths)
    jobs = [
        Job(place(video.path), video.name, origin(video), place(features), settings, overwrite, bundle)
        for video, features in zip(videos, places(videos, out), strict=True)
    ]
    if not ray:
        prepare(settings, bundle)
    for folder in {job.features.parent for job in jobs}:
        remove_leftovers(folder)
    outcomes = {}
    running = nullcontext(progress(_on_ray(jobs, ray), "Extracting", len(jobs))) if ray else _here(jobs, settings)
    with running as finished:
        for outcome in finished:
            if outcome.reason:
                log.error("%s", outcome.reason)
            outcomes[outcome.video] = outcome
    return [outcomes[job.video] for job in jobs]

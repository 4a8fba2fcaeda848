"""Uploaded videos: stored under their checksum, and indexed one at a time in the background."""

import hashlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Annotated, Literal

from fastapi import File, HTTPException, UploadFile
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from tbsg_runtime.base.console import log, watcher
from tbsg_runtime.base.errors import TbsgError, explain
from tbsg_runtime.io import features
from tbsg_runtime.io.storage import atomic_folder
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.library.library import Library
from tbsg_runtime.scene.graph import SUFFIX as GRAPH_SUFFIX
from tbsg_runtime.server.lane import busy, one_by_one
from tbsg_runtime.server.service import Service, file_name, save

MAX_PENDING = 16
REMEMBERED = 256


class Job(BaseModel):
    job: str
    name: str
    state: Literal["waiting", "indexing", "done", "failed"] = "waiting"
    progress: float = 0.0
    id: str | None = None  # of the video, once it is done
    error: str | None = None


def add_uploads(service: Service, library: Library, folder: Path) -> None:
    jobs: dict[str, Job] = {}
    pending: dict[Path, Job] = {}
    lane = service.lane("upload", one_by_one(MAX_PENDING))

    def index(job: Job, path: Path, is_new: bool) -> None:
        job.state = "indexing"
        watcher.set(lambda share: setattr(job, "progress", max(job.progress, share)))
        try:
            faults = library.index(path.parent).faults
        except Exception as error:  # Nobody waits for this thread, so even a bug has to end the job.
            faults = [explain(error) or "The server failed. Its log says why."]
            log.error("%s", faults[0], exc_info=explain(error) is None)
        if faults:
            if is_new and library.store.video_id(path) not in library.catalogue().known:
                shutil.rmtree(path.parent, ignore_errors=True)
            job.error, job.state = faults[0].replace(f"{path.parent}{os.sep}", ""), "failed"
        else:
            job.id, job.progress, job.state = library.store.video_id(path), 1.0, "done"

    def place(name: str, files: list[UploadFile]) -> Path:
        """The same upload always goes to the same place, and no other does, so nothing is ever overwritten."""
        checksum = hashlib.sha256(name.encode())
        for each in files:
            checksum.update(hashlib.file_digest(each.file, "sha256").digest())  # type: ignore[call-overload]
        return folder.resolve() / checksum.hexdigest()[:16] / name

    def store(path: Path, files: list[UploadFile]) -> bool:
        if path.is_file():
            return False
        with atomic_folder(path.parent) as scratch:
            for each, name in zip(files, (path.name, path.stem + GRAPH_SUFFIX), strict=False):
                save(each, scratch / name)
            if not (path.suffix.lower() in features.SUFFIXES or is_video(scratch / path.name)):
                raise TbsgError(f"{path.name} is neither a video nor a file of features.")
        return True

    @service.app.post("/videos", status_code=202)
    async def upload(
        file: Annotated[UploadFile, File(description="A video, or its features.")],
        graph: Annotated[UploadFile | None, File(description="Its scene graph, if the model needs one.")] = None,
    ) -> Job:
        """Add a video to the library. Follow its progress at `/jobs/{job}`."""
        name, files = file_name(file), [file, *filter(None, [graph])]
        path = await run_in_threadpool(place, name, files)
        if path in pending:
            return pending[path]
        if len(pending) >= MAX_PENDING:
            raise busy()
        job = pending[path] = Job(job=uuid.uuid4().hex, name=name)
        jobs[job.job] = job
        if len(jobs) > REMEMBERED:
            del jobs[next(key for key, each in jobs.items() if each.state in ("done", "failed"))]
        try:
            is_new = await run_in_threadpool(store, path, files)
        except (TbsgError, OSError) as error:
            job.error, job.state = explain(error), "failed"
            del pending[path]
            raise
        lane.submit(lambda: index(job, path, is_new)).add_done_callback(lambda _: pending.pop(path))
        return job

    @service.app.get("/jobs/{job}")
    async def progress(job: str) -> Job:
        """How far an upload's indexing has come, from 0 to 1."""
        if job not in jobs:
            raise HTTPException(404, "There is no such job.")
        return jobs[job]

"""Uploaded videos: stored under their checksum, and indexed one at a time in the background.

An upload's folder has a hidden note until it is indexed, so a server that was killed finishes it when it next starts.
The folder's name is the job's, so whoever was waiting for it can go on asking.
"""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Annotated, Literal

from fastapi import File, HTTPException, UploadFile
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from tbsg_runtime.base.console import log, watcher
from tbsg_runtime.base.errors import TbsgError, explain
from tbsg_runtime.io import features
from tbsg_runtime.io.folders import is_there
from tbsg_runtime.io.storage import atomic_folder, checksum
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.library.marks import Marks
from tbsg_runtime.library.store import Switched
from tbsg_runtime.scene.graph import SUFFIX as GRAPH_SUFFIX
from tbsg_runtime.server.lane import Lane, busy
from tbsg_runtime.server.service import Service, file_name, save
from tbsg_runtime.server.videos import Video, Videos

MAX_PENDING = 16
REMEMBERED = 256
NOTE = ".waiting"  # It holds the file's name.


class Job(BaseModel):
    job: str
    name: str
    state: Literal["waiting", "indexing", "done", "failed"] = "waiting"
    progress: float = 0.0
    id: str | None = None  # of the video, once it is done
    duplicate_of: str | None = None  # the label of the video that the library had already
    error: str | None = None


class _Uploads:
    def __init__(self, videos: Videos, folder: Path) -> None:
        self._videos, self._library, self._folder = videos, videos.library, folder
        self.jobs: dict[str, Job] = {}
        self.pending: set[str] = set()
        self.lane: Lane[Job, None] = Lane(lambda jobs: list(map(self._finish, jobs)), capacity=REMEMBERED)

    def resume(self) -> None:
        for note in sorted(self._folder.glob(f"*/{NOTE}"))[:REMEMBERED]:
            self.lane.submit(
                self._remember(Job(job=note.parent.name, name=Path(note.read_text(encoding="utf-8")).name))
            )

    async def accept(self, name: str, files: list[UploadFile]) -> Job:
        if (key := await run_in_threadpool(_key, name, files)) in self.pending:
            return self.jobs[key]
        if len(self.pending) >= MAX_PENDING:
            raise busy()
        job = self._remember(Job(job=key, name=name))
        try:
            await run_in_threadpool(_store, self._folder / key / name, files)
        except BaseException as error:
            job.error, job.state = explain(error) if isinstance(error, Exception) else "It was cut off.", "failed"
            self.pending.remove(key)
            raise
        self.lane.submit(job)
        return job

    def finished_earlier(self, key: str) -> Job | None:
        for entry in filter(self._videos.is_upload, self._library.catalogue().entries.values()):
            if (path := Path(entry.video)).parent.name == key:
                return Job(job=key, name=path.name, state="done", progress=1.0, id=entry.id)
        return None

    def _remember(self, job: Job) -> Job:
        self.jobs[job.job] = job
        self.pending.add(job.job)
        if len(self.jobs) > REMEMBERED:
            del self.jobs[next(key for key in self.jobs if key not in self.pending)]
        return job

    def _finish(self, job: Job) -> None:
        path, job.state = self._folder / job.job / job.name, "indexing"
        watcher.set(lambda share: setattr(job, "progress", max(job.progress, share)))
        try:
            job.id = self._index(job, path)
            (path.parent / NOTE).unlink(missing_ok=True)
        except Exception as error:  # Nobody waits for this thread, so even a bug has to end the job.
            message = explain(error) or "The server failed. Its log says why."
            log.error("%s", message, exc_info=explain(error) is None)
            job.error = message.replace(f"{path.parent}{os.sep}", "")
        finally:
            self.pending.remove(job.job)
            job.progress, job.state = (job.progress, "failed") if job.error else (1.0, "done")

    def _index(self, job: Job, path: Path) -> str:
        """Returns the video's id."""
        library, id = self._library, self._library.store.video_id(path)
        is_new = (path.parent / NOTE).exists()
        if twin := self._twin(path, is_new):
            job.duplicate_of = twin.label
            if twin.id != id:
                shutil.rmtree(path.parent)
            return twin.id
        try:
            faults = library.index(path.parent).faults
        except Switched:
            faults = library.index(path.parent).faults
        if faults:
            if is_new and id not in library.catalogue().known:
                shutil.rmtree(path.parent, ignore_errors=True)
            raise TbsgError(faults[0])
        return id

    def _twin(self, path: Path, is_new: bool) -> Video | None:
        """A video with the same contents. Features that come with a graph are other contents than without."""
        catalogue, id = self._library.catalogue(), self._library.store.video_id(path)
        if id in catalogue.entries:
            return None if is_new else self._videos.describe(catalogue, catalogue.entries[id])
        if path.with_suffix(GRAPH_SUFFIX).exists():
            return None
        sha256 = checksum(path)
        same = (x for x in catalogue.entries.values() if sha256 == x.sha256 or x.footage.content.startswith(sha256))
        return next((self._videos.describe(catalogue, x) for x in same if is_there(x.video)), None)


def _key(name: str, files: list[UploadFile]) -> str:
    """The same upload always goes to the same place, and no other does, so nothing is ever overwritten."""
    whole = hashlib.sha256(name.encode())
    for each in files:
        whole.update(hashlib.file_digest(each.file, "sha256").digest())  # type: ignore[call-overload]
    return whole.hexdigest()[:16]


def _store(path: Path, files: list[UploadFile]) -> None:
    if path.is_file():
        return
    with atomic_folder(path.parent) as scratch:
        for each, name in zip(files, (path.name, path.stem + GRAPH_SUFFIX), strict=False):
            save(each, scratch / name)
        if not (path.suffix.lower() in features.SUFFIXES or is_video(scratch / path.name)):
            raise TbsgError(f"{path.name} is neither a video nor a file of features.")
        (scratch / NOTE).write_text(path.name, encoding="utf-8")


def add_uploads(service: Service, videos: Videos, marks: Marks, folder: Path) -> None:
    uploads = _Uploads(videos, folder)
    service.lane("upload", uploads.lane)
    service.at_start.append(uploads.resume)

    @service.app.post("/videos", status_code=202)
    async def upload(
        file: Annotated[UploadFile, File(description="A video, or its features.")],
        graph: Annotated[UploadFile | None, File(description="Its scene graph, if the model needs one.")] = None,
    ) -> Job:
        """Add a video to the library. Follow its progress at `/jobs/{job}`."""
        return await uploads.accept(file_name(file), [file, *filter(None, [graph])])

    @service.app.get("/jobs/{job}")
    def progress(job: str) -> Job:
        """How far an upload's indexing has come, from 0 to 1."""
        if not (found := uploads.jobs.get(job) or uploads.finished_earlier(job)):
            raise HTTPException(404, "There is no such job.")
        return found

    @service.app.delete("/videos/{id}", status_code=204)
    def remove(id: str) -> None:
        """Delete an uploaded video, with its file and its marks."""
        if not videos.is_upload(entry := videos.entry(id)):
            raise HTTPException(403, "Only uploads can be removed here. For others, run tbsg index with --forget.")
        marks.delete_of(entry)
        videos.library.forget(home := Path(entry.video).parent)
        shutil.rmtree(home, ignore_errors=True)

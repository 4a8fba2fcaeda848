"""A video's pictures and sound: to watch, and to take away."""

import mimetypes
from collections.abc import AsyncIterator
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import anyio
from fastapi import Body, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel
from starlette.background import BackgroundTask
from starlette.types import Receive, Scope, Send

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.limits import MAX_QUERY_CHARACTERS, MAX_TOP_K
from tbsg_runtime.io.video.cut import cut
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.playing import browser_type, converted, converted_type
from tbsg_runtime.io.video.thumbnail import thumbnail
from tbsg_runtime.library.sources import Checksums, file_state
from tbsg_runtime.results.hits import Matched
from tbsg_runtime.results.takeaway import Piece, listed
from tbsg_runtime.server.lane import busy, one_by_one
from tbsg_runtime.server.service import Seconds, Service
from tbsg_runtime.server.videos import Videos

MOST_CONVERSIONS = 6  # at once
MOST_CONVERTED_S = 60  # in one request
MOST_WAITING_CLIPS = 8
KEPT_THUMBNAILS = 2048  # of about 15 kB
MAX_WORDS_CHARACTERS = 20_000
MEDIA_TYPES = {"csv": "text/csv", "xml": "application/xml", "edl": "text/plain"}


class Playback(BaseModel):
    file_type: str | None  # of `/file`, if a browser that knows this type can play that as it is
    stream_type: str


class Chosen(BaseModel):
    id: str
    start: Seconds
    end: Seconds
    query: Annotated[str, Body(max_length=MAX_QUERY_CHARACTERS)] = ""
    score: float | None = None
    matched: Matched = "picture"
    words: Annotated[str, Body(max_length=MAX_WORDS_CHARACTERS)] = ""


class _Conversion(Response):
    """It ends when its client leaves, so a seek wastes no work."""

    def __init__(self, span: tuple[Path, float, float], slots: anyio.Semaphore) -> None:
        super().__init__()
        self._chunks, self._slots = converted(*span), slots

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._slots.value:
            raise busy()
        async with self._slots:
            try:
                first = await run_in_threadpool(next, self._chunks, b"")  # A fault here can still be answered.
                await StreamingResponse(self._rest(first), media_type="video/mp4")(scope, receive, send)
            finally:
                with anyio.CancelScope(shield=True):
                    await run_in_threadpool(self._chunks.close)

    async def _rest(self, chunk: bytes) -> AsyncIterator[bytes]:
        try:
            while chunk:
                yield chunk
                chunk = await run_in_threadpool(next, self._chunks, b"")
        except TbsgError as error:  # The player asks again from where it stopped, and is told then.
            log.error("%s", error)


def add_media(service: Service, videos: Videos) -> None:
    _add_watching(service, videos)
    _add_taking(service, videos)


def _add_watching(service: Service, videos: Videos) -> None:
    app, slots = service.app, anyio.Semaphore(MOST_CONVERSIONS)
    checksums = lru_cache(1024)(lambda entry: Checksums([entry]))
    thumbnails = lru_cache(KEPT_THUMBNAILS)(lambda path, _version, at_s, slack_s: thumbnail(path, at_s, slack_s))
    pictures = service.lane("thumbnail", one_by_one(service.settings.queue, workers=2))
    reading = service.lane("checksum", one_by_one(service.settings.queue))

    @app.get("/videos/{id}/file", response_class=FileResponse)
    def file(id: str) -> FileResponse:
        """The video itself. Range requests are answered, so a player can seek."""
        kind = mimetypes.guess_type(found := videos.file(id))[0] or ""
        kind = kind if kind.startswith("video/") else "application/octet-stream"
        return FileResponse(found, media_type=kind, headers={"Cache-Control": "private, no-cache"})

    @app.get("/videos/{id}/playback")
    def playback(id: str) -> Playback:
        """How a browser can play it. A refusal says why it cannot."""
        path, duration_s = videos.file(id), videos.entry(id).footage.duration_s
        return Playback(file_type=browser_type(path, duration_s), stream_type=converted_type(path))

    @app.get("/videos/{id}/stream", response_class=Response)
    def stream(id: str, start: Seconds, end: Seconds) -> Response:
        """A span as fragmented MP4 with H.264 and AAC, stamped from 0, and sent while it is converted."""
        if not 0 < end - start <= MOST_CONVERTED_S:
            raise TbsgError(f"A span must end after it starts, and within {MOST_CONVERTED_S} s.")
        return _Conversion((videos.file(id), start, end), slots)

    @app.get("/videos/{id}/changed")
    async def changed(id: str) -> bool:
        """Whether the file has other contents than when it was indexed. One that was touched is read once."""

        def work() -> bool:
            path, entry = videos.file(id), videos.entry(id)
            return bool(entry.sha256) and checksums(entry)(path) != entry.sha256

        return await reading.submit(work)

    @app.get("/videos/{id}/thumbnail", response_class=Response)
    async def picture(id: str, at: Seconds = 0.0, slack: Seconds = 0.0) -> Response:
        """A small JPEG of the frame at a time; or of one within `slack` seconds of it, which is quicker."""
        data = await pictures.submit(lambda: thumbnails(path := videos.file(id), file_state(path), at, slack))
        return Response(data, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=60"})


def _add_taking(service: Service, videos: Videos) -> None:
    app, cutting = service.app, service.lane("clip", one_by_one(MOST_WAITING_CLIPS))

    def piece(moment: Chosen, pad_s: float) -> Piece:
        entry = videos.entry(moment.id)
        duration_s = entry.footage.duration_s
        if not moment.start < (end := min(moment.end, duration_s)):
            raise HTTPException(422, f"A moment must end after it starts, and {entry.name} lasts {duration_s:.1f} s.")
        said = moment.query, moment.score, moment.matched, moment.words
        return Piece(Path(entry.video), moment.start, end, *said).padded(pad_s, duration_s)

    @app.get("/videos/{id}/clip", response_class=FileResponse)
    async def clip(id: str, start: Seconds, end: Seconds, pad: Seconds = 0.0) -> FileResponse:
        """A moment as an MP4, with `pad` seconds more at each end."""

        def work() -> FileResponse:
            frames, span = Frames(videos.file(id)), piece(Chosen(id=id, start=start, end=end), pad)
            folder = TemporaryDirectory(prefix="tbsg-")  # If the client has left, it goes with the last reference.
            cut(frames, span.start, span.end, target := Path(folder.name, "clip.mp4"))
            return FileResponse(target, filename=span.clip_name(), background=BackgroundTask(folder.cleanup))

        return await cutting.submit(work)

    @app.post("/export", response_class=Response)
    def export(
        moments: Annotated[list[Chosen], Body(min_length=1, max_length=MAX_TOP_K)],
        format: Annotated[Literal["csv", "xml", "edl"], Query(description="xml is Final Cut Pro 7's.")],
        pad: Seconds = 0.0,
    ) -> Response:
        """Moments as a table, or one after another as a timeline."""
        headers = {"Content-Disposition": f'attachment; filename="moments.{format}"'}
        return Response(listed([piece(each, pad) for each in moments], format), 200, headers, MEDIA_TYPES[format])

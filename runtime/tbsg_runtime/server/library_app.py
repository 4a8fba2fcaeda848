"""A library over HTTP. A video is named by its id, and only what the library lists can be reached."""

import mimetypes
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from tbsg_runtime.base import defaults
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.limits import MAX_TOP_K
from tbsg_runtime.core.pipeline import Stopwatch
from tbsg_runtime.io.folders import is_there
from tbsg_runtime.io.storage import digest
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.library import Library
from tbsg_runtime.library.records import Entry
from tbsg_runtime.library.search import Hit, Request
from tbsg_runtime.results.occurrences import active_triplets, as_json, occurrences, timeline
from tbsg_runtime.results.report import thumbnail
from tbsg_runtime.server.guard import COOKIE, cookie_value
from tbsg_runtime.server.lane import Lane, one_by_one
from tbsg_runtime.server.service import Found, Service
from tbsg_runtime.server.settings import Settings
from tbsg_runtime.server.uploads import add_uploads

PAGE = Path(__file__).with_name("page")
POLICY = "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
BATCH = 16

Sentence = Annotated[str, Query(description="What to look for.")]
TopK = Annotated[int, Query(ge=1, le=MAX_TOP_K)]
MinScore = Annotated[float, Query(ge=0, le=1)]
Seconds = Annotated[float, Query(ge=0, allow_inf_nan=False)]


class SearchHit(Found):
    id: str


class Video(BaseModel):
    id: str
    video: str
    name: str
    annotation_id: str  # its identity, by which annotations name it
    duration_s: float
    playable: bool


class Triplet(BaseModel):
    words: str
    spans: list[tuple[float, float]]


def _playable(entry: Entry) -> bool:
    return is_video(entry.video) and is_there(entry.video)


def _describe(catalogue: Catalogue, entry: Entry) -> Video:
    return Video(
        id=entry.id,
        video=entry.video,
        name=Path(entry.video).name,
        annotation_id=catalogue.annotation_id(entry),
        duration_s=entry.footage.duration_s,
        playable=_playable(entry),
    )


def library_app(library: Library, settings: Settings) -> FastAPI:
    service = Service(library.retriever, settings, "Search a library of videos for moments.")
    uploads = (
        None if settings.read_only else settings.uploads or (library.store.folder and library.store.folder / "uploads")
    )
    _add_search(service, library)
    _add_videos(service, library)
    _add_page(service)
    if uploads:
        add_uploads(service, library, uploads)

    @service.app.get("/about")
    def about() -> dict[str, Any]:
        """The library's size, its model, and what that runs on."""
        return {
            **service.about("library"),
            "library": digest(str(library.store.folder or library.location)),
            "videos": len(library.catalogue().entries),
            "uploads": bool(uploads),
            "min_score": defaults.MIN_SCORE,
        }

    return service.app


def _add_search(service: Service, library: Library) -> None:
    def answer(requests: list[Request]) -> list[list[Hit]]:
        clock = Stopwatch()
        try:
            hits = library.answer(requests, clock)
        except TbsgError as error:  # Each request was checked before it was queued, so the fault is the library's.
            raise HTTPException(503, str(error)) from error
        service.metrics.record(clock)
        service.metrics.batches.observe(len(requests))
        return hits

    lane = service.lane("search", Lane(answer, service.settings.queue, BATCH))

    @service.app.get("/search", response_model=list[SearchHit])
    async def search(query: Sentence, top_k: TopK = 10, min_score: MinScore = 0.0) -> Response:
        """The moments in the whole library that best match a sentence, best first."""
        library.check(request := Request(query, top_k, min_score))
        hits = await lane.submit(request)
        return JSONResponse([{**hit.as_json(query), "id": library.store.video_id(hit.video)} for hit in hits])


def _add_videos(service: Service, library: Library) -> None:
    app, retriever = service.app, library.retriever
    model, pictures = (service.lane(name, one_by_one(service.settings.queue)) for name in ("find", "thumbnail"))

    def listed(id: str) -> tuple[Catalogue, Entry]:
        if id not in (catalogue := library.catalogue()).entries:
            raise HTTPException(404, "There is no such video in the library.")
        return catalogue, catalogue.entries[id]

    def path(id: str) -> str:
        return listed(id)[1].video

    def media(id: str) -> Path:
        if not _playable(entry := listed(id)[1]):
            raise HTTPException(404, "The library has this video's encodings, but no file to play.")
        return Path(entry.video)

    @app.get("/videos")
    def videos(
        offset: Annotated[int, Query(ge=0)] = 0, limit: Annotated[int, Query(ge=1, le=1000)] = 100
    ) -> list[Video]:
        """The library's videos, in order of path."""
        catalogue = library.catalogue()
        entries = sorted(catalogue.entries.values(), key=lambda entry: entry.video)
        return [_describe(catalogue, entry) for entry in entries[offset : offset + limit]]

    @app.get("/videos/{id}")
    def video(id: str) -> Video:
        return _describe(*listed(id))

    @app.get("/videos/{id}/find", response_model=list[Found])
    async def find(id: str, query: Sentence, top_k: TopK = 5, min_score: MinScore = 0.0) -> Any:
        """Each occurrence of a sentence in one video, best first."""
        return await model.submit(
            lambda: as_json(
                path(id), [query], occurrences(retriever, library.encoded(path(id)), [query], top_k, min_score)
            )
        )

    @app.get("/videos/{id}/timeline")
    async def scores(id: str, query: Sentence) -> list[float]:
        """At evenly spaced times, the best score of any moment that covers each."""
        return await model.submit(lambda: timeline(retriever, library.encoded(path(id)), query).round(4).tolist())

    @app.get("/videos/{id}/triplets")
    async def triplets(id: str, start: Seconds, end: Seconds) -> list[Triplet]:
        """What the scene graph holds between two times, longest-lasting first."""
        found = await model.submit(
            lambda: active_triplets(graph, start, end) if (graph := library.graph(path(id))) else []
        )
        return [Triplet(words=words, spans=spans) for words, spans in found]

    @app.get("/videos/{id}/file", response_class=FileResponse)
    def file(id: str) -> FileResponse:
        """The video itself. Range requests are answered, so a player can seek."""
        kind = mimetypes.guess_type(found := media(id))[0] or ""
        return FileResponse(found, media_type=kind if kind.startswith("video/") else "application/octet-stream")

    @app.get("/videos/{id}/thumbnail", response_class=Response)
    async def picture(id: str, at: Annotated[Seconds, Query(le=1e7)] = 0.0) -> Response:
        """A small JPEG of the frame at a time, in seconds."""
        data = await pictures.submit(lambda: thumbnail(Frames(media(id)), at))
        return Response(data, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=60"})


def _add_page(service: Service) -> None:
    service.app.mount("/page", StaticFiles(directory=PAGE))

    @service.app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": POLICY})

    @service.app.post("/session", status_code=204)
    async def session(response: Response) -> None:
        """Trade the bearer token for a cookie, which a browser sends with pictures and videos too."""
        if service.settings.token:
            response.set_cookie(COOKIE, cookie_value(service.settings.token), httponly=True, samesite="strict")

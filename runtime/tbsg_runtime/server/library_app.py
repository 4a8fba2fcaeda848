"""A library over HTTP. A video is named by its id, and only what the library lists can be reached."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from tbsg_runtime.base import defaults
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.limits import MAX_PICTURE_BYTES
from tbsg_runtime.core.pipeline import Stopwatch
from tbsg_runtime.io.storage import digest
from tbsg_runtime.library.library import Library
from tbsg_runtime.library.marks import Marks
from tbsg_runtime.library.places import chosen
from tbsg_runtime.library.search import Request
from tbsg_runtime.results.hits import Hit
from tbsg_runtime.server.guard import COOKIE, cookie_value
from tbsg_runtime.server.improving import add_improving
from tbsg_runtime.server.lane import Lane
from tbsg_runtime.server.marking import add_marking
from tbsg_runtime.server.media import add_media
from tbsg_runtime.server.pictures import add_pictures
from tbsg_runtime.server.service import MinScore, Sentence, Service, TopK
from tbsg_runtime.server.settings import Settings
from tbsg_runtime.server.uploads import add_uploads
from tbsg_runtime.server.videos import InFolder, InVideo, SearchHit, Videos, add_videos
from tbsg_runtime.server.watching import Watched

PAGE = Path(__file__).with_name("page")
POLICY = (
    "default-src 'self'; img-src 'self' blob:; media-src 'self' blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
BATCH = 16


class _PageFiles(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        """A browser asks each time, so that it never mixes the modules of two releases."""
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "no-cache"
        return response


def library_app(library: Library, settings: Settings) -> FastAPI:
    service, folder = Service(settings, "Search a library of videos for moments."), library.store.folder
    uploads = settings.uploads.resolve() if settings.uploads else folder and folder / "uploads"
    videos, marks = Videos(library, uploads), Marks(library)
    watched = Watched(library, settings.watch, uploads)
    service.at_start.append(watched.start)
    service.at_end.append(watched.stop)
    _add_search(service, videos)
    add_pictures(service, videos)
    add_videos(service, videos)
    add_media(service, videos)
    add_marking(service, videos, marks)
    add_improving(service, library)
    _add_page(service)
    if uploads and not settings.read_only:
        add_uploads(service, videos, marks, uploads)

    @service.app.get("/about")
    def about() -> dict[str, Any]:
        """The library's size, its model, and what that runs on. Each of `versions` changes when its subject does."""
        catalogue, retriever = library.catalogue(), library.retriever
        return {
            **service.about("library", retriever),
            "library": digest(str(folder or library.location)),
            "videos": len(catalogue.entries),
            "uploads": bool(uploads) and not settings.read_only,
            "has_words": catalogue.has_words,
            "by_picture": "image" in retriever.bundle.graphs,
            "by_moment": bool(retriever.spec.rows.shared_columns),
            "max_picture_bytes": min(MAX_PICTURE_BYTES, settings.max_body_bytes),
            "watching": bool(settings.watch),
            "indexing": watched.progress,
            "read_only": settings.read_only,
            "has_token": bool(settings.token),
            "min_score": defaults.MIN_SCORE,
            "versions": {"videos": catalogue.version, "marks": marks.version, "model": library.store.about.model},
        }

    return service.app


def _add_search(service: Service, videos: Videos) -> None:
    library = videos.library

    def answer(requests: list[Request]) -> list[list[Hit]]:
        clock = Stopwatch()
        try:
            hits = library.answer(requests, clock)
        except TbsgError as error:  # Each request was checked before it was queued, so the fault is the library's.
            raise HTTPException(503, str(error)) from error
        service.metrics.record(clock)
        service.metrics.batches.observe(len(requests))
        return hits

    lane = service.lane(
        "search", Lane(answer, service.settings.queue, BATCH, workers=2)
    )  # One leaves cores idle between stages.

    @service.app.get("/search", response_model=list[SearchHit])
    async def search(
        query: Sentence,
        top_k: TopK = 10,
        min_score: MinScore = 0.0,
        folder: InFolder = None,
        video: InVideo = None,
    ) -> Response:
        """The moments in the library that best match a sentence, best first. A phrase in quotes finds those words."""
        among = await run_in_threadpool(lambda: chosen(library.catalogue(), folder, video)) if folder or video else None
        library.check(request := Request(query, top_k, min_score, among=among))
        hits = await lane.submit(request)
        return JSONResponse(videos.as_json(query, hits))


def _add_page(service: Service) -> None:
    service.app.mount("/page", _PageFiles(directory=PAGE))

    @service.app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        headers = {"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"}
        return FileResponse(PAGE / "index.html", headers=headers)

    @service.app.post("/session", status_code=204)
    async def sign_in(response: Response) -> None:
        """Trade the bearer token for a cookie, which a browser sends with pictures and videos too."""
        if token := service.settings.token:  # With no path, it is for the folder of the address that was called.
            response.set_cookie(COOKIE, cookie_value(token), path=None, httponly=True, samesite="strict")

    @service.app.delete("/session", status_code=204)
    async def sign_out(response: Response) -> None:
        response.set_cookie(COOKIE, max_age=0, path=None, httponly=True, samesite="strict")

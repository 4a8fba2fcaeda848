"""A bundle as a stateless service: a video or its features, and sentences in, moments out."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from fastapi import FastAPI, File, Form, HTTPException, Request, UploadFile
from fastapi.responses import RedirectResponse

from tbsg_runtime.base.console import watcher
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.limits import MAX_TOP_K
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.pipeline import Stopwatch
from tbsg_runtime.encoders.unfinished import keeping
from tbsg_runtime.io.features import SUFFIXES
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.results.occurrences import as_json, occurrences
from tbsg_runtime.scene.graph import SUFFIX as GRAPH_SUFFIX
from tbsg_runtime.server.lane import one_by_one
from tbsg_runtime.server.service import Found, Service, file_name, save
from tbsg_runtime.server.settings import Settings

MAX_QUERIES = 256  # in one request
MAX_VIDEO_S = 2 * 3600
MOST_WAITING_VIDEOS = 8


def bundle_app(retriever: Retriever, settings: Settings) -> FastAPI:
    service = Service(settings, "Find moments in one video, or in its features. Nothing is kept.")
    app, lane = service.app, service.lane("find", one_by_one(settings.queue))
    videos = service.lane("video", one_by_one(MOST_WAITING_VIDEOS))  # apart, so that features never wait for one

    @app.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        return RedirectResponse("docs")

    @app.get("/about")
    async def about() -> dict[str, Any]:
        """What the model takes, and what it runs on."""
        return service.about("bundle", retriever)

    @app.post("/find", response_model=list[Found])
    async def find(
        request: Request,
        query: Annotated[list[str], Form(max_length=MAX_QUERIES, description="A sentence. Repeatable.")],
        video: Annotated[UploadFile | None, File(description="A video file.")] = None,
        features: Annotated[list[UploadFile] | None, File(description="Or else one file for each stream.")] = None,
        graph: Annotated[UploadFile | None, File(description="The scene graph, if the model needs one.")] = None,
        duration_s: Annotated[float | None, Form(gt=0, allow_inf_nan=False)] = None,
        top_k: Annotated[int, Form(ge=1, le=MAX_TOP_K)] = 5,
        min_score: Annotated[float, Form(ge=0, le=1)] = 0.0,
    ) -> list[dict[str, Any]]:
        """Each occurrence of each sentence, best first. The video is encoded once for all of them."""
        if bool(video) == bool(features):
            raise TbsgError("Send a video in the field `video`, or its features in the field `features`.")
        files = features or list(filter(None, [video]))
        names = [file_name(each) for each in files]
        is_raw = len(names) == 1 and Path(names[0]).suffix.lower() not in SUFFIXES

        def check_wanted(_: float) -> None:
            if leaving.done():
                raise HTTPException(499, "The client has left.")

        def work() -> list[dict[str, Any]]:
            clock = Stopwatch()
            keeping.set(False)
            watcher.set(check_wanted)
            embeddings = retriever.embed(query)
            clock.lap("text")
            with _scratch(names if is_raw else [file_name(each, SUFFIXES) for each in files]) as paths:
                graph_file = save(graph, paths[0].with_name(file_name(graph, (GRAPH_SUFFIX,)))) if graph else None
                saved = list(map(save, files, paths))
                if is_raw:
                    _check_video(retriever, saved[0])
                encoded = retriever.encode(saved[0] if is_raw else saved, graph_file, duration_s=duration_s)
            clock.lap("encode")
            found = occurrences(retriever, encoded, embeddings, top_k, min_score)
            clock.lap("localiser")
            service.metrics.record(clock)
            return as_json(names[0], query, found)

        leaving = asyncio.ensure_future(request.receive())  # The body has been read, so only its leaving can follow.
        try:
            return await (videos if is_raw else lane).submit(work)
        finally:
            leaving.cancel()

    return app


@contextmanager
def _scratch(names: list[str]) -> Iterator[list[Path]]:
    """Places for a request's files. Equal names stay apart, and a message that quotes one shows only its name."""
    with TemporaryDirectory(prefix="tbsg-") as folder:
        paths = [Path(folder, str(index), name) for index, name in enumerate(names)]
        try:
            yield paths
        except TbsgError as error:
            message = str(error)
            for path in paths:
                message = message.replace(f"{path.parent}{os.sep}", "")
            raise TbsgError(message) from error


def _check_video(retriever: Retriever, path: Path) -> None:
    """A small file can hold days of video, and the queue would wait for all of it."""
    from tbsg_runtime.io.video.frames import Frames  # A server of features need not load the decoders.

    if not is_video(path):
        raise TbsgError(f"{path.name} is neither a video nor a file of features.")
    retriever.row_extractor()
    if (duration_s := Frames(path).duration_s) > MAX_VIDEO_S:
        raise TbsgError(
            f"{path.name} lasts {duration_s / 60:,.0f} minutes, and the limit here is {MAX_VIDEO_S // 60}. "
            "Send its features, or index it in a library."
        )

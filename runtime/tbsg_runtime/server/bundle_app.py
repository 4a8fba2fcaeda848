"""A bundle as a stateless service: features, a graph and sentences in, moments out."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from fastapi import FastAPI, File, Form, UploadFile
from fastapi.responses import RedirectResponse

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.limits import MAX_TOP_K
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.pipeline import Stopwatch
from tbsg_runtime.io.features import SUFFIXES
from tbsg_runtime.results.occurrences import as_json, occurrences
from tbsg_runtime.scene.graph import SUFFIX as GRAPH_SUFFIX
from tbsg_runtime.server.lane import one_by_one
from tbsg_runtime.server.service import Found, Service, file_name, save
from tbsg_runtime.server.settings import Settings

MAX_QUERIES = 256  # in one request


def bundle_app(retriever: Retriever, settings: Settings) -> FastAPI:
    service = Service(settings, "Find moments in the features of one video. Nothing is kept.")
    app, lane = service.app, service.lane("find", one_by_one(settings.queue))

    @app.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        return RedirectResponse("docs")

    @app.get("/about")
    async def about() -> dict[str, Any]:
        """What the model takes, and what it runs on."""
        return service.about("bundle", retriever)

    @app.post("/find", response_model=list[Found])
    async def find(
        features: Annotated[list[UploadFile], File(description="One file for each stream.")],
        query: Annotated[list[str], Form(max_length=MAX_QUERIES, description="A sentence. Repeatable.")],
        graph: Annotated[UploadFile | None, File(description="The scene graph, if the model needs one.")] = None,
        duration_s: Annotated[float | None, Form(gt=0, allow_inf_nan=False)] = None,
        top_k: Annotated[int, Form(ge=1, le=MAX_TOP_K)] = 5,
        min_score: Annotated[float, Form(ge=0, le=1)] = 0.0,
    ) -> list[dict[str, Any]]:
        """Each occurrence of each sentence, best first. The video is encoded once for all of them."""
        names = [file_name(each, SUFFIXES) for each in features]

        def work() -> list[dict[str, Any]]:
            clock = Stopwatch()
            embeddings = retriever.embed(query)
            clock.lap("text")
            with TemporaryDirectory() as folder:
                # Equal names stay apart, and a message that quotes a path still shows the client's own name.
                paths = [Path(folder, str(index), name) for index, name in enumerate(names)]
                try:
                    graph_file = save(graph, Path(folder, "0", file_name(graph, (GRAPH_SUFFIX,)))) if graph else None
                    video = retriever.encode(list(map(save, features, paths)), graph_file, duration_s=duration_s)
                except TbsgError as error:
                    message = str(error)
                    for path in paths:
                        message = message.replace(f"{path.parent}{os.sep}", "")
                    raise TbsgError(message) from error
            clock.lap("encode")
            found = occurrences(retriever, video, embeddings, top_k, min_score)
            clock.lap("localiser")
            service.metrics.record(clock)
            return as_json(names[0], query, found)

        return await lane.submit(work)

    return app

"""What serving a library and serving a bundle share: the guard, errors, health, metrics and shutdown."""

import os
import re
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from tbsg_runtime.base.errors import TbsgError, explain
from tbsg_runtime.base.limits import MAX_TOP_K
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.library.records import StoreError
from tbsg_runtime.server.guard import Guard
from tbsg_runtime.server.lane import Lane
from tbsg_runtime.server.metrics import Metrics, Timed
from tbsg_runtime.server.settings import Settings

MAX_NAME_BYTES = 200

Sentence = Annotated[str, Query(description="What to look for.")]
TopK = Annotated[int, Query(ge=1, le=MAX_TOP_K)]
MinScore = Annotated[float, Query(ge=0, le=1)]
Seconds = Annotated[float, Query(ge=0, le=1e7, allow_inf_nan=False)]


class Found(BaseModel):
    video: str
    query: str
    start: float
    end: float
    score: float


class Service:
    def __init__(self, settings: Settings, summary: str) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.at_start: list[Callable[[], None]] = []
        self.at_end: list[Callable[[], None]] = []
        self._lanes: list[Lane[Any, Any]] = []
        app = self.app = FastAPIOffline(
            title="tbsg",
            summary=summary,
            version=version("tbsg"),
            lifespan=self._lifespan,
            dependencies=[Depends(HTTPBearer(auto_error=False))] * bool(settings.token),  # so that /docs asks for it
            redoc_url=None,
            static_url="/docs/files",
            swagger_ui_parameters={"validatorUrl": None},
        )
        app.add_middleware(Guard, settings=settings)
        app.add_middleware(Timed, metrics=self.metrics)
        for kind in (TbsgError, OSError, MemoryError, RequestValidationError):
            app.add_exception_handler(kind, _refuse)

        @app.get("/health")
        async def health() -> dict[str, str]:
            """Needs no token."""
            return {"status": "ok"}

        @app.get("/metrics")
        async def metrics() -> Response:
            """In Prometheus's text format."""
            return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def lane[AnyLane: Lane[Any, Any]](self, name: str, lane: AnyLane) -> AnyLane:
        self._lanes.append(lane)
        self.metrics.waiting.labels(name).set_function(lambda: len(lane.waiting))
        return lane

    async def may_write(self) -> None:
        if self.settings.read_only:
            raise HTTPException(403, "This server is read-only.")

    def about(self, kind: str, retriever: Retriever) -> dict[str, Any]:
        return {
            "kind": kind,
            "backend": retriever.backend,
            "precision": retriever.precision,
            "spec": retriever.spec.model_dump(mode="json"),
            "max_upload_bytes": self.settings.max_body_bytes,
        }

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        for start in self.at_start:
            start()
        yield
        for end in self.at_end:
            end()
        for lane in self._lanes:
            await lane.finish()


async def _refuse(_: Request, error: Exception) -> Response:
    """Every refusal is `{"detail": "a sentence"}`."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return JSONResponse({"detail": f"{first['loc'][-1]}: {first['msg']}."}, 422)
    is_the_requests = isinstance(error, TbsgError) and not isinstance(error, StoreError)
    return JSONResponse({"detail": explain(error)}, 422 if is_the_requests else 503)


def file_name(upload: UploadFile, suffixes: tuple[str, ...] = ()) -> str:
    """The last part of the name that the client gave, if it is one that a folder can hold."""
    name = (upload.filename or "").replace("\\", "/").rpartition("/")[2].strip()
    name = name.replace("%22", '"')  # as browsers send a quote
    if os.name == "nt":
        name = re.sub(r'[<>:"|?*]', "_", name)
    if name.startswith(".") or min(name, default="") < " " or len(name.encode()) > MAX_NAME_BYTES:
        raise TbsgError(
            f"A file needs a name of up to {MAX_NAME_BYTES} bytes, with no control character or leading dot."
        )
    if suffixes and Path(name).suffix.lower() not in suffixes:
        raise TbsgError(f"{name} is not a kind of file that is taken here: {', '.join(suffixes)}.")
    return name


def save(upload: UploadFile, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    upload.file.seek(0)
    with path.open("wb") as file:
        shutil.copyfileobj(upload.file, file)
    return path

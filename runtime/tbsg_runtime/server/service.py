"""What serving a library and serving a bundle share: the guard, errors, health, metrics and shutdown."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from tbsg_runtime.base.errors import TbsgError, explain
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.library.records import StoreError
from tbsg_runtime.server.guard import Guard
from tbsg_runtime.server.lane import Lane
from tbsg_runtime.server.metrics import Metrics, Timed
from tbsg_runtime.server.settings import Settings

AnyLane = TypeVar("AnyLane", bound=Lane[Any, Any])
MAX_NAME_BYTES = 200


class Found(BaseModel):
    video: str
    query: str
    start: float
    end: float
    score: float


class Service:
    def __init__(self, retriever: Retriever, settings: Settings, summary: str) -> None:
        self.retriever, self.settings, self.metrics = retriever, settings, Metrics()
        self._lanes: list[Lane[Any, Any]] = []
        app = self.app = FastAPIOffline(
            title="tbsg",
            summary=summary,
            version=version("tbsg"),
            lifespan=self._lifespan,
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

    def lane(self, name: str, lane: AnyLane) -> AnyLane:
        self._lanes.append(lane)
        self.metrics.waiting.labels(name).set_function(lambda: len(lane.waiting))
        return lane

    def about(self, kind: str) -> dict[str, Any]:
        retriever = self.retriever
        return {
            "kind": kind,
            "backend": retriever.backend,
            "precision": retriever.precision,
            "spec": retriever.spec.model_dump(mode="json"),
            "max_upload_bytes": self.settings.max_body_bytes,
        }

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        yield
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
    if name.startswith(".") or ":" in name[:2] or min(name, default="") < " " or len(name.encode()) > MAX_NAME_BYTES:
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

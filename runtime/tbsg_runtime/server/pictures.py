"""Search by a picture, or by a moment that the library has."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import File, UploadFile

from tbsg_runtime.io.pictures import read_picture
from tbsg_runtime.results.hits import Hit
from tbsg_runtime.server.lane import one_by_one
from tbsg_runtime.server.service import MinScore, Seconds, Service, TopK
from tbsg_runtime.server.videos import InFolder, InVideo, SearchHit, Videos

MOST_WAITING = 16


class Lookalike(SearchHit):
    at: float  # the time that looks most like it


def add_pictures(service: Service, videos: Videos) -> None:
    library, lane = videos.library, service.lane("picture", one_by_one(MOST_WAITING))

    async def answer(query: str, work: Callable[[], list[Hit]]) -> list[dict[str, Any]]:
        return videos.as_json(query, await lane.submit(work))

    @service.app.post("/search", response_model=list[Lookalike])
    async def by_picture(
        image: Annotated[UploadFile, File(description="A picture.")],
        top_k: TopK = 10,
        min_score: MinScore = 0.0,
        folder: InFolder = None,
        video: InVideo = None,
    ) -> Any:
        """The moments that look most like a picture, best first. The picture is not kept."""

        def work() -> list[Hit]:
            still = read_picture(image.file, name)
            return library.search(image=still, top_k=top_k, min_score=min_score, folder=folder, video=video)

        return await answer(name := image.filename or "The picture", work)

    @service.app.get("/videos/{id}/similar", response_model=list[Lookalike])
    async def similar(
        id: str,
        start: Seconds,
        end: Seconds,
        top_k: TopK = 10,
        min_score: MinScore = 0.0,
        folder: InFolder = None,
        video: InVideo = None,
    ) -> Any:
        """The other moments that look most like this one, best first."""

        def work() -> list[Hit]:
            return library.similar((videos.entry(id).video, start, end), top_k, min_score, folder=folder, video=video)

        return await answer("", work)

"""Marks over HTTP. An edit names the revision that it saw, so that nobody undoes another's work unawares."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from fastapi import Depends, File, Request, Response, UploadFile
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.storage import digest
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.mark_files import as_jsonl, import_marks
from tbsg_runtime.library.marks import Marks, Placed, Stale, Verdict
from tbsg_runtime.library.records import Entry
from tbsg_runtime.server.service import Seconds, Service, file_name, save
from tbsg_runtime.server.videos import Videos


class Said(BaseModel):
    query: str
    start: Seconds = 0.0
    end: Seconds = 0.0
    verdict: Verdict


class NewMark(Said):
    video: str  # its id


class Edit(Said):
    revision: int


class ShownMark(Edit):
    id: str
    video: str | None  # null while the library does not have the video as it was when marked
    label: str


def add_marking(service: Service, videos: Videos, marks: Marks) -> None:
    app, library, writes = service.app, videos.library, [Depends(service.may_write)]

    @app.exception_handler(Stale)
    async def conflict(_: Request, error: Stale) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    def shown(placed: Placed, catalogue: Catalogue | None = None) -> ShownMark:
        mark, entry = placed
        labels = videos.labels(catalogue or library.catalogue())
        label = labels.get(entry.video, entry.name) if entry else mark.name
        return ShownMark(**mark._asdict() | {"video": entry and entry.id, "label": label})

    def marked_video(id: str) -> Entry:
        """Marks that a browser kept for a library of format 1 name an upload by a digest of its absolute path."""
        entries = library.catalogue().entries
        return entries.get(id) or next((x for x in entries.values() if digest(x.video) == id), None) or videos.entry(id)

    @app.get("/marks")
    def listing() -> list[ShownMark]:
        """Every mark, oldest first."""
        catalogue = library.catalogue()
        return [shown(each, catalogue) for each in marks.placed()]

    @app.get("/marks.jsonl", response_class=Response)
    def download() -> Response:
        """As Moment-DETR jsonl, which `tbsg train` reads."""
        headers = {"Content-Disposition": 'attachment; filename="marks.jsonl"'}
        return Response(as_jsonl(marks.placed(), library.catalogue()), 200, headers, "application/jsonl")

    @app.post("/marks", status_code=201, dependencies=writes)
    def add(said: NewMark) -> ShownMark:
        """Mark a moment. One that is marked already is answered with 409."""
        entry = marked_video(said.video)
        (stored,) = marks.add([new := marks.new(entry, said.query, said.start, said.end, said.verdict)])
        if stored is not new:
            raise Stale(f"This has been marked as {stored.verdict} already.")
        return shown(Placed(stored, entry))

    @app.put("/marks/{id}", dependencies=writes)
    def change(id: str, edit: Edit) -> ShownMark:
        """Change a mark, or bring a deleted one back. 409 means that it is no longer at that revision."""
        return shown(marks.change(id, edit.revision, edit.query, edit.start, edit.end, edit.verdict))

    @app.delete("/marks/{id}", dependencies=writes)
    def delete(id: str, revision: int) -> ShownMark:
        return shown(marks.delete(id, revision))

    if not (read := service.settings.read_annotations):
        return

    @app.post("/marks/import", dependencies=writes)
    def take_in(file: Annotated[UploadFile, File(description="Annotations, in any layout.")]) -> dict[str, Any]:
        """Answers with how many marks were `added` and `known` already, and the `faults` of the rest."""
        with TemporaryDirectory() as folder:
            place = f"{folder}{os.sep}"
            try:
                imported = import_marks(marks, library.catalogue(), read([save(file, Path(folder, file_name(file)))]))
            except TbsgError as error:
                raise type(error)(str(error).replace(place, "")) from error
        return imported._asdict() | {"faults": [fault.replace(place, "") for fault in imported.faults]}

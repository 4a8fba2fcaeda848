"""The public way to fill and search a library."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from tbsg_runtime.backends.base import Precision
from tbsg_runtime.backends.selection import BackendName
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.extras import needing
from tbsg_runtime.bundles.bundle import MANIFEST, Bundle
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.pipeline import EncodedVideo, Stopwatch, check_request
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.records import model_identity, video_id
from tbsg_runtime.library.search import Hit, Request, search, stored_video
from tbsg_runtime.scene.graph import SceneGraph

if TYPE_CHECKING:
    from tbsg_runtime.library.indexer import Outcome

REMOTE_REFRESH_S = 1.0  # Asking an object store for news takes longer than a search.
MAX_TRIES = 10
Value = TypeVar("Value")


class Library:
    """Users get it as `tbsg.Library`, which documents it."""

    _retriever_type: type[Retriever] = Retriever

    def __init__(
        self,
        location: Path | str,
        bundle: Path | str | None = None,
        backend: BackendName = "auto",
        precision: Precision | None = None,
        threads: int | None = None,
        *,
        create: bool = False,
    ) -> None:
        with needing("server", "A library"):
            import numkong  # noqa: F401

            from tbsg_runtime.library.store import About, Store

        if create and bundle is None:
            raise TbsgError("A new library needs a bundle.")
        self.location, self._lock = str(location), threading.Lock()
        self._catalogue: Catalogue | None = None
        self._checked = (0, 0.0)
        if not create:
            self.store = Store(location)
        self.retriever = self._retriever_type(bundle or self._recorded_bundle(), backend, precision, threads)
        try:
            if create:
                about = About.of(model_identity(self.retriever.bundle), bundle or "", location)
                self.store = Store(location, about)
            self._check_model(self.retriever.bundle)
            if create:
                self.store.record_bundle(about)
        except BaseException:
            self.close()
            raise

    def _recorded_bundle(self) -> Path | str:
        places = self.store.about.bundles
        if self.store.about.built_in:
            return places[0]
        found = [path for place in places if ((path := Path(self.store.folder or "", place)) / MANIFEST).is_file()]
        if not found:
            raise TbsgError(
                f"The library {self.location} was made with the bundle {places[-1]}, which is not there now. "
                "Name its new place, or a new export of the same run, with --bundle."
            )
        same = (path for path in found if model_identity(Bundle(path)) == self.store.about.model)
        return Path(os.path.normpath(next(same, found[0])))

    def _check_model(self, bundle: Bundle) -> None:
        if model_identity(bundle) != self.store.about.model:
            raise TbsgError(
                f"The library {self.location} holds encodings from another model than the one now in {bundle.folder}. "
                f"It was made with {self.store.about.bundles[-1]}. Use an export of that run, or index a new library."
            )

    def search(self, query: str, top_k: int = 10, min_score: float = 0.0, shortlist: int | None = None) -> list[Hit]:
        """The moments that best match a sentence, best first. A longer `shortlist` is slower and misses less."""
        return self.answer([Request(query, top_k, min_score, shortlist)])[0]

    def answer(self, requests: Sequence[Request], clock: Stopwatch | None = None) -> list[list[Hit]]:
        """Several searches together. Each window is read once, and all are decoded at once."""
        for request in requests:
            self.check(request)
        return self._reading(lambda catalogue: search(self.retriever, catalogue, requests, clock or Stopwatch()))

    def check(self, request: Request) -> None:
        check_request(request.top_k, request.min_score)
        if not (request.shortlist is None or (isinstance(request.shortlist, int) and request.shortlist >= 1)):
            raise TbsgError(f"shortlist must be a whole number from 1, not {request.shortlist!r}.")
        self.retriever.tokeniser(request.query)

    @property
    def videos(self) -> list[str]:
        return sorted(entry.video for entry in self.catalogue().entries.values())

    def encoded(self, video: Path | str) -> EncodedVideo:
        """One of `videos`, ready for `retriever.find`."""

        def read(catalogue: Catalogue) -> EncodedVideo:
            parts = stored_video(self.retriever, catalogue, self._rows(catalogue, video))
            return replace(parts[0], windows=[x.windows[0] for x in parts], tensors=[x.tensors[0] for x in parts])

        return self._reading(read)

    def graph(self, video: Path | str) -> SceneGraph | None:
        """The scene graph of one of `videos`, without its visual features."""
        stored = self._reading(lambda each: each.take(self._rows(each, video)[:1], ["graph"])["graph"][0].as_py())
        return SceneGraph.from_bytes(stored) if stored else None

    def _rows(self, catalogue: Catalogue, video: Path | str) -> list[int]:
        if not (rows := catalogue.rows.get(video_id(video))):
            raise TbsgError(f"{video} is not in the library {self.location}.")
        return rows

    def index(
        self,
        folder: Path | str,
        *,
        streams: Sequence[Path | str] = (),
        graphs: Path | str | None = None,
        videos: Path | str | None = None,
        durations_s: Mapping[str, float] | None = None,
    ) -> "Outcome":
        """Bring the library up to date with a folder of videos or features. One that fails does not stop the others."""
        from tbsg_runtime.io.video.frames import is_video
        from tbsg_runtime.library.indexer import Indexer
        from tbsg_runtime.library.sources import Companions, scan

        spec, indexer, root = self.retriever.spec, Indexer(self.store, self.retriever), Path(folder).resolve()
        if not root.is_dir():
            raise TbsgError(f"{folder} is not a folder.")
        companions = Companions(streams, graphs, videos, durations_s or {})
        sources = scan(root, companions, bool(spec.graph and (graphs or not spec.derives_graph)))
        if not sources:  # A disk that is not mounted looks the same, so nothing is removed.
            remedy = " To take its videos out of the library, pass --forget." * bool(indexer.under(root))
            raise TbsgError(f"There are no videos or feature files in {folder}.{remedy}")
        if all(is_video(source.files[0]) for source in sources) and spec.rows.backbone != "clip":
            self.retriever.row_extractor()  # If it has none, say so once and not for every video.
        return indexer.update(sources, root)

    def forget(self, folder: Path | str) -> "Outcome":
        """Take out the videos that were indexed from a folder, which need not exist any more. No file is deleted."""
        from tbsg_runtime.library.indexer import Indexer

        return Indexer(self.store, self.retriever).forget(Path(folder).resolve())

    def catalogue(self, fresh: bool = False) -> Catalogue:
        """The newest version. It is read again only when something has been committed."""
        with self._lock, self.store.reporting():
            now = (self.store.writes, time.monotonic() // REMOTE_REFRESH_S)
            if self._catalogue is None or fresh or self.store.folder or now != self._checked:
                table, self._checked = self.store.latest(), now
                if self._catalogue is None or table.version != self._catalogue.version:
                    self._catalogue = Catalogue(table, self._catalogue)
            return self._catalogue

    def _reading(self, work: Callable[[Catalogue], Value]) -> Value:
        """An indexer that tidies up deletes the version being read. Then the work is done again on the new one."""
        tried: list[int] = []
        while True:
            try:
                with self.store.reporting():
                    return work(self.catalogue(fresh=bool(tried)))
            except TbsgError:
                tried.append(self.store.latest().version)
                if len(tried) == MAX_TRIES or tried[-2:-1] == tried[-1:]:
                    raise

    def close(self) -> None:
        self.retriever.close()
        self._catalogue = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

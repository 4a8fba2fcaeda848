"""The public way to fill and search a library."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tbsg_runtime.backends.base import Precision
from tbsg_runtime.backends.selection import BackendName
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.extras import needing
from tbsg_runtime.bundles.built_in import ZERO_SHOT, is_built_in, resolve
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.pipeline import EncodedVideo, Stopwatch, check_request
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.folders import walk
from tbsg_runtime.io.pictures import Picture, read_picture
from tbsg_runtime.library.catalogue import Catalogue, Reader
from tbsg_runtime.library.places import chosen
from tbsg_runtime.library.records import Entry, model_identity
from tbsg_runtime.library.search import Request, search, stored_videos
from tbsg_runtime.library.sources import Companions, Scan, Wants
from tbsg_runtime.results.hits import Hit
from tbsg_runtime.scene.graph import SceneGraph
from tbsg_runtime.speech.matching import Asked, ranked
from tbsg_runtime.speech.whisper import Speech, model_named

if TYPE_CHECKING:
    from tbsg_runtime.library.indexer import Indexer, IsReady, Outcome
    from tbsg_runtime.library.lookalikes import Look
    from tbsg_runtime.library.store import Store
    from tbsg_runtime.library.wording import Transcriber


class _Opened(NamedTuple):
    """What belongs to one model, and so is replaced together."""

    store: "Store"
    retriever: Retriever
    read: Reader


class Library:
    """Videos that are encoded once and searched together. One library can be shared between threads.

        with Library("library", "zero-shot", create=True) as library:
            library.index("videos")
        with Library("library") as library:
            hits = library.search("person opens the door", top_k=10)

    `location` is a folder or an object-store URI. The library remembers its bundle, so name one only to `create` the
    library, if the bundle has moved, or to `switch` the library to another model of the same encoder. A bare
    "zero-shot" is for `backbone`, or else for the library's encoder, or else for that of the first `features` files.
    `backend`, `precision`, `threads` and `step_s` are as for `Retriever`.
    Each search sees what other processes have indexed, and follows them to another model.
    """

    def __init__(
        self,
        location: Path | str,
        bundle: Path | str | None = None,
        backend: BackendName = "auto",
        precision: Precision | None = None,
        threads: int | None = None,
        *,
        create: bool = False,
        switch: bool = False,
        backbone: str | None = None,
        features: Iterable[Path] = (),
        step_s: float | None = None,
    ) -> None:
        with needing("server", "A library"):
            import numkong  # noqa: F401

            from tbsg_runtime.library.opening import choose_bundle
            from tbsg_runtime.library.store import Store

        if (create or switch) and bundle is None:
            raise TbsgError("A new library needs a bundle." if create else "Name the bundle to switch to.")
        self.location, store = str(location), Store(location, may_be_new=create)
        self._open_model = lambda name: Retriever(name, backend, precision, threads, backbone=backbone, step_s=step_s)
        self._step_s = step_s
        self._any_encoder = (
            create and not (backbone or features) and str(bundle) == ZERO_SHOT and is_built_in(ZERO_SHOT)
        )
        self._following, self._is_closed = threading.Lock(), False
        self._name = choose_bundle(store, bundle, backbone, features, switch)
        self._use_model(store, switch, record=create)

    def _use_model(self, store: "Store", switch: bool, record: bool) -> None:
        from tbsg_runtime.library.opening import align

        retriever = self._open_model(self._name)
        try:
            align(store, retriever, self._name, switch, record)
        except BaseException:
            retriever.close()
            store.close()
            raise
        self._opened = _Opened(store, retriever, Reader(store, retriever.bundle))

    @property
    def store(self) -> "Store":
        return self._opened.store

    @property
    def retriever(self) -> Retriever:
        return self._opened.retriever

    def _with_model[Value](self, work: Callable[[_Opened], Value]) -> Value:
        """If the library turns out to have been switched, the work is done again with its new model."""
        from tbsg_runtime.library.store import Switched

        if self._is_closed:
            raise TbsgError("This library is closed.")
        try:
            return work(opened := self._opened)
        except Switched:
            with self._following:
                if self._opened is opened:  # Other threads may be using its model, so that is let go and not closed.
                    self._follow_switch()
        return work(self._opened)

    def _follow_switch(self) -> None:
        from tbsg_runtime.library.opening import choose_bundle
        from tbsg_runtime.library.store import Store

        name = choose_bundle(store := Store(self.store.folder or self.location), None, None, (), switch=False)
        if model_identity((retriever := self._open_model(name)).bundle) != store.about.model:
            retriever.close()
            raise TbsgError(f"The library {self.location} was switched to a model that is not the one in {name}.")
        self._name, self._opened = name, _Opened(store, retriever, Reader(store, retriever.bundle))

    def _read[Value](self, work: Callable[[Retriever, Catalogue], Value]) -> Value:
        return self._with_model(lambda opened: opened.read(lambda catalogue: work(opened.retriever, catalogue)))

    def search(
        self,
        query: str | None = None,
        top_k: int = 10,
        min_score: float = 0.0,
        shortlist: int | None = None,
        *,
        image: Picture | None = None,
        folder: Path | str | None = None,
        video: Path | str | None = None,
    ) -> list[Hit]:
        """The moments that best match a sentence, best first. A longer `shortlist` is slower and misses less.

        It searches the picture and what is said. A phrase in quotes finds those words.
        In place of a sentence, `image` is a picture's path or bytes, a PIL image or an array.
        `folder` or `video` keeps to that part of the library. Any end of its path will do.
        """
        if (query is None) == (image is None):
            raise TbsgError("Search with a sentence or a picture, and not both.")
        request = Request(query or "", top_k, min_score, shortlist, self._among(folder, video))
        if image is None:
            return self.answer([request])[0]
        from tbsg_runtime.library.lookalikes import Look

        return self._like(Look.of_picture(self.retriever, read_picture(image)), request)

    def similar(
        self,
        moment: tuple[Path | str, float, float] | Hit,
        top_k: int = 10,
        min_score: float = 0.0,
        *,
        folder: Path | str | None = None,
        video: Path | str | None = None,
    ) -> list[Hit]:
        """The other moments that look most like a hit, or like `(video, start, end)`."""
        from tbsg_runtime.library.lookalikes import Look

        look = self._read(lambda model, each: Look.of_moment(model, each, self._entry(each, moment[0]), *moment[1:3]))
        return self._like(look, Request("", top_k, min_score, among=self._among(folder, video)))

    def _among(self, folder: Path | str | None, video: Path | str | None) -> frozenset[str] | None:
        return chosen(self.catalogue(), folder, video) if folder or video else None

    def _like(self, look: "Look", request: Request) -> list[Hit]:
        from tbsg_runtime.library import lookalikes

        _check_sizes(request)
        return self._read(lambda retriever, catalogue: lookalikes.search(retriever, catalogue, look, request))

    def answer(self, requests: Sequence[Request], clock: Stopwatch | None = None) -> list[list[Hit]]:
        """Several searches of one version of the library."""
        for request in requests:
            self.check(request)
        return self._read(
            lambda retriever, catalogue: [_answer(retriever, catalogue, x, clock or Stopwatch()) for x in requests]
        )

    def with_words(
        self, query: str, seen: Sequence[Hit], top_k: int, min_score: float, among: frozenset[str] | None
    ) -> list[Hit]:
        """Hits in the picture that were found some other way, ranked with what is said."""
        asked = Asked.of(query)
        said = self._read(lambda _, catalogue: catalogue.spoken.find(asked, top_k, among))
        return ranked([] if asked.only_speech else seen, said, top_k, min_score)

    def check(self, request: Request) -> None:
        _check_sizes(request)
        if not Asked.of(request.query).only_speech:
            self.retriever.tokeniser(request.query)

    @property
    def videos(self) -> list[str]:
        return sorted(entry.video for entry in self.catalogue().entries.values())

    def encoded(self, video: Path | str) -> EncodedVideo:
        """One of `videos`, ready for `retriever.find`."""

        def read(retriever: Retriever, catalogue: Catalogue) -> EncodedVideo:
            return stored_videos(retriever, catalogue, [catalogue.rows[self._entry(catalogue, video).id]])[0]

        return self._read(read)

    def features(self, video: Path | str) -> FeatureFile:
        """The rows of one of `videos`, which the `encode` of any model of the same encoder takes."""

        def read(_: Retriever, catalogue: Catalogue) -> FeatureFile:
            if not (entry := self._entry(catalogue, video)).footage.row_count:
                raise TbsgError(f"{video} was indexed by a release that kept no rows. Index its folder again.")
            return catalogue.archive.features(entry)

        return self._read(read)

    def graph(self, video: Path | str) -> SceneGraph | None:
        """The scene graph of one of `videos`, without its visual features."""
        return self._read(lambda _, each: each.shown_graph(each.rows[self._entry(each, video).id][0]))

    def _entry(self, catalogue: Catalogue, video: Path | str) -> Entry:
        if not (entry := catalogue.entries.get(self.store.video_id(video))):
            raise TbsgError(f"{video} is not in the library {self.location}.")
        return entry

    def index(
        self,
        folder: Path | str,
        *,
        streams: Sequence[Path | str] = (),
        graphs: Path | str | None = None,
        videos: Path | str | None = None,
        durations_s: Mapping[str, float] | None = None,
        purge: bool = False,
        speech: Speech = None,
        is_ready: "IsReady | None" = None,
    ) -> "Outcome":
        """Bring the library up to date with a folder of videos or features. One that fails does not stop the others.

        What it has of videos that have left the folder is kept for their return, unless you `purge` it.
        `speech` is True, or a Whisper model, to transcribe videos with no subtitles from now on. False stops that.
        """
        from tbsg_runtime.library.encoding import needs_graph

        if not (root := Path(folder).resolve()).is_dir():
            raise TbsgError(f"{folder} is not a folder.")
        if self._any_encoder and not self.catalogue().known:
            self._follow_features(root)
        indexer, reads_video = self._indexer(is_ready), False
        with suppress(TbsgError):
            reads_video = bool(self.retriever.row_extractor())
        companions = Companions(streams, graphs, videos, durations_s or {})
        wants = Wants(needs_graph(self.retriever), reads_video)
        if not (sources := Scan(root, self.store.folder, companions, wants, indexer.checksums).sources()):
            # A disk that is not mounted looks the same, so nothing is removed.
            remedy = " To take its videos out of the library, pass --forget." * bool(indexer.under(root))
            raise TbsgError(f"There are no videos or feature files in {folder}.{remedy}")
        if all(source.is_raw for source in sources):
            self.retriever.row_extractor()  # If it has none, say so once and not for every video.
        return indexer.update(sources, root, purge, self._transcriber(speech))

    def watch(self, folder: Path | str, stop: threading.Event | None = None, **options: Any) -> Iterator["Outcome"]:
        """`index`, with its options, whenever files have come, changed or gone and are at rest. It ends at `stop`."""
        from tbsg_runtime.library.watching import watch

        return watch(self, Path(folder), stop or threading.Event(), options)

    def _transcriber(self, speech: Speech) -> "Transcriber | None":
        from tbsg_runtime.library.wording import Transcriber

        known = self.store.speech()
        model = known if speech is None or (speech is True and known) else model_named(speech)
        transcriber = Transcriber(model, self.retriever.cores) if model else None
        if model != known:
            if transcriber:
                transcriber.load()  # A model that cannot be had is refused before the slow work, and not remembered.
            self.store.record_speech(model)
        return transcriber

    def _follow_features(self, folder: Path) -> None:
        """An empty library whose encoder nobody chose takes that of the first features that it is given."""
        if (name := resolve(ZERO_SHOT, features=walk(folder, quiet=True))) not in (self._name, resolve(ZERO_SHOT)):
            self._name = name
            self.retriever.close()
            self._use_model(self.store, switch=True, record=True)

    def forget(self, folder: Path | str) -> "Outcome":
        """Take out a folder's videos, or one video, with their rows. It need not exist, and no file is deleted."""
        indexer, places = self._indexer(), {Path(folder).resolve(), Path(os.path.normpath(Path(folder).absolute()))}
        entries = [x for x in indexer.known.values() if places & {*_ancestry(x.source), *_ancestry(x.video)}]
        if not entries:
            raise TbsgError(f"The library {self.location} has no videos from {Path(folder).resolve()}.")
        return indexer.forget(entries)

    def _indexer(self, is_ready: "IsReady | None" = None) -> "Indexer":
        from tbsg_runtime.library.indexer import Indexer

        return self._with_model(lambda opened: Indexer(*opened, self._step_s, is_ready))

    def catalogue(self) -> Catalogue:
        """The newest version."""
        return self._read(lambda _, catalogue: catalogue)

    def close(self) -> None:
        self._is_closed = True
        self.retriever.close()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_sizes(request: Request) -> None:
    check_request(request.top_k, request.min_score)
    if not (request.shortlist is None or (isinstance(request.shortlist, int) and request.shortlist >= 1)):
        raise TbsgError(f"shortlist must be a whole number from 1, not {request.shortlist!r}.")


def _answer(retriever: Retriever, catalogue: Catalogue, request: Request, clock: Stopwatch) -> list[Hit]:
    seen = [] if (asked := Asked.of(request.query)).only_speech else search(retriever, catalogue, request, clock)
    if not catalogue.has_words:
        return seen
    hits = ranked(seen, catalogue.spoken.find(asked, request.top_k, request.among), request.top_k, request.min_score)
    clock.lap("words")
    return hits


def _ancestry(path: str) -> list[Path]:
    return [Path(path), *Path(path).parents]

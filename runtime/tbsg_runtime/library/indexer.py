"""Bring a library up to date with files, encoding only what is new or has changed."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError, explain
from tbsg_runtime.base.threads import as_finished
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.encoders.image import files_at_once
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.folders import is_there
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.library.catalogue import Reader
from tbsg_runtime.library.encoding import Batch, encode, encode_kept, needs_graph
from tbsg_runtime.library.records import Entry, Footage, StoreError, graph_pieces, row_pieces
from tbsg_runtime.library.sources import Checksums, Source, WrongVideo
from tbsg_runtime.library.store import Store
from tbsg_runtime.library.tables import GRAPHS, ROWS, WORDS
from tbsg_runtime.library.wording import Transcriber, with_subtitles
from tbsg_runtime.scene.graph import SceneGraph
from tbsg_runtime.speech.subtitles import Beside

STATES = ("added", "changed", "removed", "unchanged", "failed")
RENAMED, TRANSCRIBED = "renamed", "transcribed"

IsReady = Callable[[Sequence[Path]], bool]  # Of one video's files. If they are not, its entry is left as it is.


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)  # of videos, by `STATES`, `RENAMED` and `TRANSCRIBED`
    faults: list[str] = field(default_factory=list)
    failed: list[Sequence[Path]] = field(default_factory=list)  # the files of each video that did

    def __str__(self) -> str:
        states = [*STATES, *(each for each in (RENAMED, TRANSCRIBED) if each in self.counts)]
        return ", ".join(f"{self.counts[state]} {state}" for state in states)


class Indexer:
    def __init__(
        self, store: Store, retriever: Retriever, read: Reader, step_s: float | None, is_ready: IsReady | None
    ) -> None:
        """With `step_s`, a video that was read at another step is read again."""
        self._step_s, self._is_ready = step_s, is_ready or (lambda _: True)
        self.store, self.retriever, self._read, self.outcome = store, retriever, read, Outcome()
        self.known, self._encoded = read(lambda catalogue: (dict(catalogue.known), set(catalogue.encoded)))
        self.checksums = Checksums(self.known.values())
        self._footage = {entry.footage.content: entry.footage for entry in self.known.values()}
        self._transcripts = {entry.sound: entry.transcript for entry in self.known.values() if entry.transcript}
        self._beside = Beside()
        self._current: list[str] = []  # the ids of the videos that have been brought up to date
        self._gone: dict[str, list[Entry]] = defaultdict(list)  # by content, to be found under another path
        self._changes: dict[str, Entry | None] = {}  # by id; None takes one out
        self._batch, self._wrote = Batch(), False
        self._ready: dict[
            str, FeatureFile
        ] = {}  # by content: rows that were read from a video, and wait for their turn
        self._reading: dict[str, threading.Lock] = {}  # by content, so that copies are read once

    def under(self, folder: Path) -> list[Entry]:
        return [entry for entry in self.known.values() if _is_under(entry.source, folder)]

    def update(
        self, sources: Sequence[Source], folder: Path, purge: bool = False, transcriber: Transcriber | None = None
    ) -> Outcome:
        """The sources are all that the folder holds. Videos that have left it are kept, but no longer searched.

        Transcribing comes last, so that everything else can be searched meanwhile.
        """
        by_id = {self.store.video_id(source.video): source for source in sources}
        gone = self._sort_out(by_id, folder)
        sizes = {id: size for id, source in by_id.items() if (size := self._bytes_to_decode(id, source))}
        try:
            for id in progress([id for id in by_id if id not in sizes], "Indexing"):
                if self._batch.is_due:
                    self._commit()
                self._update(id, by_id[id])
            self._commit()
            self._update_videos([(id, by_id[id]) for id in sizes], list(sizes.values()))
            for entry in gone:
                if entry.id in self.known and _is_under(entry.source, folder) and self._is_ready([Path(entry.source)]):
                    self._take_out(entry, keep=not purge)
            if transcriber:
                self._transcribe(transcriber)
        finally:
            self._commit()
        return self._finish()

    def _bytes_to_decode(self, id: str, source: Source) -> int:
        """Of a video that may need the image encoder, and no detector."""
        if source.is_raw and not source.fault and self.retriever.spec.rows.reads_video:
            with suppress(OSError):
                if (source.graph or not needs_graph(self.retriever)) and not self._is_current(id, source):
                    return source.video.stat().st_size
        return 0

    def _update_videos(self, videos: Sequence[tuple[str, Source]], sizes: Sequence[int]) -> None:
        """Several are read at once, and each is committed as it ends."""
        task, threads = f"Reading {len(videos):,} video{'s' * (len(videos) > 1)}", files_at_once(self.retriever.cores)
        with as_finished(lambda each: (each[0], self._read_video(each[1])), videos, sizes, task, threads) as finished:
            for id, source in finished:
                self._update(id, source)
                if self._batch.data or self._batch.is_due:
                    self._commit()

    def _read_video(self, source: Source) -> Source:
        """On another thread. The source comes back with its fault, if it has one."""
        if not self._is_ready(self._files(source)):
            return source
        try:
            with self._reading.setdefault(content := self._content(source), threading.Lock()):
                if content not in self._ready and not self._with_rows(content):
                    self._ready[content] = self.retriever.read(source.video, source.duration_s)
        except (TbsgError, OSError) as error:
            return replace(source, fault=TbsgError(explain(error)))
        return source

    def _files(self, source: Source) -> list[Path]:
        return [source.video, *source.files, *filter(None, [source.graph]), *self._beside(source.video)]

    def forget(self, entries: Iterable[Entry]) -> Outcome:
        for entry in entries:
            self._take_out(entry, keep=False)
        self._commit()
        return self._finish()

    def _sort_out(self, sources: dict[str, Source], folder: Path) -> list[Entry]:
        """The entries that no longer stand for a file of their own. Links to those that do leave `sources`."""
        files = {os.path.realpath(path): id for id, each in sources.items() for path in (each.files[0], each.video)}
        gone = []
        for entry in [entry for entry in self.known.values() if entry.id not in sources]:
            alias = files.get(os.path.realpath(entry.source))
            if not is_there(entry.source):
                gone.append(entry)
            elif _is_under(entry.source, folder):
                # Hidden folders and the library's own are not looked into, so their videos were indexed apart.
                is_hidden = any(part.startswith(".") for part in Path(entry.source).relative_to(folder).parts)
                if alias or not (is_hidden or self.store.kept_as(entry.source) != entry.source):
                    gone.append(entry)
            elif alias in sources and entry.present and not sources[alias].is_paired:
                del sources[alias]
                self.outcome.counts["unchanged"] += 1
                if alias in self.known:
                    self._put(alias, None)
        for entry in gone:
            self._gone[entry.footage.content].append(entry)
        return gone

    def _finish(self) -> Outcome:
        if self._wrote:
            self.store.tidy()
        return self.outcome

    def _put(self, id: str, entry: Entry | None) -> None:
        if entry != self.known.get(id):
            self._changes[id] = entry
        if entry:
            self.known[id] = entry
        else:
            del self.known[id]

    def _take_out(self, entry: Entry, keep: bool) -> None:
        self.outcome.counts["removed"] += entry.present
        self._put(entry.id, entry._replace(present=False) if keep else None)

    def _update(self, id: str, source: Source, is_wrong: bool = False) -> None:
        if not self._is_ready(files := self._files(source)):
            return
        earlier = self.known.get(id)
        try:
            entry = self._entry(id, source, earlier)
        except StoreError:
            raise
        except (TbsgError, OSError) as error:
            message, is_wrong = explain(error) or "", is_wrong or isinstance(error, WrongVideo)
            if source.instead:
                log.info("%s is read from the video itself: %s", source.video, message)
                self._update(id, source.instead, is_wrong)
                return
            self._fail(error)
            self.outcome.counts["failed"] += 1
            self.outcome.failed.append(files)
            if earlier and (is_wrong or self._is_outdated(earlier)):
                self._take_out(earlier, keep=True)
            return
        entry = self._with_words(entry)
        self._put(id, entry)
        self._current.append(id)
        self.outcome.counts[self._state(entry, earlier)] += 1

    def _with_words(self, entry: Entry) -> Entry:
        """Its subtitles as they are now, and any transcript that the library has of the same video."""
        entry, records = with_subtitles(entry, self._beside)
        if records and all(each["content"] != entry.subtitles for each in self._batch.data[WORDS]):  # a copy's
            self._batch.add(WORDS, records)
        return entry._replace(transcript=entry.transcript or self._transcripts.get(entry.sound))

    def _transcribe(self, transcriber: Transcriber) -> None:
        self._commit()
        for entry, records in transcriber([self.known[id] for id in self._current], self._fail):
            self._put(entry.id, entry)
            self._batch.add(WORDS, records)
            self.outcome.counts[TRANSCRIBED] += 1
            self._commit()

    def _fail(self, error: Exception) -> None:
        log.error("%s", message := explain(error) or "")
        self.outcome.faults.append(message)

    def _state(self, entry: Entry, earlier: Entry | None) -> str:
        if earlier and earlier.present:
            is_same = (earlier.footage.content, earlier.subtitles) == (entry.footage.content, entry.subtitles)
            return "unchanged" if is_same else "changed"
        if earlier or not (twins := self._gone[entry.footage.content]):
            return "added"
        self._put((twin := twins.pop()).id, None)
        return RENAMED if twin.present else "added"

    def _is_outdated(self, entry: Entry) -> bool:
        """Whether its moments are those of a file that is no longer there."""
        try:
            if entry.sha256 and entry.video_stamp and self.checksums(Path(entry.video)) != entry.sha256:
                return True
            return not entry.footage.content.startswith(self.checksums(Path(entry.source)))
        except OSError:
            return not is_there(entry.source)

    def _is_current(self, id: str, source: Source) -> bool:
        earlier, step_s = self.known.get(id), self._step_s if source.is_raw else None
        if not (earlier and earlier.footage.row_count and earlier.stamp == source.stamp()):
            return False
        return step_s is None or earlier.footage.time.same_step(step_s)

    def _content(self, source: Source) -> str:
        has_own_step = source.is_raw and self._step_s and self.retriever.spec.takes_any_time
        return source.content(self.checksums) + f" {self._step_s}" * bool(has_own_step)

    def _with_rows(self, content: str) -> Footage | None:
        return footage if (footage := self._footage.get(content)) and footage.row_count else None

    def _entry(self, id: str, source: Source, earlier: Entry | None) -> Entry:
        """A file that was moved, copied or only touched keeps what the library has for its content."""
        if source.fault:
            raise source.fault
        stamp = source.stamp()
        if earlier and self._is_current(id, source):
            entry = earlier._replace(name=source.identity.name, present=True)
        else:
            content, sha256, video_stamp = self._content(source), source.identity.sha256, None
            if source.is_raw or (sha256 and source.is_paired):
                sha256, video_stamp = self.checksums.stamped(source.video)
            if not (footage := self._with_rows(content)):
                footage = self._footage[content] = self._encode(source, content)
            self._ready.pop(content, None)
            if source.is_paired and not sha256:
                _check_length(source, footage)
            paths = str(source.video), str(source.files[0])
            entry = Entry(id, *paths, source.identity.name, sha256, video_stamp, stamp, True, footage)
        if entry.footage.content not in self._encoded:  # It was away when the model changed.
            records = self._read(lambda catalogue: encode_kept(self.retriever, catalogue.archive, entry))
            self._batch.add(self.store.about.encoded, records)
            self._encoded.add(entry.footage.content)
            self._changes[id] = entry
        return entry

    def _encode(self, source: Source, content: str) -> Footage:
        retriever, graph = self.retriever, SceneGraph.load(source.graph) if source.graph else None
        ready = self._ready.get(content)
        if source.is_raw and not ready:  # This takes long, and a kill meanwhile should lose nothing else.
            self._commit()
            if needs_graph(retriever) and not graph:
                ready, graph = retriever.extract(source.video)
        files = source.files if len(source.files) > 1 else source.files[0]
        features = ready or retriever.read(files, source.duration_s)
        footage = Footage.of(content, features, bool(graph))
        try:
            self._batch.add(self.store.about.encoded, encode(retriever, content, features, graph))
        except TbsgError as error:
            raise TbsgError(f"{source.graph or source.video}: {error}") from error
        self._batch.add(ROWS, row_pieces(footage, features.rows))
        self._batch.add(GRAPHS, graph_pieces(content, graph) if graph else [])
        self._encoded.add(content)
        return footage

    def _commit(self) -> None:
        changes, batch, self._changes = self._changes, self._batch, {}
        if changes or batch.data:
            self._batch, self._wrote = Batch(), True  # Should it fail, it is not tried again.
            removed = [id for id, entry in changes.items() if not entry]
            self.store.commit(list(filter(None, changes.values())), removed, batch.data)
        self._batch = Batch()


def _is_under(path: str, folder: Path) -> bool:
    return f"{path}{os.sep}".startswith(f"{str(folder).rstrip(os.sep)}{os.sep}")


def _check_length(source: Source, footage: Footage) -> None:
    """Features that record no checksum must at least be as long as their video, if that can be opened."""
    duration_s = None
    with suppress(TbsgError):
        duration_s = Frames(source.video).duration_s
    if duration_s and not footage.time.fits(footage.row_count or 0, duration_s):
        raise WrongVideo(
            f"{source.files[0]} covers {footage.duration_s:.1f} s, but {source.video} lasts {duration_s:.1f} s."
        )

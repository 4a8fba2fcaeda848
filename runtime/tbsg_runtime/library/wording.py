"""Bring the words of a library's videos up to date. It never touches their pictures."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.threads import as_finished
from tbsg_runtime.io.storage import digest
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.library.records import FORCED, Entry, Record
from tbsg_runtime.library.sources import file_state
from tbsg_runtime.library.spoken import passage_records
from tbsg_runtime.speech import subtitles
from tbsg_runtime.speech.whisper import Whisper

Worded = tuple[Entry, list[Record]]  # with what the table of words needs for it


def with_subtitles(entry: Entry, beside: subtitles.Beside) -> Worded:
    """They are read again only if they may have changed, or had a fault."""
    files, stamp = beside(video := Path(entry.video)), None
    with suppress(OSError):
        stamp = digest([entry.stamp, list(map(file_state, files))])
    if stamp and stamp == entry.subtitles_stamp:
        return entry, []
    tracks, is_whole, are_forced = subtitles.read(video, files, entry.footage.duration_s)
    content = FORCED * are_forced + digest(tracks) if tracks else None
    records = list(passage_records(content, tracks)) if content and content != entry.subtitles else []
    return entry._replace(subtitles=content, subtitles_stamp=stamp if is_whole else None), records


class Transcriber:
    def __init__(self, model: str, threads: int) -> None:
        self._model, self._threads = model, threads
        self._whisper: Whisper | None = None

    def load(self) -> Whisper:
        self._whisper = self._whisper or Whisper(self._model, self._threads)
        return self._whisper

    def __call__(self, entries: Iterable[Entry], fail: Callable[[Exception], None]) -> Iterator[Worded]:
        """Those that have no full subtitles, and no transcript by this model. Copies are transcribed once."""
        wanted: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            content = digest([entry.sound, self._model])
            if not entry.is_subtitled and entry.transcript != content and is_video(entry.video):
                wanted[content].append(entry)
        try:
            if wanted:
                yield from self._all(self.load(), wanted, fail)
        except TbsgError as error:  # The model cannot be had.
            fail(error)

    def _all(
        self, whisper: Whisper, wanted: dict[str, list[Entry]], fail: Callable[[Exception], None]
    ) -> Iterator[Worded]:
        from tbsg_runtime.speech.transcribing import transcribe

        def hear(content: str) -> list[Worded]:
            first = (copies := wanted[content])[0]
            try:
                records = list(
                    passage_records(content, [transcribe(Path(first.video), whisper, first.footage.duration_s)])
                )
            except TbsgError as error:
                fail(error)
                return []
            return [(entry._replace(transcript=content), records if entry is first else []) for entry in copies]

        sizes = [round(copies[0].footage.duration_s) + 1 for copies in wanted.values()]
        task = f"Transcribing {len(wanted):,} video{'s' * (len(wanted) > 1)}"
        # Videos side by side keep the cores busy where each is a single window.
        with as_finished(hear, list(wanted), sizes, task, whisper.at_once) as finished:
            for each in finished:
                yield from each

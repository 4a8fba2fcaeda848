"""The public way to search what is said in one video."""

from collections.abc import Iterable
from pathlib import Path

from tbsg_runtime.backends.cpu import default_threads
from tbsg_runtime.base.errors import TbsgError, naming
from tbsg_runtime.base.limits import MAX_ROWS
from tbsg_runtime.core.pipeline import Moment, check_request
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.results.hits import Hit
from tbsg_runtime.speech import subtitles
from tbsg_runtime.speech.matching import Asked, Passage, misheard, ranked, spoken
from tbsg_runtime.speech.whisper import Speech, Whisper, model_named
from tbsg_runtime.speech.words import passages


class Transcript:
    """A video's words, from the subtitles in it or beside it. Without full ones, `speech=True` transcribes it.

        transcript = Transcript("talk.mp4", speech=True)
        hits = transcript.find('"thank you all"')

    `speech` may also name a Whisper model, or its folder. `tracks` has a list of words for each set of subtitles.
    """

    def __init__(self, video: Path | str, speech: Speech = False, threads: int | None = None) -> None:
        self.video, path, duration_s = str(video), Path(video), float(MAX_ROWS)
        with naming(video, "a video" if is_video(path) else "features"):
            path.stat()
        if is_video(path):
            from tbsg_runtime.io.video.frames import Frames

            if (clock := Frames(path).clock).promised_s > 0:  # Other containers only guess their length.
                duration_s = clock.stated_s
        written = subtitles.read(path, subtitles.Beside()(path), duration_s)
        self.tracks, is_heard = written.tracks, False
        if (model := model_named(speech)) and (not self.tracks or written.are_forced):
            if not is_video(path):
                raise TbsgError(f"Transcribing needs a video's sound, and {video} is not a video.")
            from tbsg_runtime.speech.transcribing import transcribe

            words, is_heard = transcribe(path, Whisper(model, threads or default_threads()), duration_s), True
            self.tracks = [words] if words else []
        self._passages = [Passage.of(self.video, each, is_heard) for track in self.tracks for each in passages(track)]

    def find(self, query: str, top_k: int = 5, min_score: float = 0.0, seen: Iterable[Moment] = ()) -> list[Hit]:
        """Where it is said, best first. What a `Retriever` has `seen` for the same query is ranked with that."""
        check_request(top_k, min_score)
        said = spoken(asked := Asked.of(query), self._passages)
        if asked.only_speech:
            return ranked([], said or misheard(asked, self._passages), top_k, min_score)
        return ranked([Hit(self.video, *moment) for moment in seen], said, top_k, min_score)

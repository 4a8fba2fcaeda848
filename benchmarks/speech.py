"""Search by speech: phrases in synthetic speech, what speech costs visual queries, and 1,000 hours of words.

    python -m benchmarks.speech SHARED --work DIR [--rows DIR] [--only phrases|speed|quiet|footage|scale]

SHARED is as for benchmarks/accuracy.py, and --rows is that command's --work. Run nothing else meanwhile.
"""

import argparse
import json
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks import synthetic_sound
from benchmarks.footage import Data, opened
from benchmarks.synthetic_sound import PIPER, RATE, Phrase
from tbsg import Library, Transcript
from tbsg_runtime.base.console import progress, table
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.core.pipeline import Stopwatch
from tbsg_runtime.library.search import Request

TALK_S, CUE_S, WORDS_A_SECOND = 600, 4, 2.5
Rows = Iterator[tuple[str, str]]


@cache
def scripts(data: Data) -> dict[str, list[str]]:
    """Shuffled sentences that have nothing to do with the footage."""
    videos = json.loads((data.shared / "data/annotations/activitynet_val_2.json").read_bytes())
    texts = {
        "Python's manual": re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split())),
        "captions of other videos": [each.strip() for video in videos.values() for each in video["sentences"]],
    }
    plain, rng = re.compile(r"[A-Z][a-z]*(,? [a-z]+){6,19}\."), np.random.default_rng(0)
    return {name: list(map(str, rng.permutation(sorted(set(filter(plain.fullmatch, x)))))) for name, x in texts.items()}


def talk(data: Data, work: Path) -> tuple[Path, list[Phrase]]:
    video, truth = work / "talk/talk.mp4", work / "phrases.json"
    if not truth.is_file():
        sentences = [each for pair in zip(*scripts(data).values(), strict=False) for each in pair][:200]
        samples, wanted = synthetic_sound.talk(sentences, TALK_S, np.random.default_rng(0))
        video.parent.mkdir(parents=True, exist_ok=True)
        synthetic_sound.write_video(video, samples)
        truth.write_text(json.dumps(wanted))
    return video, [Phrase(*each) for each in json.loads(truth.read_bytes())]


def phrases(data: Data, work: Path) -> Rows:
    video, wanted = talk(data, work)
    with Library(work / "talk-library", "zero-shot", create=True) as library:
        library.index(video.parent, speech=True)
        firsts = [next(iter(library.search(f'"{each.text}"')), None) for each in wanted]
        unsaid = [" ".join(each.split()[2:6]) for script in scripts(data).values() for each in script[100:200]]
        said = " ".join(each for script in scripts(data).values() for each in script[:100])
        answered = [bool(library.search(f'"{each}"')) for each in unsaid if each not in said]
    found = np.array([bool(hit and abs(hit.start - x.start) <= 1) for hit, x in zip(firsts, wanted, strict=True)])
    exact, neural = np.array([bool(x and x.score == 1) for x in firsts]), np.array([x.voice in PIPER for x in wanted])
    yield "Phrases whose first hit starts within a second", f"{found.mean():.1%} of {len(found)}"
    yield "in Piper's voices; in espeak-ng's", f"{found[neural].mean():.1%}; {found[~neural].mean():.1%}"
    yield "word for word, with no near matches", f"{(found & exact).mean():.1%}"
    yield "Phrases that nobody says, with a near match", f"{np.mean(answered):.1%} of {len(answered)}"


def speed(data: Data, work: Path) -> Rows:
    video, started = talk(data, work)[0], time.perf_counter()
    (words,) = Transcript(video, speech=True).tracks
    yield "Transcribing, with the model's start", f"{words[-1].end / (time.perf_counter() - started):.1f} x real time"


def quiet(_: Data, work: Path) -> Rows:
    rng = np.random.default_rng(0)
    sounds = {"silence": np.zeros(120 * RATE), "noise": synthetic_sound.noise(120 * RATE, rng)}
    for name, samples in (sounds | {"music": synthetic_sound.music(120, rng)}).items():
        tracks = Transcript(synthetic_sound.write_video(work / f"{name}.mp4", samples), speech=True).tracks
        yield f"Words in two minutes of {name}", str(sum(map(len, tracks)))


def write_subtitles(path: Path, sentences: Iterator[str], duration_s: float) -> None:
    """Talk with no pause."""
    words: list[str] = []
    with path.open("w", encoding="utf-8") as file:
        for at_s in range(0, int(duration_s), CUE_S):
            while len(words) < (count := int(CUE_S * WORDS_A_SECOND)):
                words += next(sentences).split()
            span = " --> ".join(time.strftime("%H:%M:%S,000", time.gmtime(each)) for each in (at_s, at_s + CUE_S))
            file.write(f"{at_s // CUE_S + 1}\n{span}\n{' '.join(words[:count])}\n\n")
            del words[:count]


def footage(data: Data, work: Path) -> Rows:
    """The words are given as subtitles, so none is lost to mishearing."""
    shutil.rmtree(work / "footage", ignore_errors=True)
    for videos, name in (("clips", "edited"), ("unedited", "unedited")):
        folder = Path(shutil.copytree(data.features("siglip2", videos), work / "footage" / videos))
        with Library(work / f"footage/{videos}-library", "zero-shot", create=True) as library:
            library.index(folder)
            figures, entries = [dict(_visual(library, data, name))], library.catalogue().entries.values()
            for sentences in scripts(data).values():
                endless = cycle(sentences)
                for entry in entries:
                    write_subtitles(Path(entry.video).with_suffix(".srt"), endless, entry.footage.duration_s)
                library.index(folder)
                figures.append(dict(_visual(library, data, name)))
            for what in figures[0]:
                yield (
                    f"{what}: silent; {'; '.join(scripts(data))}",
                    "; ".join(f"{np.mean(x[what]):.1%}" for x in figures),
                )
            if videos == "clips":
                said = [library.search(" ".join(each.split()[-6:]))[0].matched != "picture" for each in sentences[:100]]
                yield "Six spoken words with no quotes, whose first hit is speech", f"{np.mean(said):.0%}"


def _visual(library: Library, data: Data, name: str) -> Iterator[tuple[str, list[bool]]]:
    paths, queries = {Path(x).stem: x for x in library.videos}, opened(data.table("siglip2", name)).queries
    for where, is_told in (("in its video", True), ("in the library", False)):
        right = []
        for query in queries:
            video = paths[Path(query.video).stem]
            hit = library.search(query.text, video=video if is_told else None)[0]
            right.append(hit.video == video and any(iou(*np.array([*hit[1:3], *x])) >= 0.5 for x in query.spans))
        yield f"{name}.csv, R@1 at IoU 0.5 {where}", right
    if name == "edited":
        yield "clips.csv, the right clip", [library.search(x)[0].video == paths[k] for k, x in data.captions.items()]


def scale(data: Data, work: Path, hours: int = 1000) -> Rows:
    """The pictures are few, a row for each minute, so that this measures the words."""
    rng, folder = np.random.default_rng(0), work / "scale"
    sentences = [each for script in scripts(data).values() for each in script]
    folder.mkdir(exist_ok=True)
    for hour in progress(range(len(list(folder.glob("*.npy"))), hours), "Writing subtitles"):
        write_subtitles(folder / f"{hour}.srt", (sentences[x] for x in rng.integers(len(sentences), size=2000)), 3600)
        np.save(folder / f"{hour}.npy", rng.standard_normal((60, 768), np.float32))
    with Library(work / "scale-library", "zero-shot", create=True, step_s=60) as library:
        started = time.perf_counter()
        if library.index(folder).counts["added"] == hours:
            yield f"Indexing {hours:,} hours of subtitles", f"{time.perf_counter() - started:.0f} s"
        quoted = [f'"{" ".join(each.split()[1:5])}"' for each in sentences[-100:]]
        for kind, queries in (
            ("A quoted phrase", quoted),
            ("The words' part of a sentence's search", sentences[-100:]),
        ):
            yield f"{kind}, p50 and p99", _latency(library, queries)
    size = sum(file.stat().st_size for file in (work / "scale-library/words.lance").rglob("*"))
    yield "Words on disk", f"{size / 1e6 / hours:.2f} MB an hour"


def _latency(library: Library, queries: Sequence[str]) -> str:
    took_s = []
    for query in queries:
        library.answer([Request(query)], clock := Stopwatch())
        took_s.append(clock.seconds["words"])
    return "{:.0f} and {:.0f} ms".format(*1e3 * np.percentile(took_s[1:], (50, 99)))


def main() -> None:
    parts = {part.__name__: part for part in (phrases, speed, quiet, footage, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    data = Data(options.shared, options.rows or options.work)
    print(table(["Synthetic speech", ""], [row for name in options.only for row in parts[name](data, options.work)]))


if __name__ == "__main__":
    main()

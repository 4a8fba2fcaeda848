"""Search a library of SigLIP 2 rows: speed, memory, size on disk, what the shortlist keeps, and many clients.

    python benchmarks/library.py FEATURES SENTENCES.csv --work DIR [--hours 10 --hours 1000] [--only speed|kept|http]

FEATURES is what `tbsg extract` made of some real clips, and the CSV has a `query` column. The libraries are synthetic:
each half-hour video is a run of those clips, each blended with another. Run nothing else meanwhile.
"""

import argparse
import csv
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from tbsg import Library
from tbsg_runtime.base.console import progress, table
from tbsg_runtime.bench import http
from tbsg_runtime.bench.measure import Options
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.core.pipeline import Stopwatch
from tbsg_runtime.io.features import read_features
from tbsg_runtime.library.search import Request

VIDEO_S, VIDEOS_AT_ONCE = 1800, 200
THOROUGH = 500  # windows, which stand in for all of a larger library's
Figures = dict[str, str]


def build(location: Path, features: Path, hours: int) -> None:
    rng = np.random.default_rng(hours)
    clips = [read_features(file).rows for file in sorted(features.rglob("*.np[yz]"))]
    mean, count = np.concatenate(clips).mean(axis=0), hours * 3600 // VIDEO_S

    def video() -> np.ndarray:
        parts: list[np.ndarray] = []
        while sum(map(len, parts)) < VIDEO_S:
            one, other = (clips[each] for each in rng.integers(len(clips), size=2))
            one = one[rng.integers(len(one) // 3 + 1) :]
            parts.append(one + np.float32(rng.uniform(0.2, 0.6)) * (np.resize(other, one.shape) - mean))
        return np.concatenate(parts)[:VIDEO_S]

    with Library(location, "zero-shot:siglip2", "cpu", create=True) as library:
        for first in progress(range(len(library.videos), count, VIDEOS_AT_ONCE), f"Making {hours} hours"):
            with TemporaryDirectory() as folder:
                for index in range(first, min(count, first + VIDEOS_AT_ONCE)):
                    np.save(f"{folder}/{index}.npy", video())
                library.index(folder)


def speed(location: Path, sentences: Sequence[str]) -> Figures:
    with Library(location, backend="cpu") as library:
        laps = []
        for sentence in sentences:
            library.answer([Request(sentence)], clock := Stopwatch())
            laps.append(clock.seconds)
        hours = sum(entry.footage.duration_s for entry in library.catalogue().entries.values()) / 3600
    first_s, *took_s = (sum(lap.values()) for lap in laps)
    peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return {
        "Search, p50 and p99": "{:.1f} and {:.1f} ms".format(*1e3 * np.percentile(took_s, (50, 99))),
        **{f"of which {stage}": f"{1e3 * np.median([lap[stage] for lap in laps]):.1f} ms" for stage in laps[0]},
        "The first search": f"{first_s:.1f} s",
        "Peak memory": f"{peak_kb / 1e6:.2f} GB",
        "On disk": f"{sum(file.stat().st_size for file in location.rglob('*')) / 1e6 / hours:.2f} MB an hour",
    }


def kept(location: Path, sentences: Sequence[str]) -> Figures:
    found = []
    with Library(location, backend="cpu") as library:
        for sentence in sentences[::3]:
            hits, wanted = (library.search(sentence, shortlist=size) for size in (None, THOROUGH))
            found += [any(x.video == y.video and iou(*np.array(x[1:3] + y[1:3])) > 0.5 for x in hits) for y in wanted]
    return {f"Of the top ten from {THOROUGH} windows, kept": f"{100 * np.mean(found):.1f}% of {len(found)}"}


def clients(location: Path, sentences: Sequence[str]) -> Figures:
    command, figures = [sys.executable, "-m", "tbsg", "serve", str(location), "--port=0", "--backend=cpu"], {}
    with psutil.Popen(command, stdout=PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            http.Client(url).json("GET", "/search", {"query": sentences[0]})
            for count in (1, 32):
                psutil.cpu_percent()
                result = http.load(url, None, 4, Options(callers=count, sentences=tuple(sentences)))
                figures[f"{count} at once"] = (
                    f"{result['requests_per_s']:.0f} a second, CPU {psutil.cpu_percent():.0f}%"
                )
        finally:
            server.terminate()
    return figures


def main() -> None:
    parts = {"speed": speed, "kept": kept, "http": clients}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", type=Path)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--hours", type=int, action="append")
    parser.add_argument("--only", choices=list(parts), action="append")
    options = parser.parse_args()
    with options.sentences.open(encoding="utf-8") as file:
        sentences = list(dict.fromkeys(row["query"] for row in csv.DictReader(file)))[:150]
    columns: dict[str, Figures] = {}
    # Each part has a process of its own, so that the memory is its own too.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for hours in options.hours or (10, 1000):
            build(location := options.work / str(hours), options.features, hours)
            found = (pool.submit(parts[name], location, sentences).result() for name in options.only or parts)
            columns[f"{hours:,} hours"] = {key: value for each in found for key, value in each.items()}
    keys = next(iter(columns.values()))
    print(table(["Synthetic library", *columns], [[key, *(each[key] for each in columns.values())] for key in keys]))


if __name__ == "__main__":
    main()

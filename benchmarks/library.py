"""Search a library of SigLIP 2 rows: the stages, what the shortlist keeps, and many clients.

    python -m benchmarks.library SHARED --work DIR [--hours 10 --hours 1000] [--only stages|kept|clients]

The libraries are synthetic: each half-hour video is a run of real clips' rows, each blended with another.
Run nothing else meanwhile.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from benchmarks.footage import Data
from benchmarks.trees import Figures, Tree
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
Texts = dict[str, str]
SENTENCES = 150
# Both source trees run this. Linux keeps `ru_maxrss` across an exec, so the peak memory is read from /proc.
SEARCH = """
import json, sys, time, tbsg
with tbsg.Library(sys.argv[1], backend="cpu") as library:
    took_s = []
    for sentence in sys.argv[2:]:
        started = time.perf_counter()
        library.search(sentence)
        took_s.append(time.perf_counter() - started)
print(json.dumps([took_s[1:], int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])]))
"""


def build(tree: Tree, data: Data, hours: int) -> Path:
    """Each tree has its default encoder."""
    location, features = tree.work / f"{hours}-hours", data.features("siglip2" if tree.is_current else "clip", "clips")
    if location.is_dir():
        return location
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

    unfinished = location.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    for first in progress(range(0, count, VIDEOS_AT_ONCE), f"Making {hours} hours"):
        with TemporaryDirectory() as folder:
            for index in range(first, min(count, first + VIDEOS_AT_ONCE)):
                np.save(f"{folder}/{index}.npy", video())
            model = "zero-shot:siglip2" if tree.is_current else "zero-shot"
            tree.python("-m", "cli", "index", model, folder, "--library", unfinished, "--backend=cpu")
    return unfinished.rename(location)


def sentences_of(data: Data) -> list[str]:
    return list(dict.fromkeys(data.captions.values()))[:SENTENCES]


def figures(tree: Tree, data: Data) -> Figures:
    """The first release would take 17 GB for 1,000 hours, so it stops at 100."""
    found = Figures()
    for hours in (10, 100, *[1000] * tree.is_current):
        location = build(tree, data, hours)
        took_s, peak_kb = json.loads(tree.python("-c", SEARCH, location, *sentences_of(data)))
        found |= {f"search {hours}": 1e3 * float(np.median(took_s)), f"memory {hours}": peak_kb / 1e6}
        found[f"disk {hours}"] = sum(file.stat().st_size for file in location.rglob("*")) / 1e6 / hours
    return found


def stages(location: Path, sentences: Sequence[str]) -> Texts:
    with Library(location, backend="cpu") as library:
        laps = []
        for sentence in sentences:
            library.answer([Request(sentence)], clock := Stopwatch())
            laps.append(clock.seconds)
    first_s, *took_s = (sum(lap.values()) for lap in laps)
    return {
        "Search, p50 and p99": "{:.1f} and {:.1f} ms".format(*1e3 * np.percentile(took_s, (50, 99))),
        **{f"of which {stage}": f"{1e3 * np.median([lap[stage] for lap in laps]):.1f} ms" for stage in laps[0]},
        "The first search": f"{first_s:.1f} s",
    }


def kept(location: Path, sentences: Sequence[str]) -> Texts:
    found = []
    with Library(location, backend="cpu") as library:
        for sentence in sentences[::3]:
            hits, wanted = (library.search(sentence, shortlist=size) for size in (None, THOROUGH))
            found += [any(x.video == y.video and iou(*np.array(x[1:3] + y[1:3])) > 0.5 for x in hits) for y in wanted]
    return {f"Of the top ten from {THOROUGH} windows, kept": f"{100 * np.mean(found):.1f}% of {len(found)}"}


def clients(location: Path, sentences: Sequence[str]) -> Texts:
    command, found = [sys.executable, "-m", "tbsg", "serve", str(location), "--port=0", "--backend=cpu"], {}
    with psutil.Popen(command, stdout=PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            http.Client(url).json("GET", "/search", {"query": sentences[0]})
            for count in (1, 32):
                psutil.cpu_percent()
                result = http.load(url, None, 4, Options(callers=count, sentences=tuple(sentences)))
                found[f"{count} at once"] = f"{result['requests_per_s']:.0f} a second, CPU {psutil.cpu_percent():.0f}%"
        finally:
            server.terminate()
    return found


def main() -> None:
    parts = {each.__name__: each for each in (stages, kept, clients)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--hours", type=int, action="append")
    parser.add_argument("--only", choices=list(parts), action="append")
    options = parser.parse_args()
    data, columns = Data(options.shared, options.work), dict[str, Texts]()
    for hours in options.hours or (10, 1000):
        location = build(Tree.current(options.work), data, hours)
        found = (parts[name](location, sentences_of(data)) for name in options.only or parts)
        columns[f"{hours:,} hours"] = {key: value for each in found for key, value in each.items()}
    keys = next(iter(columns.values()))
    print(table(["Synthetic library", *columns], [[key, *(each[key] for each in columns.values())] for key in keys]))


if __name__ == "__main__":
    main()

"""Reproduce the library's figures: speed and memory, what the shortlist keeps, recall, and the HTTP service.

    python benchmarks/library.py BUNDLE DATA --work DIR [--fold 3] [--only speed|shortlist|recall|http]

DATA is as for accuracy.py, and BUNDLE is `zero-shot` or was trained on the other folds. The library of ten times the
size is synthetic: each added video is the start of one real video and the end of another. Run nothing else meanwhile.
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tbsg import Hit, Library
from tbsg.data.annotations import read_annotations
from tbsg.data.durations import read_durations
from tbsg.data.query import Query
from tbsg_runtime.base.console import table
from tbsg_runtime.bench.http import Client
from tbsg_runtime.bench.jobs import timed
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.core.pipeline import Stopwatch
from tbsg_runtime.io.features import read_features
from tbsg_runtime.library.search import MOMENTS_PER_WINDOW, Request
from tbsg_runtime.results.occurrences import distinct

WINDOWS_S = (4, 6, 7, 8, 9, 10, 12, 14, 16, 20)
CLIENTS = 32


def write_splices(files: Sequence[Path], folder: Path, count: int) -> None:
    rng, videos = np.random.default_rng(0), [read_features(file).rows.astype(np.float16) for file in files]
    folder.mkdir(parents=True)
    for index in range(count):
        first, second = (videos[each] for each in rng.integers(len(videos), size=2))
        share = rng.uniform(0.25, 0.75)
        rows = np.concatenate([first[: round(share * len(first))], second[round(share * len(second)) :]])
        np.save(folder / f"splice{index}.npy", rows)


def speed(location: Path, sentences: list[str]) -> list[str]:
    """In a process of its own, so that the memory is the search's alone."""
    with Library(location, backend="cpu", threads=2) as library:
        took = timed(lambda run: library.search(sentences[run]), len(sentences) - 16)
        laps = []
        for sentence in sentences[:100]:
            library.answer([Request(sentence)], clock := Stopwatch())
            laps.append(clock.seconds)
        stages = ", ".join(f"{stage} {1e3 * np.median([lap[stage] for lap in laps]):.1f}" for stage in laps[0])
        peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        disk = sum(file.stat().st_size for file in location.rglob("*"))
        times = (f"{each:.1f}" for each in np.percentile(took, (50, 99)))
        return [f"{len(library.videos):,}", *times, f"{peak_kb / 1e6:.2f}", f"{disk / 1e9:.2f}", stages]


def shortlist_keeps(library: Library, sentences: list[str]) -> float:
    """The share of the top ten, by asking every video in turn, that the search also gives."""
    embeddings = np.concatenate([library.retriever.embed([sentence]) for sentence in sentences])
    best: list[list[Hit]] = [[] for _ in sentences]
    for name in library.videos:
        found = library.retriever.find_many(library.encoded(name), embeddings, MOMENTS_PER_WINDOW)
        for hits, moments in zip(best, found, strict=True):
            if len(hits) < 10 or moments[0].score > hits[-1].score:
                hits[:] = sorted([*hits, *(Hit(name, *m) for m in distinct(moments, 10))], key=lambda h: -h.score)[:10]
    kept = []
    for sentence, wanted in zip(sentences, best, strict=True):
        hits = library.search(sentence)
        kept += [any(h.video == w.video and iou(*np.array([*h[1:3], *w[1:3]])) > 0.95 for h in hits) for w in wanted]
    return 100 * float(np.mean(kept))


def recall(found: Sequence[Sequence[Hit]], queries: Sequence[Query], durations: dict[str, float]) -> np.ndarray:
    """R@10 and R@100: the right video, and IoU 0.5."""

    def rank(hits: Sequence[Hit], query: Query) -> float:
        start, end = query.spans[0][0], min(query.spans[0][1], durations[query.video])
        right = (
            Path(h.video).stem == query.video and iou(*np.array([h.start, h.end, start, end])) >= 0.5 for h in hits
        )
        return next((index for index, is_right in enumerate(right) if is_right), np.inf)

    ranks = np.array(list(map(rank, found, queries)))
    return 100 * np.array([np.mean(ranks < 10), np.mean(ranks < 100)])


def frame_search(library: Library, queries: Sequence[Query], durations: dict[str, float], spread: bool) -> np.ndarray:
    """Frames by their cosine with the sentence, each in a window whose length is the best on these very queries.

    With `spread`, a frame inside an earlier hit's window is skipped.
    """
    rows = {Path(name).stem: unit_rows(read_features(Path(name)).rows) for name in library.videos}
    frames = [(name, at) for name, each in rows.items() for at in range(len(each))]
    cosines = library.retriever.embed([query.text for query in queries]) @ np.concatenate(list(rows.values())).T
    orders = np.argsort(-cosines, axis=1)[:, :3000].tolist()

    def hits(order: list[int], length_s: float) -> list[Hit]:
        kept: list[Hit] = []
        spans: dict[str, list[Hit]] = {}
        for name, at in (frames[index] for index in order if len(kept) < 100):
            if not (spread and any(hit.start <= at <= hit.end for hit in spans.get(name, ()))):
                start = max(0.0, min(at - length_s / 2, durations[name] - length_s))
                kept.append(Hit(name, start, min(start + length_s, durations[name]), 0))
                spans.setdefault(name, []).append(kept[-1])
        return kept

    return np.max([recall([hits(order, s) for order in orders], queries, durations) for s in WINDOWS_S], axis=0)


def http(location: Path, sentences: list[str], soak_s: int) -> None:
    command = [sys.executable, "-m", "tbsg", "serve", str(location), "--port=0", "--backend=cpu"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        Library(location, backend="cpu") as own,
    ):
        try:
            assert server.stdout
            client, expected, took = Client(server.stdout.readline().strip(), connections=CLIENTS), {}, []

            def ask(sentence: str) -> Any:
                return client.request("GET", "/search", {"query": sentence})

            for sentence in sentences:  # in turns, so that both meet the same machine
                started = time.perf_counter()
                expected[sentence] = [list(hit) for hit in own.search(sentence)]
                between = time.perf_counter()
                ask(sentence).json()
                took.append((between - started, time.perf_counter() - between))
            direct, served = 1e3 * np.median(took, axis=0)
            print(f"p50 in Python {direct:.1f} ms, and over HTTP {served:.1f} ms: {served - direct:+.1f} ms.")
            deadline = time.monotonic() + soak_s

            def soak(seed: int) -> Counter[str]:
                rng, counts = np.random.default_rng(seed), Counter[str]()
                while time.monotonic() < deadline:
                    response = ask(sentence := sentences[rng.integers(len(sentences))])
                    if response.status != 200:
                        counts[str(response.status)] += 1
                        continue
                    hits = [[hit[key] for key in Hit._fields] for hit in response.json()]
                    counts["right" if hits == expected[sentence] else "WRONG"] += 1
                return counts

            with ThreadPoolExecutor(CLIENTS) as pool:
                calls, memory = pool.map(soak, range(CLIENTS)), []
                for _ in range(soak_s // 10):
                    time.sleep(10)
                    memory.append(psutil.Process(server.pid).memory_info().rss >> 20)
                print(f"{CLIENTS} clients for {soak_s} s: {dict(sum(calls, Counter[str]()))}. MB every 10 s: {memory}.")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--fold", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "shortlist", "recall", "http"], action="append")
    parser.add_argument("--soak", type=int, default=60, help="Seconds of concurrent HTTP clients.")
    options = parser.parse_args()
    wanted, work = options.only or ["speed", "shortlist", "recall", "http"], options.work
    queries = read_annotations([options.data / f"fold{options.fold}.txt"])
    sentences, durations = list(dict.fromkeys(q.text for q in queries)), read_durations(options.data / "videos.csv")
    files = sorted((options.data / "features").resolve().iterdir())
    if not (work / "splices").is_dir():
        write_splices(files, work / "splices", 9 * len(files))
        (work / "unseen").mkdir()
        for file in (file for file in files if file.stem in {query.video for query in queries}):
            (work / "unseen" / file.name).symlink_to(file)
    folders = {"fold": [work / "unseen"], "real": [files[0].parent], "tenfold": [files[0].parent, work / "splices"]}
    for name in folders if {"speed", "shortlist"} & set(wanted) else ("fold", "real"):
        with Library(work / name, options.bundle, "cpu", create=True) as library:
            for folder in folders[name]:
                library.index(folder, durations_s=durations)

    if "speed" in wanted:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            rows = [pool.submit(speed, work / name, sentences).result() for name in ("real", "tenfold")]
        print(table(["videos", "p50 ms", "p99 ms", "peak GB", "on disk GB", "stages, ms"], rows), end="\n\n")
    for name, step in (("real", 2), ("tenfold", 12)) if "shortlist" in wanted else ():
        with Library(work / name, backend="cpu") as library:
            kept, count = shortlist_keeps(library, sentences[::step]), len(sentences[::step])
            print(f"{len(library.videos):,} videos, {count} sentences: the shortlist keeps {kept:.1f}% of the top ten.")
    for name in ("fold", "real") if "recall" in wanted else ():
        with Library(work / name, backend="cpu") as library:
            ours = [recall([library.search(q.text, k) for q in queries], queries, durations) for k in (10, 100)]
            figures: dict[str, Any] = {
                "tbsg search": [ours[0][0], ours[1][1]],
                "CLIP frame search": frame_search(library, queries, durations, spread=False),
                "The same, without overlapping hits": frame_search(library, queries, durations, spread=True),
            }
            rows = [[method, *(f"{value:.1f}" for value in each)] for method, each in figures.items()]
            print(table([f"{len(library.videos):,} videos, {len(queries)} queries", "R@10", "R@100"], rows), end="\n\n")
    if "http" in wanted:
        http(work / "real", sentences[:300], options.soak)


if __name__ == "__main__":
    main()

"""How often a cropped, recompressed frame finds its own moment first, and how long that takes.

    python benchmarks/pictures.py LIBRARY [--frames 200] [--sides 0.5 0.95]

The frames are of the library's own videos, at random times, and each folder gets the same number. A crop takes a random
share of the width, another of the height, and a random place. It is scaled by 0.5 to 1, and saved as a JPEG of
quality 20 to 80. With --speed-with PICTURE it only times that picture, for a library that has no videos.
"""

import argparse
import io
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from tbsg import Library
from tbsg_runtime.base.console import progress, table
from tbsg_runtime.base.defaults import MIN_SCORE
from tbsg_runtime.io.pictures import read_picture
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.library import lookalikes
from tbsg_runtime.library.search import Request


def spoilt(frames: Frames, at_s: float, sides: tuple[float, float], rng: np.random.Generator) -> bytes:
    frame, file = frames.at(at_s), io.BytesIO()
    size = rng.uniform(*sides, 2) * frame.size
    left, top = rng.uniform(0, frame.size - size)
    width, height = (size * rng.uniform(0.5, 1)).round().astype(int).tolist()
    crop = frame.resize((width, height), box=(left, top, left + size[0], top + size[1]))
    crop.save(file, "JPEG", quality=int(rng.integers(20, 81)))
    return file.getvalue()


def trial(library: Library, video: str, sides: tuple[float, float], rng: np.random.Generator) -> dict[str, float]:
    frames, catalogue = Frames(Path(video)), library.catalogue()
    picture = spoilt(frames, at_s := rng.uniform(0, frames.duration_s), sides, rng)
    started = time.perf_counter()
    look = lookalikes.Look.of_picture(library.retriever, read_picture(picture))
    first = lookalikes.search(library.retriever, catalogue, look, Request(""))[0]
    took_s, blind = time.perf_counter() - started, look._replace(still=None)
    by_rows = lookalikes.search(library.retriever, catalogue, blind, Request("", 1))[0]
    return {
        "Own moment first, %": 100 * (first.video == video and first.start <= at_s <= first.end),
        "Own video first, %": 100 * (first.video == video),
        "`at` within 1 s, %": 100 * (first.video == video and abs((first.at or 0) - at_s) <= 1),
        "Above the default score, %": 100 * (first.score >= MIN_SCORE),
        "By rows alone, %": 100 * (by_rows.video == video and by_rows.start <= at_s <= by_rows.end),
        "Median length, s": first.end - first.start,
        "Median time, ms": 1e3 * took_s,
    }


def speed(library: Library, picture: Path) -> str:
    took_s = []
    for _ in range(21):
        started = time.perf_counter()
        library.search(image=picture)
        took_s.append(time.perf_counter() - started)
    return f"The first search takes {took_s[0]:.1f} s, and the others {1e3 * np.median(took_s[1:]):.0f} ms."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library")
    parser.add_argument("--frames", type=int, default=200, help="from each folder")
    parser.add_argument("--sides", type=float, nargs=2, default=(0.5, 0.95))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--speed-with", type=Path)
    options = parser.parse_args()
    rng, folders, rows = np.random.default_rng(options.seed), defaultdict(list), []
    with Library(options.library, backend="cpu") as library:
        if options.speed_with:
            print(speed(library, options.speed_with))
            return
        for video in library.videos:
            folders[Path(video).parent.name].append(video)
        for name, videos in folders.items():
            chosen = np.resize(rng.permutation(videos), options.frames).tolist()
            found = [trial(library, video, options.sides, rng) for video in progress(chosen, name)]
            middles = [(np.median if "Median" in key else np.mean)([x[key] for x in found]) for key in found[0]]
            rows.append([f"{name}, {len(videos)} videos", *(f"{each:.1f}" for each in middles)])
    print(table([f"{options.frames} frames of", *found[0]], rows))


if __name__ == "__main__":
    main()

"""Every speed that the project holds itself to, beside the first release's from the same run.

    python -m benchmarks SHARED --hd VIDEO --sd VIDEO --work DIR [--only gpu|host|video|library]

SHARED holds the evaluation data, and the videos are 1080p30 and 480p H.264. DIR takes about 15 GB, which later calls
reuse. Without a GPU, the H100's rows are unmeasured. Run nothing else meanwhile.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from math import nan
from pathlib import Path

from benchmarks import gpu, host, library, video
from benchmarks.footage import Data
from benchmarks.trees import Figures, Tree
from tbsg_runtime.base.console import table


def limits(released: Figures) -> dict[str, tuple[str, float | None]]:
    """Each figure's title, and the most that it may be."""
    return {
        "gpu total paper": ("H100, FP16 `total`, paper, ms", 3.0),
        "gpu total fast": ("H100, FP16 `total`, fast, ms", 1.5),
        **{f"gpu query {preset}": (f"H100, `query`, {preset}, ms", 0.6) for preset in host.PRESETS},
        "warming paper": ("H100, opening and warming paper, s", 5),
        **{f"spread {preset}": (f"H100, p99 over p50, {preset}", 1.5) for preset in host.PRESETS},
        **{f"memory {preset}": (f"H100, device memory, {preset}, GB", 1) for preset in host.PRESETS},
        "training step": ("H100, training step of 4 videos, ms", 40),
        "total p50_ms": ("Host time of fast's `total`, ms", released.get("total p50_ms", nan) / 4),
        "query p50_ms": ("Host time of fast's `query`, ms", released.get("query p50_ms", nan) / 3),
        "total calls": ("Driver calls in that `total`", 12),
        "query calls": ("Driver calls in that `query`", 5),
        "video kernels": ("Kernels in paper's video graph", 400),
        "convolutions": ("Of those, convolutions that cuDNN plans for each bucket", 0),
        "text kernels": ("Kernels in CLIP's text graph", 120),
        "cpu total": ("paper's `total`, ms", None),
        "cpu ratio": ("That over `baseline`", 0.15),
        **{f"cold {preset}": (f"Cold start, {preset}, s", 2) for preset in host.PRESETS},
        "index 1080p": ("`index` of 1080p, ms a second of video", released.get("index 1080p", nan) / 2),
        "index 480p": ("`index` of 480p, ms a second of video", None),
        **{f"cores {size}": (f"Cores busy at {size}", None) for size in ("1080p", "480p")},
        **{f"plain {size}": (f"Its time over a plain loop's, {size}", 0.25) for size in ("1080p", "480p")},
        "search 10": ("Search of 10 hours, ms", 25),
        "search 100": ("Search of 100 hours, ms", None),
        "search 1000": ("Search of 1,000 hours, ms", 60),
        "memory 1000": ("Its peak memory, GB", 2),
        "disk 10": ("Library on disk, MB an hour", 8),
    }


def rows(released: Figures, now: Figures) -> Iterator[list[str]]:
    for key, (title, limit) in limits(released).items():
        verdict = "unmeasured" if key not in now else "" if limit is None else "met" if now[key] <= limit else "MISSED"
        figures = (released.get(key), now.get(key), limit)
        yield [title, *("" if each is None else f"{each:.3g}" for each in figures), verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    for name in ("--hd", "--sd", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--only", choices=["gpu", "host", "video", "library"], action="append")
    options = parser.parse_args()
    parts: dict[str, Callable[[Tree], Figures]] = {
        "gpu": gpu.figures,
        "host": host.figures,
        "video": partial(video.figures, videos={"1080p": options.hd, "480p": options.sd}),
        "library": partial(library.figures, data=Data(options.shared, options.work)),
    }
    released, now = Figures(), Figures()
    for name in options.only or parts:
        released |= parts[name](Tree.released(options.work))
        now |= parts[name](Tree.current(options.work))
    print(table(("p50", "released", "now", "at most", ""), list(rows(released, now))))


if __name__ == "__main__":
    main()

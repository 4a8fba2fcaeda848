"""CPU time from a video file to an image encoder's input, beside a plain loop that decodes every frame."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import av
from PIL import Image

from tbsg_runtime.base.console import table
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.video.frames import Frames

SIZE = (224, 224)
REPEATS = 3


def plain(path: Path) -> None:
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        second = 0
        for frame in container.decode(video=0):
            if (frame.time or 0) >= second:
                frame.to_image().resize(SIZE, Image.Resampling.BICUBIC)
                second += 1


def ours(path: Path) -> None:
    list(Frames(path).pictures(TimeBase(step_s=1), SIZE, 8, "Reading"))


def cpu_s(work: Callable[[Path], None], path: Path) -> float:
    start_s = time.process_time()
    work(path)
    return time.process_time() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path)
    rows = []
    for path in parser.parse_args().videos:
        least_s = [min(cpu_s(work, path) for _ in range(REPEATS)) for work in (plain, ours)]
        rows.append([path.name, *(f"{1000 * each / Frames(path).duration_s:.0f}" for each in least_s)])
    print(table(["ms for each second of video", "Every frame", "tbsg, with cuts"], rows))


if __name__ == "__main__":
    main()

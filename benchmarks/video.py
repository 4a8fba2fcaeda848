"""Time `index` of video files, beside the released commit and a plain PyAV and open_clip loop.

    python benchmarks/video.py VIDEO_OR_FOLDER... --work DIR [--seconds 30]

A single video is looped to `--seconds`. Opening the models is not timed. Run nothing else meanwhile.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av

from tbsg_runtime.base.console import table
from tbsg_runtime.core.encoder import BUILT_IN
from tbsg_runtime.io.video.frames import Frames

ROOT, RELEASED = Path(__file__).parents[1], "2c6cae5"
# Both commits run this. The first folder only warms the model.
INDEX = """
import sys, time, tbsg
with tbsg.Library(sys.argv[1], "zero-shot", "cpu", create=True) as library:
    for folder in sys.argv[2:]:
        started = time.perf_counter(), time.process_time()
        assert not library.index(folder).faults
        print(time.perf_counter() - started[0], time.process_time() - started[1])
"""
Took = tuple[float, ...]  # seconds on the clock, and of CPU time


def looped(source: Path, target: Path, turns: int, most: int | None = None) -> Path:
    """A video's pictures over and over, copied without decoding: all its packets, or the first `most`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(target), "w") as output, av.open(str(source)) as container:
        copy = output.add_stream_from_template(stream := container.streams.video[0])
        for turn in range(turns):
            container.seek(0)
            for packet in [each for each in container.demux(stream) if each.size][:most]:
                assert packet.pts is not None and packet.dts is not None and stream.duration
                packet.pts, packet.dts = (each + turn * stream.duration for each in (packet.pts, packet.dts))
                packet.stream = copy
                output.mux(packet)
    return target


def index(folders: list[Path], **environment: str) -> list[Took]:
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", INDEX, f"{scratch}/library", *map(str, folders)]
        lines = subprocess.check_output(command, cwd=scratch, env=os.environ | environment, text=True).splitlines()
    return [tuple(map(float, line.split())) for line in lines[1:]]


def released(folders: list[Path], work: Path) -> list[Took]:
    if not (source := work / "released").is_dir():
        subprocess.run(["git", "archive", RELEASED, "-o", work / "released.tar"], cwd=ROOT, check=True)
        shutil.unpack_archive(work / "released.tar", source)
    return index(folders, PYTHONPATH=str(source), TBSG_CACHE=str(work / "released-cache"))


def plain(folders: list[Path]) -> list[Took]:
    import open_clip
    import torch

    torch.set_grad_enabled(False)
    model, _, preprocess = open_clip.create_model_and_transforms(*BUILT_IN["siglip2"].name.split("/"))
    model, took = model.eval(), list[Took]()
    for folder in folders:
        started = time.perf_counter(), time.process_time()
        for video in folder.iterdir():
            with av.open(str(video)) as container:
                rows: list[torch.Tensor] = []
                for frame in container.decode(video=0):
                    if (frame.time or 0) >= len(rows):
                        rows.append(model.encode_image(preprocess(frame.to_image())[None]))
        took.append((time.perf_counter() - started[0], time.process_time() - started[1]))
    return took[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("videos", nargs="+", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    work, folders = options.work.resolve(), []
    for path in options.videos:
        if path.is_file():
            turns = math.ceil(options.seconds / Frames(path).duration_s)
            path = looped(path, work / "looped" / path.name / path.name, turns).parent
        folders.append(path.resolve())
    warm = looped(next(folders[0].iterdir()), work / "warm" / "warm.mp4", 1, most=10).parent
    columns = index([warm, *folders]), released([warm, *folders], work), plain([warm, *folders])
    rows = []
    for folder, *took in zip(folders, *columns, strict=True):
        video_s = sum(Frames(video).duration_s for video in folder.iterdir())
        cells = [f"{1e3 * wall_s / video_s:.0f} ({cpu_s / wall_s:.2f})" for wall_s, cpu_s in took]
        rows.append([folder.name, *cells, *(f"{each[0] / took[0][0]:.2f}" for each in took[1:])])
    header = ["ms a second of video (cores busy)", "tbsg", "Released, with CLIP", "Plain loop"]
    print(table([*header, "Times the released speed", "Times the loop's"], rows))


if __name__ == "__main__":
    main()

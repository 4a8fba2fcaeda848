"""`index` of a video under one source tree, beside a plain PyAV and open_clip loop. Opening models is not timed."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import av

from benchmarks.trees import Figures, Tree
from tbsg_runtime.core.encoder import BUILT_IN
from tbsg_runtime.io.hub import limit_wait
from tbsg_runtime.io.video.frames import Frames

SECONDS = 40  # A shorter video is looped.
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


def index(tree: Tree, folders: list[Path]) -> list[Took]:
    with TemporaryDirectory() as scratch:
        lines = tree.python("-c", INDEX, f"{scratch}/library", *folders).splitlines()
    return [tuple(map(float, line.split())) for line in lines[1:]]


def plain(folders: list[Path]) -> list[Took]:
    import open_clip
    import torch

    limit_wait()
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


def figures(tree: Tree, videos: Mapping[str, Path]) -> Figures:
    copies = [
        looped(path, tree.work / size / "one.mp4", math.ceil(SECONDS / Frames(path).duration_s))
        for size, path in videos.items()
    ]
    folders = [each.parent for each in (looped(copies[0], tree.work / "warm/one.mp4", 1, most=10), *copies)]
    found, ours = Figures(), index(tree, folders)
    for size, copy, (wall_s, cpu_s) in zip(videos, copies, ours, strict=True):
        found |= {f"index {size}": 1e3 * wall_s / Frames(copy).duration_s, f"cores {size}": cpu_s / wall_s}
    if tree.is_current:
        found |= {f"plain {size}": x[0] / y[0] for size, x, y in zip(videos, ours, plain(folders), strict=True)}
    return found

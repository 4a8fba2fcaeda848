"""Measure the path from raw video: fidelity, extraction speed, and a one-hour video's time and memory.

    python benchmarks/video.py BUNDLE VIDEOS DATA

BUNDLE was trained on CLIP rows. VIDEOS is a folder of raw videos. DATA holds features/ and fold*.txt for some of
them (see docs/accuracy.md). Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import open_clip
import torch

from tbsg import Retriever
from tbsg.data.annotations import read_annotations
from tbsg_runtime.base.console import table
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.io.features import read_features
from tbsg_runtime.io.video.kinds import is_video


def fidelity(retriever: Retriever, videos: list[Path], data: Path) -> list[list[str]]:
    queries, cosines, same = read_annotations(sorted(data.glob("fold*.txt"))), [], []
    for video in videos:
        if sentences := [query.text for query in queries if query.video == video.stem]:
            stored = read_features(data / f"features/{video.stem}.npz").rows
            read = retriever.row_extractor()(video)
            rows, duration_s = read.rows, read.duration_s
            cosines.append(np.mean([a @ b for a, b in zip(unit_rows(stored), rows, strict=False)]))
            encoded = retriever.encode(video), retriever.encode(stored, duration_s=duration_s)
            raw, kept = (np.array(retriever.find_many(each, sentences, 1))[:, 0, :2].T for each in encoded)
            same += (iou(*raw, *kept) >= 0.8).tolist()
    return [
        ["Mean cosine with the stored rows", f"{np.mean(cosines):.3f} (lowest video {min(cosines):.3f})"],
        ["Same top moment (IoU 0.8) as from the stored rows", f"{sum(same)} of {len(same)} queries"],
    ]


@torch.inference_mode()
def extraction(retriever: Retriever, videos: list[Path]) -> list[list[str]]:
    name, tag = retriever.image_encoder.encoder.name.split("/")
    model, _, preprocess = open_clip.create_model_and_transforms(name, pretrained=tag)
    model.eval()

    def plain(video: Path) -> None:
        with av.open(str(video)) as container:
            rows: list[torch.Tensor] = []
            for frame in container.decode(video=0):
                if (frame.time or 0) >= len(rows):
                    rows.append(model.encode_image(preprocess(frame.to_image())[None]))

    seconds = []
    for extract in (plain, retriever.row_extractor()):
        extract(videos[0])
        started = time.perf_counter()
        for video in videos:
            extract(video)
        seconds.append(time.perf_counter() - started)
    detail = f"{seconds[1]:.1f} s against {seconds[0]:.1f} s: {seconds[0] / seconds[1]:.1f} times as fast"
    return [[f"Rows of {len(videos)} videos, beside a plain PyAV and open_clip loop", detail]]


def looped(source: Path, target: Path, duration_s: float) -> None:
    """A video's pictures over and over, copied without decoding."""
    with av.open(str(target), "w") as output:
        with av.open(str(source)) as container:
            stream = container.streams.video[0]
            copy, length = output.add_stream_from_template(stream), stream.duration or 0
            turns = int(np.ceil(duration_s / float(length * (stream.time_base or 0))))
        for turn in range(turns):
            with av.open(str(source)) as container:
                for packet in container.demux(video=0):
                    if packet.dts is not None and packet.pts is not None:
                        packet.pts, packet.dts, packet.stream = (
                            packet.pts + turn * length,
                            packet.dts + turn * length,
                            copy,
                        )
                        output.mux(packet)


def long_video(bundle: Path, source: Path, minutes: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        looped(source, video := Path(folder) / "long.mp4", 60 * minutes)
        # A child's peak memory counts its parent's at the fork, so a small process in between starts the command.
        peak = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True)\n"
        peak += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        command = [sys.executable, "-m", "tbsg", "find", str(bundle), str(video), "person opens the door"]
        started = time.perf_counter()
        kilobytes = json.loads(subprocess.check_output([sys.executable, "-c", peak, *command]))
    return [
        f"`tbsg find` in a {minutes}-minute video",
        f"{time.perf_counter() - started:.0f} s, {kilobytes / 1e6:.2f} GB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("bundle", "videos", "data"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    videos = sorted(filter(is_video, options.videos.iterdir()))
    with Retriever(options.bundle, "cpu") as retriever:
        rows = fidelity(retriever, videos, options.data) + extraction(retriever, videos)
    rows += [long_video(options.bundle, videos[0], minutes) for minutes in (6, 60)]
    print(table([f"on {os.cpu_count()} cores", "measured"], rows))


if __name__ == "__main__":
    main()

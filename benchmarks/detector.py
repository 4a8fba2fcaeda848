"""The detector beside that of tbsg 0.1: the time from a file to its graph, and how many of that one's boxes it keeps.

python -m benchmarks.detector VIDEO... --released CLONE

CLONE is a checkout of 0.1, which needs `transformers`. Both look for its words, Action Genome's, in one frame a second.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tbsg_runtime.base.console import table
from tbsg_runtime.bundles.retriever import towers
from tbsg_runtime.detection.boxes import iou
from tbsg_runtime.detection.settings import DEFAULT
from tbsg_runtime.detection.watch import Watcher
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.video.frames import Frames, Tap
from tbsg_runtime.scene.action_genome import OBJECTS
from tbsg_runtime.scene.graph import SceneGraph

RELEASED = """
import json, sys, time
from pathlib import Path
from PIL import Image
from tbsg.extraction.settings import DetectorSettings
from tbsg.retriever import detector

def timed(work, *arguments, part="boxes"):
    started = time.perf_counter()
    result = work(*arguments)
    seconds[part] += time.perf_counter() - started
    return result

make, seconds = detector(DetectorSettings(), None), {"all": 0, "boxes": 0}
(find := make._detect)(Image.new("RGB", (64, 64)))
make._detect = lambda image: timed(find, image)
for index, video in enumerate(sys.argv[2:]):
    timed(make, Path(video), part="all").save(Path(sys.argv[1], f"{index}.safetensors"))
print(json.dumps(seconds))
"""


def released(clone: Path, videos: list[Path]) -> tuple[list[SceneGraph], dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", RELEASED, folder, *(str(video.absolute()) for video in videos)]
        printed = subprocess.check_output(command, cwd=clone, env=os.environ | {"PYTHONPATH": ""})
        return [SceneGraph.load(Path(folder, f"{i}.safetensors")) for i in range(len(videos))], json.loads(printed)


def graph_alone(watcher: Watcher, video: Path) -> SceneGraph:
    """With its own decoding pass, as 0.1 has."""

    def read(tap: Tap) -> FeatureFile:
        frames = Frames(video, tap)
        rows = sum(len(batch.rows) for batch in frames.pictures(watcher.time, (2, 2), 8, "Detecting in"))
        return FeatureFile(video, np.zeros((rows, 1)), cuts_s=frames.cuts_s)

    return watcher.watch(read)[1]


def matched(graph: SceneGraph, other: SceneGraph) -> list[bool]:
    """For each box over the threshold, whether the other graph has one too: same frame, same label, IoU 0.5."""
    labels, counts = np.array(other.labels)[other.object_label], other.object_score >= other.object_threshold
    found = []
    for row in np.flatnonzero(graph.object_score >= graph.object_threshold):
        alike = (other.object_frame == graph.object_frame[row]) & (labels == graph.labels[graph.object_label[row]])
        overlaps = iou(other.object_box[alike & counts].astype(float), graph.object_box[row].astype(float))
        found.append(bool((overlaps >= 0.5).any()))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--released", type=Path, required=True)
    parser.add_argument("--precision", choices=["fp32", "fp16", "int8"])
    options = parser.parse_args()
    theirs, seconds = released(options.released, options.videos)
    retriever = towers("zero-shot", options.precision, None, detects=True)
    watcher = retriever.watcher(DEFAULT.model_copy(update={"words": OBJECTS}))
    watcher.detector(np.zeros((768, 768, 3), np.uint8))
    started = time.perf_counter()
    ours = [graph_alone(watcher, video) for video in options.videos]
    ours_s, frames = time.perf_counter() - started, sum(len(graph.frame_times_s) for graph in ours)

    times_s = {"0.1": seconds["all"], "0.1, its boxes alone": seconds["boxes"], retriever.precision: ours_s}
    rows = [[name, f"{1e3 * each_s / frames:.0f}", f"{each_s / ours_s:.1f}"] for name, each_s in times_s.items()]
    print(table([f"{frames} frames", "ms a frame", "times as long"], rows))
    for name, pair in {"0.1's boxes are kept": (theirs, ours), "ours are also 0.1's": (ours, theirs)}.items():
        found = [each for one in map(matched, *pair) for each in one]
        print(f"{np.mean(found):.1%} of {len(found):,} of {name}.")


if __name__ == "__main__":
    main()

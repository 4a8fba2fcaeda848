"""Draw a random sample of the detector's triplets on their frames, to be judged by eye.

python -m benchmarks.triplets VIDEOS GRAPHS --out DIR

GRAPHS is what `tbsg extract VIDEOS --graph detector` wrote. Each triplet of a video is as likely as any other, however
long it lasts, and is shown at one of its frames, with the subject in red and the object in blue. A movement also gets
the frames before and after.
"""

import argparse
import math
import random
from collections import Counter
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.scene.graph import SUFFIX, SceneGraph
from tbsg_runtime.scene.triplets import boxed_triplets

TILE, CAPTION = (320, 220), 20
COLUMNS, ROWS = 6, 5
STILL = ("beside", "on")


def tiles(video: Path, triplet: dict[str, Any], boxes: dict[str, Any], number: int) -> list[Image.Image]:
    frames, found = Frames(video), []
    for away_s in [0] if triplet["predicate"] in STILL else [-1, 0, 1]:
        tile = Image.new("RGB", (TILE[0], TILE[1] + CAPTION))
        tile.paste(frames.at(max(0, boxes["time"] + away_s)).resize(TILE))
        draw = ImageDraw.Draw(tile)
        for end, colour in [] if away_s else [("object", "deepskyblue"), ("subject", "red")]:
            draw.rectangle([x * side for x, side in zip(boxes[end], TILE * 2, strict=True)], outline=colour, width=2)
        draw.text((2, TILE[1]), f"{number} {f'{away_s:+} s' if away_s else triplet['words']}", font_size=15)
        found.append(tile)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path)
    parser.add_argument("graphs", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    videos, rng = {path.stem: path for path in options.videos.rglob("*.mp4")}, random.Random(options.seed)
    graphs = {path.stem: SceneGraph.load(path).without_features() for path in options.graphs.rglob(f"*{SUFFIX}")}
    found = [(name, each) for name in sorted(graphs) for each in boxed_triplets(graphs[name], 0, math.inf, most=None)]
    print(f"{len(found)} triplets in {len(dict(found))} of {len(graphs)} videos:", end=" ")
    print(dict(Counter(each["predicate"] for _, each in found)))

    drawn = []
    sample = sorted(rng.sample(found, min(options.count, len(found))), key=lambda each: each[1]["predicate"] in STILL)
    for number, (name, triplet) in enumerate(sample, 1):
        boxes = rng.choice(triplet["boxes"])
        print(number, name, boxes["time"], triplet["words"], sep="\t")
        drawn += tiles(videos[name], triplet, boxes, number)
    options.out.mkdir(parents=True, exist_ok=True)
    for page, first in enumerate(range(0, len(drawn), COLUMNS * ROWS), 1):
        sheet = Image.new("RGB", (COLUMNS * drawn[0].width, ROWS * drawn[0].height))
        for place, tile in enumerate(drawn[first : first + COLUMNS * ROWS]):
            sheet.paste(tile, (place % COLUMNS * tile.width, place // COLUMNS * tile.height))
        sheet.save(options.out / f"{page}.png")


if __name__ == "__main__":
    main()

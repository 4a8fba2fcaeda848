"""Measure what INT8 gains and costs in each built-in encoder.

    python benchmarks/encoders.py speed
    python benchmarks/encoders.py accuracy FOOTAGE --work DIR

FOOTAGE holds clips/ and clips.csv, with the columns video and query. A clip is the mean of three frames' rows, and
each sentence is to find its own clip. The rows are kept in DIR, so a second call goes on where the first stopped.
Run nothing else beside `speed`.
"""

import argparse
import csv
from itertools import product
from pathlib import Path

import numpy as np

from tbsg import Retriever
from tbsg_calibration import generated
from tbsg_runtime.backends.base import Precision
from tbsg_runtime.base.console import progress, table
from tbsg_runtime.bench.jobs import timed
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.encoder import BUILT_IN
from tbsg_runtime.encoders.image import BATCH
from tbsg_runtime.io.video.frames import Frames

PRECISIONS: tuple[Precision, ...] = ("fp32", "int8")
SHARES = (1 / 6, 1 / 2, 5 / 6)  # of a clip's length


def speed(backbone: str, threads: int | None) -> list[str]:
    pixels, frame_ms, query_ms = generated.pictures(BUILT_IN[backbone].side, BATCH, 0), [], []
    for precision in PRECISIONS:
        with Retriever(f"zero-shot:{backbone}", "cpu", precision, threads) as retriever:
            frame_ms.append(np.median(timed(lambda _: retriever.image_encoder(pixels), 5, warm_up=1)) / BATCH)
            query_ms.append(np.median(timed(lambda run: retriever.embed([f"a person opens door {run}"]), 20, 3)))
    return [backbone, *(f"{fp32:.1f} / {int8:.1f} = {fp32 / int8:.2f}" for fp32, int8 in (frame_ms, query_ms))]


def embedded(
    backbone: str, precision: Precision, clips: list[Path], queries: list[str], options: argparse.Namespace
) -> tuple[np.ndarray, np.ndarray]:
    """Rows [clips, frames, width], and the sentences' embeddings."""
    with Retriever(f"zero-shot:{backbone}", "cpu", precision, options.threads) as retriever:
        folder, side = options.work / f"{backbone}-{precision}-{retriever.bundle.fingerprint}", BUILT_IN[backbone].side
        folder.mkdir(parents=True, exist_ok=True)
        for clip in progress([clip for clip in clips if not (folder / f"{clip.name}.npy").exists()], folder.name):
            frames = Frames(clip)
            squares = [np.asarray(frames.at(share * frames.duration_s).resize((side, side))) for share in SHARES]
            np.save(folder / f"{clip.name}.npy", retriever.image_encoder(squares))
        return np.stack([np.load(folder / f"{clip.name}.npy") for clip in clips]), retriever.embed(queries)


def accuracy(backbone: str, options: argparse.Namespace) -> list[str]:
    with (options.footage / "clips.csv").open(encoding="utf-8") as file:
        listed = list(csv.DictReader(file))
    clips, queries = [options.footage / "clips" / each["video"] for each in listed], [each["query"] for each in listed]
    rows, text = zip(*(embedded(backbone, each, clips, queries, options) for each in PRECISIONS), strict=True)
    recalls = [
        100 * np.mean((text[of_text] @ unit_rows(rows[of_rows].mean(1)).T).argmax(1) == np.arange(len(clips)))
        for of_rows, of_text in product(range(2), repeat=2)
        if of_rows >= of_text
    ]
    cosines = [np.sum(fp32 * int8, axis=-1) for fp32, int8 in (rows, text)]
    return [backbone, *(f"{each:.1f}" for each in recalls), *(f"{x.mean():.4f} ({x.min():.3f})" for x in cosines)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("footage", type=Path, nargs="?")
    parser.add_argument("--work", type=Path, default=Path("encoder-rows"))
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if options.what == "speed":
        header = ["encoder", "ms a frame, FP32 / INT8", "ms a sentence, FP32 / INT8"]
        print(table(header, [speed(backbone, options.threads) for backbone in BUILT_IN]))
    elif options.footage:
        header = ["encoder", "R@1, FP32", "INT8 rows", "and INT8 text", "rows' cosine (lowest)", "text's"]
        print(table(header, [accuracy(backbone, options) for backbone in BUILT_IN]))
    else:
        parser.error("accuracy needs FOOTAGE")


if __name__ == "__main__":
    main()

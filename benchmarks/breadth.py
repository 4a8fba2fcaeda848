"""Time every command, public call and route, on a small input and on one ten times its size.

    python -m benchmarks.breadth --work DIR [--only commands|calls|routes]

The inputs are synthetic, and no design was chosen on them. It needs SigLIP 2's weights. Run nothing else meanwhile.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from fractions import Fraction
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import numpy as np

from benchmarks.video import looped
from tbsg import Library, Retriever, SceneGraph
from tbsg_runtime.base.console import table
from tbsg_runtime.bench import workload
from tbsg_runtime.bench.http import Client
from tbsg_runtime.bench.jobs import timed

VIDEOS, SECONDS, SENTENCES = 30, 6, 10  # in the small input
SIZES = {"360p": (640, 360), "1080p": (1920, 1080), "4K": (3840, 2160)}
CLIP_S, WIDTH = 2, 768
DATA = "--annotations moments.csv --features features"
COMMANDS = {
    f"`check`, {VIDEOS} videos": f"check {DATA} --backbone siglip2 --step 1",
    "`train` on them": f"train {DATA} --backbone siglip2 --step 1 --out run --overwrite",
    "`export --int8`": "export run --int8 --no-tensorrt --out bundle --overwrite",
    "`eval` of the run": f"eval run {DATA}",
    "`eval` of the bundle": f"eval bundle {DATA} --predictions found.jsonl",
    "`score`": "score found.jsonl --annotations moments.csv",
    "`ablate XIV`": f"ablate XIV {DATA} --test moments.csv --backbone siglip2 --step 1",
    "`index` of their features": "index zero-shot features --library library",
    "`index`, nothing changed": "index zero-shot features --library library",
    "`search`": "search library door",
    f"`find`, features of {10 * SECONDS} s": "find zero-shot one.npy door",
    f"`find`, 360p video of {SECONDS} s": "find zero-shot 360p/one.mp4 door",
    "The same with `--report`": "find zero-shot 360p/one.mp4 door --report why.html --min-score 0",
    "The same with `--clips`": "find zero-shot 360p/one.mp4 door --clips clips --min-score 0",
    "`extract` of that video": "extract 360p --out extracted",
    "`index` of that video": "index zero-shot 360p --library library",
    **{f"`index`, {x} video of {CLIP_S} s": f"index zero-shot {x} --library library" for x in ("1080p", "4K")},
    "`search --image`": "search library --image picture.jpg --min-score 0",
    "`extract --graph detector`, 360p": "extract 360p --out detected --graph detector",
    "`switch` to the trained bundle": "switch library bundle",
    "`switch` back": "switch library zero-shot",
    f"`import sttran`, {10 * SECONDS} s": "import sttran sttran --fps 3 --out imported",
    "`serve-bench`, that long": "serve-bench bundle --runs 20 --duration {seconds}",
}
Figures = dict[str, str]


def write_clip(path: Path, width: int, height: int) -> None:
    """Coloured squares that slide past, at 30 frames a second."""
    squares = np.random.default_rng(0).integers(256, size=(18, 64, 3), dtype=np.uint8)
    picture = squares.repeat(10, 0).repeat(10, 1)
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", rate=Fraction(30), options={"preset": "superfast"})
        stream.codec_context.width, stream.codec_context.height = width, height
        for frame in range(30 * CLIP_S):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture[:, frame:][:, :320]))))
        output.mux(stream.encode())


def write_inputs(scale: int) -> None:
    rng, sentences, lines = np.random.default_rng(scale), workload.sentences(7), ["video;start;end;query"]
    for folder in ("features", "sttran"):
        Path(folder).mkdir()

    def rows(count: int) -> np.ndarray:
        return (rng.standard_normal(WIDTH) * 4 + rng.standard_normal((count, WIDTH)).cumsum(axis=0)).astype(np.float16)

    for index in range(VIDEOS * scale):
        np.save(f"features/{index:05}.npy", rows(length := int(rng.integers(25, 75))))
        lines += [f"{index:05};{start};{start + 9};{next(sentences)}" for start in rng.integers(length - 9, size=3)]
    np.save("one.npy", rows(10 * SECONDS * scale))
    for name, size in SIZES.items():
        if not (clip := Path(f"../{name}.mp4")).is_file():
            write_clip(clip, *size)
        looped(clip, Path(name, "one.mp4"), scale * (SECONDS // CLIP_S if name == "360p" else 1))
    with av.open("360p/one.mp4") as container:
        next(container.decode(video=0)).to_image().save("picture.jpg")
    boxes = np.arange(4 * 3 * 10 * SECONDS * scale)  # a person and three things in each frame
    pairs = np.stack([boxes // 4 * 4, boxes], axis=1)[boxes % 4 > 0]
    kinds = {"attention_distribution": 3, "spatial_distribution": 6, "contacting_distribution": 17, "union_feat": 1024}
    others: dict[str, Any] = {name: rng.random((len(pairs), width), np.float32) for name, width in kinds.items()}
    np.savez(
        "sttran/one.npz",
        boxes=np.column_stack([boxes // 4, np.tile([10, 10, 90, 90], (len(boxes), 1))]).astype(np.float32),
        pred_labels=np.where(boxes % 4, rng.integers(2, 37, len(boxes)), 1),
        pred_scores=rng.uniform(0.7, 1, len(boxes)),
        features=rng.random((len(boxes), 2048), np.float32),
        pair_idx=pairs,
        frame_size=(480, 270),
        **others,
    )
    Path("moments.csv").write_text("\n".join(lines), encoding="utf-8")


def commands(scale: int) -> Figures:
    for folder in ("library", "clips", "extracted", "detected", "imported", "ablations"):
        shutil.rmtree(folder, ignore_errors=True)
    figures = {}
    for name, command in COMMANDS.items():
        arguments, started = command.format(seconds=10 * SECONDS * scale).split(), time.perf_counter()
        with Path("log.txt").open("w") as log:
            process = subprocess.Popen([sys.executable, "-m", "tbsg", *arguments], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"tbsg {command}: {Path('log.txt').read_text()}")
        took_s, cpu_s = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
        figures[name] = f"{took_s:.1f} s ({cpu_s:.1f} of CPU), {usage.ru_maxrss / 1e6:.2f} GB"
        print(name, figures[name], file=sys.stderr)
    return figures


def medians(jobs: dict[str, Callable[[], object]]) -> Figures:
    return {name: f"{np.median(timed(lambda _, job=job: job(), 7, warm_up=1)):.1f} ms" for name, job in jobs.items()}  # type: ignore[misc]


def calls(scale: int) -> Figures:
    sentences, rows = workload.sentences(8), np.load("one.npy")
    with Library("library") as library:
        retriever, many = library.retriever, list(islice(sentences, SENTENCES * scale))
        video, usual, graph = retriever.encode(rows), retriever.encode(rows[: 10 * SECONDS]), "imported/one.safetensors"
        return medians(
            {
                '`Retriever("zero-shot")`': lambda: Retriever("zero-shot").close(),
                f"`encode`, {10 * SECONDS} s": lambda: retriever.encode(rows),
                "`find` in it": lambda: retriever.find(video, next(sentences)),
                f"`embed`, {SENTENCES} sentences": lambda: retriever.embed(many),
                "`find_many` of them": lambda: retriever.find_many(usual, many),
                "`SceneGraph.load`, the imported one": lambda: SceneGraph.load(graph),
                "`SceneGraph.save`": partial(SceneGraph.load(graph).save, "copy.safetensors"),
                f"`Library.search`, {VIDEOS} videos": lambda: library.search(next(sentences)),
                "`Library.search`, top 10 and 100": lambda: library.search(next(sentences), 10 * scale),
                "`Library.search`, a picture": partial(library.search, image="picture.jpg"),
                "`Library.encoded`, the video": partial(library.encoded, Path("360p/one.mp4").resolve()),
            }
        )


@contextmanager
def serving(target: str) -> Iterator[Client]:
    command = [sys.executable, "-m", "tbsg", "serve", target, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            yield Client(server.stdout.readline().strip())
        finally:
            server.terminate()


def routes(_: int) -> Figures:
    sentences, features, started = workload.sentences(9), Path("one.npy").read_bytes(), time.perf_counter()
    with serving("library") as client:
        times_s = cycle(np.random.default_rng(0).permutation(np.arange(1, 2, 1 / 30)))  # Repeats would be cached.

        def get(path: str, **fields: object) -> Callable[[], object]:
            return lambda: client.json("GET", path, {"query": next(sentences), **fields})

        def thumbnail(size: str) -> Callable[[], object]:
            return lambda: client.request("GET", f"{videos[size]}/thumbnail?at={next(times_s)}")

        def upload() -> None:
            job = client.json("POST", "/videos", {"file": (f"{time.time_ns()}.npy", features)})
            while (state := client.json("GET", f"/jobs/{job['job']}")["state"]) != "done":
                assert state != "failed"
                time.sleep(0.01)

        get("/search")()
        figures = {"`serve`, to its first answer": f"{time.perf_counter() - started:.1f} s"}
        listed = client.json("GET", "/videos", {"limit": 1000})
        videos = {Path(each["video"]).parent.name: f"/videos/{each['id']}" for each in listed}
        video = videos["360p"]
        figures |= medians(
            {
                "`/search`": get("/search"),
                "`/videos`": get("/videos"),
                "`/videos/{id}/find`": get(f"{video}/find"),
                "`/videos/{id}/timeline`": get(f"{video}/timeline"),
                "`/videos/{id}/triplets`": get(f"{video}/triplets", start=0, end=2),
                **{f"`/videos/{{id}}/thumbnail`, {size}": thumbnail(size) for size in SIZES},
                "`POST /videos`, features, until done": upload,
            }
        )
    with serving("bundle") as client:
        fields = {"features": ("one.npy", features), "query": "a person opens the door"}
        raw = {"video": ("one.mp4", Path("360p/one.mp4").read_bytes()), "query": fields["query"]}
        posts = {"`POST /find` on a bundle": fields, "The same with the 360p video": raw}
        return figures | medians({name: partial(client.json, "POST", "/find", x) for name, x in posts.items()})


def main() -> None:
    parts = {each.__name__: each for each in (commands, calls, routes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", choices=list(parts), action="append", help="The others use what `commands` made.")
    options = parser.parse_args()
    for name in options.only or parts:
        found = []
        for scale in (1, 10):
            (folder := options.work / str(scale)).mkdir(parents=True, exist_ok=True)
            with chdir(folder):
                if not Path("moments.csv").is_file():
                    write_inputs(scale)
                found.append(parts[name](scale))
        rows = [[key, *(each[key] for each in found)] for key in found[0]]
        print(table([name.capitalize(), "Small", "Ten times"], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

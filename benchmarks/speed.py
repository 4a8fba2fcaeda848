"""`serve-bench` for both presets, the constructor and a training step. `python -m benchmarks` has the rest.

    python benchmarks/speed.py [--work DIR] [--runs N] [--plot FILE] [--only cpu|gpu] [--no-compile]

It exports both presets with random weights into DIR (about 2 GB, reused by later calls), and downloads nothing.
The inputs are synthetic, at the sizes that the paper reports. Run nothing else meanwhile.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch

from tbsg.config import PRESETS
from tbsg.data.annotations import Query
from tbsg.data.dataset import Dataset, Video
from tbsg.training.batches import Batches
from tbsg.training.run import INITIAL_WEIGHTS, load_model
from tbsg.training.start import create_run
from tbsg.training.trainer import Trainer
from tbsg_export.assemble import REPORT, export
from tbsg_export.baseline import rivals
from tbsg_export.source import Source
from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.backends.selection import BackendName
from tbsg_runtime.base.console import table
from tbsg_runtime.bench import render, workload
from tbsg_runtime.bench.jobs import ROTATION, timed
from tbsg_runtime.bench.measure import Options, measure
from tbsg_runtime.bundles.bundle import MANIFEST, Bundle
from tbsg_runtime.bundles.retriever import TimingRetriever
from tbsg_runtime.core.encoder import CLIP
from tbsg_runtime.scene.constructor import construct

CPU_THREADS = 2
HEADER = ("p50", "at most", "measured", "")
Result = dict[str, Any]


def row(figure: str, limit: float, unit: str, measured: float, detail: str = "") -> list[str]:
    return [figure, f"{limit:g}{unit}", f"{measured:.3g}{unit}{detail}", "met" if measured <= limit else "MISSED"]


def ratio(figure: str, limit: float, ours: float, theirs: float, unit: str = "ms") -> list[str]:
    return row(figure, limit, "", ours / theirs, f" ({ours:.1f} / {theirs:.1f} {unit})")


def serve_bench(bundle: Path, backend: BackendName, runs: int, compiled: bool = False) -> Result:
    with TimingRetriever(bundle, backend, threads=CPU_THREADS) as retriever:
        others = {name: make for name, make in rivals(retriever).items() if compiled or name == "baseline"}
        result = measure(retriever, Options(runs=runs, threads=CPU_THREADS), others)
    print(render.text(result), end="\n\n")
    return result


@torch.inference_mode()
def encode_text_ms(runs: int) -> float:
    """open_clip on one sentence, already tokenised."""
    model, tokens = (
        open_clip.create_model(CLIP.name.partition("/")[0]).eval(),
        open_clip.tokenize(list(islice(workload.sentences(2), runs))),
    )
    return float(np.median(timed(lambda run: model.encode_text(tokens[run % runs][None]), runs, warm_up=3)))


def constructor_ms(bundle: Path, duration_s: float, runs: int) -> float:
    spec = Bundle(bundle).manifest.spec
    assert spec.graph
    rules = spec.graph
    spec = spec.model_copy(update={"graph": rules.model_copy(update={"features": {}})})  # It reads no feature.
    videos: list[Any] = [workload.video(spec, duration_s, seed) for seed in range(ROTATION)]
    centres_s = spec.rows.time.centres_s(len(videos[0].rows))
    return float(np.median(timed(lambda run: construct(videos[run % ROTATION].graph, centres_s, rules), runs)))


def training_step_ms(bundle: Path, device_name: str, steps: int) -> float:
    """The paper preset on four videos with three queries each, as `tbsg train` runs it, batching included."""
    device = torch.device(device_name)
    spec, sentences = Bundle(bundle).manifest.spec, workload.sentences(0)
    videos: dict[str, Any] = {str(seed): workload.video(spec, workload.PAPER_DURATION_S, seed) for seed in range(8)}
    queries = [Query(0, name, next(sentences), ((at, at + 8.0),), None, "") for name in videos for at in (0, 9, 20)]
    sizes = {name: Video(len(video.rows), workload.PAPER_DURATION_S, 0) for name, video in videos.items()}
    data = Dataset(queries, sizes, spec.rows, lambda n: videos[n].rows, lambda n: videos[n].graph, workload.LABELS)
    config = PRESETS["paper"].with_settings(["text.encoder=random", "train.validation=0"])
    with tempfile.TemporaryDirectory() as folder:
        run = create_run(Path(folder) / "run", config, data, None)
        trainer = Trainer(load_model(config, run.record.spec, run.folder / INITIAL_WEIGHTS), 1000, device)
        batches = Batches(run, data).stream(range(steps + 2), device)

        def step(_: int) -> float:
            trainer.train_on(next(batches))
            return float(trainer.epoch_loss)  # waits for the device

        return float(np.median(timed(step, steps, warm_up=2)))


def cpu_rows(results: dict[str, Result], bundles: dict[str, Path], runs: int) -> Iterator[list[str]]:
    baseline_ms, text_ms = results["paper"]["baseline"]["p50_ms"], encode_text_ms(runs)
    for preset, limit in (("paper", 0.15), ("fast", 0.1)):
        result, bundle = results[preset], Bundle(bundles[preset])
        yield ratio(f"CPU `total` over paper's `baseline`, {preset}", limit, result["total"]["p50_ms"], baseline_ms)
        yield ratio(f"CPU `query` over open_clip's `encode_text`, {preset}", 0.2, result["query"]["p50_ms"], text_ms)
        yield row(f"CPU cold start, {preset}", 2, " s", result["cold_start_s"])
        int8, fp32 = (
            json.loads(bundle.file(REPORT).read_bytes())["precisions"][precision]["bytes"] / 1e6
            for precision in ("int8", "fp32")
        )
        yield ratio(f"INT8 bytes over FP32, {preset}", 0.5, int8, fp32, "MB")
    usual_ms, long_ms = (constructor_ms(bundles["paper"], duration_s, runs) for duration_s in (30, 300))
    yield row("Constructor alone", 1, " ms", usual_ms)
    yield ratio("Constructor, growth for 10 times the video", 10, long_ms, usual_ms)
    command = [str(Path(sys.executable).with_name("tbsg")), "--help"]
    help_ms = np.median(timed(lambda _: subprocess.run(command, check=True, capture_output=True), 9, warm_up=1))
    yield row("`tbsg --help`", 0.3, " s", float(help_ms) / 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("bundles/speed"))
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--only", choices=["cpu", "gpu"])
    parser.add_argument("--no-compile", action="store_true", help="Skip torch.compile on a GPU, which takes minutes.")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tbsg").setLevel(logging.INFO)
    torch.set_num_threads(CPU_THREADS)

    bundles = {preset: options.work / preset for preset in PRESETS}
    for preset, folder in bundles.items():
        if not (folder / MANIFEST).is_file():
            export(Source.untrained(PRESETS[preset]), folder, ["fp16", "int8"], tensorrt=False)
    on_gpu, on_cpu = dict[str, Result](), dict[str, Result]()
    if options.only != "cpu" and CudaDevice.present():
        on_gpu = {key: serve_bench(path, "cuda", options.runs, not options.no_compile) for key, path in bundles.items()}
    if options.only != "gpu":
        on_cpu = {preset: serve_bench(folder, "cpu", options.runs) for preset, folder in bundles.items()}
        print(table(HEADER, list(cpu_rows(on_cpu, bundles, options.runs))))
        print(f"\nA training step on this CPU: {training_step_ms(bundles['paper'], 'cpu', 3):.0f} ms.")
    if options.plot:
        render.picture([*on_cpu.values(), *on_gpu.values()], options.plot)


if __name__ == "__main__":
    main()

"""The paper's job, beside the released commit in the same run. Without a GPU, the H100's rows are unmeasured.

    python -m benchmarks.host [--work DIR] [--released SOURCE] [--runs N]

Each source tree exports both presets with random weights into DIR (about 4 GB, reused by later calls), and nothing is
downloaded. The inputs are synthetic, at the sizes that the paper reports. Run nothing else meanwhile.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.kernels import kernels
from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.base.console import table

RELEASED = "2c6cae5"
ROOT = Path(__file__).resolve().parent.parent
PRESETS = ("paper", "fast")
IDLE_RUNS = 500


@dataclass(frozen=True)
class Tree:
    """One version of the source, with its own bundles and cache."""

    source: Path
    package: str  # its runtime's
    work: Path

    def python(self, *arguments: object) -> str:
        folders = [self.source, *(self.source / name for name in ("runtime", "export", "calibration"))]
        path = os.pathsep.join(map(str, folders if self.source == ROOT else folders[:1]))
        environment = os.environ | {"PYTHONPATH": path, "TBSG_CACHE": str(self.work / "cache")}
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    def bundle(self, preset: str) -> Path:
        if not (self.work / preset).is_dir():
            forms = "--fp16", "--int8", "--no-tensorrt"
            self.python("-m", "cli", "export", "--untrained", preset, *forms, "--out", self.work / preset)
        return self.work / preset

    def serve_bench(self, preset: str, backend: str, runs: int, *options: str) -> dict[str, Any]:
        options = (f"--backend={backend}", f"--runs={runs}", "--threads=2", "--json", *options)
        return json.loads(self.python("-m", "cli", "serve-bench", self.bundle(preset), *options))

    def figures(self, runs: int) -> dict[str, float]:
        script = ROOT / "benchmarks/idle_device.py"
        idle = json.loads(self.python(script, self.package, self.bundle("fast"), IDLE_RUNS))
        found = {f"{job} {key}": value for job, each in idle.items() for key, value in each.items()}
        counts = {"video": kernels(self.bundle("paper"), "video"), "text": kernels(self.bundle("fast"), "text")}
        found |= {f"{graph} kernels": each.total() for graph, each in counts.items()} | {
            "Conv": counts["video"]["Conv"]
        }
        on_cpu = self.serve_bench("paper", "cpu", runs, "--baseline")
        total_ms, baseline_ms = (on_cpu[job]["p50_ms"] for job in ("total", "baseline"))
        found |= {"cpu total": total_ms, "cpu ratio": total_ms / baseline_ms, "cold paper": on_cpu["cold_start_s"]}
        found["cold fast"] = self.serve_bench("fast", "cpu", 1)["cold_start_s"]
        for preset in PRESETS if CudaDevice.present() else ():
            on_gpu = self.serve_bench(preset, "cuda", 300)
            print(f"The H100's rows for {preset} are from {on_gpu['device']}.")
            found |= {f"gpu {job} {preset}": on_gpu[job]["p50_ms"] for job in ("total", "query")}
            found[f"spread {preset}"] = max(on_gpu[job]["p99_ms"] / on_gpu[job]["p50_ms"] for job in ("total", "query"))
            found[f"memory {preset}"] = on_gpu["device_bytes"] / 1e9
            found[f"warming {preset}"] = self.warming_s(preset)
        return found

    def warming_s(self, preset: str) -> float:
        opened = "type('Untrained', (R,), {'_accepts_untrained': True})(sys.argv[1], 'cuda')"
        started = time.perf_counter()
        self.python("-c", f"import sys; from tbsg import Retriever as R; {opened}.warm()", self.bundle(preset))
        return time.perf_counter() - started


def rows(released: dict[str, float], now: dict[str, float]) -> Iterator[list[str]]:
    limits: dict[str, tuple[str, float | None]] = {
        "gpu total paper": ("H100, FP16 `total`, paper, ms", 3.0),
        "gpu total fast": ("H100, FP16 `total`, fast, ms", 1.5),
        **{f"gpu query {preset}": (f"H100, `query`, {preset}, ms", 0.6) for preset in PRESETS},
        "warming paper": ("H100, opening and warming paper, s", 5),
        **{f"spread {preset}": (f"H100, p99 over p50, {preset}", 1.5) for preset in PRESETS},
        **{f"memory {preset}": (f"H100, device memory, {preset}, GB", 1) for preset in PRESETS},
        "total p50_ms": ("Host time of fast's `total`, ms", released["total p50_ms"] / 4),
        "query p50_ms": ("Host time of fast's `query`, ms", released["query p50_ms"] / 3),
        "total calls": ("Driver calls in that `total`", 12),
        "query calls": ("Driver calls in that `query`", 5),
        "video kernels": ("Kernels in paper's video graph", 400),
        "Conv": ("Of those, convolutions that cuDNN plans for each bucket", 0),
        "text kernels": ("Kernels in CLIP's text graph", 120),
        "cpu total": ("2 cores, paper's `total`, ms", None),
        "cpu ratio": ("2 cores, that over `baseline`", 0.15),
        **{f"cold {preset}": (f"2 cores, cold start, {preset}, s", 2) for preset in PRESETS},
    }
    for key, (figure, limit) in limits.items():
        bound = "" if limit is None else f"{limit:.3g}"
        if key in now:
            verdict = "" if limit is None else "MISSED" if now[key] > limit else "met"
            yield [figure, f"{released[key]:.3g}", f"{now[key]:.3g}", bound, verdict]
        else:
            yield [figure, "", "", bound, "unmeasured"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("bundles/host"))
    parser.add_argument("--released", type=Path, help=f"The source of commit {RELEASED}. By default git gives it.")
    parser.add_argument("--runs", type=int, default=32, help="of each job on the CPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.released:
            archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
        released = Tree((options.released or Path(folder)).resolve(), "runtime", options.work.resolve() / "released")
        now = Tree(ROOT, "tbsg_runtime", options.work.resolve() / "now")
        found = list(rows(released.figures(options.runs), now.figures(options.runs)))
    print(table(("p50", "released", "now", "at most", ""), found))


if __name__ == "__main__":
    main()

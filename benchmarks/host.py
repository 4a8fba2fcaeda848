"""The paper's job under one source tree: on a device that does nothing, on the CPU, and on a GPU if there is one.

Each tree exports both presets with random weights. The inputs are synthetic, at the sizes that the paper reports.
"""

import json
import time
from pathlib import Path
from typing import Any

from benchmarks.kernels import kernels
from benchmarks.trees import ROOT, Figures, Tree
from tbsg_runtime.backends.cuda_device import CudaDevice

PRESETS = ("paper", "fast")
CPU_RUNS, GPU_RUNS, IDLE_RUNS = 32, 300, 500


def bundle(tree: Tree, preset: str) -> Path:
    if not (folder := tree.work / preset).is_dir():
        tree.python("-m", "cli", "export", "--untrained", preset, "--fp16", "--int8", "--no-tensorrt", "--out", folder)
    return folder


def serve_bench(tree: Tree, preset: str, backend: str, runs: int, *options: str) -> dict[str, Any]:
    options = (f"--backend={backend}", f"--runs={runs}", "--threads=2", "--json", *options)
    return json.loads(tree.python("-m", "cli", "serve-bench", bundle(tree, preset), *options))


def figures(tree: Tree) -> Figures:
    idle = json.loads(tree.python(ROOT / "benchmarks/idle_device.py", tree.package, bundle(tree, "fast"), IDLE_RUNS))
    found = {f"{job} {key}": value for job, each in idle.items() for key, value in each.items()}
    video, text = kernels(bundle(tree, "paper"), "video"), kernels(bundle(tree, "fast"), "text")
    found |= {"video kernels": video.total(), "convolutions": video["Conv"], "text kernels": text.total()}
    on_cpu = serve_bench(tree, "paper", "cpu", CPU_RUNS, "--baseline")
    total_ms, baseline_ms = (on_cpu[job]["p50_ms"] for job in ("total", "baseline"))
    found |= {"cpu total": total_ms, "cpu ratio": total_ms / baseline_ms, "cold paper": on_cpu["cold_start_s"]}
    found["cold fast"] = serve_bench(tree, "fast", "cpu", 1)["cold_start_s"]
    for preset in PRESETS if CudaDevice.present() else ():
        on_gpu = serve_bench(tree, preset, "cuda", GPU_RUNS)
        print(f"The H100's rows for {preset} are from {on_gpu['device']}.")
        found |= {f"gpu {job} {preset}": on_gpu[job]["p50_ms"] for job in ("total", "query")}
        found[f"spread {preset}"] = max(on_gpu[job]["p99_ms"] / on_gpu[job]["p50_ms"] for job in ("total", "query"))
        found[f"memory {preset}"] = on_gpu["device_bytes"] / 1e9
        found[f"warming {preset}"] = _warming_s(tree, preset)
    if CudaDevice.present() and tree.is_current:
        from benchmarks.speed import training_step_ms  # It loads torch.

        found["training step"] = training_step_ms(bundle(tree, "paper"), "cuda:0", 30)
    return found


def _warming_s(tree: Tree, preset: str) -> float:
    opened = "type('Untrained', (R,), {'_accepts_untrained': True})(sys.argv[1], 'cuda')"
    started = time.perf_counter()
    tree.python("-c", f"import sys; from tbsg import Retriever as R; {opened}.warm()", bundle(tree, preset))
    return time.perf_counter() - started

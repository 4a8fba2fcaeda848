"""The paper's job under one source tree: on a device that does nothing, and on the CPU.

Each tree exports both presets with random weights. The inputs are synthetic, at the sizes that the paper reports.
"""

import json
from pathlib import Path
from typing import Any

from benchmarks.kernels import kernels
from benchmarks.trees import ROOT, Figures, Tree

PRESETS = ("paper", "fast")
CPU_RUNS, IDLE_RUNS = 32, 500


def bundle(tree: Tree, preset: str) -> Path:
    if not (folder := tree.work / preset).is_dir():
        tree.python("-m", "cli", "export", "--untrained", preset, "--fp16", "--int8", "--no-tensorrt", "--out", folder)
    return folder


def serve_bench(tree: Tree, preset: str, runs: int, *options: str) -> dict[str, Any]:
    options = ("--backend=cpu", f"--runs={runs}", "--threads=2", "--json", *options)
    return json.loads(tree.python("-m", "cli", "serve-bench", bundle(tree, preset), *options))


def device_jobs(tree: Tree, kind: str, preset: str, runs: int) -> dict[str, Any]:
    return json.loads(tree.python(ROOT / "benchmarks/device_jobs.py", kind, tree.package, bundle(tree, preset), runs))


def figures(tree: Tree) -> Figures:
    idle = device_jobs(tree, "idle", "fast", IDLE_RUNS)
    found = {f"{job} {key}": value for job, each in idle.items() for key, value in each.items()}
    video, text = kernels(bundle(tree, "paper"), "video"), kernels(bundle(tree, "fast"), "text")
    found |= {"video kernels": video.total(), "convolutions": video["Conv"], "text kernels": text.total()}
    on_cpu = serve_bench(tree, "paper", CPU_RUNS, "--baseline")
    total_ms, baseline_ms = (on_cpu[job]["p50_ms"] for job in ("total", "baseline"))
    found |= {"cpu total": total_ms, "cpu ratio": total_ms / baseline_ms, "cold paper": on_cpu["cold_start_s"]}
    found["cold fast"] = serve_bench(tree, "fast", 1)["cold_start_s"]
    return found

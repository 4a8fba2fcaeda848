"""A serve-bench result as text and as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tbsg_runtime.base.console import table
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bench.jobs import STAGES
from tbsg_runtime.io.storage import atomic_file, check_replaceable

PERCENTILES = ("p50_ms", "p95_ms", "p99_ms")
HEADINGS = ["p50 ms", "p95 ms", "p99 ms"]
MARK = "tbsg serve-bench"
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
TOTALS = {
    "total": "total",
    "total_pageable": "total, from ordinary arrays",
    "baseline": "baseline: eager PyTorch FP32",
    "compiled_baseline": "torch.compile FP16",
    "load": "total, under load",
}


def _cells(entry: dict[str, float]) -> list[str]:
    return [f"{entry[key]:.2f}" for key in PERCENTILES]


def text(result: dict[str, Any]) -> str:
    paper, work = result["paper"], result["workload"]
    beside = {
        "graph_encoder": f"{paper['graph_ms']} with construction",
        "localiser": paper["localiser_ms"],
        "total": paper["total_ms"],
    }
    entries = {stage: (stage.replace("_", " "), result["stages"][stage]) for stage in STAGES[:-1]}
    entries |= {key: (title, result[key]) for key, title in TOTALS.items() if key in result}
    entries |= {
        "query": ("query: one new sentence", result["query"]),
        "text": ("of which text", result["stages"]["text"]),
    }
    rows = [[title, *_cells(entry), str(beside.get(key, ""))] for key, (title, entry) in entries.items()]
    lines = [
        f"{result['preset']} preset, {result['parameters']:,} parameters, {result['backend']} {result['precision']} "
        f"on {result['device']}",
        f"{work['videos']} {'synthetic' if work['synthetic'] else 'given'} videos of {work['rows']} rows and "
        f"{result['input_bytes'] / 1e6:.2f} MB, {work['queries']} queries each, {work['runs']} runs",
        "",
        table(["stage", *HEADINGS, "the paper, ms"], rows),
        "",
        f"Throughput: {result['videos_per_s']:.1f} videos/s. Cold start: {result['cold_start_s']:.2f} s. "
        f"Memory: {result['host_bytes'] / 1e6:.0f} MB"
        + (f", and {result['device_bytes'] / 1e6:.0f} MB on the GPU." if result["device_bytes"] is not None else "."),
        f"Checked against the bundle's reference outputs: off by {result['reference_deviation']:.1e}.",
    ]
    if load := result.get("load"):
        arrivals = f", arriving at {load['rate_per_s']:g}/s" if load["rate_per_s"] else ""
        lines.append(f"Under load ({load['callers']} callers{arrivals}): {load['videos_per_s']:.1f} videos/s.")
    if "baseline" in result:
        lines.append(f"total is {result['total']['p50_ms'] / result['baseline']['p50_ms']:.2f} of the baseline.")
    reported = (
        f"the paper's {paper['graph_ms']} + {paper['localiser_ms']} = {paper['total_ms']} ms on an {paper['device']}"
    )
    if "speed_up" in result:
        lines.append(f"total on {result['device']} is {result['speed_up']} times as fast as {reported}.")
    else:
        lines.append(f"This is not the paper's workload, so no speed-up is claimed over {reported}.")
    for axis, entries_of_axis in result.get("sweep", {}).items():
        rate = ["videos/s"] * (axis == "callers")
        rows = [[str(e[axis]), *_cells(e), *(f"{e['videos_per_s']:.1f}" for _ in rate)] for e in entries_of_axis]
        lines += ["", table([axis.replace("duration_s", "video seconds"), *HEADINGS, *rate], rows)]
    return "\n".join(lines)


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise TbsgError(f"--plot takes a file ending in {', '.join(PICTURE_SUFFIXES)}, not {path}.")
    check_replaceable(path, MARK, "a plot")


def picture(results: Sequence[dict[str, Any]], path: Path) -> None:
    """One stacked bar for each result, below the paper's own figure and the baselines."""
    from matplotlib.figure import Figure

    paper = results[0]["paper"]
    bars: list[tuple[str, dict[str, float], float]] = []
    parts = {"construction and graph encoder": paper["graph_ms"], "localiser": paper["localiser_ms"]}
    bars.append((f"as reported in the paper\n{paper['device']}", parts, paper["total_ms"]))
    for result in results:
        small = "" if result["workload"]["paper_sized"] else ", not the paper's workload"
        if "baseline" in result:
            took = result["baseline"]["p50_ms"]
            bars.append((f"{result['preset']}, eager PyTorch FP32\n{result['device']}", {"all stages": took}, took))
        parts = {stage.replace("_", " "): result["stages"][stage]["p50_ms"] for stage in STAGES[:-1]}
        title = f"{result['preset']}, tbsg {result['backend']} {result['precision']}{small}\n{result['device']}"
        bars.append((title, parts, result["total"]["p50_ms"]))

    figure = Figure(figsize=(9, 1.4 + 0.6 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = {"all stages": "0.75"}
    shown: dict[str, Any] = {}
    for row, (_, parts, total_ms) in enumerate(bars):
        left = 0.0
        for name, width in parts.items():
            shown[name] = axes.barh(row, width, left=left, color=colours.setdefault(name, f"C{len(colours) - 1}"))
            left += width
        axes.annotate(f"{total_ms:.1f} ms", (left, row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(bars)), [title for title, _, _ in bars])
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("milliseconds per video, p50")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=shown.values(), labels=shown, loc="outside lower center", ncols=4, frameon=False)
    with atomic_file(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=130, metadata={"Title": MARK})

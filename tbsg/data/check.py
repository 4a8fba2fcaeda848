"""What `tbsg check` reports: a data set's counts, and every fault that would stop training. It loads no torch."""

import re
import statistics
from collections.abc import Sequence
from typing import Any

from tbsg.data.findings import Findings
from tbsg.data.graphs import check_graphs, spec_like
from tbsg.data.query import Query
from tbsg.data.survey import DataFiles, Survey, survey
from tbsg_runtime.base.console import table
from tbsg_runtime.base.limits import MAX_QUERY_CHARACTERS
from tbsg_runtime.core.encoder import CLIP, Encoder
from tbsg_runtime.core.spec import GraphRules

PIECE = re.compile(r"'(?:s|t|re|ve|m|ll|d)|[^\W\d_]+|\d|[^\w\s]+")  # CLIP gives each of these at least one token
WORD = re.compile(r"[^\W_]\S*")  # and any encoder each of these


def check(files: DataFiles) -> dict[str, Any]:
    """The report, as `--json` prints it. `ok` is false if training would refuse the data."""
    findings = Findings(keep_going=True)
    found = survey(files, None, True, findings)
    videos = list(dict.fromkeys(query.video for query in found.annotated))
    long_sentences = _long_sentences(
        found.fitted.queries, (found.scan.spec and found.scan.spec.encoder) or CLIP, findings
    )
    _check_graphs(found, findings)
    _note_gaps(files, found, videos, findings)
    seconds = [found.durations_s[video] for video in videos if video in found.durations_s]
    lacking = [video for video in videos if not all(video in stream for stream in found.streams)]
    return {
        "ok": not findings.faults,
        "queries": len(found.annotated),
        "videos": len(videos),
        "clipped": len(found.fitted.clipped),
        "dropped": len(found.fitted.inverted) + len(found.fitted.outside),
        "long_sentences": long_sentences,
        "missing_features": lacking if files.features else None,
        "missing_graphs": [video for video in videos if video not in found.graphs] if files.graphs else None,
        "backbone": found.scan.spec.backbone if found.scan.spec else None,
        "widths": list(found.scan.spec.widths) if found.scan.spec else None,
        "step_s": found.spec.time.step_s if found.spec else None,
        "offset_s": found.spec.time.offset_s if found.spec else None,
        "stated_durations": len(found.stated_s),
        "duration_s": _spread(seconds) if seconds else None,
        "notes": findings.notes,
        "fault_counts": dict(findings.counts),
        "faults": [{"topic": topic, "message": message} for topic, message in findings.faults],
    }


def _spread(seconds: Sequence[float]) -> dict[str, float]:
    spread = {"min": min(seconds), "median": statistics.median(seconds), "max": max(seconds), "total": sum(seconds)}
    return {name: round(value, 2) for name, value in spread.items()}


def _long_sentences(queries: Sequence[Query], encoder: Encoder, findings: Findings) -> int:
    """The real tokeniser comes with torch, so this counts only the sentences that are sure to be cut."""
    pieces, long = PIECE if encoder.causal else WORD, []
    for query in queries:
        if len(query.text) > MAX_QUERY_CHARACTERS:
            findings.fault(
                "annotations",
                f"{query.where} has a sentence of {len(query.text):,} characters; "
                f"the limit is {MAX_QUERY_CHARACTERS:,}. Shorten it.",
            )
        elif len(pieces.findall(query.text.lower())) > encoder.context - 1 - encoder.causal:
            long.append(query)
    if long:
        findings.note(
            f"At least {len(long)} of {len(queries)} sentences are too long for the text encoder, and lose their "
            f"last words. The first is {long[0].where}."
        )
    return len(long)


def _check_graphs(found: Survey, findings: Findings) -> None:
    used = {query.video for query in found.fitted.queries} & found.durations_s.keys()
    graphs = {video: (each, found.durations_s[video]) for video, each in found.scan.outlines.items() if video in used}
    if graphs and found.spec:
        first, _ = next(iter(graphs.values()))
        check_graphs(graphs, spec_like(first, GraphRules(), None), found.spec, findings)


def _note_gaps(files: DataFiles, found: Survey, videos: Sequence[str], findings: Findings) -> None:
    """What could not be checked, and what training will ask for."""
    if not files.features:
        findings.note("No --features were given, so the features and the time base were not checked.")
    if unknown := len(videos) - len(found.stated_s):
        findings.note(
            f"{unknown} of {len(videos)} videos have no stated duration, so their ends are not clipped and a wrong "
            "step can go unseen. Pass --durations CSV."
        )
    if found.spec and not (found.spec.shared_columns or files.graphs):
        findings.note("Scene graphs cannot be derived from these rows, so without --graphs that stream will be off.")


def render(report: dict[str, Any]) -> str:
    rows = [[key.replace("_", " "), f"{report[key]:,}"] for key in ("queries", "videos", "clipped", "dropped")]
    rows.append(["sentences too long", f"{report['long_sentences']:,}"])
    for kind in ("features", "graphs"):
        if (missing := report[f"missing_{kind}"]) is not None:
            rows.append([f"videos with no {kind}", f"{len(missing):,}"])
    if report["widths"]:
        rows.append(["backbone", report["backbone"]])
        rows.append(["width", " + ".join(map(str, report["widths"]))])
    rows += [[f"{key} s", f"{report[f'{key}_s']:.4g}"] for key in ("step", "offset") if report["step_s"]]
    rows += [[f"{name} duration s", f"{value:,.1f}"] for name, value in (report["duration_s"] or {}).items()]
    lines = [table(["data", ""], rows), "", *(f"note: {note}" for note in report["notes"])]
    for topic, count in report["fault_counts"].items():
        listed = [f"fault: {fault['message']}" for fault in report["faults"] if fault["topic"] == topic]
        lines += listed + [f"... and {count - len(listed):,} more ({topic})."] * (count > len(listed))
    total = sum(report["fault_counts"].values())
    lines.append(f"Training would refuse this data: {total:,} fault{'s' * (total > 1)}." if total else "No faults.")
    return "\n".join(lines)

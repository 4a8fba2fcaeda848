"""Fit annotated moments to their videos, and count each change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tbsg.data.durations import match_durations
from tbsg.data.findings import Findings
from tbsg.data.query import Query, Span
from tbsg_runtime.base.errors import TbsgError

OUTSIDE_SHARE = 0.02  # More moments than this beyond their videos is a wrong unit or step, not careless annotation.


@dataclass
class Fitted:
    queries: list[Query] = field(default_factory=list)
    negatives: list[Query] = field(default_factory=list)  # with no right span: absent, or only known to be wrong
    clipped: list[Query] = field(default_factory=list)
    inverted: list[Query] = field(default_factory=list)
    outside: list[Query] = field(default_factory=list)


def _inside(spans: Sequence[Span], duration_s: float | None) -> tuple[Span, ...]:
    clipped = ((max(start, 0.0), min(end, duration_s or end)) for start, end in spans)
    return tuple(span for span in clipped if span[1] > span[0])


def fit(queries: Sequence[Query], durations: Mapping[str, float], drop: bool, findings: Findings) -> Fitted:
    """A query left with no moment is dropped if `drop`, as for training. Otherwise it stays and counts as a miss."""
    fitted = Fitted()
    for query in queries:
        duration_s = durations.get(query.video, query.duration_s)
        usable, wrong = _inside(query.spans, duration_s), _inside(query.wrong, duration_s)
        inside = replace(query, spans=usable, wrong=wrong, duration_s=duration_s)
        if query.is_negative and inside.is_negative:
            fitted.negatives.append(inside)
        elif usable or not (drop or query.is_negative):
            fitted.queries.append(inside)
        if not (usable or (query.is_negative and inside.is_negative)):
            is_ordered = any(end > start for start, end in query.spans or query.wrong)
            (fitted.outside if is_ordered else fitted.inverted).append(query)
        elif (usable, wrong) != (query.spans, query.wrong):
            fitted.clipped.append(query)
    fate = "are dropped" if drop else "count as misses"
    for changed, what in (
        (fitted.clipped, "were clipped to the video"),
        (fitted.inverted, f"do not end after they start, and {fate}"),
        (fitted.outside, f"lie outside the video, and {fate}"),
    ):
        if changed:
            findings.note(f"{len(changed)} of {len(queries)} annotations {what}. The first is {changed[0].where}.")
    return fitted


def clean(queries: Sequence[Query], durations: Mapping[str, float], drop: bool) -> list[Query]:
    """`fit`, for annotations and a CSV of durations alone."""
    findings = Findings()
    known = match_durations((query.video for query in queries), durations, findings)
    return fit(queries, known, drop, findings).queries


def check_inside(queries: Sequence[Query], durations: Mapping[str, float], step_s: float | None) -> None:
    """Where the durations come from the rows, this is what catches a step that is too small."""
    queries = [query for query in queries if query.spans]
    outside = [
        query
        for query in queries
        if query.video in durations and min(start for start, _ in query.spans) > durations[query.video] + (step_s or 1)
    ]
    if len(outside) > OUTSIDE_SHARE * len(queries):
        first = outside[0]
        step = f", and that a row every {step_s:.3g} s is right" if step_s else ""
        raise TbsgError(
            f"{len(outside)} of {len(queries)} moments start after their video ends, such as {first.where}: "
            f"{first.spans[0][0]:.1f} s in {durations[first.video]:.1f} s. Check that times are in seconds{step}."
        )

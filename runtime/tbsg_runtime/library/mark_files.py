"""Marks as annotations, and annotations as marks."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io import features
from tbsg_runtime.io.identity import Identity, Listed, Listing
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.marks import Mark, Marks, Placed, Verdict
from tbsg_runtime.library.records import Entry

Spans = tuple[tuple[float, float], ...]


class Imported(NamedTuple):
    added: int
    known: int
    faults: list[str]


def annotation(marks: Sequence[Mark]) -> dict[str, Any]:
    """Moment-DETR's keys, for the marks of one sentence in one video. No right window at all says that it is absent."""
    right, wrong = ([[x.start, x.end] for x in marks if x.verdict == verdict] for verdict in ("right", "wrong"))
    knows_where = right or any(mark.verdict == "absent" for mark in marks)
    return {
        "query": marks[0].query,
        **({"relevant_windows": right} if knows_where else {}),
        **({"irrelevant_windows": wrong} if wrong else {}),
    }


def as_jsonl(placed: Iterable[Placed], catalogue: Catalogue) -> str:
    """A line for each sentence and video."""
    groups: dict[tuple[str, str, float | None], list[Mark]] = defaultdict(list)
    for mark, entry in placed:
        name = catalogue.annotation_id(entry) if entry else str(Identity(mark.name, mark.sha256))
        groups[name, mark.query, entry.footage.duration_s if entry else None].append(mark)
    return "".join(
        json.dumps({"qid": qid, "vid": name, "duration": duration_s, **annotation(marks)}) + "\n"
        for qid, ((name, _, duration_s), marks) in enumerate(groups.items())
    )


def import_marks(marks: Marks, catalogue: Catalogue, annotations: Iterable[Any]) -> Imported:
    """From the `Query`s that `tbsg`'s readers give. One that fails stops no other, and none replaces a mark."""
    videos, new, faults = _Videos(catalogue), [], []
    for each in annotations:
        spans: dict[Verdict, Spans] = {"right": each.spans, "wrong": each.wrong, "absent": ((0, 0),) * each.absent}
        try:
            entry = videos.named(each.video)
            new += [marks.new(entry, each.text, *span, verdict) for verdict in spans for span in spans[verdict]]
        except TbsgError as error:
            faults.append(f"{each.where}: {error}")
    added = sum(mark is kept for mark, kept in zip(new, marks.add(new), strict=True))
    return Imported(added, len(new) - added, faults)


class _Videos:
    def __init__(self, catalogue: Catalogue) -> None:
        self._by_path = {Path(entry.video): entry for entry in catalogue.entries.values()}
        self._by_identity = {
            catalogue.annotation_id(entry): entry for entry in catalogue.entries.values() if entry.sha256
        }
        self._listing = Listing(
            Listed(path, x.name, x.sha256, kind="companion" if path.suffix.lower() in features.SUFFIXES else "video")
            for path, x in self._by_path.items()
        )

    def named(self, name: str) -> Entry:
        if name in self._by_identity:
            return self._by_identity[name]
        if not (found := self._listing.find(Identity.parse(name))):
            raise TbsgError(f"The library has no video {name}.")
        if len(found) > 1:
            raise TbsgError(f"{name} could be {found[0].path} or {found[1].path}. Give more of its path.")
        return self._by_path[found[0].path]

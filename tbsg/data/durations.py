"""Videos' durations, from a CSV."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from tbsg.data.findings import Findings
from tbsg.data.plain_text import read_text
from tbsg.data.table import VIDEO_NAMES, find_table
from tbsg.data.times import seconds
from tbsg_runtime.base.errors import TbsgError, reading
from tbsg_runtime.io.ids import Ids

KIND = "a CSV of durations"
COLUMNS = {"id": ("id", *VIDEO_NAMES), "length": ("length", "duration")}


def read_durations(path: Path, findings: Findings | None = None) -> dict[str, float]:
    """Seconds by video id."""
    findings = findings or Findings()
    if (table := find_table(path, read_text(path, KIND), COLUMNS)) is None:
        raise TbsgError(
            f"{path} needs a header row with an 'id' column and a 'length' or 'duration' column, in seconds."
        )
    if not table.rows:
        raise TbsgError(f"{path} has a header and no durations under it.")
    marks = table.decimal_marks("length")
    durations: dict[str, float] = {}
    for where, row in table.rows:
        with findings.about("durations"), reading(where, KIND):
            cells = table.named(row)
            if not cells["id"]:
                raise ValueError("it has no id")
            length_s = seconds(cells["length"], marks)
            if length_s <= 0 or durations.setdefault(cells["id"], length_s) != length_s:
                raise ValueError(f"{cells['id']} needs one positive length")
    return durations


def match_durations(videos: Iterable[str], listed: Mapping[str, float], findings: Findings) -> dict[str, float]:
    """Durations under the annotations' own spelling of each id. A note counts the videos that are not listed."""
    if not listed:
        return {}
    ids = Ids(listed)
    found = {video: ids.find(video) for video in videos}
    if missing := [video for video, names in found.items() if len(names) != 1]:
        findings.note(
            f"The durations leave out {len(missing)} of the {len(found)} annotated videos, such as {missing[0]}."
            + ids.near_miss(missing),
            warn=True,
        )
    return {video: listed[names[0]] for video, names in found.items() if len(names) == 1}

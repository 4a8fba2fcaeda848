"""Videos' durations, from a CSV or a workbook."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from tbsg.data.findings import Findings
from tbsg.data.plain_text import decoded, read_bytes
from tbsg.data.table import VIDEO_NAMES, check_no_part, file_and_part, find_sheet, find_table
from tbsg.data.times import seconds
from tbsg.data.workbook import is_workbook
from tbsg_runtime.base.errors import FileFault, TbsgError, naming
from tbsg_runtime.io.ids import Ids

KIND = "a table of durations"
COLUMNS = {"id": ("id", *VIDEO_NAMES), "length": ("length", "duration")}


def read_durations(path: Path, findings: Findings | None = None) -> dict[str, float]:
    """Seconds by video id."""
    findings = findings or Findings()
    path, sheet = file_and_part(path)
    if is_workbook(data := read_bytes(path, KIND)):
        table = find_sheet(path, data, COLUMNS, sheet)
    else:
        check_no_part(path, sheet)
        table = find_table(path, decoded(path, data), COLUMNS)
    if table is None:
        raise TbsgError(
            f"{path} needs a header row with an 'id' column and a 'length' or 'duration' column, in seconds."
        )
    if not table.rows:
        raise TbsgError(f"{path} has a header and no durations under it.")
    marks = table.decimal_marks("length")
    durations: dict[str, float] = {}
    for where, row in table.rows:
        with findings.about("durations"), naming(where, KIND):
            cells = table.named(row)
            if not cells["id"]:
                raise FileFault("it has no id")
            length_s = seconds(cells["length"], marks)
            if length_s <= 0 or durations.setdefault(cells["id"], length_s) != length_s:
                raise FileFault(f"{cells['id']} needs one positive length")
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

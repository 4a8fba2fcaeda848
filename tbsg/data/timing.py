"""Settle a data set's time base: from the options, the model, the files or the durations."""

from collections.abc import Mapping

import numpy as np

from tbsg.data.findings import Findings
from tbsg.data.options import DataFiles
from tbsg.data.scan import Rows
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io import features


def settle_time(
    files: DataFiles,
    model_rows: RowSpec | None,
    videos: Mapping[str, Rows],
    durations: Mapping[str, float],
    findings: Findings,
    any_time: bool = False,
) -> TimeBase:
    """The time base, checked against each video's duration and against what each file states."""
    if model_rows is None:
        time = _from_data(files, videos, durations, findings)
    elif any_time:
        usual = model_rows.time
        fits = all(
            not rows.time and usual.fits(rows.count, durations.get(x, usual.duration_s(rows.count)))
            for x, rows in videos.items()
        )
        time = _from_data(
            files.model_copy(update={"step_s": files.step_s or (usual.step_s if fits else None)}),
            videos,
            durations,
            findings,
        )
    else:
        time = _from_model(files, model_rows.time, videos.keys() <= durations.keys(), findings)
    for video, rows in videos.items():
        with findings.about("time"):
            if video in durations:
                time.check(rows.count, durations[video], rows.path)
            for path, stated in rows.times:
                features.check_time(stated, time, path)
    return time


def _from_model(files: DataFiles, time: TimeBase, confirmed: bool, findings: Findings) -> TimeBase:
    if files.step_s is not None and not time.same_step(files.step_s):
        differs = f"The model was trained on a row every {time.step_s:.3g} s, not {files.step_s:.3g} s."
        if not confirmed:
            raise TbsgError(f"{differs} Another step is taken only where the videos' durations confirm it.")
        findings.note(f"{differs} It will see these videos at the wrong speed.", warn=True)
        return TimeBase(step_s=files.step_s, offset_s=files.offset_s or 0.0)
    if files.offset_s is not None and not time.same_offset(files.offset_s):
        raise TbsgError(f"The model's first row is at {time.offset_s:.3g} s, not {files.offset_s:.3g} s.")
    return time


def _from_data(
    files: DataFiles, videos: Mapping[str, Rows], durations: Mapping[str, float], findings: Findings
) -> TimeBase:
    stated = next((rows.time for rows in videos.values() if rows.time), None)
    offset_s = files.offset_s if files.offset_s is not None else stated.offset_s if stated else 0.0
    if step_s := files.step_s or (stated and stated.step_s):
        return TimeBase(step_s=step_s, offset_s=offset_s)
    known = np.array([(rows.count, durations[video]) for video, rows in videos.items() if video in durations])
    if not len(known):
        raise TbsgError(
            "The feature files do not say how far apart their rows are. Pass --step SECONDS, or --durations CSV."
        )
    step_s = infer_step(known[:, 0], known[:, 1])
    findings.note(f"The durations give one row every {step_s:.4g} s.")
    return TimeBase(step_s=step_s, offset_s=offset_s)


def infer_step(rows: np.ndarray, durations_s: np.ndarray) -> float:
    """Seconds per row. Extractors gain or lose a few rows per video, so the estimate is snapped to a round rate."""
    estimate = float(np.median(durations_s / rows))
    sample = slice(None, None, max(1, len(rows) // 500))
    # The slope is blind to that loss, where there is enough data to fit one.
    if len(rows) >= 20 and rows.std() >= 5 and np.ptp(rows[sample]):
        estimate = _robust_slope(rows[sample], durations_s[sample])
    if not 1e-6 < estimate < 1e6:
        raise TbsgError("The number of rows does not grow with the durations. Rows must be evenly spaced in time.")
    nearest = round(estimate) if estimate >= 1 else 1 / round(1 / estimate)
    return float(nearest) if abs(nearest / estimate - 1) <= 0.04 else estimate


def _robust_slope(x: np.ndarray, y: np.ndarray) -> float:
    """Siegel's repeated medians. SciPy has them, but importing it takes longer than reading a thousand videos."""
    others = x[:, None] != x
    return float(np.median([np.median((y[i] - y[each]) / (x[i] - x[each])) for i, each in enumerate(others)]))

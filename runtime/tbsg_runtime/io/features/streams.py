"""Whether feature rows are the ones that a model takes."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.encoder import BUILT_IN, Encoder
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features.file import FeatureFile

TRANSPOSED = " It looks transposed: rows come first."


def check_width(shape: tuple[int, ...], width: int, name: object) -> None:
    if len(shape) != 2 or shape[1] != width:
        hint = TRANSPOSED if len(shape) == 2 and shape[0] == width else ""
        raise TbsgError(f"{name} has shape {list(shape)}, but [rows, {width}] is expected.{hint}")


def check_time(stated: TimeBase | None, expected: TimeBase, name: object) -> None:
    if stated and not expected.same_step(stated.step_s):
        raise TbsgError(f"{name} has a row every {stated.step_s:.3g} s, but {expected.step_s:.3g} s is expected.")
    if stated and not expected.same_offset(stated.offset_s):
        raise TbsgError(
            f"{name} has its first row at {stated.offset_s:.3g} s, but {expected.offset_s:.3g} s is expected, "
            "so every moment would be shifted."
        )


def check_rows(stored: RowSpec, wanted: RowSpec, name: object) -> None:
    """Refuse stored rows that a model cannot take: by what made them, their widths, their step or their offset."""
    _check_maker(stored.encoder, stored.model, wanted, name)
    if (stored.backbone, stored.widths) != (wanted.backbone, wanted.widths):
        raise TbsgError(
            f"{name} has {stored.backbone} rows of widths {list(stored.widths)}, "
            f"but {wanted.backbone} rows of widths {list(wanted.widths)} are expected."
        )
    check_time(stored.time, wanted.time, name)


def _check_maker(encoder: Encoder | None, model: str | None, wanted: RowSpec, name: object) -> None:
    if encoder and wanted.encoder:
        fits = wanted.encoder.shares_space(encoder)
        if fits and encoder != wanted.encoder:
            _note_view(encoder)
    elif wanted.encoder:
        fits = not model or wanted.encoder.answers_to(model)
    else:
        fits = not (model and wanted.model) or model == wanted.model
    if not fits:
        maker = encoder.name if encoder else model
        remedy = f" zero-shot:{encoder.backbone} takes them." if encoder else ""
        expected = wanted.encoder.name if wanted.encoder else wanted.model
        raise TbsgError(f"{name} was made by {maker}, but rows from {expected} are expected.{remedy}")


@cache
def _note_view(encoder: Encoder) -> None:
    middle, whole = "the middle of each frame", "the whole frame"
    views = (middle, whole) if encoder.view == "centre" else (whole, middle)
    log.info("Some rows show %s, where this model reads %s. Both are in the same space.", *views)


def check_row_width(shape: tuple[int, ...], spec: RowSpec, name: object) -> None:
    """`check_width`, which also knows another encoder's rows by their width."""
    other = next((short for short, each in BUILT_IN.items() if shape[1:] == (each.width,) != (spec.width,)), None)
    if other and spec.reads_video and shape[0] != spec.width:
        raise TbsgError(
            f"{name} has shape {list(shape)}, but [rows, {spec.width}] is expected, from {spec.backbone}. "
            f"If these are {other} rows, zero-shot:{other} takes them."
        )
    check_width(shape, spec.width, name)


def join_streams(files: Sequence[FeatureFile], spec: RowSpec) -> np.ndarray:
    """One video's streams side by side, in the model's order. Extractors often differ by one row, which is cut."""
    widths = [file.rows.shape[1] for file in files]
    if len(files) == 1:
        check_row_width(files[0].rows.shape, spec, files[0].path)
    elif sorted(widths) != sorted(spec.widths):
        names = " and ".join(str(file.path) for file in files)
        turned = any(len(file.rows) in spec.widths and file.rows.shape[1] not in spec.widths for file in files)
        raise TbsgError(f"{names} have widths {widths}, but {list(spec.widths)} are expected.{TRANSPOSED * turned}")
    else:
        files = sorted(files, key=lambda file: spec.widths.index(file.rows.shape[1]))
    for file in files:
        check_time(file.time, spec.time, file.path)
        if file.rows.shape[1] == spec.encoder.width if spec.encoder else len(files) == 1:
            _check_maker(file.encoder, file.model, spec, file.path)
    shortest, *_, longest = sorted([*files, files[0]], key=lambda file: len(file.rows))
    if len(longest.rows) - len(shortest.rows) > 1:
        raise TbsgError(
            f"{shortest.path} has {len(shortest.rows)} rows and {longest.path} has {len(longest.rows)}. "
            "Streams of one video must share a step."
        )
    return np.concatenate([file.rows[: len(shortest.rows)] for file in files], axis=1)

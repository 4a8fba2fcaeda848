"""Whether feature rows are the ones that a model takes."""

import re
from collections.abc import Sequence

import numpy as np

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.spec import CLIP_WIDTH, RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features.file import FeatureFile

TRANSPOSED = " It looks transposed: rows come first."


def check_width(shape: tuple[int, ...], width: int, name: object) -> None:
    if len(shape) != 2 or shape[1] != width:
        hint = TRANSPOSED if len(shape) == 2 and shape[0] == width else ""
        raise TbsgError(f"{name} has shape {list(shape)}, but [rows, {width}] is expected.{hint}")


def check_step(stated: TimeBase | None, expected: TimeBase, name: object) -> None:
    if stated and not expected.same_step(stated.step_s):
        raise TbsgError(f"{name} has a row every {stated.step_s:.3g} s, but {expected.step_s:.3g} s is expected.")


def join_streams(files: Sequence[FeatureFile], spec: RowSpec) -> np.ndarray:
    """One video's streams side by side, in the model's order. Extractors often differ by one row, which is cut."""
    widths = [file.rows.shape[1] for file in files]
    if len(files) == 1:
        check_width(files[0].rows.shape, spec.width, files[0].path)
    elif sorted(widths) != sorted(spec.widths):
        names = " and ".join(str(file.path) for file in files)
        turned = any(len(file.rows) in spec.widths and file.rows.shape[1] not in spec.widths for file in files)
        raise TbsgError(f"{names} have widths {widths}, but {list(spec.widths)} are expected.{TRANSPOSED * turned}")
    else:
        files = sorted(files, key=lambda file: spec.widths.index(file.rows.shape[1]))
    for file in files:
        check_step(file.time, spec.time, file.path)
        if spec.model and not spec.clip_columns and len(files) == 1 and file.model not in (None, spec.model):
            raise TbsgError(f"{file.path} was made by {file.model}, but rows from {spec.model} are expected.")
        is_clip = spec.clip_columns and file.rows.shape[1] == CLIP_WIDTH
        if is_clip and file.model and not re.search(r"b(ase)?\W?_?(patch)?32", str(file.model).lower()):
            raise TbsgError(
                f"{file.path} was made by {file.model}, but only CLIP ViT-B/32 rows match the text encoder."
            )
    shortest, *_, longest = sorted([*files, files[0]], key=lambda file: len(file.rows))
    if len(longest.rows) - len(shortest.rows) > 1:
        raise TbsgError(
            f"{shortest.path} has {len(shortest.rows)} rows and {longest.path} has {len(longest.rows)}. "
            "Streams of one video must share a step."
        )
    return np.concatenate([file.rows[: len(shortest.rows)] for file in files], axis=1)

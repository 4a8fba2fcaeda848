"""A video that is ready for queries, and the moments that are found in it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tbsg_runtime.core.arrays import Array
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.core.windows import Window
from tbsg_runtime.scene.graph import SceneGraph

if TYPE_CHECKING:
    from tbsg_runtime.core.pipeline import Pipeline


class Moment(NamedTuple):
    start: float  # seconds
    end: float
    score: float


@dataclass(frozen=True, eq=False)
class EncodedVideo:
    """A video as the query graph takes it. It owns its tensors, which stay on the backend's device.

    A library also makes one of just a run of a video's windows.
    """

    duration_s: float
    time: TimeBase
    cuts_s: tuple[float, ...] | None
    windows: list[Window]
    tensors: list[dict[str, Array]]
    pipeline: "Pipeline"
    graph: SceneGraph | None = None  # the one that the model read, without its features

    @property
    def reaches_end(self) -> bool:
        return self.windows[-1].owns_to == math.inf

    @cached_property
    def looks(self) -> np.ndarray:
        """For each row, as the span decoder takes them."""
        tensors = self.pipeline.on_host(self, ["looks"])
        return np.concatenate([each["looks"][window.owned] for window, each in zip(self.windows, tensors, strict=True)])

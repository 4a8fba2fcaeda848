"""The only place where seconds and feature rows are converted."""

import numpy as np
from pydantic import Field

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.storage import Frozen


class TimeBase(Frozen):
    """Row i is centred at `offset_s + i * step_s` seconds.

    I3D at 24 fps with a window of 16 frames and a stride of 4 has step 4/24 and offset 8/24, so 5 s is row 28.
    """

    step_s: float = Field(gt=0)
    offset_s: float = 0.0

    def to_seconds[Value: (float, np.ndarray)](self, rows: Value) -> Value:
        return rows * self.step_s + self.offset_s

    def to_rows[Value: (float, np.ndarray)](self, seconds: Value) -> Value:
        return (seconds - self.offset_s) / self.step_s

    def centres_s(self, rows: int) -> np.ndarray:
        return self.to_seconds(np.arange(rows))

    def duration_s(self, rows: int) -> float:
        """How long a video is taken to be when only its row count is known."""
        return rows * self.step_s + max(0.0, 2 * self.offset_s - self.step_s)

    def fits(self, rows: int, duration_s: float) -> bool:
        """Extractors lose or add a little at the end of a video; anything more is a wrong step."""
        return abs(self.duration_s(rows) - duration_s) <= 2 * self.step_s + 1.0 + 0.03 * duration_s

    def check(self, rows: int, duration_s: float, name: object) -> None:
        if not self.fits(rows, duration_s):
            raise TbsgError(
                f"{name} has {rows} rows, which is {self.duration_s(rows):.1f} s at a step of {self.step_s:.3g} s, "
                f"but the video lasts {duration_s:.1f} s. A step of {duration_s / rows:.3g} s would fit."
            )

    def same_step(self, step_s: float) -> bool:
        return abs(step_s - self.step_s) <= 0.02 * self.step_s

    def same_offset(self, offset_s: float) -> bool:
        """A video's first frame is often stamped a frame or so from 0."""
        return abs(offset_s - self.offset_s) <= max(0.05, 0.1 * self.step_s)

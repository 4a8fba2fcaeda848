"""How an editor counts a video's frames: its rate, and the timecode of its first frame."""

import re
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from tbsg_runtime.base.errors import naming
from tbsg_runtime.io.video.container import open_video, picture_stream, sound_stream
from tbsg_runtime.io.video.frames import KIND, Frames

RATES = [Fraction(rate) for rate in ("30", "25", "24", "60", "50", "30000/1001", "24000/1001", "60000/1001")]
NEAR = 0.02  # A phone's rate wanders by less than this.


class Reel(NamedTuple):
    rate: Fraction  # one that timecode has; a video at any other is counted in this, as editors do
    first_s: int  # the hours, minutes and seconds of the first frame's timecode
    first_share: float  # its frames, as a share of a second
    drops: bool  # whether that is drop-frame timecode
    duration_s: float
    size: tuple[int, int]
    has_sound: bool

    @classmethod
    def of(cls, path: Path) -> "Reel":
        frames = Frames(path)
        with naming(path, KIND), open_video(path) as container:
            stream, has_sound = picture_stream(container), bool(sound_stream(container))
            meant = float(stream.guessed_rate or 0)
            own = meant if abs(meant / frames.rate - 1) < NEAR else frames.rate
            notes = (stream.metadata, container.metadata, *(each.metadata for each in container.streams))
            tags = (each.get("timecode", "") for each in notes)
            found = next(filter(None, (re.fullmatch(r"(\d+):(\d\d):(\d\d)([:;.])(\d+)", tag) for tag in tags)), None)
        hours, minutes, seconds, sign, frame = found.groups() if found else "000:0"
        first_s, rate = 3600 * int(hours) + 60 * int(minutes) + int(seconds), _standard(own)
        share, drops = int(frame) / max(1, round(own)) % 1, sign != ":" and rate.denominator > 1 and rate > 24
        return cls(rate, first_s, share, drops, frames.duration_s, frames.at(0).size, has_sound)

    def first_frame(self, rate: Fraction, drops: bool) -> int:
        """The number of the frame that has the first one's timecode, in a timeline that counts in this way."""
        base, minutes = round(rate), self.first_s // 60
        dropped = drops * base // 15 * (minutes - minutes // 10)
        return self.first_s * base + round(self.first_share * base) - dropped


def _standard(rate: float) -> Fraction:
    """The nearest standard rate; or else one that is a multiple or a whole part of it, as 30 is of 15 and 60 of 120."""
    nearest = min(RATES, key=lambda each: abs(each - rate))
    if abs(nearest / rate - 1) < NEAR:
        return nearest
    ratios = {each: max(each / rate, rate / each) for each in RATES}
    whole = [each for each, ratio in ratios.items() if abs(ratio / round(ratio) - 1) < 2e-4]
    return min(whole, key=ratios.__getitem__, default=RATES[0])

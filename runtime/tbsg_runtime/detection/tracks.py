"""Link detections from frame to frame, and smooth them along each track."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tbsg_runtime.detection.boxes import Detection

KERNEL = (0.25, 0.5, 0.25)
Likeness = Callable[[int, Detection, int, Detection], float]  # of two, each with its frame. Over 0, they can be one.


def link[Found: Detection](frames: Sequence[Sequence[Found]], likeness: Likeness) -> list[dict[int, Found]]:
    """Tracks of one class each, by frame. The pairs that are most alike join first. A track may skip one frame."""
    tracks: list[dict[int, Found]] = []
    recent: list[dict[int, Found]] = []
    for frame, detections in enumerate(frames):
        recent = [track for track in recent if frame - next(reversed(track)) <= 2]
        pairs = [
            (likeness(before, last, frame, detection), place, index)
            for place, (before, last) in enumerate(next(reversed(track.items())) for track in recent)
            for index, detection in enumerate(detections)
            if last.label == detection.label
        ]
        waiting = dict(enumerate(detections))
        for alike, place, index in sorted(pairs, reverse=True):
            if alike > 0 and index in waiting and frame not in recent[place]:
                recent[place][frame] = waiting.pop(index)
        new = [{frame: detection} for detection in waiting.values()]
        tracks += new
        recent += new
    return tracks


def around(frame: int, frames: int) -> list[tuple[int, float]]:
    """A frame and those on either side, with weights."""
    return [(at, weight) for at, weight in enumerate(KERNEL, frame - 1) if 0 <= at < frames]


def filled[Found: Detection](track: dict[int, Found]) -> dict[int, Found]:
    return {
        frame: track.get(frame) or replace(track[frame - 1], box=(track[frame - 1].box + track[frame + 1].box) / 2)
        for frame in range(min(track), max(track) + 1)
    }


def smoothed[Found: Detection](track: dict[int, Found], frames: int) -> dict[int, Found]:
    """With its gaps filled, and each score averaged with those on either side, so that a flicker fades."""

    def score(frame: int) -> float:
        near = around(frame, frames)
        return sum(weight * whole[at].score for at, weight in near if at in whole) / sum(weight for _, weight in near)

    whole = filled(track)
    return {frame: replace(detection, score=score(frame)) for frame, detection in whole.items()}

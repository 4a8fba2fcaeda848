"""Relations between tracks. There are few, and each is given only where the boxes leave little doubt of it.

Distances are in the things' own sizes, so that neither the picture's shape nor a zoom changes them, and a thing's
movement is what is left when the whole picture's is taken away.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from tbsg_runtime.detection.boxes import Detection, area, centre, gaps, iou, shared_area, size
from tbsg_runtime.detection.settings import STILL_THINGS

PREDICATES = ("approaching", "leaving", "moving with", "beside", "on")
SEEN = 0.2  # the score that a track needs around a frame, to be in a relation there
SURE = 0.16  # by how much that must lead the next best class's. A seat or surface is borne out by what is on it.
SPAN_S = 1.0  # Movement is measured over this long before and after a frame.
LEAST_MOVE = 0.5  # of a thing's own size, in that time. What goes under half as far is still.
LEAST_AREA = 0.003  # of the picture. Smaller things are too easily taken for each other to be followed.
NEAR = 1.5  # the most room between two things that move towards, from or with each other

# What boxes cannot show is taken from a name's last word. Any other thing can move, and can stand on a surface.
SURFACES = {"table", "desk", "counter", "countertop", "shelf", "stove", "tray", "plate", "dish", "box", "board"}
SEATS = {"chair", "sofa", "couch", "bed", "bench", "stool"}
MOUNTS = {"horse", "bicycle", "bike", "motorcycle", "scooter", "skateboard"}
WORN = {"hat", "shoe", "clothes", "shirt", "jacket", "helmet", "glasses"}
SCENERY = {"building", "tree", "fence", "window", "door", "doorway", "floor", "road", "wall"}
STILL = SURFACES | SEATS | SCENERY | {name.split()[-1] for word in STILL_THINGS for name in word.split("/")}


class Relation(NamedTuple):
    frame: int
    subject: int  # a track
    predicate: str
    target: int
    score: float


class _Thing(NamedTuple):
    """A track around one frame."""

    track: int
    label: str
    score: float
    is_sure: bool
    boxes: np.ndarray  # [3, 4]: before, now and after
    moves: np.ndarray  # [2, 2]: up to now and from now, against the background. NaN if that cannot be told.

    @property
    def box(self) -> np.ndarray:
        return self.boxes[1]

    def is_a(self, kinds: set[str]) -> bool:
        return any(name.split()[-1] in kinds for name in self.label.split("/"))

    @property
    def pace(self) -> float:
        """How far it goes, in its own sizes."""
        return float(np.linalg.norm(self.moves.sum(0) / size(self.box)))

    @property
    def travels(self) -> bool:
        """Both steps must go the same way. One that is taken back, or a lone jump, is only a box that wavers."""
        steps = self.moves / size(self.box)
        return bool(
            self.pace >= LEAST_MOVE and (steps @ steps.sum(0)).min() > 0.2 * self.pace**2 and not self.is_a(STILL)
        )


def relations(tracks: Sequence[dict[int, Detection]], shifts: np.ndarray, fps: float) -> Iterator[Relation]:
    """Within one shot. `shifts` [frames - 1, 2] is how the whole picture moves from each frame to the next."""
    reach, by_frame = max(1, round(SPAN_S * fps)), defaultdict(list)
    for index, track in enumerate(tracks):
        for frame in track:
            if thing := _around(index, track, frame, reach, shifts):
                by_frame[frame].append(thing)
    for frame, things in by_frame.items():
        nearest: dict[tuple[int, str], tuple[float, Relation]] = {}
        for subject, target in permutations(_distinct(things), 2):
            if predicate := _predicate(subject, target):
                found = Relation(frame, subject.track, predicate, target.track, (subject.score * target.score) ** 0.5)
                key, room = (subject.track, predicate), (float(_room(subject.box, target.box)), found)
                nearest[key] = min(nearest.get(key, room), room)
        yield from (relation for _, relation in nearest.values())


def _around(index: int, track: dict[int, Detection], frame: int, reach: int, shifts: np.ndarray) -> _Thing | None:
    """None unless it is seen well at the frame, and seen before and after it as far as the shot goes."""
    frames = [max(0, frame - reach), frame, min(len(shifts), frame + reach)]
    if not (len(shifts) and all(at in track for at in frames)):
        return None
    boxes, scores = np.array([track[at].box for at in frames]), [track[at].score for at in frames]
    score, rival = float(np.mean(scores)), float(np.mean([track[at].rival for at in frames]))
    if min(scores[1], score) < SEEN or not area(boxes).all():
        return None
    picture = [shifts[frames[0] : frame].sum(0), shifts[frame : frames[2]].sum(0)]
    moves = np.diff(centre(boxes), axis=0) - picture
    return _Thing(index, track[frame].label, score, score - rival >= SURE, boxes, moves)


def _distinct(things: list[_Thing]) -> list[_Thing]:
    """Without a second name for one thing, and without a part or a group of things of one class."""

    def repeats(thing: _Thing, other: _Thing) -> bool:
        shared = shared_area(thing.box, other.box) / min(area(thing.box), area(other.box))
        return bool(iou(thing.box, other.box) > 0.7 or (thing.label == other.label and shared > 0.7))

    return [x for x in things if not x.is_a(WORN) and not any(y.score > x.score and repeats(x, y) for y in things)]


def _room(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between two boxes, in their mean sizes."""
    return np.linalg.norm(np.maximum(gaps(first, second), 0) / (size(first) + size(second)) * 2, axis=-1)


def _predicate(subject: _Thing, target: _Thing) -> str | None:
    if subject.is_a(SCENERY) or not subject.is_sure or not (target.is_sure or target.is_a(SURFACES | SEATS)):
        return None
    if _is_on(subject, target):
        return "on"
    if not target.is_sure or _is_on(target, subject) or target.is_a(SCENERY - {"door", "doorway"}):
        return None
    if subject.travels:
        return _movement(subject, target)
    is_first = (subject.is_a(STILL), area(subject.box)) < (target.is_a(STILL), area(target.box))  # It is said once.
    return "beside" if is_first and not target.travels and _is_beside(subject, target) else None


def _movement(subject: _Thing, target: _Thing) -> str | None:
    unit = (size(subject.boxes) + size(target.boxes)) / 2
    apart = (centre(target.boxes) - centre(subject.boxes)) / unit
    distances, room = np.linalg.norm(apart, axis=1), _room(subject.boxes, target.boxes)
    own, other = (each.moves.sum(0) / unit[1] for each in (subject, target))
    is_near = (room < NEAR) & _is_level(subject, target)
    if not is_near.any() or min(area(subject.box), area(target.box)) < LEAST_AREA:
        return None
    if target.travels and np.linalg.norm(own - other) < 0.4 * np.linalg.norm(own):
        return "moving with" if area(subject.box) < area(target.box) else None
    if not (target.pace < LEAST_MOVE / 2 and np.linalg.norm(other) < 0.3 * np.linalg.norm(own)):
        return None
    towards = own @ apart[1] / (np.linalg.norm(own) * distances[1] + 1e-9)
    if (np.diff(distances) < -0.1).all() and towards > 0.7 and room[0] > 0:
        return "approaching"
    return "leaving" if (np.diff(distances) > 0.1).all() and towards < -0.7 and room[2] > 0 else None


def _is_level(first: _Thing, second: _Thing) -> np.ndarray:
    """In each frame, whether they are at about one depth: their feet are level, and two of a kind are of a size."""
    shorter, taller = np.sort([size(first.boxes)[:, 1], size(second.boxes)[:, 1]], axis=0)
    least_share = 0.6 if first.label == second.label else 0.35
    return (abs(first.boxes[:, 3] - second.boxes[:, 3]) < 0.25 * taller) & (shorter > least_share * taller)


def _is_beside(first: _Thing, second: _Thing) -> bool:
    across, down = (gaps(first.boxes, second.boxes) / np.minimum(size(first.boxes), size(second.boxes))).T
    return bool((_is_level(first, second) & (down < -0.6) & (across > -0.4) & (across < 0.7)).all())


def _is_on(subject: _Thing, target: _Thing) -> bool:
    boxes, below = subject.boxes, target.boxes
    within = -gaps(boxes, below)[:, 0] / size(boxes)[:, 0]
    foot = (boxes[:, 3] - below[:, 1]) / size(below)[:, 1]  # 0 at the top of what is below, and 1 at its bottom
    if subject.label == "person":
        is_seated = (
            (within > 0.7) & (foot > 0.4) & (foot < 1.2) & (centre(boxes)[:, 1] > below[:, 1] - 0.1 * size(boxes)[:, 1])
        )
        return target.is_a(SEATS | MOUNTS) and bool(is_seated.all())
    rests = (within > 0.9) & (foot > 0) & (foot < 0.9) & (area(boxes) < 0.7 * area(below))
    return (
        target.is_a(SURFACES | SEATS) and not subject.is_a(SEATS | {"table", "desk", "cabinet"}) and bool(rests.all())
    )

"""From boxes to relations, in scenes that are laid out here and filmed by a camera that may pan."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.detection import camera
from tbsg_runtime.detection.boxes import Detection, iou
from tbsg_runtime.detection.detector import Names, best_boxes
from tbsg_runtime.detection.graphs import Sight, TrackWatcher
from tbsg_runtime.detection.settings import DEFAULT
from tbsg_runtime.detection.tracks import link, smoothed
from tbsg_runtime.detection.version_1 import where
from tbsg_runtime.io.video.frames import Frames, Tap
from tbsg_runtime.scene.triplets import boxed_triplets
from tests.videos import read_number, write_numbered

SIDE = camera.SIDE
GROUND = 255 * gaussian_filter(np.random.default_rng(0).random((SIDE, 4 * SIDE)), 1)


def thing(label, left, top=0.4, width=0.15, height=0.4, score=0.5):
    return Detection(label, score, np.array([left, top, left + width, top + height]), np.zeros(514))


def filmed(scene, pan=0, cuts_s=(), frames=4):
    """The triplets of `scene(second)`, while the camera turns `pan` thumbnail pixels a second."""
    sights = []
    for second in range(frames):
        turned = np.array([1, 0, 1, 0]) * pan * second / SIDE
        found = [Detection(x.label, x.score, x.box - turned, x.visual) for x in scene(second)]
        sights.append(Sight(found, GROUND[:, SIDE + pan * second :][:, :SIDE]))
    graph = TrackWatcher(SimpleNamespace(names=tuple), DEFAULT).graph(sights, cuts_s)
    return {each["words"].replace(" ·", "") for each in boxed_triplets(graph, 0, frames)}


SCENES = {
    "dog approaching car": lambda t: [thing("dog", 0.1 + 0.1 * t), thing("car", 0.7)],
    "car approaching dog": lambda t: [thing("car", 0.1 + 0.1 * t), thing("dog", 0.7)],
    "dog leaving car": lambda t: [thing("dog", 0.4 - 0.1 * t), thing("car", 0.7)],
    "dog moving with horse": lambda t: [thing("dog", 0.1 + 0.1 * t, width=0.12), thing("horse", 0.35 + 0.1 * t)],
    "person beside chair": lambda _: [thing("chair", 0.3, 0.55, height=0.25), thing("person", 0.47)],
    "cup/glass on box": lambda _: [thing("box", 0.3, 0.5, 0.3), thing("cup/glass", 0.4, 0.4, 0.06, 0.15)],
    "person on horse": lambda _: [thing("horse", 0.3, 0.45, 0.4, 0.5), thing("person", 0.42, 0.3, 0.12, 0.45)],
}


@pytest.mark.parametrize("pan", [0, 6, -4])
@pytest.mark.parametrize("expected", SCENES)
def test_a_relation_runs_from_its_subject_whatever_the_camera_does(expected, pan):
    assert filmed(SCENES[expected], pan) == {expected}


@pytest.mark.parametrize(
    "scene",
    [
        lambda _: [],
        lambda _: [thing("dog", 0.1), thing("car", 0.7)],  # far apart
        lambda _: [thing("dog", 0.3, 0.1, height=0.2), thing("car", 0.46, 0.6)],  # at two depths
        lambda _: [thing("car", 0.3), thing("truck", 0.31)],  # one thing with two names
        lambda _: [thing("person", 0.3, 0.1, 0.4, 0.8), thing("cup/glass", 0.4, 0.3, 0.05, 0.1)],  # only overlap
        lambda _: [thing("chair", 0.3), thing("person", 0.47, score=0.12)],  # unsure
        lambda t: [thing("chair", 0.3)] + [thing("person", 0.47)] * (t == 1),  # a flicker
    ],
)
def test_most_pairs_have_no_relation(scene):
    assert filmed(scene) == filmed(scene, pan=6) == set()


def test_nothing_moves_across_a_cut():
    assert filmed(SCENES["dog approaching car"], cuts_s=(0.5, 1.5, 2.5, 99)) == set()


def test_the_pictures_shift_is_found_or_said_to_be_unknown():
    assert camera.shift(GROUND[:, 10:][:, :SIDE], GROUND[:, 2:][:, :SIDE]) == pytest.approx([8 / SIDE, 0])
    assert np.isnan(camera.shift(GROUND[:, :SIDE], GROUND[:, -SIDE:])).all()
    assert np.isnan(camera.shift(np.zeros((SIDE, SIDE)), np.zeros((SIDE, SIDE)))).all()


def overlap(_, last, __, found):
    return iou(last.box, found.box)


def test_two_cups_keep_their_own_tracks():
    frames = [[thing("cup", 0), thing("cup", 0.6)], [thing("cup", 0.65), thing("cup", 0.05), thing("book", 0.05)]]
    assert [[x.box[0] for x in track.values()] for track in link(frames, overlap)] == [[0, 0.05], [0.6, 0.65], [0.05]]


def test_a_gap_is_filled_and_a_flicker_fades():
    cup, book = (
        smoothed(x, 3)[1] for x in link([[thing("cup", 0)], [thing("book", 0.7)], [thing("cup", 0.1)]], overlap)
    )
    assert (cup.box[0], cup.score, book.score) == pytest.approx((0.05, 0.5, 0.25))


def test_a_box_that_repeats_a_better_one_of_its_class_is_left_out():
    embeddings = np.array([[1, 0, 0], [0, 0.9, 0], [0, 0, 0.8], [0.7, 0, 0], [0, 0, 0]])
    boxes = np.array([[0, 0, 0.5, 0.5]] * 3 + [[0.6, 0.6, 1.2, 0.9]] * 2)
    outputs = {"boxes": boxes, "embeddings": np.c_[embeddings, [[-0.5, 10 / 32]] * 5]}
    found = best_boxes(outputs, Names(np.array(["cup/glass", "cup/glass", "dog"]), np.eye(3)))
    assert [(x.label, x.box[2]) for x in found] == [("cup/glass", 0.5), ("dog", 0.5), ("cup/glass", 1)]
    assert [x.score for x in found] == pytest.approx(1 / (1 + np.exp([-5, -3, -2])))


@pytest.mark.parametrize(("step_s", "expected"), [(0.3, range(0, 40, 3)), (2.5, [0, 25])])
def test_a_tap_is_given_the_frames_of_its_own_clock(tmp_path, step_s, expected):
    seen, video = [], write_numbered(tmp_path / "a.mp4", range(40))
    frames = Frames(video, Tap(TimeBase(step_s=step_s), (192, 64), seen.append))
    assert list(map(read_number, frames.on_clock(TimeBase(step_s=1)))) == [0, 10, 20, 30]
    assert list(map(read_number, seen)) == list(expected) and seen[0].shape == (64, 192, 3)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([0.4, 0, 0.5, 0.1], "above"),
        ([0.45, 0.4, 0.5, 0.5], "in front of"),
        ([0.1, 0.7, 0.9, 1], "beneath"),
        ([0.3, 0.1, 0.7, 0.85], "behind"),
        ([0.8, 0.4, 0.9, 0.6], "on the side of"),
    ],
)
def test_where_a_thing_is_in_version_1(box, expected):
    assert where(np.array([0.4, 0.2, 0.6, 0.9]), np.array(box)) == expected

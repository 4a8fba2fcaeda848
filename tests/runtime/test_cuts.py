import numpy as np
import pytest

from tbsg_runtime.io.video.cuts import HEIGHT, WIDTH, CutDetector


def panning_shot(rng, frames, brightness):
    """A blocky scene that slides past by two pixels a frame."""
    blocks = rng.random((4, 40, 3)) * rng.uniform(0.2, 1, 3) + rng.uniform(0, 0.5, 3)
    scene = (brightness * blocks).repeat(8, 0).repeat(8, 1).astype(np.uint8)
    return [scene[:HEIGHT, 2 * frame : 2 * frame + WIDTH] for frame in range(frames)]


@pytest.mark.parametrize("brightness", [160, 50])
@pytest.mark.parametrize("lengths", [[], [1], [40], [20, 30], [15, 2, 12, 25]])
def test_cuts_are_where_shots_were_joined_and_a_pan_is_not_one(lengths, brightness):
    rng, detector = np.random.default_rng(1), CutDetector()
    for index, frame in enumerate(frame for length in lengths for frame in panning_shot(rng, length, brightness)):
        detector.add(index / 10, frame)
    assert detector.cuts_s() == pytest.approx(np.cumsum(lengths)[:-1] / 10)

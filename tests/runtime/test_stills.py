"""Picture files, the frames that they were taken from, and thumbnails."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from tbsg import TbsgError
from tbsg_runtime.io import pictures
from tbsg_runtime.io.pictures import read_picture
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.stills import best_frame
from tbsg_runtime.io.video.thumbnail import thumbnail
from tests.videos import read_number, write_numbered, write_video

COLOURS = np.array([[(200, 40, 40), (40, 200, 40), (255, 255, 255)], [(40, 40, 200), (128, 128, 128), (0, 0, 0)]])
PLAIN = Image.fromarray(COLOURS.astype(np.uint8).repeat(32, 0).repeat(32, 1))
GREY = PLAIN.convert("L")


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns it clockwise.
    return saved(PLAIN.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def see_through():
    """What is white is left out, and holds another colour."""
    pixels = np.array(PLAIN.convert("RGBA"))
    pixels[:32, 64:] = (255, 0, 255, 0)
    return Image.fromarray(pixels)


def with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    return saved(Image.merge("RGB", PLAIN.split()[::-1]), "PNG", icc_profile=profile)


VARIANTS = {
    **{kind: (lambda kind=kind: saved(PLAIN, kind), PLAIN) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")},
    **{f"turned {kind}": (lambda kind=kind: turned(kind), PLAIN) for kind in ("JPEG", "PNG", "WEBP", "TIFF")},
    "alpha": (lambda: saved(see_through(), "PNG"), PLAIN),
    "palette with alpha": (lambda: saved(see_through().quantize(), "PNG"), PLAIN),
    "CMYK": (lambda: saved(PLAIN.convert("CMYK"), "JPEG"), PLAIN),
    "profile": (with_red_and_blue_swapped, PLAIN),
    "damaged profile": (lambda: saved(PLAIN, "PNG", icc_profile=b"no profile"), PLAIN),
    "grey": (lambda: saved(GREY, "JPEG"), GREY),
    "grey with alpha": (lambda: saved(GREY.convert("LA"), "PNG"), GREY),
    "16 bits": (lambda: saved(Image.fromarray(257 * np.asarray(GREY, np.uint16)), "PNG"), GREY),
    "floats": (lambda: saved(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY),
    "array": (lambda: np.asarray(PLAIN), PLAIN),
    "image": (see_through, PLAIN),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_picture_is_read_as_a_viewer_shows_it(name):
    make, expected = VARIANTS[name]
    found = read_picture(make())
    assert (found.mode, found.size) == ("RGB", PLAIN.size)
    middles = np.s_[16::32, 16::32]
    np.testing.assert_allclose(np.asarray(found, int)[middles], np.asarray(expected.convert("RGB"))[middles], atol=6)


def test_a_white_shape_on_nothing_stays_visible():
    pixels = np.full((8, 8, 4), 255, np.uint8)
    pixels[:4, :, 3] = 0
    assert np.asarray(read_picture(pixels))[[0, 7], 0, 0].tolist() == [0, 255]


def claiming(side):
    """A PNG that says that it is so large, and has no pixels."""
    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    return saved(PLAIN, "PNG")[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(PLAIN, "PNG")[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is not JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not JPEG"),
        (saved(PLAIN, "JPEG")[:-30], "truncated"),
        (claiming(12_000), "limit is 134,217,728"),
        (claiming(100_000), "limit of 134,217,728"),
        (bytes(5001), "limit is 5,000"),
    ],
    ids=range(6),
)
def test_what_is_no_picture_is_refused_by_name(data, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PICTURE_BYTES", 5000)
    (path := tmp_path / "mine.jpg").write_bytes(data)
    with pytest.raises(TbsgError, match=f"mine.jpg cannot be read as a picture: .*{cause}"):
        read_picture(path)


def test_a_crop_finds_its_frame_where_only_a_small_thing_moves(tmp_path):
    rng = np.random.default_rng(0)
    scene = np.asarray(Image.fromarray(rng.integers(60, 200, (12, 16, 3), np.uint8)).resize((160, 120)))

    def picture(at_s):
        frame = scene.copy()
        frame[56:64, 50 + round(15 * at_s) :][:, :8] = 255
        return frame

    frames = Frames(write_video(tmp_path / "still.mp4", np.arange(20) / 5, picture, turn=90))
    for at_s in rng.integers(20, size=5) / 5:
        box = (*rng.uniform(0, 30, 2), *rng.uniform((125, 90), (160, 120)))
        crop = read_picture(saved(Image.fromarray(picture(at_s)).crop(box), "JPEG", quality=40))
        match = best_frame(crop, frames, [(0, 1.5), (1.6, 4)])
        assert match.at_s == pytest.approx(at_s) and match.likeness > 0.95
    assert best_frame(PLAIN, frames, [(0, 4)]).likeness < 0.7


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mov", "libx265"), ("a.ts", "libx264"), ("a.avi", "libx264")]
)
def test_a_thumbnail_is_of_the_frame_on_screen_or_of_one_within_the_slack(name, codec, tmp_path):
    options = {
        "g": "12",
        "bf": "3",
        f"{codec[3:]}-params": "scenecut=0" + ":log-level=none:pools=none" * ("5" in codec),
    }
    path = write_numbered(tmp_path / name, range(40), codec, options=options)

    def shown(*when):
        return read_number(Image.open(io.BytesIO(thumbnail(path, *when))))

    assert [shown(number / 10 + 0.03) for number in range(0, 40, 3)] == list(range(0, 40, 3))
    assert shown(99) == 39
    assert all(abs(shown(number / 10, 0.3) - number) <= 3 for number in range(0, 40, 5))
    if name == "a.mp4":
        assert shown(2.1, 0.5) == 24  # a key frame


def test_a_thumbnail_is_small_and_upright(tmp_path):
    path = write_video(tmp_path / "phone.mp4", [0, 0.1], lambda _: np.asarray(PLAIN.resize((400, 720))), turn=90)
    found = Image.open(io.BytesIO(thumbnail(path, 0)))
    assert found.size == (200, 360)
    np.testing.assert_allclose(np.asarray(found, int)[90::180, 33::66], COLOURS, atol=12)

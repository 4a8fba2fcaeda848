"""Search by picture, and by a moment."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tbsg import Library, TbsgError
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.library import catalogue, lookalikes
from tests.helpers import write_sample
from tests.videos import write_scenes

WIDTH = 768


@pytest.fixture(scope="module")
def planted(zero_shot, tmp_path_factory):
    """Unrelated rows, and some that are ever less like those from 20 to 30 s of the first video."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("rows")
    look, videos = rng.standard_normal(WIDTH), rng.standard_normal((40, 400, WIDTH), np.float32)
    for video, first, last, noise in [(0, 20, 30, 0), (7, 100, 390, 0.1), (0, 300, 304, 0.4), (30, 0, 1, 0.7)]:
        videos[video, first:last] = look + noise * videos[video, first:last]
    videos[7, 200] *= -1  # Something passes the camera.
    for index, rows in enumerate(videos):
        np.save(folder / f"{index}.npy", rows[: 400 if index in (0, 7) else 20])
    with Library(tmp_path_factory.mktemp("library"), "zero-shot", "cpu", create=True) as library:
        library.index(folder)
        yield library, (str(folder / "0.npy"), 20, 30)


def places(hits):
    return [(Path(hit.video).stem, hit.start, hit.end) for hit in hits]


@pytest.mark.parametrize("stored_codes", [True, False])
def test_each_stretch_that_looks_alike_is_found_whole_and_once(planted, stored_codes, monkeypatch):
    library, moment = planted
    if not stored_codes:  # as with a model that does not probe rows
        blocks = catalogue.Catalogue.blocks
        monkeypatch.setattr(catalogue.Catalogue, "blocks", lambda *x: [y._replace(codes=None) for y in blocks(*x)])
    hits = library.similar(moment, min_score=0.08)
    assert places(hits) == [("7", 99, 390), ("0", 299, 304), ("30", 0, 1)]
    rows = unit_rows(library.features(moment[0]).rows)
    assert hits[1].score == pytest.approx(lookalikes.score(rows[round(hits[1].at)] @ rows[20]), abs=0.01)
    assert places(library.similar(moment, 1, video="30.npy")) == [("30", 0, 1)]


def test_a_long_stretch_does_not_crowd_others_out(planted, monkeypatch):
    monkeypatch.setattr("tbsg_runtime.library.search.Request.places", 1)
    library, moment = planted
    assert [name for name, *_ in places(library.similar(moment, 3))] == ["7", "0", "30"]


def test_a_moment_must_lie_in_its_video(planted):
    library, (video, *_) = planted
    assert places(library.similar((video, 22.2, 22.4), 1, video=video))[0][0] == "0"  # between two rows
    for start, end in [(5, 5), (500, 600), (-1, 2), (float("nan"), 2)]:
        with pytest.raises(TbsgError, match="must end after it starts"):
            library.similar((video, start, end))


@pytest.fixture(scope="module")
def filmed(zero_shot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filmed")
    for seed in range(2):
        write_scenes(folder / f"{seed}.mp4", 8, seed)
    with Library(folder / "library", "zero-shot", "cpu", create=True) as library:
        library.index(folder)
    Frames(folder / "1.mp4").at(4.6).save(folder / "my frame.png")
    return folder


def test_a_picture_meets_the_encoder_as_a_frame_does_and_a_crop_finds_its_shot(filmed):
    with Library(filmed / "library", backend="cpu") as library:
        frame = Image.open(filmed / "my frame.png").convert("RGB")
        encoder = library.retriever.image_encoder
        (unit,) = encoder([lookalikes.as_a_frame(frame, encoder.encoder)])
        cosines = unit_rows(library.features(filmed / "1.mp4").rows) @ unit
        assert 1 - cosines[4] < (1 - cosines[[0, 2, 6]].max()) / 50
        for image in (frame, frame.crop((3, 2, 62, 45))):
            first = library.search(image=image)[0]
            assert first.video == str(filmed / "1.mp4") and first.start <= 4 <= first.at < 6 <= first.end
        for wrong in ({}, {"query": "a door", "image": frame}):
            with pytest.raises(TbsgError, match="a sentence or a picture"):
                library.search(**wrong)


def test_the_command_takes_a_picture_and_never_its_name_for_a_sentence(filmed, tbsg):
    found = [tbsg("search", filmed / "library", *x, filmed / "my frame.png", "--json") for x in (["--image"], [])]
    assert found[0][:2] == found[1][:2]
    assert json.loads(found[0][1])[0]["video"] == str(filmed / "1.mp4") and 4 <= json.loads(found[0][1])[0]["at"] < 6
    assert tbsg("search", filmed / "library", filmed / "my frame.png", "--export", "found.csv")[0] == 0
    for name in ("bird.jpg", filmed / "0.mp4"):
        status, _, err = tbsg("search", filmed / "library", name)
        assert status == 1 and "cannot be read as a picture" in err
    assert tbsg("search", filmed / "library", "a window that shows logo.png")[0] == 0


def test_a_model_with_no_image_encoder_says_so(bundle, data, tmp_path):
    with Library(tmp_path / "library", bundle, "cpu", create=True) as library:
        library.index(write_sample(tmp_path / "rows", data, ["sample0"]))
        with pytest.raises(TbsgError, match="no image encoder"):
            library.search(image=Image.new("RGB", (8, 8)))
        with pytest.raises(TbsgError, match="no image encoder"):
            library.similar((library.videos[0], 0, 2))

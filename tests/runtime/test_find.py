import pytest

from tbsg import Retriever, TbsgError
from tbsg_runtime.results import find as finding
from tbsg_runtime.results import takeaway
from tests.videos import write_scenes


def test_a_clip_that_cannot_be_cut_costs_neither_the_moments_nor_the_other_clips(tmp_path, monkeypatch, zero_shot):
    real_cut, asked, shown = takeaway.cut, [], []

    def cut(*arguments):
        asked.append(arguments)
        if len(asked) == 1:
            raise TbsgError("The first cannot be cut.")
        real_cut(*arguments)

    monkeypatch.setattr(takeaway, "cut", cut)
    video, clips = write_scenes(tmp_path / "a.mp4", seconds=20), tmp_path / "clips"
    with Retriever(zero_shot) as retriever, pytest.raises(TbsgError, match="1 of the 2 clips"):
        finding.find(retriever, video, ["a door"], 2, 0, None, None, takeaway.Takeaway(clips), shown.extend)
    assert len(shown) == 2 and len(list(clips.glob("*.mp4"))) == 1

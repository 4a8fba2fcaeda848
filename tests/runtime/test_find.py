import pytest

from tbsg import Retriever, TbsgError
from tbsg_runtime.results import find as finding
from tests.videos import write_scenes


def test_a_clip_that_cannot_be_cut_costs_neither_the_moments_nor_the_other_clips(tmp_path, monkeypatch, bundle):
    real_cut, asked, shown = finding.cut, [], []

    def cut(*arguments):
        asked.append(arguments)
        if len(asked) == 1:
            raise TbsgError("The first cannot be cut.")
        real_cut(*arguments)

    monkeypatch.setattr(finding, "cut", cut)
    video, clips = write_scenes(tmp_path / "a.mp4", seconds=40), tmp_path / "clips"
    with Retriever(bundle) as retriever, pytest.raises(TbsgError, match="1 of the 2 clips"):
        finding.find(retriever, video, ["a door"], 2, 0, clips=clips, show=shown.extend)
    assert len(shown) == 2 and len(list(clips.glob("*.mp4"))) == 1

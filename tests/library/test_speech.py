import csv
import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest

from tbsg import Library, TbsgError, Transcript
from tbsg_runtime.encoders.image import ImageEncoder
from tbsg_runtime.speech.whisper import Whisper
from tests import tones
from tests.helpers import write_sample
from tests.videos import write_scenes


def write_cues(path, *texts):
    """Each lasts two seconds."""
    stamps = [f"00:{at // 60:02}:{at % 60:02},000" for at in range(0, 2 * len(texts) + 1, 2)]
    path.write_text("".join(f"{n + 1}\n{stamps[n]} --> {stamps[n + 1]}\n{text}\n\n" for n, text in enumerate(texts)))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "videos").mkdir()
    return tmp_path / "videos"


@pytest.fixture
def library(zero_shot, tmp_path):
    with Library(tmp_path / "library", "zero-shot", create=True) as library:
        yield library


@pytest.fixture
def decoded(monkeypatch):
    """The names of the videos whose pictures are read."""
    names, rows = [], ImageEncoder.rows
    monkeypatch.setattr(
        ImageEncoder, "rows", lambda self, path, *x, **y: names.append(path.name) or rows(self, path, *x, **y)
    )
    return names


def places(library, phrase, **options):
    return [(hit.video.rpartition("/")[2], round(hit.start)) for hit in library.search(f'"{phrase}"', **options)]


def test_subtitles_that_come_change_and_go_are_noticed(library, folder, decoded, caplog):
    shutil.copy(write_scenes(folder / "a.mp4", 6), folder / "copy.mp4")
    library.index(folder)
    pictures = library.search("the red door")
    assert not places(library, "red door") and "words" not in library.store.names()

    write_cues(folder / "a.en.srt", "hello", "shut the red", "door now")
    assert str(library.index(folder)) == "0 added, 1 changed, 0 removed, 1 unchanged, 0 failed"
    assert places(library, "shut the red door") == [("a.mp4", 2)]
    version = library.catalogue().version
    assert library.index(folder).counts == {"unchanged": 2} and library.catalogue().version == version

    write_cues(folder / "a.en.srt", "red door")
    write_cues(folder / "copy.srt", "red door")
    library.index(folder)
    assert places(library, "red door") == [("a.mp4", 0), ("copy.mp4", 0)] and not places(library, "hello")
    assert places(library, "red door", video="copy.mp4") == [("copy.mp4", 0)]
    assert library.store.table("words").count_rows() == 1

    (folder / "a.en.srt").unlink()
    (folder / "copy.srt").write_bytes(b"not subtitles")
    assert not library.index(folder).faults and "copy.srt cannot be read" in caplog.text
    assert not places(library, "red door") and library.search("the red door") == pictures and len(decoded) == 1


def test_a_transcript_is_made_once_and_follows_its_video(library, folder, decoded, monkeypatch, tmp_path):
    windows = tones.stand_in(monkeypatch)
    tones.write_talk(folder / "a.mkv", {2: "alpha", 3: "bravo"}, 6)
    tones.write_talk(folder / "subtitled.mkv", {1: "echo"}, 4)
    tones.write_talk(folder / "silent.mkv", {}, 4)
    write_cues(folder / "subtitled.srt", "delta")
    library.index(folder)
    assert str(library.index(folder, speech=True)).endswith("3 unchanged, 0 failed, 2 transcribed")
    assert places(library, "alpha bravo") == [("a.mkv", 2)] and not places(library, "echo")
    assert library.search('"alfa bravo"')[0].score < 1

    (folder / "a.mkv").rename(tmp_path / "away.mkv")
    library.index(folder)
    assert not places(library, "alpha")
    shutil.copy((tmp_path / "away.mkv").rename(folder / "b.mkv"), folder / "c.mkv")
    write_cues(folder / "c.srt", "delta")
    library.index(folder)
    assert places(library, "alpha") == [("b.mkv", 2)] and (len(windows), len(decoded)) == (1, 3)

    tones.write_talk(folder / "b.mkv", {4: "charlie"}, 6)
    (folder / "c.srt").unlink()
    with Library(library.location, "zero-shot", create=True) as again:  # It remembers.
        again.index(folder)
    assert places(library, "charlie") == [("b.mkv", 4)] and places(library, "alpha") == [("c.mkv", 2)]

    tones.write_talk(folder / "new.mkv", {1: "foxtrot", 2: "foxtrot", 3: "foxtrot"}, 6)
    library.index(folder, speech=False)
    assert not places(library, "foxtrot") and places(library, "charlie") and len(windows) == 2
    library.forget(folder)
    assert library.store.table("words").count_rows() == 0


@pytest.mark.parametrize("is_inside", [False, True])
def test_forced_subtitles_do_not_stand_for_what_is_said(library, folder, monkeypatch, tmp_path, is_inside):
    tones.stand_in(monkeypatch)
    video = tones.write_talk(tmp_path / "talk.mkv", {2: "alpha", 3: "bravo"}, 4)
    write_cues(cues := tmp_path / "sign.srt", "no entry")
    if is_inside:
        with av.open(video) as talk, av.open(cues) as sign, av.open(folder / "forced.mkv", "w") as output:
            streams = {each: output.add_stream_from_template(each) for each in (*talk.streams, *sign.streams)}
            streams[sign.streams[0]].disposition = av.stream.Disposition.forced
            for packet in (each for source in (talk, sign) for each in source.demux() if each.size):
                packet.stream = streams[packet.stream]
                output.mux(packet)
    else:
        video.rename(folder / "forced.mkv")
        shutil.copy(cues, folder / "forced.en.Forced.srt")
    library.index(folder)
    assert places(library, "no entry") == [("forced.mkv", 0)]
    library.index(folder, speech=True)
    assert places(library, "alpha") == places(library, "alfa bravo") == [("forced.mkv", 2)]
    assert Transcript(folder / "forced.mkv", speech=True).find('"alpha"')
    cues.rename(folder / "forced.srt")  # The word is the video's own name here.
    library.index(folder)
    assert places(library, "no entry") and not places(library, "alpha")


def test_a_library_of_silence_finds_no_words_until_it_has_some(library, folder, monkeypatch):
    tones.stand_in(monkeypatch)
    tones.write_talk(folder / "a.mkv", {}, 4)
    for _ in range(2):  # The second time, the table has been emptied.
        library.index(folder, speech=True)
        assert not places(library, "alpha bravo") and library.search("alpha")[0].matched == "picture"
        write_cues(folder / "a.srt", "alpha bravo")
        library.index(folder)
        assert places(library, "alpha bravo") == [("a.mkv", 0)]
        (folder / "a.srt").unlink()


def test_a_model_that_cannot_be_had_loses_nothing(library, folder, monkeypatch):
    tones.write_talk(folder / "a.mkv", {2: "alpha"}, 4)
    with pytest.raises(TbsgError, match="is not a folder"):
        library.index(folder, speech=folder / "none")
    assert library.store.speech() is None and not library.videos

    def missing(*_):
        raise TbsgError("no model")

    library.store.record_speech("some/model")
    monkeypatch.setattr(Whisper, "__init__", missing)
    assert library.index(folder).faults == ["no model"] and len(library.videos) == 1


def test_words_come_to_a_library_from_before_them_and_outlast_a_switch(bundles, data, tmp_path):
    folder = write_sample(tmp_path / "features", data, list(data.videos)[:1])
    with Library(tmp_path / "library", bundles("fast"), create=True) as library:
        library.index(folder)
        library.store.table("videos").drop_columns(["subtitles", "subtitles_stamp", "transcript"])
        write_cues(Path(library.videos[0]).with_suffix(".srt"), "red door")
        assert not places(library, "red door") and library.index(folder).counts == {"changed": 1}
        library.store.record_speech("some/model")
    with Library(tmp_path / "library", bundles("paper"), switch=True) as library:
        assert len(places(library, "red door")) == 1 and library.store.speech() == "some/model"


def test_the_index_finds_what_a_scan_of_every_word_does(library, folder):
    rng, vocabulary = np.random.default_rng(0), ["the", "of", *(f"word{n}" for n in range(30))]
    for name in "abc":
        np.save(folder / f"{name}.npy", rng.standard_normal((120, library.retriever.spec.rows.width), np.float32))
        write_cues(folder / f"{name}.srt", *(" ".join(rng.choice(vocabulary, 6)) for _ in range(60)))
    library.index(folder)
    transcripts = [Transcript(video) for video in library.videos]
    for phrase in ["the of", *(" ".join(rng.choice(vocabulary, 2)) for _ in range(12))]:
        expected = [hit for each in transcripts for hit in each.find(f'"{phrase}"', 100)]
        assert library.search(f'"{phrase}"', 100) == expected
    first = transcripts[1].tracks[0][200:206]
    hit = library.search(" ".join(word.text for word in reversed(first)))[0]
    assert hit.video == library.videos[1] and hit.matched != "picture" and hit.start < first[3].start < hit.end


def test_the_commands_say_what_matched(zero_shot, folder, tbsg, monkeypatch):
    tones.stand_in(monkeypatch)
    video = tones.write_talk(folder / "a.mkv", {2: "alpha", 3: "bravo"}, 6)
    assert "no words to find" in tbsg("find", "zero-shot", video, '"alpha bravo"')[2]
    assert tbsg("index", "zero-shot", folder, "--library=library", "--speech")[0] == 0
    for command in (["search", "library"], ["find", "zero-shot", video, "--speech", "--report=why.html"]):
        (hit,) = json.loads(tbsg(*command, "\u201calpha bravo\u201d", "--json", "--export=found.csv")[1])
        assert (hit["matched"], hit["words"], hit["score"], round(hit["start"])) == ("speech", "alpha bravo", 1, 2)
        with open("found.csv", encoding="utf-8-sig") as file:  # noqa: PTH123
            assert [(row["matched"], row["words"]) for row in csv.DictReader(file)] == [("speech", "alpha bravo")]
        assert "| alpha bravo |" in tbsg(*command, "bravo and alpha")[1]
    assert "<q>alpha bravo</q>" in (folder.parent / "why.html").read_text(encoding="utf-8")
    assert 'Nobody says "delta"' in tbsg("search", "library", '"delta"')[2]

"""Pictures, speech, boxes and watched folders: over HTTP, and on the page."""

import base64
import io
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from tbsg import Library, Retriever, SceneGraph
from tbsg_runtime.io import arrivals
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.server import bundle_app, guard
from tests.server.calls import download, search
from tests.videos import write_scenes, write_video

SAID = "mind the gap <3 &lt; =1+1"


@pytest.fixture(scope="module")
def frame(clips):
    Frames(clips / "plain.webm").at(12.5).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_picture_and_a_moment_are_searched_for_over_http(serve, library, frame, monkeypatch):
    client = serve(library, read_only=True)
    found = client.json("POST", "/search?top_k=3", {"image": ("mine.png", frame)})
    assert [{**x, "id": 0} for x in found] == [
        {**hit.as_json("mine.png"), "id": 0} for hit in library.search(image=frame, top_k=3)
    ]
    assert Path(found[0]["video"]).name == "plain.webm" and 12 <= found[0]["at"] < 14
    others = client.json("GET", f"/videos/{found[0]['id']}/similar", {"start": 12, "end": 14})
    assert [x["score"] for x in others] == [hit.score for hit in library.similar((found[0]["video"], 12, 14))]
    broken = client.request("POST", "/search", {"image": ("mine.png", frame[:99])})
    assert broken.status == 422 and broken.json()["detail"].startswith("mine.png cannot be read as a picture")
    for name in ("MAX_PICTURE_BYTES", "MAX_JSON_BYTES"):
        monkeypatch.setattr(guard, name, 50)
    assert "The picture is larger" in client.request("POST", "/search", {"image": ("a.png", frame)}).json()["detail"]


def test_a_picture_is_dropped_pasted_or_chosen_and_a_moment_leads_to_its_like(page, serve, library, frame):
    give = """([kind, name, data]) => {
      const carried = new DataTransfer();
      carried.items.add(new File([Uint8Array.from(atob(data), (x) => x.charCodeAt())], name, { type: "image/png" }));
      const options = { dataTransfer: carried, clipboardData: carried, bubbles: true, cancelable: true };
      document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
    }"""
    first = library.search(image=frame)[0]
    page.goto(serve(library).url)
    expect(page.locator("#by-picture")).to_be_visible()
    for kind in ("drop", "paste"):
        page.evaluate(give, [kind, f"<i>{kind}.png", base64.b64encode(frame).decode()])
        expect(page.locator("#status")).to_contain_text(f"like <i>{kind}.png")
    expect(page.locator("#example")).to_have_js_property("naturalWidth", 64)
    page.wait_for_function(f"() => Math.abs(player.currentTime - {first.at}) < 0.01")
    page.click("#similar")
    others = library.similar(first)
    expect(page.locator("#status")).to_contain_text("like plain.webm")
    page.reload()
    expect(page.locator(".result .name")).to_have_text([Path(hit.video).name for hit in others])
    page.go_back()
    expect(page.locator("#error")).to_contain_text("choose it again")
    page.set_input_files("#picture", {"name": "text.png", "mimeType": "image/png", "buffer": b"text"})
    expect(page.locator("#error")).to_contain_text("text.png cannot be read as a picture")
    assert len(library.videos) == 2 and not page.locator("#uploads li").count()


def test_a_watched_folder_fills_the_page_and_what_is_said_shows_as_text(page, serve, library, tmp_path, monkeypatch):
    monkeypatch.setattr(arrivals, "QUIET_S", 0)
    (folder := tmp_path / "watched").mkdir()
    (folder / "talk.vtt").write_text("WEBVTT\n\n00:01.000 --> 00:03.000\nmind the gap &lt;3 &amp;lt; =1+1\n")
    page.goto((client := serve(library, watch=[folder])).url)
    expect(page.locator("#videos .row")).to_have_count(2)
    write_scenes(tmp_path / "talk.webm", 4, seed=5).rename(folder / "talk.webm")
    expect(page.locator("#videos .row")).to_have_count(3)
    search(page, '"the gap"')
    for place in (".result .speech", "#spoken"):
        expect(page.locator(place)).to_have_text(f"Said: “{SAID}”")
    (hit,) = client.json("GET", "/search", {"query": '"the gap"'})
    assert [hit] == client.json("GET", f"/videos/{hit['id']}/find", {"query": '"the gap"'})
    assert (hit["matched"], hit["words"]) == ("speech", SAID)
    page.click("#collect")
    page.click("#collected-tab")
    assert f"speech,{SAID}" in Path(download(page, "CSV").path()).read_text(encoding="utf-8")


def test_boxes_lie_on_their_things_in_an_upright_video_between_bars(page, serve, zero_shot, tmp_path):
    """A white square steps down a portrait video that is stored on its side."""

    def picture(at_s):
        frame = np.full((160, 80, 3), 40, np.uint8)
        frame[20 + 40 * int(at_s) :][:20, 20:40] = 255
        return frame

    (folder := tmp_path / "videos").mkdir()
    write_video(folder / "phone.mp4", np.arange(12) / 4, picture, turn=90)
    squares = [[0.25, (20 + 40 * at) / 160, 0.5, (40 + 40 * at) / 160] for at in range(3)]
    SceneGraph(
        frame_times_s=[0.5, 1.5, 2.5],
        labels=["<i>square", "wall", "on"],
        object_frame=[0, 1, 2] * 2,
        object_label=[0, 0, 0, 1, 1, 1],
        object_score=np.ones(6),
        object_box=squares + [[0, 0, 1, 1]] * 3,
        relation_subject=[0, 2],
        relation_predicate=[2, 2],
        relation_object=[3, 5],
        relation_score=np.ones(2),
    ).save(folder / "phone.safetensors")
    with Library(tmp_path / "library", "zero-shot", "cpu", create=True) as library:
        library.index(folder, graphs=folder)
        page.goto(f"{serve(library).url}/?video={next(iter(library.catalogue().entries))}")
        expect(page.locator("#triplets button")).to_have_text(["<i>square · on · wall"])
        page.wait_for_function("() => player.readyState >= 2")
        page.evaluate("player.controls = false")
        for at_s, count in [(0.5, 2), (1.5, 0), (2.5, 2)]:
            page.evaluate(f"new Promise((done) => ((player.onseeked = done), (player.currentTime = {at_s})))")
            expect(page.locator("#boxes div")).to_have_count(count)
        expect(page.locator("#boxes div").first).to_have_text(re.compile("<i>square.*on wall"))
        box, player = (page.locator(each).first.bounding_box() for each in ("#boxes div", "#player"))
        scale, left = player["height"] / 160, player["x"] + (player["width"] - player["height"] / 2) / 2
        expected = {"x": left + 20 * scale, "y": player["y"] + 100 * scale, "width": 20 * scale, "height": 20 * scale}
        assert box == pytest.approx(expected, abs=1.5)
        page.uncheck("#show-boxes")
        expect(page.locator("#boxes div")).to_have_count(0)


def test_a_bundle_takes_a_video_and_keeps_nothing_of_it(serve, zero_shot, clips, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    data = (clips / "plain.webm").read_bytes()
    with Retriever("zero-shot", "cpu") as retriever:
        client = serve(retriever)

        def find(**files):
            return client.request("POST", "/find", {"query": "a door", "top_k": "1", **files}).json()

        (best,) = retriever.find(retriever.encode(clips / "plain.webm"), "a door", 1)
        for field in ("video", "features"):
            (found,) = find(**{field: ("mine.webm", data)})
            assert found["video"] == "mine.webm" and [found[key] for key in best._fields] == pytest.approx(list(best))
        assert find(video=("mine.mp4", b"text"))["detail"].startswith("mine.mp4 cannot be read as a video")
        assert "neither a video nor" in find(video=("notes.txt", b"text"))["detail"]
        assert "in the field `video`" in find()["detail"]
        monkeypatch.setattr(bundle_app, "MAX_VIDEO_S", 10)
        assert "the limit here" in find(video=("mine.webm", data))["detail"]
    assert not list(tmp_path.iterdir())

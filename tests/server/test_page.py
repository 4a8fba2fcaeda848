"""The page, in headless Chromium."""

import json
import re
import threading
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from tbsg import Library
from tbsg.data.annotations import read_annotations
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.server import improving
from tests.helpers import TEXT, timeline_library
from tests.server.calls import SENTENCE, download, mark, search, send, set_ends
from tests.videos import write_scenes, write_video


def address(page):
    return {key: value for key, (value,) in parse_qs(urlsplit(page.evaluate("location.href")).query).items()}


def stored(client):
    return [(x["query"], x["start"], x["end"], x["verdict"]) for x in client.json("GET", "/marks")]


def expect_marks(page, count):
    expect(page.locator("#marks-tab")).to_have_text(f"Marks ({count})" if count else "Marks")


def test_results_play_names_stay_text_and_the_address_holds_it_all(page, serve, library):
    hits = library.search(SENTENCE)
    page.goto(serve(library).url)
    expect(page.locator("#size")).to_contain_text("2 videos")
    search(page)
    expect(page.locator(".result .name")).to_have_text([Path(hit.video).name for hit in hits])
    expect(page.locator("#status")).to_contain_text(SENTENCE)
    expect(page.locator(".result img").first).to_have_js_property("naturalWidth", 64)
    assert address(page) == {"query": SENTENCE}

    index = max(range(len(hits)), key=lambda index: hits[index].start)
    page.evaluate("player.addEventListener('playing', () => (window.playedFrom ??= player.currentTime))")
    page.evaluate("player.defaultPlaybackRate = player.playbackRate = 4")
    page.locator(".result").nth(index).click()
    page.wait_for_function(
        f"() => window.playedFrom && player.paused && player.currentTime >= {min(hits[index].end, 19.5)}"
    )
    assert page.evaluate("playedFrom") == pytest.approx(hits[index].start, abs=1.5) and hits[index].start > 5
    page.reload()
    expect(page.locator(".result").nth(index)).to_have_attribute("aria-current", "true")
    expect(page.locator("#player")).to_have_js_property("currentTime", hits[index].start)

    expect(page.locator("#curve")).to_have_attribute("points", re.compile(r"(\S+ ){1000}"))
    peak = next(hit for hit in hits if hit.video == hits[index].video and hit != hits[index])
    width = page.locator("#timeline").bounding_box()["width"]
    page.locator("#timeline").click(position={"x": width * (peak.start + peak.end) / 40, "y": 30})
    assert [float(address(page)[side]) for side in ("start", "end")] == pytest.approx([peak.start, peak.end], abs=0.01)
    page.go_back()
    expect(page.locator("#start")).to_have_attribute("aria-valuenow", f"{hits[index].start:g}")
    page.go_back(), page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("")
    expect(page.locator("#videos .row")).to_have_count(2)


def test_more_results_folders_namesakes_and_one_video(page, serve, zero_shot, tmp_path):
    for folder in "ab":
        (tmp_path / "videos" / folder).mkdir(parents=True)
    write_video(tmp_path / "videos/a/IMG.mp4", np.arange(8) / 4, lambda _: np.zeros((96, 48, 3), np.uint8))
    for seed in range(11):
        write_scenes(tmp_path / f"videos/b/{seed or 'IMG'}.mp4", 2, seed)
    with Library(tmp_path / "library", "zero-shot", "cpu", create=True) as library:
        library.index(tmp_path / "videos")
        page.goto(f"{serve(library).url}/?query=a+door")
        expect(page.locator(".result")).to_have_count(10)
        page.click("#more")
        expect(page.locator(".result")).to_have_count(len(library.search("a door", 20)))
        page.select_option("#folder", label="a (1)")
        expect(page.locator(".result .name")).to_have_text(["a/IMG.mp4"] * len(library.search("a door", folder="a")))
        expect(page.locator(".result img").first).to_have_css("object-fit", "contain")
        page.select_option("#folder", "")
        page.click("#videos-tab")
        page.fill("#named", "img")
        expect(page.locator("#videos .name")).to_have_text(["a/IMG.mp4", "b/IMG.mp4"])
        page.locator("#videos .row").last.click()
        page.click("#within")
        expect(page.locator("#everywhere")).to_contain_text("b/IMG.mp4")
        expect(page.locator(".result .name")).to_have_text(
            ["b/IMG.mp4"] * len(library.search("a door", video="b/IMG.mp4"))
        )


def test_a_result_is_corrected_and_marked_by_keyboard_and_mouse(page, serve, library):
    hits, client = library.search(SENTENCE), serve(library)
    page.goto(client.url)
    search(page)
    expect(page.locator(".result")).to_have_count(len(hits))

    def tab_to(selector):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        raise AssertionError(f"Tab never reaches {selector}")

    page.click("#wrong")
    expect(page.locator(".result .verdict").first).to_have_text("✗ wrong")
    page.get_by_role("searchbox").focus()
    tab_to(".result")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    tab_to("#start")
    for key in ("Home", "Shift+ArrowRight", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    tab_to("#right")
    page.keyboard.press("Space")
    expect_marks(page, 2)
    line, handle = page.locator("#timeline").bounding_box(), page.locator("#end").bounding_box()
    page.mouse.move(handle["x"] + 2, handle["y"] + 9)
    page.mouse.down()
    page.mouse.move(line["x"] + line["width"] / 4 + 2, handle["y"] + 9, steps=3)
    page.mouse.up()
    expect(page.locator("#said")).to_have_text("Mark changed.")

    page.goto(f"{serve(library).url}/?view=marks")  # Another port is another site to the browser.
    expect_marks(page, 2)
    found = read_annotations([download(page, "Download marks").path()])
    assert [span for each in found for span in each.wrong] == [pytest.approx(hits[0][1:3], abs=0.01)]
    (right,) = [each for each in found if each.spans]
    assert right.video.startswith(f"{Path(hits[1].video).name}@") and right.text == SENTENCE
    assert right.spans == (pytest.approx((1.2, right.duration_s / 4), abs=0.11),)


def test_any_span_is_marked_edited_deleted_and_undone_beside_a_colleague(page, serve, library, tmp_path):
    client = serve(library)
    video = client.json("GET", "/videos")[1]
    page.goto(f"{client.url}/?view=marks&video={video['id']}")
    page.click("#right")
    expect(page.get_by_role("alert")).to_contain_text("Say what happens")
    page.fill("#sentence", "a  door")
    set_ends(page, "0:02", 4.5)
    page.click("#right")
    expect_marks(page, 1)
    for side, time_s in (("start", 11), ("end", 13)):
        page.wait_for_function("() => player.readyState")
        page.evaluate(f"player.currentTime = {time_s}")
        page.click(f"#{side}-here")
    page.click("#right")
    expect_marks(page, 2)
    page.locator("#marks .row").last.click()
    expect(page.locator("#end-time")).to_have_value("0:04.5")
    page.fill("#sentence", "a gate")
    page.click("#update")
    expect(page.locator("#marks .name")).to_have_text(["a door", "a gate"])
    page.get_by_role("button", name="Delete the mark “a gate”").click()
    expect_marks(page, 1)
    page.click("#undo"), page.click("#undo")
    expect(page.locator("#marks .name")).to_have_text(["a door", "a door"])
    assert stored(client) == [("a door", 2, 4.5, "right"), ("a door", 11, 13, "right")]

    page.locator("#marks .row").first.click()
    set_ends(page, 10, 13)
    send(client, "PUT", f"/marks/{(theirs := client.json('GET', '/marks')[1])['id']}", theirs | {"end": 15})
    mark(client, video["id"], "a cat", verdict="absent")
    expect_marks(page, 3)
    page.click("#update")
    expect(page.get_by_role("alert")).to_contain_text("Someone else has changed this mark")
    assert stored(client)[1] == ("a door", 11, 15, "right")

    (tmp_path / "more.txt").write_text("plain 1 2##a cup\nnowhere 1 2##a cup\n")
    page.locator("#annotations").set_input_files(tmp_path / "more.txt")
    expect(page.locator("#imported li")).to_contain_text(["1 mark added", "more.txt line 2: The library has no video"])


def test_marks_that_a_browser_holds_move_into_the_library(page, serve, library):
    client = serve(library)
    ids, key = [client.json("GET", "/videos")[0]["id"], "gone"], f"tbsg marks {client.json('GET', '/about')['library']}"
    old = {"start": 1.5, "end": 3, "query": "a door", "vid": "plain", "duration": 20, "verdict": "wrong"}
    page.goto(f"{client.url}/health")
    held = {json.dumps([id, "a door", "1.0", "3.0"]): old for id in ids}
    page.evaluate("([key, held]) => localStorage.setItem(key, JSON.stringify(held))", [key, held])
    page.goto(client.url)
    expect_marks(page, 1)
    assert stored(client) == [("a door", 1.5, 3, "wrong")]
    assert list(json.loads(page.evaluate("key => localStorage.getItem(key)", key))) == list(held)[1:]


def test_a_read_only_page_cuts_collects_and_exports(page, serve, library):
    client = serve(library, read_only=True)
    video = client.json("GET", "/videos")[0]
    page.goto(f"{client.url}/?view=collected&video={video['id']}&start=9&end=12")
    page.click("#collect")
    expect(page.locator("#right, #add").filter(visible=True)).to_have_count(0)
    set_ends(page, 4, 6)
    page.click("#collect")
    page.fill("#pad", "1")
    clip = download(page, "Save clip")
    frames = Frames(clip.path())
    assert clip.suggested_filename.endswith("_3.00-7.00.mp4") and frames.duration_s == pytest.approx(4, abs=0.05)
    assert np.abs(np.asarray(frames.at(0), float) - Frames(Path(video["video"])).at(3)).mean() < 12

    page.reload()
    page.get_by_role("button", name="Move up").last.click()
    rows = download(page, "CSV").path().read_text().splitlines()
    assert [row.rsplit(",", 6)[1:3] for row in rows[1:]] == [["4.000", "6.000"], ["9.000", "12.000"]]
    otio = timeline_library()
    for name, adapter in (("FCP XML", "fcp_xml"), ("EDL", "cmx_3600")):
        clips = otio.adapters.read_from_string(download(page, name).path().read_text(), adapter).find_clips()
        assert [(x.source_range.start_time.to_seconds(), x.duration().to_seconds()) for x in clips] == [(4, 2), (9, 3)]


def test_an_empty_library_is_filled_and_emptied(page, serve, zero_shot, tmp_path):
    (tmp_path / "bad.mp4").write_text("not a video")
    names = ["3:30 pm.mp4", 'he said "hi".mp4']
    files = [write_scenes(tmp_path / f"{seed}.mp4", 2, seed).read_bytes() for seed in range(2)]
    drop = """files => {
      const dataTransfer = new DataTransfer();
      for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
      document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    is_warned = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    with Library(tmp_path / "empty", "zero-shot", "cpu", create=True) as library:
        page.goto((client := serve(library)).url)
        expect(page.locator("#size")).to_contain_text("The library is empty")
        page.route("**/jobs/*", lambda route: route.abort(), times=1)
        given = [[name, list(data)] for name, data in zip([*names, "copy.mp4"], [*files, files[0]], strict=True)]
        assert page.evaluate(f"files => (({drop})(files), {is_warned})", given)
        page.locator("#files").set_input_files(tmp_path / "bad.mp4")
        states = ["Added", "Added", "Already in the library, as 3:30 pm.mp4", "cannot be read as a video"]
        expect(page.locator("#uploads li")).to_contain_text(states)
        assert not page.evaluate(is_warned) and sorted(Path(each).name for each in library.videos) == names

        for video in client.json("GET", "/videos"):
            mark(client, video["id"], video["name"])
        with page.expect_response(lambda response: response.request.method == "DELETE"):  # The list may change sooner.
            page.get_by_role("button", name="Remove 3:30 pm.mp4").click()
        expect(page.locator("#videos .name")).to_have_text(names[1:])
        assert (
            [path.name for path in (tmp_path / "empty/uploads").glob("*/*")]
            == names[1:]
            == [x[0] for x in stored(client)]
        )


def test_loading_no_match_and_errors(page, serve, library, monkeypatch):
    go, answer = threading.Event(), library.answer
    monkeypatch.setattr(library, "answer", lambda *arguments: go.wait(60) and answer(*arguments))
    monkeypatch.setattr("tbsg_runtime.base.defaults.MIN_SCORE", 1)
    page.goto(serve(library).url)
    search(page)
    expect(page.locator("#status")).to_have_text("Searching…")
    go.set()
    expect(page.locator("#status")).to_contain_text("Nothing matches")
    page.get_by_role("button", name="Show the best guesses").click()
    expect(page.locator("#moment")).to_be_visible()
    search(page, "door " * 100)
    expect(page.get_by_role("alert")).to_contain_text("Shorten it")
    expect(page.locator(".result")).to_have_count(0)
    page.context.set_offline(True)
    search(page)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect(page.locator("#status")).to_contain_text("Nothing matches")
    expect(page.locator("#error")).to_be_hidden()


def test_a_phone_signs_in_and_out_of_two_servers_and_needs_no_sideways_scrolling(page, serve, library):
    page.set_viewport_size({"width": 320, "height": 640})
    urls = [serve(library, token=token).url for token in ("secret", "other")]
    for url, token, alert in ((0, "guess", "That is not this server's token."), (0, "secret", ""), (1, "other", "")):
        assert page.goto(urls[url]).request.header_value("cookie") is None
        page.fill("#token", token)
        with page.expect_request("**/session") as asked:
            page.keyboard.press("Enter")
        assert asked.value.header_value("cookie") is None
        expect(page.locator("#error" if alert else "#size")).to_contain_text(alert or "2 videos")
    page.goto(urls[0])
    search(page, "x" * 60)
    expect(page.locator("#player")).to_have_js_property("videoWidth", 64)
    page.locator("#end").press("End")
    page.click("#right"), page.click("#collect")
    for tab in ("results", "videos", "marks", "collected"):
        page.click(f"#{tab}-tab")
        expect(page.locator(f"#{tab} .row").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.click("#sign-out")
    expect(page.locator("#login")).to_be_visible()
    assert len(page.context.cookies()) == 1


def test_improving_switches_to_a_better_model_and_back(page, serve, zero_shot, tmp_path, monkeypatch):
    """Synthetic rows, in which each marked moment stands out in a way that the training-free model cannot know."""
    settings = [*TEXT, "model.from_zero_shot=false", "graph.enabled=false", "train.epochs=25", "train.validation=0"]
    monkeypatch.setattr(improving, "COMMAND", (*improving.COMMAND, *(f"--set={each}" for each in settings)))
    rng, folder = np.random.default_rng(0), tmp_path / "features"
    with Library(tmp_path / "library", "zero-shot:siglip2", "cpu", create=True) as library:
        rows_spec, starts = library.retriever.spec.rows, rng.integers(2, 20, size=12).tolist()
        sign = rng.standard_normal(rows_spec.width)
        folder.mkdir()
        for index, start in enumerate(starts):
            rows = rng.standard_normal((30, rows_spec.width))
            rows[start : start + 7] += sign
            np.save(folder / f"{index:02}.npy", rows.astype(np.float16))  # as the library keeps them
        library.index(folder)
        client, before = serve(library), library.search("a door")
        for video, start in zip(client.json("GET", "/videos"), starts, strict=True):
            mark(client, video["id"], "a door", start - 0.5, start + 6.5)
        page.goto(f"{client.url}/?view=marks")
        page.click("#improve")
        expect(page.locator("#verdict")).to_contain_text("Step 1 of", timeout=120_000)
        assert library.search("a door") == before and send(client, "POST", "/improve").status == 409
        expect(page.locator("#training")).to_be_hidden(timeout=400_000)
        expect(page.locator("#verdict")).to_contain_text("has switched")
        was, now = (float(cell[:-1]) for cell in page.locator("#report tbody tr").last.locator("td").all_inner_texts())
        assert now > was and library.retriever.spec.origin == "trained"
        assert client.json("GET", "/search", {"query": "a door"})[0]["score"] != before[0].score

        page.click("#switch-back")
        expect(page.locator("#verdict")).to_contain_text("earlier model is in use", timeout=120_000)
        assert library.search("a door") == before and len(stored(client)) == 12

"""The page, in headless Chromium."""

import os
import re
import shutil
import threading
from hashlib import sha256
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tbsg import Library
from tbsg.data.annotations import read_annotations
from tests.videos import write_scenes

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
SENTENCE = "<script>alert(1)</script> a door"

pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """No test may meet a script error, a dialog, or a request to another site."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on(
            "request",
            lambda request: "//127.0.0.1:" in request.url or request.url[:5] == "data:" or faults.append(request),
        )
        yield page
    assert not faults


@pytest.fixture(autouse=True)
def always_answer(monkeypatch):
    monkeypatch.setattr("tbsg_runtime.base.defaults.MIN_SCORE", 0)


def search(page, sentence=SENTENCE):
    page.get_by_role("searchbox").fill(sentence)
    page.keyboard.press("Enter")


def test_results_play_and_names_stay_text(page, serve, library):
    hits = library.search(SENTENCE)
    page.goto(serve(library).url)
    expect(page.get_by_role("status")).to_contain_text("2 videos")
    search(page)
    expect(page.locator(".result .name")).to_have_text([Path(hit.video).name for hit in hits])
    expect(page.get_by_role("status")).to_contain_text(SENTENCE)
    expect(page.locator(".result img").first).to_have_js_property("naturalWidth", 64)

    index = max(range(len(hits)), key=lambda index: hits[index].start)
    page.evaluate("player.addEventListener('playing', () => (window.playedFrom = player.currentTime))")
    page.evaluate("player.defaultPlaybackRate = player.playbackRate = 4")
    page.locator(".result").nth(index).click()
    expect(page.locator("#player")).to_have_js_property("paused", True)
    assert page.evaluate("playedFrom") == pytest.approx(hits[index].start, abs=1.5) and hits[index].start > 5
    assert page.evaluate("player.currentTime") >= min(hits[index].end, 19.5)
    expect(page.locator("#triplets li").first).to_contain_text("person ·")
    expect(page.locator("#curve")).to_have_attribute("points", re.compile(r"(\S+ ){1000}"))


def test_marks_by_keyboard_and_mouse_become_annotations(page, serve, library, tmp_path):
    hits = library.search(SENTENCE)
    page.goto(url := serve(library).url)
    search(page)
    expect(page.locator(".result")).to_have_count(len(hits))
    expect(page.locator("#download")).to_be_disabled()

    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        raise AssertionError(f"Tab never reaches {selector}")

    tab_to(".result")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    tab_to("#start")
    for key in ("Home", "Shift+ArrowRight", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    tab_to("#right")
    page.keyboard.press("Space")
    line, handle = page.locator("#timeline").bounding_box(), page.locator("#end").bounding_box()
    page.mouse.move(handle["x"] + 2, handle["y"] + 9)
    page.mouse.down()
    page.mouse.move(line["x"] + line["width"] / 4 + 2, handle["y"] + 9, steps=3)
    page.mouse.up()
    page.locator(".result").first.click()
    page.get_by_role("button", name="✗ Wrong").click()

    page.goto(url)
    search(page)
    expect(page.locator(".verdict").first).to_have_text("✗ wrong")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download marks (1)").click()
    download.value.save_as(tmp_path / "marks.jsonl")
    (mark,) = read_annotations([tmp_path / "marks.jsonl"])
    video = Path(hits[1].video)
    assert (mark.video, mark.text) == (f"{video.name}@{sha256(video.read_bytes()).hexdigest()[:16]}", SENTENCE)
    assert mark.spans[0] == pytest.approx((1.2, mark.duration_s / 4), abs=0.11)


def test_an_empty_library_is_filled_by_upload(page, serve, zero_shot, tmp_path):
    (tmp_path / "bad.mp4").write_text("not a video")
    with Library(tmp_path / "empty", "zero-shot", create=True) as library:
        page.goto(serve(library).url)
        expect(page.get_by_role("status")).to_contain_text("The library is empty")
        page.locator("#files").set_input_files([tmp_path / "bad.mp4", write_scenes(tmp_path / "good.webm")])
        expect(page.locator("#uploads li")).to_have_text([re.compile("cannot be read as a video"), "good.webmAdded"])
        expect(page.get_by_role("status")).to_contain_text("1 video to search")


def test_loading_no_match_and_errors(page, serve, library, monkeypatch):
    go, answer = threading.Event(), library.answer
    monkeypatch.setattr(library, "answer", lambda *arguments: go.wait(60) and answer(*arguments))
    monkeypatch.setattr("tbsg_runtime.base.defaults.MIN_SCORE", 1)
    page.goto(serve(library).url)
    search(page)
    expect(page.get_by_role("status")).to_have_text("Searching…")
    go.set()
    expect(page.get_by_role("status")).to_contain_text("Nothing matches")
    page.get_by_role("button", name="Show the best guesses").click()
    expect(page.locator("#moment")).to_be_visible()
    search(page, "door " * 100)
    expect(page.get_by_role("alert")).to_contain_text("Shorten it")
    expect(page.locator(".result")).to_have_count(0)
    page.context.set_offline(True)
    search(page)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_a_phone_logs_in_and_needs_no_sideways_scrolling(page, serve, library):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(serve(library, token="secret").url)
    for token, alert in (("guess", "That is not this server's token."), ("secret", "")):
        page.locator("#token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("#error")).to_have_text(alert)
    search(page, "x" * 90)
    expect(page.locator("#player")).to_have_js_property("videoWidth", 64)
    page.locator("#end").press("End")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

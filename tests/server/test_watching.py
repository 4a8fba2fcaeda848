"""What the page's player shows, for files as devices write them. Each frame carries its own number."""

import shutil

import av
import numpy as np
import pytest
from playwright.sync_api import expect

from tbsg import Library
from tests.runtime.test_odd_videos import joined, zeroed
from tests.server.calls import get, search, set_ends
from tests.videos import numbered_picture, read_number, remux, write_numbered

PIXELS = """() => {
  const context = new OffscreenCanvas(96, 48).getContext("2d");
  context.drawImage(player, 0, 0, 96, 48);
  return [...context.getImageData(0, 12, 96, 1).data];
}"""
EIGHT_S, HLG = range(80), {"pix_fmt": "yuv420p10le", "colorspace": 9, "color_primaries": 9, "color_trc": 18}


def write_odd_videos(folder):
    def write(name, *arguments, numbers=EIGHT_S, **options):
        return write_numbered(folder / name, numbers, *arguments, **options)

    def delay(place, packet):
        packet.pts += int(30 / packet.time_base) * (place == 21)

    remux(plain := write("plain.mp4"), folder / "stray-timestamp.mp4", delay)
    write("b-frames.avi", options={"g": "12", "b_strategy": "0"})
    write("camera.m2ts", sound=("ac3", 48000, "5.1(side)", 0))
    write("camera.mxf", "mpeg2video", 25, numbers=range(200), picture=lambda n: numbered_picture(n * 2 // 5))
    write(
        "dvd.mpg",
        "mpeg2video",
        25,
        numbers=range(200),
        picture=lambda n: numbered_picture(n * 2 // 5),
        sound=("mp2", 44100, "stereo", 0),
    )
    write("hevc.mov", "libx265", options={"x265-params": "log-level=none:keyint=12"})
    write("hlg.mp4", **HLG)
    write("late-start.mkv", first_stamp_s=20)
    write("late-sound.mkv", sound=("aac", 48000, "stereo", 2))
    write("ac3-sound.mp4", sound=("ac3", 48000, "stereo", 0))
    write("sound-44100.mp4", sound=("aac", 44100, "mono", 0))
    joined(folder / "joined.ts", (1, 1)), joined(folder / "jump.ts", (1, 600))
    zeroed(write("one-bad-packet.mp4", options={"g": "1"}), [26])
    mute = write("undecodable.mkv", sound=("ac3", 48000, "mono", 0))
    mute.write_bytes(mute.read_bytes().replace(b"A_AC3", b"A_XYZ"))
    flipped = write("flipped.mp4", picture=lambda n: numbered_picture(n)[:, ::-1].copy())
    remux(flipped, folder / "mirrored.mp4", prepare=lambda stream: stream.set_display_rotation(0, hflip=True))
    write(flipped.name, numbers=[0])
    with av.open(str(folder / "still-first.mp4"), "w") as output:
        containers = [av.open(str(each)) for each in (flipped, plain)]
        streams = [output.add_stream_from_template(each.streams.video[0]) for each in containers]
        for container, stream in zip(containers, streams, strict=True):
            for packet in (each for each in container.demux() if each.size):
                packet.stream = stream
                output.mux(packet)
    flipped.unlink()


@pytest.fixture
def library_of(zero_shot, tmp_path):
    """Its videos are whatever has been written into `tmp_path / "videos"`."""
    (tmp_path / "videos").mkdir()
    with Library(tmp_path / "library", "zero-shot", "cpu", create=True) as library:
        yield lambda: (library.index(tmp_path / "videos"), library)[1]


def expect_frame(page, number, at_s=None):
    """The picture can follow the clock by a frame of the screen."""
    tenths = number if at_s is None else 10 * at_s
    page.wait_for_function(
        f"() => player.readyState > 1 && !player.seeking && Math.abs(10 * player.currentTime - {tenths}) < 1"
    )
    for _ in range(100):
        if abs((shown := read_number(np.reshape(page.evaluate(PIXELS), (1, 96, 4)))) - number) <= 1:
            return
        page.wait_for_timeout(20)
    raise AssertionError(f"{page.inner_text('#name')} shows frame {shown}, not {number}")


def play_to_the_end_of_the_moment(page, end_s):
    page.evaluate("player.defaultPlaybackRate = player.playbackRate = 8")
    page.click("#replay")
    page.wait_for_function(f"() => player.paused && player.currentTime >= {end_s}")


def test_every_video_shows_its_hit_and_seeks_and_sounds(page, serve, library_of, tmp_path):
    write_odd_videos(tmp_path / "videos")
    client = serve(library_of())
    videos = client.json("GET", "/videos")
    assert len(videos) == 18
    page.goto(f"{client.url}/?view=collected")
    for video in videos:
        (hit,) = client.json("GET", "/search", {"query": "a door", "video": video["id"], "top_k": 1})
        place = f"?view=collected&video={video['id']}&start={hit['start']}&end={hit['end']}"
        page.evaluate("place => (history.pushState(null, '', place), dispatchEvent(new Event('popstate')))", place)
        expect(page.locator("#name")).to_have_text(video["name"])
        expect_frame(page, round(10 * hit["start"]))
        for end_s in (5.5, 3):
            set_ends(page, end=end_s)
            expect_frame(page, 10 * end_s)
        if "sound" in video["name"] or video["name"] in ("camera.m2ts", "dvd.mpg", "one-bad-packet.mp4"):
            set_ends(page, start=2)
            play_to_the_end_of_the_moment(page, 3)
            assert bool(page.evaluate("player.webkitAudioDecodedByteCount")) == ("bad" not in video["name"])
        assert video["name"] != "plain.mp4" or page.evaluate("player.src").endswith("/file")


def test_a_long_video_is_converted_only_near_the_playhead(page, serve, library_of, tmp_path):
    path = tmp_path / "videos/long.mkv"
    write_numbered(path, [*range(300), *range(36_000, 36_400)], picture=lambda n: numbered_picture(n % 1000))
    client, asked = serve(library_of()), []
    page.on("request", lambda request: "/stream" in request.url and asked.append(request.url.partition("?")[2]))
    page.goto(f"{client.url}/?video={(id := client.json('GET', '/videos')[0]['id'])}&start=3605&end=3627")
    expect_frame(page, 50, at_s=3605)
    expect(page.locator("#start-time")).to_have_value("1:00:05.0")
    assert asked == ["start=3605&end=3625"]
    play_to_the_end_of_the_moment(page, 3627)
    assert asked[1:] == ["start=3625&end=3640"]
    set_ends(page, "0:10", "0:12,5")
    expect_frame(page, 125)
    assert get(client, f"/videos/{id}/stream?start=0&end=3600").status == 422


def test_faults_give_their_true_reason_and_clear(page, serve, library_of, tmp_path):
    path = write_numbered(tmp_path / "videos/a.avi", range(300))
    np.save(tmp_path / "videos/rows.npy", np.ones((9, library_of().retriever.spec.rows.width), np.float32))
    client = serve(library := library_of(), token="first")
    video, rows = (each["id"] for each in client.json("GET", "/videos"))
    reason = page.locator("#unplayable")

    def sign_in(token):
        page.fill("#token", token)
        page.keyboard.press("Enter")
        expect(page.locator("#login")).to_be_hidden()

    page.goto(f"{client.url}/?video={rows}")
    sign_in("first")
    expect(reason).to_contain_text("indexed from features")
    away = path.rename(tmp_path / "away.avi")
    page.goto(f"{client.url}/?video={video}&start=1&end=2")
    expect(reason).to_contain_text(f"no longer at {path}")
    shutil.copy(away, path)
    expect_frame(page, 10)

    page.context.set_offline(True)
    set_ends(page, 25, 26)
    expect(reason).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect_frame(page, 260)
    expect(page.locator("#error, #unplayable, #changed").filter(visible=True)).to_have_count(0)

    client.stop()
    serve(library, token="second", port=client.port)
    set_ends(page, 3, 4)
    expect(reason).to_contain_text("needs its token")
    write_numbered(path, range(300), picture=lambda n: numbered_picture(n + 1000))
    sign_in("second")
    expect(page.locator("#changed")).to_be_visible()
    expect_frame(page, 1040, at_s=4)
    search(page)
    expect(page.locator(".result").first).to_be_visible()

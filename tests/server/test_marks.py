"""Marks and uploads over HTTP and on the command line."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import pytest

from tbsg import Library, TbsgError
from tbsg.data.annotations import read_annotations
from tbsg_runtime.library.marks import TIDY_EVERY
from tests.server.calls import downloaded_marks, finished, get, mark, send, start, upload
from tests.videos import write_scenes


@pytest.fixture
def namesakes(zero_shot, tmp_path):
    for seed, folder in enumerate("ab"):
        (tmp_path / "videos" / folder).mkdir(parents=True)
        write_scenes(tmp_path / "videos" / folder / "IMG_0001.mp4", 6, seed)
    with Library(tmp_path / "library", "zero-shot", "cpu", create=True) as library:
        library.index(tmp_path / "videos")
        yield library


def test_marks_keep_to_their_video_through_a_move_a_rename_and_a_change(serve, namesakes, tbsg):
    client = serve(namesakes)
    first, second = client.json("GET", "/videos")
    (
        mark(client, first["id"]),
        mark(client, first["id"], start=3, end=99),
        mark(client, first["id"], start=0, verdict="wrong"),
    )
    mark(client, second["id"], verdict="wrong"), mark(client, second["id"], "a cat", verdict="absent")
    Path("marks.jsonl").write_bytes(get(client, "/marks.jsonl").data)
    names = [f"{x}/IMG_0001.mp4@{sha256(Path(f'videos/{x}/IMG_0001.mp4').read_bytes()).hexdigest()[:16]}" for x in "ab"]
    assert [(x.video, x.spans, x.wrong, x.absent) for x in read_annotations([Path("marks.jsonl")])] == [
        (names[0], ((1, 2), (3, first["duration_s"])), ((0, 2),), False),
        (names[1], (), ((1, 2),), False),
        (names[1], (), (), True),
    ]
    client.stop()

    Path("library").rename("moved")
    Path("videos/a/IMG_0001.mp4").rename("videos/renamed.mp4")
    kept = shutil.copy("videos/b/IMG_0001.mp4", "kept.mp4")
    write_scenes(Path("videos/b/IMG_0001.mp4"), 6, seed=9)
    with Library("moved", backend="cpu") as moved:
        moved.index("videos", purge=True)
        client = serve(moved)
        found = [(x["label"], bool(x["video"])) for x in client.json("GET", "/marks")]
        assert found == [("renamed.mp4", True)] * 3 + [("b/IMG_0001.mp4", False)] * 2
        assert downloaded_marks(client)[1]["vid"] == names[1]
        shutil.copy(kept, "videos/back.mp4")
        moved.index("videos")
        assert all(x["video"] for x in client.json("GET", "/marks"))


def test_two_servers_edit_at_once_and_lose_nothing(serve, library):
    with Library(library.location, backend="cpu") as other, ThreadPoolExecutor(4) as pool:
        clients = [serve(library), serve(other)]
        video, total = clients[0].json("GET", "/videos")[0]["id"], TIDY_EVERY + 2
        made = list(pool.map(lambda n: mark(clients[n % 2], video, f"door {n}"), range(total)))
        assert {x["query"] for x in clients[1].json("GET", "/marks")} == {f"door {n}" for n in range(total)}
        path = f"/marks/{made[0]['id']}"
        answers = list(pool.map(lambda n: send(clients[n % 2], "PUT", path, made[0] | {"end": 3 + n}), range(4)))
        assert sorted(each.status for each in answers) == [200, 409, 409, 409]
        assert send(clients[0], "DELETE", f"{path}?revision=1").status == 409
        assert next(each.json() for each in answers if each.status == 200) in clients[0].json("GET", "/marks")


def test_bad_marks_are_told_why_and_a_read_only_server_takes_none(serve, library):
    client = serve(library)
    good = mark(client, client.json("GET", "/videos")[0]["id"])
    for change, status, words in [
        ({}, 409, "already"),
        ({"start": 5, "end": 5}, 422, "end after"),
        ({"start": 50, "end": 60}, 422, "lasts"),
        ({"query": " "}, 422, "empty"),
        ({"verdict": "maybe"}, 422, "verdict"),
        ({"video": "gone"}, 404, "no such video"),
    ]:
        response = send(client, "POST", "/marks", good | change)
        assert response.status == status and words in response.json()["detail"]
    client, path = serve(library, read_only=True), f"/marks/{good['id']}?revision=1"
    calls = [("PUT", path), ("DELETE", path), *(("POST", x) for x in ("/marks", "/improve", "/improve/undo"))]
    assert {send(client, *call, good).status for call in calls} == {403}
    assert client.request("POST", "/marks/import", {"file": ("a.txt", b"plain 1 5##a cat")}).status == 403
    assert send(client, "DELETE", f"/videos/{good['video']}").status == 405 and client.json("GET", "/marks") == [good]


def test_the_command_imports_what_it_prints_and_never_guesses_between_namesakes(namesakes, tbsg):
    rows = ["a/IMG_0001.mp4,0:01,0:02.5,a door,right", "b/IMG_0001,1,2,a door,wrong", "IMG_0001,1,2,a cat,right"]
    Path("marks.csv").write_text("\n".join(["video,start,end,query,verdict", *rows]))
    status, out, err = tbsg("marks", "library", "--import", "marks.csv")
    assert (status, out) == (1, "2 added, 0 already there, 1 failed\n") and "line 4: IMG_0001 could be" in err
    Path("again.jsonl").write_text(printed := tbsg("marks", "library")[1])
    assert json.loads(printed.splitlines()[0])["relevant_windows"] == [[1, 2.5]]
    assert tbsg("marks", "library", "--import", "again.jsonl")[:2] == (0, "0 added, 2 already there, 0 failed\n")
    status, _, err = tbsg("improve", "library")
    assert status == 1 and "The library has 1, in 1" in err
    assert "nothing to undo" in tbsg("improve", "library", "--undo")[2]


def test_a_search_keeps_to_a_folder_or_a_video(serve, namesakes, tbsg):
    client = serve(namesakes)
    first, second = client.json("GET", "/videos")
    assert [(x["label"], x["videos"]) for x in client.json("GET", "/folders")] == [("a", 1), ("b", 1)]
    assert (
        client.json("GET", "/videos", {"folder": "b"}) == client.json("GET", "/videos", {"name": "B/img"}) == [second]
    )
    for only in ({"folder": "videos/b/"}, {"folder": "b"}, {"video": second["id"]}, {"video": "b/IMG_0001.mp4"}):
        assert {x["video"] for x in client.json("GET", "/search", {"query": "a door", **only})} == {second["video"]}
    found = json.loads(tbsg("search", "library", "a door", "--folder=videos/a", "--min-score=0", "--json")[1])
    assert {x["video"] for x in found} == {first["video"]}
    for only, words in (({"folder": "ideos"}, "no videos in"), ({"video": "IMG_0001.mp4"}, "could be")):
        with pytest.raises(TbsgError, match=words):
            namesakes.search("a door", **only)


def test_an_empty_library_is_started_and_an_upload_outlives_a_kill(zero_shot, serve, tmp_path):
    stuck = "import time, tbsg; tbsg.Library.index = lambda *_: time.sleep(600)"
    process, client = start(tmp_path / "new", "--create", before=stuck)
    with process:
        try:
            data = write_scenes(tmp_path / "a.mp4", 4).read_bytes()
            job = client.json("POST", "/videos", {"file": ("a.mp4", data)})["job"]
            assert "pip install" in send(client, "POST", "/improve").json()["detail"]
        finally:
            process.kill()
    with Library(tmp_path / "new", backend="cpu") as library:
        done = finished(client := serve(library), job)
        assert get(client, f"/videos/{done['id']}/file").data == data and not done["duplicate_of"]
        assert finished(serve(library), job)["id"] == done["id"]
        assert [upload(client, name, data)["duplicate_of"] for name in ("a.mp4", "b.mp4")] == ["a.mp4"] * 2
        assert [path.name for path in (tmp_path / "new/uploads").glob("*/*")] == ["a.mp4"]


def test_only_uploads_can_be_removed(serve, library, clips):
    client = serve(library, uploads=clips.parent)
    assert send(client, "DELETE", f"/videos/{client.json('GET', '/videos')[0]['id']}").status == 403

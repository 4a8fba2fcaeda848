import io
import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tbsg import Library, Retriever
from tbsg.data.survey import DataFiles, open_dataset
from tbsg_runtime.bench.http import Client
from tbsg_runtime.io.video.frames import Frames
from tests.helpers import write_sample
from tests.server.calls import get, start, until, upload
from tests.videos import write_scenes

QUERY = {"query": "a person opens the door."}


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.request("GET", "/metrics").data.decode())
    return sum(s.value for family in families for s in family.samples if (s.name, s.labels) == (name, labels))


def test_search_and_find_answer_as_python_does(serve, library, clips, tbsg):
    client = serve(library)
    hits = client.json("GET", "/search", {**QUERY, "top_k": 3})
    ids = [hit.pop("id") for hit in hits]
    assert hits == [hit.as_json(QUERY["query"]) for hit in library.search(QUERY["query"], 3)]
    expected = tbsg("find", "zero-shot", hits[0]["video"], QUERY["query"], "--min-score=0", "--json", "--backend=cpu")
    found = client.json("GET", f"/videos/{ids[0]}/find", QUERY)  # from rows that were stored in half precision
    assert {each.pop("id") for each in found} == {ids[0]}
    assert found == [each | {"score": pytest.approx(each["score"], rel=0.01)} for each in json.loads(expected[1])]

    scores = np.array(client.json("GET", f"/videos/{ids[0]}/timeline", QUERY))
    duration_s = client.json("GET", f"/videos/{ids[0]}")["duration_s"]
    assert scores[int((hits[0]["start"] + hits[0]["end"]) / 2 / duration_s * len(scores))] == scores.max()
    assert scores.max() == pytest.approx(hits[0]["score"], abs=1e-4)
    assert client.json("GET", f"/videos/{ids[0]}/triplets", {"start": 2, "end": 9}) == []
    for stage in ("text", "shortlist", "read", "localiser", "decoding"):
        assert metric(client, "tbsg_stage_seconds_count", stage=stage) == 1
    assert metric(client, "tbsg_request_seconds_count", route="/videos/{id}/find", status="200") == 1


def test_files_come_in_ranges_and_only_from_the_library(serve, library, clips):
    client = serve(library)
    for video in client.json("GET", "/videos"):
        part = get(client, f"/videos/{video['id']}/file", Range="bytes=100-299")
        assert (part.status, part.data) == (206, Path(video["video"]).read_bytes()[100:300])
        picture = Image.open(io.BytesIO(get(client, f"/videos/{video['id']}/thumbnail?at=7").data))
        assert np.abs(np.asarray(picture, float) - Frames(Path(video["video"])).at(7)).mean() < 12
    private = str(clips / "private.txt").replace("/", "%2F")
    for path in (f"/videos/{private}/file", "/videos/private.txt/file", "/page/..%2Fguard.py", "/page/%2e%2e/guard.py"):
        assert get(client, path).status == 404


@pytest.mark.parametrize(
    ("fields", "message"),
    [({}, "query"), ({"query": " "}, "empty"), ({"query": "x" * 3000}, "limit"), ({**QUERY, "top_k": 0}, "top_k")],
)
def test_a_bad_request_is_told_why(serve, library, fields, message):
    response = serve(library).request("GET", "/search", fields)
    assert response.status == 422 and message in response.json()["detail"]


def test_other_sites_and_names_are_refused(serve, library):
    client = serve(library)
    assert get(client, "/videos", Origin=client.url).status == get(client, "/videos", Host="localhost:9").status == 200
    for headers in (
        *({"Host": host} for host in ("example.test", "127.0.0.1.example.test", "example.test@localhost", "")),
        *({"Origin": origin} for origin in ("http://example.test", "http://127.0.0.1:1", "null")),
    ):
        assert get(client, "/videos", **headers).status == 403
    assert get(client, "/videos").headers["Cross-Origin-Resource-Policy"] == "same-origin"


def test_a_token_guards_all_that_tells_of_the_videos(serve, library, tbsg):
    client = serve(library, token="a-long-secret")
    video = client.json("GET", "/videos")[0]["id"]
    for path, methods in client.json("GET", "/openapi.json")["paths"].items():
        for method in methods:
            status = Client(client.url, "wrong").request(method.upper(), re.sub("{.*}", video, path)).status
            assert status == (200 if path == "/health" else 401)
    assert get(client, "/page/../videos").status in (401, 404) and get(client, "/").status == 200
    cookie = client.request("POST", "/session").headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "a-long-secret" not in cookie
    assert get(client, f"/videos/{video}/file", Cookie=cookie.split(";")[0], Host="videos.example.test").status == 200
    status, _, err = tbsg("serve", library.location, "--host", "0.0.0.0")
    assert status == 1 and "TBSG_TOKEN" in err


def test_the_api_docs_load_nothing_from_elsewhere(serve, library):
    client = serve(library)
    links = re.findall(r'(?:src|href)="([^"]+)"', get(client, "/docs").data.decode())
    assert len(links) >= 2 and all(link[0] == "/" and get(client, link).status == 200 for link in links)


def test_waiting_searches_share_a_batch_and_a_full_queue_answers_at_once(serve, library, monkeypatch):
    sentences = [f"a person opens door {index}" for index in range(7)]
    expected = [[hit.score for hit in library.search(sentence)] for sentence in sentences]
    sizes, go, answer = [], threading.Event(), library.answer
    monkeypatch.setattr(library, "answer", lambda each, clock: (sizes.append(len(each)), go.wait(), answer(each))[2])
    client = serve(library, queue=5)
    with ThreadPoolExecutor(7) as pool:
        try:
            calls = []
            for sentence in sentences:
                calls.append(pool.submit(client.json, "GET", "/search", {"query": sentence}))
                until(lambda: len(sizes) == min(2, len(calls)))  # One for each worker, and the rest wait.
            until(lambda: metric(client, "tbsg_waiting_requests", queue="search") == 5)
            refused = client.request("GET", "/search", QUERY)
            assert (refused.status, refused.headers["Retry-After"], get(client, "/health").status) == (429, "1", 200)
        finally:
            go.set()
        assert [[hit["score"] for hit in call.result()] for call in calls] == expected and sizes == [1, 1, 5]


def test_uploads(serve, library, tmp_path):
    client, folder = serve(library, max_body_bytes=1 << 20), Path(library.location, "uploads")
    first, second = (write_scenes(tmp_path / f"{seed}.mp4", seed=seed).read_bytes() for seed in (7, 8))
    jobs = [upload(client, "../../up.mp4", data) for data in (first, second, first)]
    assert [(job["state"], job["progress"]) for job in jobs] == [("done", 1)] * 3 and jobs[0]["id"] == jobs[2]["id"]
    assert [get(client, f"/videos/{job['id']}/file").data for job in jobs[:2]] == [first, second]
    assert {job["id"] for job in jobs} <= {hit["id"] for hit in client.json("GET", "/search", {**QUERY, "top_k": 99})}

    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:12\n#EXTINF:12,\n{tmp_path / '7.mp4'}\n#EXT-X-ENDLIST\n".encode()
    for data in (b"not a video", playlist, b"ffconcat version 1.0\nfile up.mp4\n"):
        assert upload(client, "bad.mp4", data)["error"].startswith("bad.mp4 cannot be read")
    for name in ("page.html", ".hidden.mp4", "x" * 300 + ".mp4"):
        assert client.request("POST", "/videos", {"file": (name, first)}).status == 422
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["up.mp4"] * 2 and len(library.videos) == 4
    assert serve(library, read_only=True).request("POST", "/videos", {"file": ("a.mp4", first)}).status == 405


def test_uploads_move_with_their_library_and_marks_tell_namesakes_apart(serve, library, tmp_path, tbsg):
    client = serve(library)
    files = [write_scenes(tmp_path / "new.mp4", seconds).read_bytes() for seconds in (2, 3)]
    ids = [upload(client, "IMG_0001.unusual", data)["id"] for data in files]
    Path(library.location).rename("moved")
    with Library("moved", backend="cpu") as moved:
        client = serve(moved)
        assert [get(client, f"/videos/{id}/file").data for id in ids] == files
        assert upload(client, "IMG_0001.unusual", files[0])["id"] == ids[0] and len(moved.videos) == 4
        names = [client.json("GET", f"/videos/{id}")["annotation_id"] for id in ids]
    tbsg("extract", "moved/uploads", "--out=out")
    Path("marks.txt").write_text("".join(f"{name} 0 1##a door\n" for name in names))
    backbone = moved.retriever.spec.rows.backbone
    data = open_dataset(DataFiles(annotations=["marks.txt"], features=["out"], backbone=backbone))
    assert [data.videos[name].rows for name in names] == [2, 3]


def test_a_version_that_an_indexer_deletes_is_not_the_clients_fault(serve, library, monkeypatch):
    client, failures = serve(library), []
    video, database = client.json("GET", "/videos")[0]["id"], type(library.store._database)
    open_table = database.open_table

    def tidied_away(*arguments):
        if failures:
            raise RuntimeError(failures.pop())
        return open_table(*arguments)

    monkeypatch.setattr(database, "open_table", tidied_away)
    for path in ("/about", "/videos", f"/videos/{video}/find", "/search"):
        for count, status in ((3, 200), (99, 503)):
            failures[:] = ["lance error: Not found"] * count
            assert client.request("GET", path, QUERY).status == status


def test_an_empty_token_is_refused(tbsg, monkeypatch):
    monkeypatch.setenv("TBSG_TOKEN", "")
    status, _, err = tbsg("serve", "library", "--port=0")
    assert status == 1 and "token is empty" in err


@pytest.mark.parametrize("declared", [True, False])
def test_an_upload_past_the_limit_is_refused_before_it_ends(serve, library, declared):
    port = int(serve(library, max_body_bytes=1000).url.rpartition(":")[2])
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.mp4"\r\n\r\n' + b"x" * 2000
    rest = (
        b"Content-Length: 9999999999\r\n\r\n"
        if declared
        else b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(part), part)
    )
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(
            b"POST /videos HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n" + rest
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_shutdown_finishes_searches_and_uploads(library, tmp_path):
    slow = "import time, tbsg; f = tbsg.Library.answer; tbsg.Library.answer = lambda *a: time.sleep(0.7) or f(*a)"
    process, client = start(library.location, before=slow)
    with process, ThreadPoolExecutor(3) as pool:
        try:
            video = write_scenes(tmp_path / "late.mp4").read_bytes()
            calls = [pool.submit(client.json, "GET", "/search", QUERY) for _ in range(3)]
            until(lambda: metric(client, "tbsg_waiting_requests", queue="search") or calls[0].done())
            client.json("POST", "/videos", {"file": ("late.mp4", video)})
        finally:
            process.send_signal(signal.SIGTERM)
        assert all(call.result() for call in calls) and process.wait() == 0
    with Library(library.location) as reopened:
        assert len(reopened.videos) == 3


def test_a_bundle_is_served_without_torch(bundle, data, tmp_path, tbsg):
    folder = write_sample(tmp_path / "features", data, ["sample0"])
    files = [folder / "sample0.npy", folder / "sample0.safetensors"]
    features, graph = ((field, (p.name, p.read_bytes())) for field, p in zip(("features", "graph"), files, strict=True))
    process, client = start(bundle)
    with process:
        try:
            found = client.json("POST", "/find", [features, graph, *QUERY.items(), ("query", "a cup"), ("top_k", "1")])
            with Retriever(bundle, "cpu") as retriever:
                best = [retriever.find(retriever.encode(*files), each, 1)[0] for each in (QUERY["query"], "a cup")]
            np.testing.assert_allclose(
                sorted((e["start"], e["end"], e["score"]) for e in found), sorted(best), atol=1e-4
            )
            assert "Pass one" in client.request("POST", "/find", [features, *QUERY.items()]).json()["detail"]
            broken = client.request("POST", "/find", [("features", ("mine.npy", b"x")), graph, *QUERY.items()])
            assert broken.status == 422 and broken.json()["detail"].startswith("mine.npy cannot be read")
            status, out, _ = tbsg("serve-bench", "--url", client.url, "--seconds", 0.2, "--json")
            assert status == 0 and json.loads(out)["kind"] == "bundle"
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_serve_bench_counts_what_the_server_counts(serve, library, tbsg):
    client = serve(library, token="secret")
    options = ["serve-bench", "--url", client.url, "--seconds", 0.3, "--callers", 4]
    status, out, _ = tbsg(*options, "--token", "secret", "--json")
    result, served = json.loads(out), metric(client, "tbsg_request_seconds_count", route="/search", status="200")
    assert (status, result["statuses"]) == (0, {"200": served - 1})  # One request comes before the clock starts.
    assert result["total"]["p50_ms"] <= result["total"]["p99_ms"]
    assert tbsg(*options, "--token", "secret", "--p99-limit", 0)[0] == 3
    status, _, err = tbsg(*options)
    assert status == 1 and "needs its token" in err


def test_a_port_in_use_and_an_absent_server_are_errors(tbsg, bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = tbsg("serve", bundle, "--port", taken.getsockname()[1])
        assert status == 1 and "--port" in err
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        status, _, err = tbsg("serve-bench", "--url", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert status == 1 and "No tbsg server answers" in err

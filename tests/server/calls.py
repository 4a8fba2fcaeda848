"""What the server's tests do again and again."""

import json
import subprocess
import sys
import time
from pathlib import Path

import urllib3

from tbsg_runtime.bench.http import Client

SENTENCE = "<script>alert(1)</script> a door"


def get(client, path, **headers):
    return urllib3.request("GET", client.url + path, headers=headers, retries=False)


def send(client, method, path, body=None):
    return urllib3.request(method, client.url + path, json=body, retries=False)


def mark(client, video, query="a door", start=1, end=2, verdict="right"):
    said = {"video": video, "query": query, "start": start, "end": end, "verdict": verdict}
    response = send(client, "POST", "/marks", said)
    assert response.status == 201, response.data
    return response.json()


def downloaded_marks(client):
    return [json.loads(line) for line in get(client, "/marks.jsonl").data.splitlines()]


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def finished(client, job):
    return until(lambda: (now := client.json("GET", f"/jobs/{job}"))["state"] in ("done", "failed") and now)


def upload(client, name, data):
    return finished(client, client.json("POST", "/videos", {"file": (name, data)})["job"])


def start(*arguments, before=""):
    """`tbsg serve` in a process that has no torch."""
    code = f"import sys; sys.modules['torch'] = None; {before}\nfrom tbsg_cli.main import main; main()"
    command = [sys.executable, "-c", code, "serve", *map(str, arguments), "--port=0", "--backend=cpu"]
    process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    return process, Client(process.stdout.readline().strip(), connections=8)


def search(page, sentence=SENTENCE):
    page.get_by_role("searchbox").fill(sentence)
    page.keyboard.press("Enter")


def set_ends(page, start=None, end=None):
    for side, text in (("start", start), ("end", end)):
        if text is not None:
            page.fill(f"#{side}-time", str(text))
            page.keyboard.press("Enter")


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("button", name=name, exact=True).click()
    return started.value

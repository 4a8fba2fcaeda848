"""Real servers on free ports of this machine, each on a thread, and headless Chromium."""

import os
import shutil
import threading
from contextlib import ExitStack

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from tbsg import Library
from tbsg.data.annotations import read_annotations
from tbsg_runtime.bench.http import Client
from tbsg_runtime.server.bundle_app import bundle_app
from tbsg_runtime.server.library_app import library_app
from tbsg_runtime.server.run import listen
from tbsg_runtime.server.settings import Settings
from tests.videos import write_scenes

AWKWARD_NAME = "<img src=x onerror=alert(1)> & 'é\".webm"
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

expect.set_options(timeout=30_000)


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(served, **settings):
            settings = Settings(**{"port": 0, "read_annotations": read_annotations, **settings})
            listener = stack.enter_context(listen(settings))
            app = (library_app if isinstance(served, Library) else bundle_app)(served, settings)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
            thread = threading.Thread(target=server.run, args=([listener],))
            client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", settings.token, connections=32)
            thread.start()

            def stop():
                server.should_exit = True
                thread.join()

            client.stop, client.port = stop, listener.getsockname()[1]
            stack.callback(stop)
            return client

        yield start


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for seed, name in enumerate(["plain.webm", AWKWARD_NAME]):
        write_scenes(folder / name, seconds=20, seed=seed)
    (folder / "private.txt").write_text("not a video")
    return folder


@pytest.fixture(scope="session")
def indexed(zero_shot, clips, tmp_path_factory):
    with Library(folder := tmp_path_factory.mktemp("indexed"), "zero-shot", "cpu", create=True) as opened:
        opened.index(clips)
    return folder


@pytest.fixture
def library(indexed, tmp_path):
    with Library(shutil.copytree(indexed, tmp_path / "library"), backend="cpu") as opened:
        yield opened


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def page(browser, monkeypatch):
    """No test may meet a script error, a script's alert, or a request to another site. Every search has answers."""
    monkeypatch.setattr("tbsg_runtime.base.defaults.MIN_SCORE", 0)
    faults = []
    with browser.new_context() as context:
        context.add_init_script("{ const wait = setTimeout; setTimeout = (f, ms) => wait(f, ms == 2000 ? 250 : ms) }")
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("dialog", lambda dialog: (dialog.type == "alert" and faults.append(dialog), dialog.accept()))
        context.on("request", lambda each: "//127.0.0.1:" in each.url or each.url[:5] == "data:" or faults.append(each))
        yield context.new_page()
    assert not faults

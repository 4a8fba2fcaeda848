"""Real servers on free ports of this machine, each on a thread."""

import threading
from contextlib import ExitStack

import pytest
import uvicorn

from tbsg import Library
from tbsg_runtime.bench.http import Client
from tbsg_runtime.server.bundle_app import bundle_app
from tbsg_runtime.server.library_app import library_app
from tbsg_runtime.server.run import listen
from tbsg_runtime.server.settings import Settings
from tests.videos import write_scenes

AWKWARD_NAME = "<img src=x onerror=alert(1)> & 'é\".webm"


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(served, **settings):
            settings = Settings(port=0, **settings)
            listener = stack.enter_context(listen(settings))
            app = (library_app if isinstance(served, Library) else bundle_app)(served, settings)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
            thread = threading.Thread(target=server.run, args=([listener],))
            client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", settings.token, connections=32)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return client

        yield start


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for seed, name in enumerate(["plain.webm", AWKWARD_NAME]):
        write_scenes(folder / name, seconds=20, seed=seed)
    (folder / "private.txt").write_text("not a video")
    return folder


@pytest.fixture
def library(zero_shot, clips, tmp_path):
    with Library(tmp_path / "library", "zero-shot", "cpu", create=True) as opened:
        opened.index(clips)
        yield opened

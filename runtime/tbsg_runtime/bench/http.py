"""Load a running server for a bounded time. Each client sends its next request when it has the last one's answer."""

import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import urllib3

from tbsg_runtime.base.console import log, table
from tbsg_runtime.base.errors import TbsgError, describe
from tbsg_runtime.bench import workload
from tbsg_runtime.bench.jobs import QUERIES_PER_VIDEO, percentiles
from tbsg_runtime.bench.measure import Options
from tbsg_runtime.core.spec import ModelSpec

TIMEOUT_S = 30.0
BUSY = "429"
BACK_OFF_S = 0.05


class Client:
    def __init__(self, url: str, token: str | None = None, connections: int = 1) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._pool = urllib3.PoolManager(headers=headers, maxsize=connections, retries=False, timeout=TIMEOUT_S)

    def request(self, method: str, path: str, fields: Any = None) -> urllib3.BaseHTTPResponse:
        return self._pool.request(method, self.url + path, fields=fields)

    def json(self, method: str, path: str, fields: Any = None) -> Any:
        try:
            response = self.request(method, path, fields)
            answer = response.json()
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise TbsgError(f"No tbsg server answers at {self.url}: {describe(error)}") from error
        if response.status >= 400:
            raise TbsgError(f"{self.url}{path} answered {response.status}: {response.data.decode()[:500]}")
        return answer


def _video_fields(spec: ModelSpec, options: Options) -> list[tuple[str, tuple[str, bytes]]]:
    if len(options.features) > 1:
        raise TbsgError("--url takes one --features file.")
    with tempfile.TemporaryDirectory() as folder:
        files = [*(("features", path) for path in options.features), *(("graph", path) for path in options.graphs)]
        if not files:
            video, files = workload.video(spec, options.duration_s, 0), [("features", Path(folder, "generated.npy"))]
            np.save(files[0][1], video.rows)
            if video.graph:
                files.append(("graph", Path(folder, "generated.safetensors")))
                video.graph.save(files[1][1])
        return [(field, (path.name, path.read_bytes())) for field, path in files]


def _requests(about: dict[str, Any], options: Options) -> Callable[[int], Iterator[tuple[str, str, Any]]]:
    """Each client's own stream of requests."""
    video = _video_fields(ModelSpec.model_validate(about["spec"]), options) if about["kind"] == "bundle" else None

    def stream(seed: int) -> Iterator[tuple[str, str, Any]]:
        sentences = itertools.cycle(options.sentences) if options.sentences else workload.sentences(seed)
        while True:
            count = options.queries or QUERIES_PER_VIDEO if video else 1
            queries = [("query", sentence) for sentence in itertools.islice(sentences, count)]
            yield ("POST", "/find", [*video, *queries]) if video else ("GET", "/search", queries)

    return stream


def load(url: str, token: str | None, seconds: float, options: Options) -> dict[str, Any]:
    client = Client(url, token, options.callers)
    about = client.json("GET", "/about")
    if not isinstance(about, dict) or about.get("kind") not in ("library", "bundle"):
        raise TbsgError(f"What answers at {url} is not a tbsg server.")
    streams, stop = list(map(_requests(about, options), range(options.callers))), Event()
    client.json(*next(streams[0]))  # Untimed, and if the server refuses it, that says why.

    def call(stream: Iterator[tuple[str, str, Any]]) -> list[tuple[str, float]]:
        outcomes = []
        while not stop.is_set():
            request, started = next(stream), time.perf_counter()
            try:
                status = str(client.request(*request).status)
            except urllib3.exceptions.HTTPError as error:
                status = type(error).__name__
            outcomes.append((status, time.perf_counter() - started))
            if status != "200":
                stop.wait(BACK_OFF_S)
        return outcomes

    log.info("Loading %s with %d client%s for %g s.", url, options.callers, "s" * (options.callers > 1), seconds)
    with ThreadPoolExecutor(options.callers) as pool:
        started, calls = time.perf_counter(), [pool.submit(call, stream) for stream in streams]
        try:
            time.sleep(seconds)
        finally:
            stop.set()
        outcomes = [outcome for each in calls for outcome in each.result()]
    took_s, statuses = time.perf_counter() - started, Counter(status for status, _ in outcomes)
    if not statuses["200"]:
        raise TbsgError(f"No request was answered: {dict(statuses)}.")
    return {
        **{key: about[key] for key in ("kind", "backend", "precision")},
        "url": url,
        "callers": options.callers,
        "seconds": round(took_s, 3),
        "requests_per_s": round(statuses["200"] / took_s, 2),
        "total": percentiles(1e3 * np.array([took for status, took in outcomes if status == "200"])),
        "statuses": dict(statuses),
        "failed": statuses.total() - statuses["200"] - statuses[BUSY],
    }


def text(result: dict[str, Any]) -> str:
    header = ["clients", "answers a second", "p50 ms", "p95 ms", "p99 ms", "answered", "told to wait", "failed"]
    counts = (result["statuses"]["200"], result["statuses"].get(BUSY, 0), result["failed"])
    figures = (result["requests_per_s"], *result["total"].values())
    row = [str(result["callers"]), *(f"{each:.1f}" for each in figures), *map(str, counts)]
    title = f"A {result['kind']} at {result['url']}, on {result['backend']} in {result['precision']}."
    return f"{title}\n\n{table(header, [row])}"

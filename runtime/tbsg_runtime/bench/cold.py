"""Cold start: a new Python process imports tbsg, opens a bundle and gives its first answer."""

import json
import subprocess
import sys
import time

import psutil

from tbsg_runtime.base.errors import TbsgError


def cold_start(bundle: str, backend: str, precision: str, threads: int | None) -> dict[str, float]:
    """Seconds from launch to the first answer, less those spent making up a video; and the memory then in use."""
    arguments = json.dumps([bundle, backend, precision, threads, time.time()])
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, arguments], capture_output=True, text=True, check=False
    )
    if child.returncode:
        raise TbsgError(f"The cold start failed: {(child.stderr.strip() or 'it gave no reason').splitlines()[-1]}")
    return json.loads(child.stdout.splitlines()[-1])


def _first_answer() -> None:
    from tbsg_runtime.bench import workload
    from tbsg_runtime.bundles.retriever import TimingRetriever

    *arguments, launched = json.loads(sys.argv[1])
    with TimingRetriever(*arguments) as retriever:
        opened = time.time()
        video = workload.video(retriever.spec, workload.PAPER_DURATION_S, seed=0)
        resumed = time.time()
        retriever.find(retriever.encode(video.rows, video.graph), "person opens the door")
        seconds = opened - launched + time.time() - resumed
        print(json.dumps({"cold_start_s": round(seconds, 3), "host_bytes": psutil.Process().memory_info().rss}))


if __name__ == "__main__":
    _first_answer()

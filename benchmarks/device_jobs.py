"""One bundle's jobs on the CUDA backend, as JSON. This file is run under either source tree.

    python device_jobs.py idle|gpu PACKAGE BUNDLE RUNS

`idle` gives the host time and driver calls on a device that does nothing.
"""

import ctypes
import importlib
import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np


class IdleDevice:
    """Host memory that really computes until it is made idle. So the ranking is then given real candidates."""

    kind, name, driver, stream, is_only_one = "cpu", "a device that does nothing", 0, 0, True

    def __init__(self) -> None:
        self.is_idle, self.calls, self._kept = False, 0, dict[int, np.ndarray]()

    def allocate(self, size: int) -> int:
        self.calls += 1
        if self.is_idle:
            return 1 << 60
        memory = np.zeros(size, np.uint8)
        self._kept[memory.ctypes.data] = memory
        return memory.ctypes.data

    def free(self, pointer: int) -> None:
        self.calls += 1
        self._kept.pop(pointer, None)

    allocate_pinned, free_pinned = allocate, free

    def copy(self, target: int, source: int, size: int) -> None:
        self.calls += 1
        if not self.is_idle:
            ctypes.memmove(target, source, size)

    def zero(self, pointer: int, size: int) -> None:
        self.calls += 1
        if not self.is_idle:
            ctypes.memset(pointer, 0, size)

    def synchronise(self, stream: int | None = None) -> None:
        self.calls += 1


def opened(package: str, bundle: str, precision: str) -> Any:
    retriever = importlib.import_module(f"{package}.bench.measure").Retriever
    return type("Untrained", (retriever,), {"_accepts_untrained": True})(bundle, "cuda", precision)


def pinned_jobs(package: str, retriever: Any) -> Any:
    jobs = importlib.import_module(f"{package}.bench.jobs").Jobs.generated(retriever)
    pinned = [replace(x, rows=retriever.pin(x.rows), graph=retriever.load_graph(x.graph)) for x in jobs.videos]
    return replace(jobs, videos=pinned)


def open_idle(package: str, bundle: str) -> Any:
    selection, cpu = (importlib.import_module(f"{package}.backends.{name}") for name in ("selection", "cpu"))

    class Executor(selection.OrtExecutor):  # type: ignore[name-defined]
        def bind(self, bucket: int, tensors: Any) -> Callable[[], None]:
            real, device = super().bind(bucket, tensors), self._device

            def launch() -> None:
                device.calls += 1
                if not device.is_idle:
                    real()

            return launch

    vars(selection).update(
        CudaDevice=IdleDevice, OrtExecutor=Executor, cuda_session=lambda path, _: cpu.cpu_session(path, "fp32", 1)
    )
    return opened(package, bundle, "fp32")


def idle(package: str, bundle: str, runs: int) -> dict[str, Any]:
    timing, figures = importlib.import_module(f"{package}.bench.jobs"), {}
    with open_idle(package, bundle) as retriever:
        jobs, device = pinned_jobs(package, retriever), retriever.engine.device
        for name in ("query", "total"):
            job, device.is_idle = getattr(jobs, name), False
            timing.timed(job, 0)
            device.is_idle = True
            timing.timed(job, 0)
            device.calls = 0
            took = timing.timed(job, runs, warm_up=0)
            figures[name] = {"p50_ms": float(np.median(took)), "calls": device.calls / runs}
            vars(jobs).pop("_encoded", None)
    return figures


def gpu(package: str, bundle: str, runs: int) -> dict[str, Any]:
    timed, started = importlib.import_module(f"{package}.bench.jobs").timed, time.perf_counter()
    with opened(package, bundle, "fp16") as retriever:
        retriever.warm()
        figures = {"warming": time.perf_counter() - started, "spread": 0.0}
        jobs = pinned_jobs(package, retriever)
        for name in ("total", "query"):
            usual, slow = np.percentile(timed(getattr(jobs, name), runs), (50, 99))
            figures |= {f"gpu {name}": usual, "spread": max(figures["spread"], slow / usual)}
        return figures | {"memory": retriever.engine.device_bytes() / 1e9}


if __name__ == "__main__":
    kind, package, bundle, runs = sys.argv[1:]
    print(json.dumps({"idle": idle, "gpu": gpu}[kind](package, bundle, int(runs))))

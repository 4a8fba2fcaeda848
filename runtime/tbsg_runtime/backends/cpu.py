"""ONNX Runtime on the CPU. Inputs keep their own sizes, since padding would only add work."""

import os
import platform
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import psutil

from tbsg_runtime.backends.base import ON_DEMAND, PICTURE_GRAPHS, Backend, Precision
from tbsg_runtime.base.errors import TbsgError, describe, reading
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.arrays import Array

ERRORS_ONLY = 3


def default_threads() -> int:
    """The physical cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def cpu_session(path: Path, precision: Precision, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = ERRORS_ONLY
    # Each session has its own threads. Left spinning after a run, they would fight the next session for the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A MatMul that has been fused with its bias is no longer recognised as INT8, and runs ten times slower.
    # The fused SkipLayerNormalization is slower than the two kernels that it replaces.
    skipped = ["SkipLayerNormFusion", *["MatMulAddFusion"] * (precision == "int8")]
    with reading(path, "an ONNX graph"):
        session = onnxruntime.InferenceSession(
            path, options, providers=["CPUExecutionProvider"], disabled_optimizers=skipped, enable_fallback=0
        )
    session.disable_fallback()  # On a failure it would print to stdout, which holds our results, and try again.
    return session


def failure(error: Exception) -> TbsgError:
    """ONNX Runtime's exceptions, such as for want of memory, share no base but Exception."""
    return TbsgError(f"ONNX Runtime failed: {describe(error)}")


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, bundle: Bundle, precision: Precision, threads: int | None = None) -> None:
        self.precision, self.signatures, self._bundle = precision, bundle.graphs, bundle
        self.threads, self._loading = threads or default_threads(), threading.Lock()
        at_once = [graph for graph in self.signatures if graph not in ON_DEMAND]
        with ThreadPoolExecutor() as pool:
            self._sessions = dict(zip(at_once, pool.map(self._load, at_once), strict=True))

    def _load(self, graph: str) -> onnxruntime.InferenceSession:
        # Batches of pictures run side by side instead, so that none waits for a core that is decoding.
        threads = 1 if graph in PICTURE_GRAPHS else self.threads
        return cpu_session(self._bundle.graph_file(graph, self.precision, on_cpu=True), self.precision, threads)

    @property
    def identity(self) -> str:
        # INT8 kernels differ with the instruction set, so a result on one CPU says nothing of another.
        features = np.show_config(mode="dicts").get("SIMD Extensions")
        return f"onnxruntime {onnxruntime.__version__} on {platform.node()} {platform.machine()} {features}"

    def limit(self, graph: str) -> Mapping[str, int]:
        if graph == "image":
            return {"pictures": 2}  # A batch has one core, so a large one leaves the others idle at a video's end.
        buckets = self.signatures[graph].buckets
        # In smaller pieces, the wide node features stay in the cache between their cast and their projection.
        return buckets[len(buckets) // 2 if graph == "scene" else -1]

    def run(self, graph: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if graph not in self._sessions:
            with self._loading:
                self._sessions[graph] = self._sessions.get(graph) or self._load(graph)
        signature = self.signatures[graph]
        names, feed = list(signature.outputs), {name: inputs[name] for name in signature.inputs}
        try:
            return dict(zip(names, self._sessions[graph].run(names, feed), strict=True))
        except Exception as error:
            raise failure(error) from error

    def close(self) -> None:
        self._sessions.clear()

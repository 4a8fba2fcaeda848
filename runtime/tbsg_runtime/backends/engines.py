"""ONNX to TensorRT engines, by one path for `tensorrt` 10 and 11 and `tensorrt-rtx`.

Networks are strongly typed, so precision comes from the ONNX file alone. Each bucket is a profile with fixed shapes.
The builder runs in a child process (`python -m tbsg_runtime.backends.engines`), because it can crash.
"""

import errno
import importlib
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tbsg_runtime.backends.base import Precision, Signature
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError, describe, is_full_disk
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.io.storage import atomic_file, cache_folder, write_bytes

LIBRARIES = ("tensorrt", "tensorrt_rtx")
HOW_TO_INSTALL = "pip install '.[tensorrt]' in a clone of tbsg, or '.[tensorrt-rtx]' for GeForce and RTX cards"
# Warnings about the machine, not the network. Any other warning fails the build: TensorRT only logs some real faults.
EXPECTED_WARNINGS = re.compile(
    r"Unable to determine GPU memory usage|CUDA initialization failure|CUDA lazy loading|timing cache"
    r"|logger passed into createInfer|insufficient (device )?memory|Skipping tactic",
    re.IGNORECASE,
)


def installed_library() -> str | None:
    return next((name for name in LIBRARIES if importlib.util.find_spec(name)), None)


def import_library() -> ModuleType:
    name = installed_library()
    if name is None:
        raise TbsgError(f"TensorRT is not installed: {HOW_TO_INSTALL}.")
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise TbsgError(f"{name} is installed but does not load: {describe(error)}") from error


def engine_key(gpu: str | None) -> str:
    """What an engine is tied to. tensorrt-rtx compiles for the GPU when it loads, so one fits a whole family."""
    library, target = import_library(), gpu
    if library.__name__ == "tensorrt_rtx":
        if gpu and gpu.endswith("(sm75)"):
            raise TbsgError(f"tensorrt-rtx cannot multiply FP32 matrices on the {gpu}. Use the cuda backend.")
        target = "ampere-and-later"
    if target is None:
        raise TbsgError("tensorrt builds engines only on the GPU that will run them, and there is none here.")
    key = f"{library.__name__} {library.__version__} {sys.platform} {platform.machine()} {target}"
    return re.sub(r"[^\w.]+", "-", key).strip("-")


def engine_name(key: str, graph: str, precision: Precision) -> str:
    return f"engines/{key}/{graph}.{precision}.engine"


def find_or_build(bundle: Bundle, graph: str, precision: Precision, gpu: str) -> Path:
    """The bundle's own engine if it was built for this library and GPU; otherwise one built here and cached."""
    key = engine_key(gpu)
    name = engine_name(key, graph, precision)
    if name in bundle.files:
        return bundle.file(name)
    cached = cache_folder() / bundle.fingerprint / name
    if not cached.is_file():
        log.info("Building the %s %s engine for %s. This happens once.", graph, precision, key)
        build(bundle.graph_file(graph, precision), bundle.graphs[graph], cached, key)
    return cached


def build(onnx_file: Path, signature: Signature, target: Path, key: str) -> None:
    profiles = [{name: spec.at(bucket) for name, spec in signature.inputs.items()} for bucket in signature.buckets]
    timing_cache = cache_folder() / "timing" / f"{key}.cache"
    with atomic_file(target) as scratch:
        job = {
            "source": str(onnx_file),
            "profiles": profiles,
            "target": str(scratch),
            "timing": str(timing_cache),
        }
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.run(command, input=json.dumps(job), capture_output=True, errors="replace", check=False)
        is_errno = child.returncode in errno.errorcode  # A crash on Windows gives a number too large for one.
        if is_errno and is_full_disk(error := OSError(child.returncode, os.strerror(child.returncode))):
            raise error
        if child.returncode:
            reason = child.stderr.strip().splitlines()[-1:] or [f"the builder died with status {child.returncode}"]
            raise TbsgError(f"TensorRT could not build {onnx_file.name}: {reason[0]}")


@cache
def recording_logger(trt: ModuleType) -> tuple[Any, deque[str]]:
    """The process's one logger, and its latest warnings and errors. It must outlive all that TensorRT makes."""
    messages: deque[str] = deque(maxlen=10_000)  # TensorRT logs from any thread.

    def record(_: object, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.WARNING):
            messages.append(" ".join(message.split()))

    return type("Logger", (trt.ILogger,), {"log": record})(), messages


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """The stored cache, or an empty one if TensorRT rejects that. It must be kept until the engine is built."""
    for stored in (path.read_bytes() if path.is_file() else b"", b""):
        timings = config.create_timing_cache(stored)
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            return timings
    return None


def _build_here(source: str, profiles: list[dict[str, list[int]]], target: str, timing: str) -> None:
    trt = import_library()
    logger, messages = recording_logger(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(source):
        errors = [" ".join(str(parser.get_error(i)).split()) for i in range(parser.num_errors)]
        sys.exit(f"the parser refused it: {'; '.join(errors or messages)}")

    config = builder.create_builder_config()
    for shapes in profiles:
        profile = builder.create_optimization_profile()
        for name, shape in shapes.items():
            profile.set_shape(name, shape, shape, shape)
        if config.add_optimization_profile(profile) < 0:  # Every later bucket would get its neighbour's profile.
            sys.exit(f"it refused the shapes {shapes}")
    timings = None
    config.clear_flag(trt.BuilderFlag.TF32)
    if trt.__name__ == "tensorrt_rtx":  # It times no kernels.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Without it, a run cannot be captured.
    else:
        earlier = list(messages)
        timings = _attach_timing_cache(config, Path(timing))
        messages.clear()  # A rejected cache is logged as an error, and is no fault of the network.
        messages.extend(earlier)

    engine = builder.build_serialized_network(network, config)
    unexpected = [message for message in messages if not EXPECTED_WARNINGS.search(message)]
    if engine is None or unexpected:
        sys.exit("; ".join(dict.fromkeys(unexpected or messages)) or "the builder gave no engine")
    try:
        Path(target).write_bytes(engine)
    except OSError as error:
        print(describe(error), file=sys.stderr)
        sys.exit(error.errno)
    if timings is not None:
        with suppress(OSError):
            write_bytes(Path(timing), bytes(timings.serialize()))


if __name__ == "__main__":
    _build_here(**json.load(sys.stdin))

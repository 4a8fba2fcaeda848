"""What a bundle needs to be served elsewhere: a wheel of this code, its requirements by job, and a Dockerfile."""

import importlib.metadata
import importlib.resources
from collections.abc import Collection
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tbsg_runtime.backends.base import Form
from tbsg_runtime.base.extras import SERVING

PACKAGES = ("tbsg", "tbsg_calibration", "tbsg_cli", "tbsg_export", "tbsg_runtime")
TRAINING_ONLY = {
    *("defusedxml", "hatchling", "huggingface-hub", "matplotlib", "onnx", "open-clip-torch", "openpyxl", "packaging"),
    *("scipy", "tensorboard", "torch"),
}
LIBRARY_ONLY = {"lancedb", "numkong", "rapidfuzz", "watchfiles"}
BY_MACHINE = {"cuda-bindings", "onnxruntime", "onnxruntime-gpu"}
DOCKERFILE = """\
# docker build -t moments . && docker run -e TBSG_TOKEN=a-secret -p 8000:8000 {gpus}moments
FROM python:3.14-slim
WORKDIR /bundle
COPY --chown=nobody . .
RUN python -m pip install --no-cache-dir -r requirements.txt
USER nobody
ENV HOME=/tmp
EXPOSE 8000
CMD ["python", "-m", "tbsg", "serve", ".", "--host", "0.0.0.0", "--port", "8000"]
"""


def write_serving_files(folder: Path, forms: Collection[Form]) -> None:
    """requirements.txt is for a CPU, unless the bundle has only FP16, which no CPU serves."""
    own = ["--find-links wheels", f"tbsg=={_write_wheel(folder)}"]
    base, server = _declared(), _declared("server")
    own += _lines(base | server, (base.keys() | server.keys()) - TRAINING_ONLY - LIBRARY_ONLY - BY_MACHINE)
    on_cpu = ["# Serves this bundle on a CPU.", *own, *_lines(base, ["onnxruntime"])]
    on_gpu = [
        "# Serves this bundle on an NVIDIA GPU. It must not share an environment with the package onnxruntime.",
        *own,
        *_lines(base, ["cuda-bindings"]),
        f"onnxruntime-gpu[cuda,cudnn]{base['onnxruntime-gpu'].specifier}",
    ]
    is_for_gpu, speech, timelines = set(forms) == {"fp16"}, _declared("speech"), _declared("timelines")
    files = {
        "requirements.txt": on_gpu if is_for_gpu else on_cpu,
        "requirements-server.txt": ["# Adds libraries and their page.", *_lines(server, LIBRARY_ONLY)],
        "requirements-speech.txt": ["# Adds --speech.", *_lines(speech, speech)],
        "requirements-timelines.txt": ["# Adds FCP XML and EDL.", *_lines(timelines, timelines)],
        "Dockerfile": DOCKERFILE.format(gpus="--gpus all " * is_for_gpu).splitlines(),
    } | ({} if set(forms) == {"int8-cpu"} else {"requirements-gpu.txt": on_gpu})
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _write_wheel(folder: Path) -> str:
    """Returns its version. No public index can hold one with a "+", so pip can only take ours from the bundle."""
    version = importlib.metadata.version("tbsg").split("+")[0] + SERVING
    pythons = importlib.metadata.metadata("tbsg")["Requires-Python"]
    project = {"name": "tbsg", "version": version, "requires-python": pythons}
    files = {"force-include": {str(importlib.resources.files(package)): package for package in PACKAGES}}
    config = {
        "project": {**project, "scripts": {"tbsg": "tbsg_cli.main:main"}},
        "tool": {"hatch": {"build": {"targets": {"wheel": {**files, "bypass-selection": True}}}}},
    }
    list(WheelBuilder(str(folder), config=config).build(directory=str(folder / "wheels"), versions=["standard"]))
    return version


def _declared(extra: str | None = None) -> dict[str, Requirement]:
    """Our own requirements, or those of one extra, by name."""
    listed = (each.replace("'", '"') for each in importlib.metadata.requires("tbsg") or [])
    wanted = (each for each in listed if (each.endswith(f'extra == "{extra}"') if extra else "extra ==" not in each))
    return {canonicalize_name(each.name): each for each in map(Requirement, wanted)}


def _lines(declared: dict[str, Requirement], names: Collection[str]) -> list[str]:
    return [str(declared[name]).partition(";")[0] for name in sorted(names)]

"""A bundle's requirements.txt, and a wheel of this code that asks for no training library."""

import importlib.metadata
import importlib.resources
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = ("tbsg", "tbsg_calibration", "tbsg_cli", "tbsg_export", "tbsg_runtime")
TRAINING_ONLY = {
    "defusedxml",
    "hatchling",
    "openpyxl",
    "huggingface-hub",
    "matplotlib",
    "onnx",
    "open-clip-torch",
    "scipy",
    "tensorboard",
    "torch",
}


def write_requirements(folder: Path) -> None:
    """Afterwards `pip install -r requirements.txt` gives all that serves, searches or times it, without torch."""
    # No public index can hold a version with a "+", so pip can only take ours from the bundle.
    version = importlib.metadata.version("tbsg").split("+")[0] + "+serving"
    project = {"name": "tbsg", "version": version, "requires-python": ">=3.11"}
    files = {"force-include": {str(importlib.resources.files(package)): package for package in PACKAGES}}
    config = {
        "project": {**project, "scripts": {"tbsg": "tbsg_cli.main:main"}},
        "tool": {"hatch": {"build": {"targets": {"wheel": {**files, "bypass-selection": True}}}}},
    }
    list(WheelBuilder(str(folder), config=config).build(directory=str(folder / "wheels"), versions=["standard"]))

    listed = importlib.metadata.requires("tbsg") or []
    needed = [each for each in listed if "extra ==" not in each]
    server = [each.partition(";")[0] for each in listed if each.replace("'", '"').endswith('; extra == "server"')]
    lines = [
        "# Serve this bundle without torch: pip install -r requirements.txt",
        "# For an NVIDIA GPU, take requirements-gpu.txt instead.",
        "--find-links wheels",
        f"tbsg=={version}",
        *(each for each in needed if canonicalize_name(Requirement(each).name) not in TRAINING_ONLY),
        "# Only for `tbsg serve`, `index` and `search`:",
        *server,
    ]
    (folder / "requirements.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    for_gpu = "# With CUDA's libraries, cuBLAS and cuDNN.\n-r requirements.txt\nonnxruntime-gpu[cuda,cudnn]\n"
    (folder / "requirements-gpu.txt").write_text(for_gpu, encoding="utf-8")

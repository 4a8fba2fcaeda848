"""The runtime's retriever, with the built-in bundle and the extractors that need torch."""

import subprocess
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from tbsg_runtime.backends.base import Precision
from tbsg_runtime.backends.selection import BackendName
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles import retriever
from tbsg_runtime.bundles.bundle import MANIFEST
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.storage import cache_folder
from tbsg_runtime.scene.graph import SceneGraph

if TYPE_CHECKING:
    from tbsg.extraction.settings import DetectorSettings

ZERO_SHOT = "zero-shot"
# Raise it when the bundle changes, so that cached copies are made again. Libraries hold the outputs of its `video`
# graph, so a change to those needs a migration.
ZERO_SHOT_VERSION = 4


def locate(bundle: Path | str) -> Path:
    """A bundle's folder. The name `zero-shot` means the built-in training-free bundle, made on first use."""
    if str(bundle) != ZERO_SHOT or (Path(bundle) / MANIFEST).is_file():
        return Path(bundle)
    from filelock import FileLock

    folder = cache_folder() / f"{ZERO_SHOT}-{ZERO_SHOT_VERSION}"
    if not (folder / MANIFEST).is_file():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / MANIFEST).is_file():
                _export_zero_shot(folder)
    return folder


def _export_zero_shot(folder: Path) -> None:
    """In a child process, so that this one never loads torch and gets the memory back."""
    log.info("Making the training-free bundle from CLIP. This happens once, and downloads 600 MB.")
    command = [sys.executable, "-P", "-m", "tbsg", "export", ZERO_SHOT, "--fp16", "--no-tensorrt", "--out", str(folder)]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode and not (folder / MANIFEST).is_file():  # The child of a killed process may have made it.
        reason = (child.stderr.strip() or "it gave no reason").splitlines()[-1].removeprefix("error: ")
        raise TbsgError(f"The training-free bundle could not be made: {reason}")


class Retriever(retriever.Retriever):
    """Finds moments with a bundle's folder, or with "zero-shot". One retriever can be shared between threads.

        with Retriever("zero-shot") as retriever:
            video = retriever.encode("video.mp4")
            moments = retriever.find(video, "person opens the door", top_k=5)

    By default it takes the fastest backend and precision that reproduce the bundle's reference outputs on this
    machine. A backend or precision that you name is used or raises `TbsgError`: nothing stands in for it.
    `threads` is for the CPU backend, and defaults to the physical cores.
    """

    def __init__(
        self,
        bundle: Path | str,
        backend: BackendName = "auto",
        precision: Precision | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__(locate(bundle), backend, precision, threads)

    def row_extractor(self) -> Callable[[Path], FeatureFile]:
        rows = self.spec.rows
        if rows.backbone == "vgg" and rows.model:
            from tbsg.extraction import vgg

            if rows.model == vgg.MODEL:
                return lambda path: vgg.rows(path, rows.time)
        return super().row_extractor()

    def graph_extractor(self) -> Callable[[Path], SceneGraph]:
        from tbsg.extraction.settings import DETECTOR_SOURCE, DetectorSettings

        graph = self.spec.graph
        if graph and graph.source == DETECTOR_SOURCE and graph.settings:
            return detector(DetectorSettings.model_validate_json(graph.settings), self.threads)
        return super().graph_extractor()


class _Clip(Retriever):
    _announces = False


@lru_cache(maxsize=1)
def clip(threads: int | None) -> Retriever:
    """The built-in bundle, for its two CLIP encoders and its phrases. In FP32, so that extraction is repeatable."""
    return _Clip(ZERO_SHOT, precision="fp32", threads=threads)


@lru_cache(maxsize=1)
def detector(settings: "DetectorSettings", threads: int | None) -> Callable[[Path], SceneGraph]:
    from tbsg.extraction.detector import Detector

    return Detector(settings, clip(threads).image_encoder, clip(threads).embed)

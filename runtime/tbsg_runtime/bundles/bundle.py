"""A bundle: a movable folder of ONNX graphs and all else that serving needs, listed with checksums."""

import json
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy

from tbsg_runtime.backends.base import Precision, Signature
from tbsg_runtime.base.errors import DamagedBundleError, reading
from tbsg_runtime.core.spec import ModelSpec
from tbsg_runtime.io.storage import Frozen, checksum, digest, newest, read_record, stays_inside

MANIFEST = "manifest.json"
TOKENISER = "tokenizer.json"
DEFAULT_PARENT = Path("bundles")


class Manifest(Frozen):
    format_version: Literal[1] = 1
    preset: str
    parameters: int  # of the model, without the frozen text encoder
    spec: ModelSpec
    graphs: dict[str, Signature]
    tolerances: dict[Precision, float]  # for each exported precision, how far it may be from the reference outputs
    files: dict[str, str]  # relative path: SHA-256
    checksum: str = ""  # of all the other fields

    def sealed(self) -> "Manifest":
        return self.model_copy(update={"checksum": digest(self.model_dump(mode="json", exclude={"checksum"}))})


def graph_name(graph: str, precision: Precision) -> str:
    return f"onnx/{graph}.{precision}.onnx"


def newest_bundle() -> Path:
    return newest(DEFAULT_PARENT, MANIFEST, "bundle", "make one with `tbsg export`")


class Bundle:
    """Hands out a bundle's files, each checked against the manifest when it is asked for."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.manifest = read_record(self.folder, MANIFEST, "bundle", Manifest)
        written = json.loads((self.folder / MANIFEST).read_bytes())  # An older one gains fields as it is read.
        if written.pop("checksum", None) != digest(written):
            raise self._damaged(MANIFEST, "does not match its checksum")
        self._checked: set[str] = set()
        for name in (*self.manifest.files, *self.manifest.graphs):  # A graph's name is part of its engine's path.
            if not stays_inside(name):
                raise self._damaged(MANIFEST, f"lists {name!r}, which is not a path inside the bundle")
        for name in self.manifest.files:
            with reading(self.folder / name, "part of a bundle"):
                if not (self.folder / name).is_file():
                    raise self._damaged(name, "is missing")

    def _damaged(self, name: str, fault: str) -> DamagedBundleError:
        return DamagedBundleError(f"The bundle {self.folder} is damaged: {name} {fault}. Copy or export it again.")

    @property
    def fingerprint(self) -> str:
        return self.manifest.checksum

    def file(self, name: str) -> Path:
        path = self.folder / name
        if name not in self._checked:
            if name not in self.manifest.files or not path.is_file():
                raise self._damaged(name, "is missing")
            if checksum(path) != self.manifest.files[name]:
                raise self._damaged(name, "does not match its checksum")
            self._checked.add(name)
        return path

    def graph_file(self, graph: str, precision: Precision) -> Path:
        return self.file(graph_name(graph, precision))

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        with reading(self.folder / name, "safetensors"):
            return safetensors.numpy.load_file(self.file(name))

    @cached_property
    def tokeniser_description(self) -> str:
        return self.file(TOKENISER).read_text(encoding="utf-8")

"""A bundle: a movable folder of ONNX graphs and all else that serving needs, listed with checksums."""

import json
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy

from tbsg_runtime.backends.base import Form, Precision, Signature, TensorSpec
from tbsg_runtime.base.errors import DamagedBundleError, naming, reading
from tbsg_runtime.core.encoder import Encoder
from tbsg_runtime.core.spec import ModelSpec
from tbsg_runtime.io.storage import FolderKind, Frozen, checksum, digest, newest, read_record, stays_inside

MANIFEST = "manifest.json"
TOKENISER = "tokenizer.json"
DEFAULT_PARENT = Path("bundles")
WEIGHTS_SUFFIX = ".data"  # of the file beside an encoder's graph
WORD_TOKENISER = "tokenizer-words.json"  # the detector's
FUSED_TEXT = "onnx/text.fp16.fused.onnx"  # for ONNX Runtime on CUDA; it reads the plain graph's weights
VERSION_1_IMAGE = "onnx/image.onnx"  # in FP32 for every precision, and not among the manifest's graphs


class Manifest(Frozen):
    format_version: Literal[1, 2] = 2
    preset: str
    parameters: int  # of the model, without the frozen encoders
    spec: ModelSpec
    graphs: dict[str, Signature]
    tolerances: dict[Precision, float]  # for each exported precision, how far it may be from the reference outputs
    files: dict[str, str]  # relative path: SHA-256
    checksum: str = ""  # of all the other fields

    def sealed(self) -> "Manifest":
        return self.model_copy(update={"checksum": digest(self.model_dump(mode="json", exclude={"checksum"}))})


BUNDLE = FolderKind("bundle", MANIFEST, lambda folder: read_record(folder, MANIFEST, "bundle", Manifest).files)


def graph_name(graph: str, form: Form) -> str:
    return f"onnx/{graph}.{form}.onnx"


def reference_name(graph: str) -> str:
    """Of an on-demand graph's inputs, with PyTorch's outputs for them."""
    return f"reference/{graph}.safetensors"


def image_signature(encoder: Encoder) -> Signature:
    return Signature(
        inputs={"pixels": TensorSpec(dtype="uint8", shape=("pictures", encoder.side, encoder.side, 3))},
        outputs={"embeddings": TensorSpec(dtype="float32", shape=("pictures", encoder.width))},
        buckets=tuple({"pictures": pictures} for pictures in (1, 8)),
    )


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
        self.files = self._present()
        self.precisions = [each for each in self.manifest.tolerances if graph_name("video", each) in self.files]
        if not self.precisions:
            raise self._damaged("every precision", "is missing")

    def _present(self) -> set[str]:
        """The listed files that are there. A part may have been removed to save space, but only whole."""
        parts, missing = defaultdict[str | None, set[str]](set), set[str]()
        for name in self.manifest.files:
            parts[self._part(name)].add(name)
            with naming(self.folder / name, "part of a bundle"):
                missing.update([name] * (not (self.folder / name).is_file()))
        for part, names in parts.items():
            if names & missing and not (part and names <= missing):
                raise self._damaged(min(names & missing), "is missing")
        return self.manifest.files.keys() - missing

    def _part(self, name: str) -> str | None:
        """Which removable part a file is in: an engine, a form, or the INT8 encoders that a CPU does not use."""
        if not (found := re.match(r"onnx/(\w+)\.(fp32|fp16|int8-cpu|int8)\.", name)):
            return name if name.startswith("engines/") else None
        is_spare = found[2] == "int8" and graph_name(found[1], "int8-cpu") in self.manifest.files
        return "portable encoders" if is_spare else found[2]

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

    @property
    def graphs(self) -> dict[str, Signature]:
        encoder = self.manifest.spec.rows.encoder
        is_unlisted = encoder and VERSION_1_IMAGE in self.manifest.files
        return self.manifest.graphs | ({"image": image_signature(encoder)} if encoder and is_unlisted else {})

    def is_portable(self, precision: Precision) -> bool:
        """Whether it has this precision for more than the CPU."""
        return graph_name("text", precision) in self.files

    def graph_files(self, graph: str, precision: Precision, on_cpu: bool = False) -> list[str]:
        """The graph's own, and then any that holds its weights."""
        name, files = graph_name(graph, precision), self.files
        if on_cpu and precision == "int8" and graph_name(graph, "int8-cpu") in files:
            name = graph_name(graph, "int8-cpu")
        elif graph == "image" and VERSION_1_IMAGE in files:
            name = VERSION_1_IMAGE
        return [name] + [name + WEIGHTS_SUFFIX] * (name + WEIGHTS_SUFFIX in files)

    def graph_file(self, graph: str, precision: Precision, on_cpu: bool = False) -> Path:
        first, *_ = map(self.file, self.graph_files(graph, precision, on_cpu))
        return first

    def cuda_graph_file(self, graph: str, precision: Precision) -> Path:
        plain = self.graph_file(graph, precision)
        is_fused = (graph, precision) == ("text", "fp16") and FUSED_TEXT in self.manifest.files
        return self.file(FUSED_TEXT) if is_fused else plain

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        path = self.file(name)
        with reading(path, "safetensors"):
            return safetensors.numpy.load_file(path)

    @cached_property
    def tokeniser_description(self) -> str:
        return self.file(TOKENISER).read_text(encoding="utf-8")

"""The graphs of an encoder's towers. They are slow to make and the same in every bundle, so the cache keeps them."""

import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import safetensors.numpy
import torch
from torch import nn

from tbsg.encoders import owl, towers, vocabularies
from tbsg.encoders.fused import fusing
from tbsg.encoders.text_sources import Text
from tbsg.encoders.text_towers import ClipText
from tbsg_calibration import generated, int8_towers
from tbsg_export.fused_text import write_fused
from tbsg_export.parity import TOLERANCES, awkward_sentences
from tbsg_export.weights import save_apart, trace_apart
from tbsg_runtime.backends.base import ON_DEMAND, Form, Precision, Signature, TensorSpec, precision_of
from tbsg_runtime.backends.cpu import cpu_session, default_threads
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import LongQueryError, TbsgError
from tbsg_runtime.bundles.bundle import FUSED_TEXT, WEIGHTS_SUFFIX, graph_name, image_signature, reference_name
from tbsg_runtime.bundles.reference import relative_error
from tbsg_runtime.core.encoder import Encoder
from tbsg_runtime.detection.detector import OWL
from tbsg_runtime.encoders.tokeniser import Tokeniser
from tbsg_runtime.io.storage import (
    Frozen,
    atomic_folder,
    cache_folder,
    checksum,
    digest,
    read_record,
    write_bytes,
    write_record,
)

VERSION = 2  # Raise it when these graphs change, and `built_in.VERSION` with it.
RECORD = "tower.json"
PACKED = ((16, 1), (48, 8), (128, 32))  # tokens, sentences
PADDED = (1, 4, 16)
CALIBRATION_PICTURES = 6

Inputs = dict[str, np.ndarray]


class Built(Frozen):
    """One tower in one form."""

    format_version: Literal[1] = 1
    error: float  # the relative root-mean-square distance from PyTorch's outputs, of the one that is furthest
    files: dict[str, str]  # path in a bundle: SHA-256


@dataclass
class Tower:
    name: str  # of its graph
    identity: str | None  # of its weights; None keeps it out of the cache
    signature: Signature
    load: Callable[[], nn.Module]
    calibration: Callable[[], list[Inputs]]
    checks: Callable[[], list[Inputs]]  # The first is traced, and the rest are compared with PyTorch.
    spared: int = 0  # how many of its first linear layers stay in FP32 under INT8, unless a norm feeds them

    def write(self, form: Form, bundle: Path) -> Built:
        kept = cache_folder() / "encoders" / f"{self.name}-{form}-{digest([VERSION, self.identity])}"
        with suppress(TbsgError):
            built = read_record(kept, RECORD, "tower", Built)
            if all((kept / name).is_file() and checksum(kept / name) == each for name, each in built.files.items()):
                _copy(kept, bundle, built)
                return built
        built = self._build(form, bundle)
        if self.identity:
            shutil.rmtree(kept, ignore_errors=True)
            with suppress(OSError, TbsgError), atomic_folder(kept) as scratch:  # The cache only saves time.
                _copy(bundle, scratch, built)
                write_record(scratch / RECORD, built)
        return built

    @cached_property
    def _module(self) -> nn.Module:
        return self.load()

    @cached_property
    @torch.no_grad()
    def _expected(self) -> list[tuple[Inputs, list[np.ndarray]]]:
        answers = [(inputs, self._module(**_tensors(inputs))) for inputs in self.checks()[1:]]
        return [(inputs, [x.numpy() for x in (y if isinstance(y, tuple) else [y])]) for inputs, y in answers]

    def _error(self, path: Path, precision: Precision) -> float:
        session = cpu_session(path, precision, default_threads())
        runs = [session.run(None, inputs) for inputs, _ in self._expected], [each for _, each in self._expected]
        found, expected = (map(np.concatenate, zip(*each, strict=True)) for each in runs)
        return float(np.max(list(map(relative_error, found, expected))))

    def _build(self, form: Form, bundle: Path) -> Built:
        log.info("Making the %s encoder's graph in %s.", self.name, form)
        precision, name = precision_of(form), graph_name(self.name, form)
        module = copy.deepcopy(self._module).half() if form == "fp16" else self._module
        with fusing(form == "int8-cpu"):
            graph, weights = trace_apart(module, _tensors(self.checks()[0]), self.signature, bundle)
        if precision == "int8":

            def run(probed: onnx.ModelProto, outputs: list[str]) -> Iterator[list[np.ndarray]]:
                with tempfile.TemporaryDirectory(dir=bundle) as scratch:
                    save_apart(probed, weights, Path(scratch, "probed.onnx"))
                    session = cpu_session(Path(scratch, "probed.onnx"), "fp32", default_threads())
                    yield from (session.run(outputs, inputs) for inputs in self.calibration())
                    del session

            seen = int8_towers.observe(graph, weights, run, self.spared)
            graph = int8_towers.quantise(graph, weights, seen, form == "int8-cpu")
        save_apart(graph, weights, bundle / name)

        graphs = [name]
        if (self.name, form) == ("text", "fp16") and isinstance(module, ClipText):
            graphs.append(FUSED_TEXT)
            write_fused(module, bundle / name, bundle / FUSED_TEXT)

        error = float(np.max([self._error(bundle / each, precision) for each in graphs]))
        if not error <= TOLERANCES[precision]:
            raise TbsgError(
                f"The {precision} {self.name} encoder disagrees with PyTorch: it is off by {error:.2g}, and "
                f"{TOLERANCES[precision]:.2g} is allowed. No bundle was written. Choose another precision."
            )
        names = [*graphs, name + WEIGHTS_SUFFIX]
        if self.name in ON_DEMAND:
            inputs, expected = self._expected[0]
            arrays = inputs | dict(zip(self.signature.outputs, map(np.ascontiguousarray, expected), strict=True))
            names.append(reference_name(self.name))
            write_bytes(bundle / names[-1], safetensors.numpy.save(arrays))
        return Built(error=error, files={each: checksum(bundle / each) for each in names})


def _tensors(inputs: Inputs) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in inputs.items()}


def _copy(source: Path, target: Path, built: Built) -> None:
    """Inside the cache folder, which nobody edits, the two share their bytes."""
    shared = all(each.resolve().is_relative_to(cache_folder().resolve()) for each in (source, target))
    for name in built.files:
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).unlink(missing_ok=True)  # Every form brings the same reference.
        with suppress(OSError):
            if shared:
                os.link(source / name, target / name)
                continue
        shutil.copyfile(source / name, target / name)


def text_tower(text: Text) -> Tower:
    return _sentence_tower("text", text.identity, text.tokeniser, text.encoder.width, lambda: text.encoder)


def _sentence_tower(
    graph: str, identity: str | None, tokeniser: Tokeniser, width: int, load: Callable[[], nn.Module]
) -> Tower:
    encoder = tokeniser.encoder
    if encoder.causal:
        buckets = [{"tokens": tokens, "sentences": sentences} for tokens, sentences in PACKED]
        buckets[-1]["tokens"] = max(buckets[-1]["tokens"], encoder.context)
    else:
        buckets = [{"sentences": sentences} for sentences in PADDED]

    def fits(sentence: str) -> bool:
        with suppress(LongQueryError):
            return bool(tokeniser(sentence))
        return False

    def calls(*groups: Sequence[str]) -> list[Inputs]:
        return [inputs for each in groups for _, inputs in tokeniser.calls(list(filter(fits, each)), buckets[-1])]

    def axis(name: str) -> str:
        return "tokens" if encoder.causal and name != "ends" else "sentences"

    traced: Mapping[str, np.ndarray] = calls(["a cup"])[0]
    signature = Signature(
        inputs={name: TensorSpec(dtype="int32", shape=(axis(name), *x.shape[1:])) for name, x in traced.items()},
        outputs={"embeddings": TensorSpec(dtype="float32", shape=("sentences", width))},
        buckets=tuple(buckets),
    )
    return Tower(
        graph,
        identity,
        signature,
        load,
        lambda: calls(generated.SENTENCES),
        lambda: calls(["a cup"], awkward_sentences(tokeniser), ["it rains"]),
    )


def image_tower(encoder: Encoder, is_random: bool) -> Tower:
    def pictures(count: int, seed: int) -> Inputs:
        return {"pixels": generated.pictures(encoder.side, count, seed)}

    return Tower(
        "image",
        encoder.name + f" random {torch.__version__}" * is_random,
        image_signature(encoder),
        lambda: (towers.random_image_tower if is_random else towers.image_tower)(encoder),
        lambda: [pictures(CALIBRATION_PICTURES, 0)],
        lambda: [pictures(1, 1), pictures(2, 2)],
        spared=5,  # The patches and the first block would give two thirds of the error, more on flat pictures.
    )


def detector_towers(is_random: bool) -> list[Tower]:
    """The one that finds boxes, and the one that reads their names."""

    def pictures(count: int, seed: int) -> list[Inputs]:
        return [{"pixels": each[None]} for each in generated.pictures(OWL.side, count, seed)]

    weights = cache(owl.random_weights if is_random else owl.weights)
    patch, width = (owl.RANDOM_PATCH, owl.RANDOM_WIDTH) if is_random else (owl.PATCH, owl.WIDTH)
    identity, boxes = OWL.name + f" random {torch.__version__}" * is_random, (OWL.side // patch) ** 2
    widths = {"boxes": 4, "embeddings": OWL.width + 2, "features": width}
    signature = Signature(
        inputs=image_signature(OWL).inputs,
        outputs={name: TensorSpec(dtype="float32", shape=("pictures", boxes, each)) for name, each in widths.items()},
        buckets=({"pictures": 1},),  # One picture has more patches than a batch of the image encoder's.
    )
    return [
        Tower(
            "detector",
            identity,
            signature,
            lambda: owl.BoxTower(weights()),
            lambda: pictures(CALIBRATION_PICTURES, 0),
            lambda: pictures(2, 1),
            spared=5,
        ),
        _sentence_tower(
            "words", identity, Tokeniser(vocabularies.clip(), OWL), OWL.width, lambda: owl.word_tower(weights())
        ),
    ]

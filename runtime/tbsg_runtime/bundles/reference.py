"""Reference inputs and outputs: PyTorch's answers, which every backend must reproduce before it serves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from tbsg_runtime.backends.base import Backend, Precision
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.bundle import Bundle, reference_name
from tbsg_runtime.core.decoding import END, SCORE, START
from tbsg_runtime.core.pipeline import Pipeline, Queries
from tbsg_runtime.encoders.image import ImageEncoder, PictureGraphs
from tbsg_runtime.io.storage import cache_folder, digest, write_bytes
from tbsg_runtime.scene.graph import SceneGraph

SENTENCES = ("a person opens the door", "someone sits down on a chair and then drinks from a cup")
CASES = ("short", "long")  # the short one fits the smallest bucket


@dataclass(frozen=True)
class Case:
    rows: np.ndarray
    graph: SceneGraph | None

    def answer(self, pipeline: Pipeline, queries: Queries = SENTENCES) -> dict[str, np.ndarray]:
        """Outputs that depend on all the graphs, in a form that does not depend on padding."""
        embeddings = queries if isinstance(queries, np.ndarray) else pipeline.embed(queries)
        windows = pipeline.candidates(pipeline.encode(self.rows, self.graph), embeddings)
        real = [found[:, found[0, :, END] > found[0, :, START]] for found in windows]
        probe = np.concatenate(list(pipeline.probe(embeddings[0]).values()))
        return {"embeddings": embeddings, "probe": probe, "candidates": np.concatenate(real, axis=1)}

    def deviation(self, pipeline: Pipeline, sentences: Sequence[str], expected: dict[str, np.ndarray]) -> float:
        """The model is given the expected embeddings, so that the text encoder's rounding counts only once."""
        found = self.answer(pipeline, expected["embeddings"])
        return deviation(found | {"embeddings": pipeline.embed(sentences)}, expected)


def deviation(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> float:
    """The worst relative root-mean-square error among the embeddings, probe, scores, windows and evidence."""
    ours, theirs = found["candidates"], expected["candidates"]
    if ours.shape != theirs.shape:
        return np.inf
    ends, length = slice(START, END + 1), theirs[..., END] - theirs[..., START]
    pairs = [
        *((found[key] - expected[key], expected[key]) for key in ("embeddings", "probe")),
        (ours[..., SCORE] - theirs[..., SCORE], theirs[..., SCORE]),
        ((ours[..., ends] - theirs[..., ends]) / np.maximum(length, 1)[..., None], np.ones(1)),
        *((ours[..., i] - theirs[..., i], np.maximum(abs(theirs[..., i]), 1)) for i in range(END + 1, ours.shape[2])),
    ]
    return max(float(np.sqrt(np.mean(error**2) / max(np.mean(scale**2), 1e-30))) for error, scale in pairs)


def save_case(folder: Path, name: str, case: Case, expected: Mapping[Precision, dict[str, np.ndarray]]) -> None:
    arrays = {f"{precision}.{key}": value for precision, each in expected.items() for key, value in each.items()}
    arrays = {key: np.ascontiguousarray(value) for key, value in {"rows": case.rows, **arrays}.items()}
    write_bytes(folder / f"reference/{name}.safetensors", safetensors.numpy.save(arrays))
    if case.graph:
        case.graph.save(folder / f"reference/{name}.graph.safetensors")


def load_case(bundle: Bundle, name: str, precision: Precision) -> tuple[Case, dict[str, np.ndarray]]:
    arrays = bundle.arrays(f"reference/{name}.safetensors")
    graph = SceneGraph.load(bundle.file(f"reference/{name}.graph.safetensors")) if bundle.manifest.spec.graph else None
    names = {key: f"{precision}.{key}" for key in ("embeddings", "probe", "candidates")}
    if missing := {"rows", *names.values()} - arrays.keys():
        raise TbsgError(f"The bundle {bundle.folder} has no reference for {min(missing)}. Export it again.")
    expected = {key: arrays[name] for key, name in names.items()}
    return Case(arrays["rows"], graph), expected


def verify(pipeline: Pipeline, bundle: Bundle) -> float:
    """Replay the reference inputs in every bucket, which also warms them all. Returns the worst deviation."""
    backend, worst = pipeline.engine, 0.0
    cases = [load_case(bundle, name, backend.precision) for name in CASES]
    try:
        for bucket in range(backend.bucket_count):
            backend.use_buckets_from(bucket)
            for case, expected in cases:
                worst = max(worst, case.deviation(pipeline, SENTENCES, expected))
                if backend.bucket_count > 1:  # One sentence alone has buckets of its own.
                    first = expected | {key: expected[key][:1] for key in ("embeddings", "candidates")}
                    worst = max(worst, case.deviation(pipeline, SENTENCES[:1], first))
    finally:
        backend.use_buckets_from(0)
    return _allowed(worst, backend, bundle)


def verify_image(encoder: ImageEncoder, bundle: Bundle) -> float:
    """The same for the image encoder, with a batch of each bucket's size."""
    arrays, errors = bundle.arrays(reference_name("image")), []
    for size in (bucket["pictures"] for bucket in bundle.graphs["image"].buckets):
        index = np.arange(size) % len(arrays["pixels"])
        errors.append(np.linalg.norm(encoder(arrays["pixels"][index]) - arrays["embeddings"][index]) / size**0.5)
    # Version 1 stored that encoder's weights in FP16.
    return _allowed(float(np.max(errors)), encoder.backend, bundle, 0.01 * (bundle.manifest.format_version == 1))


def verify_detector(graphs: PictureGraphs, bundle: Bundle) -> float:
    """The same for the detector and the encoder of its words."""
    errors = []
    for name in ("detector", "words"):
        arrays = bundle.arrays(reference_name(name))
        found = graphs.run(name, {key: arrays[key] for key in bundle.graphs[name].inputs})
        errors += [relative_error(found[key][: len(arrays[key])], arrays[key]) for key in found]
    return _allowed(float(np.max(errors)), graphs.backend, bundle)


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _allowed(worst: float, backend: Backend, bundle: Bundle, least_tolerance: float = 0.0) -> float:
    tolerance = max(least_tolerance, bundle.manifest.tolerances[backend.precision])
    if not worst <= tolerance:
        raise TbsgError(
            f"{backend.name} {backend.precision} does not reproduce the bundle's reference outputs on this machine "
            f"(it is off by {worst:.2g}, and {tolerance:.2g} is allowed), so it will not serve."
        )
    return worst


def once(check: Callable[[], float], what: str, backend: Backend, bundle: Bundle) -> None:
    """Run a check, unless this bundle has passed it with the same backend, precision, hardware and libraries."""
    stamp = cache_folder() / bundle.fingerprint / f"verified-{digest([what, backend.identity, backend.precision])}"
    if not stamp.is_file():
        check()
        with suppress(OSError):  # Without a writable cache, it is verified every time.
            write_bytes(stamp, backend.identity.encode())

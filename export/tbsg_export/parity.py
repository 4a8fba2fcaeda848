"""Compare exported graphs with PyTorch, on inputs chosen to break them. None of these is the one that was traced."""

from collections.abc import Iterator, Mapping

import numpy as np

from tbsg_export.buckets import row_buckets
from tbsg_runtime.backends.base import Precision
from tbsg_runtime.base.console import progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bench import workload
from tbsg_runtime.bundles.reference import SENTENCES, Case
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.core.spec import ModelSpec
from tbsg_runtime.encoders.tokeniser import Tokeniser

# Relative root-mean-square error. A model in INT8 is compared with its simulation in PyTorch, and one rounding that
# falls the other way there grows, layer by layer, to the size of the quantisation noise itself.
TOLERANCES: dict[Precision, float] = {"fp32": 1e-3, "fp16": 0.03, "int8": 0.2}


def awkward_sentences(tokeniser: Tokeniser) -> tuple[str, ...]:
    return ("go", " ".join(["door"] * (tokeniser.encoder.context - 2)), "café № 5, 走る!", *SENTENCES)


def case(spec: ModelSpec, rows: int, seed: int, objects: int = 4, relations: int = 3) -> Case:
    """Synthetic rows that drift as a video's do, and a graph with up to this many nodes in a clip."""
    rng = np.random.default_rng(seed)
    drift = np.sin(np.arange(rows)[:, None] * spec.rows.time.step_s * rng.random(8) + rng.random(8) * 6)
    features = drift @ rng.standard_normal((8, spec.rows.width)) / 4 + workload.noise(
        rng, rows, spec.rows.width, np.float32
    )
    if spec.graph is None:
        return Case(features.astype(np.float32), None)
    counts = (
        np.where(rng.random(rows) < 0.7, most, rng.integers(most + 1, size=rows)) for most in (objects, relations)
    )
    return Case(features.astype(np.float32), workload.scene_graph(rng, spec, *counts))


def hard_cases(spec: ModelSpec) -> Iterator[tuple[str, Case]]:
    edges = row_buckets(spec)
    yield "the shortest video", case(spec, 1, 1)
    yield "the longest window", case(spec, spec.window_rows, 2, 2, 1)
    for edge in edges[:2]:
        yield f"{edge} rows, a bucket's edge", case(spec, edge, edge)
        yield f"{edge + 1} rows, just past a bucket's edge", case(spec, edge + 1, edge + 1)
    yield "empty clips", case(spec, 21, 3, 0, 0)
    yield "clips past the caps", case(spec, 23, 4, workload.OBJECT_CLASSES, 2 * workload.PREDICATES)


def check_parity(
    oracles: Mapping[Precision, Pipeline], exported: Mapping[Precision, Pipeline]
) -> dict[Precision, float]:
    """Each precision's worst deviation. Raises if one is past its tolerance."""
    worst, oracle = dict.fromkeys(exported, 0.0), next(iter(oracles.values()))
    for index, (name, each) in enumerate(progress(list(hard_cases(oracle.spec)), "Comparing with PyTorch")):
        sentences = awkward_sentences(oracle.tokeniser) if index == 0 else SENTENCES[: 1 + index % 2]
        answers = {one: each.answer(one, sentences) for one in {oracles[precision] for precision in exported}}
        for precision, pipeline in exported.items():
            error = each.deviation(pipeline, sentences, answers[oracles[precision]])
            if not error <= TOLERANCES[precision]:
                raise TbsgError(
                    f"The {precision} graphs disagree with PyTorch on {name}: they are off by {error:.2g}, and "
                    f"{TOLERANCES[precision]:.2g} is allowed. No bundle was written."
                )
            worst[precision] = max(worst[precision], error)
    return worst

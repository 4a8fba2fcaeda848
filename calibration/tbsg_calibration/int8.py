"""INT8 calibration: observe real inputs, measure what each layer costs, and keep the fragile ones in floating point."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from tbsg.model.layers import Dense
from tbsg.model.network import Graphs
from tbsg_calibration.int8_layer import Observer, quantise_layer
from tbsg_runtime.base.console import progress
from tbsg_runtime.bundles.reference import Case, deviation
from tbsg_runtime.core.pipeline import Pipeline

NARROWEST = 128  # a layer with fewer inputs or outputs is quicker in FP32 than its input is to quantise
ERROR_BUDGET = 0.03  # the layers' errors, added in quadrature
FLOAT_SHARE = 0.15  # at most this share of the weights is kept in floating point for being fragile
PROBE_SENTENCES = 12


@dataclass(frozen=True)
class Sample:
    """Inputs to calibrate on."""

    videos: Sequence[Callable[[], Case]]
    sentences: list[str]
    probe: Case  # a short video, which is run once for every layer


@dataclass(frozen=True)
class LayerReport:
    name: str
    weights: int
    sensitivity: float  # how far the final outputs move when only this layer is in INT8
    int8: bool


def quantise(graphs: Graphs, serve: Callable[[Graphs], Pipeline], sample: Sample) -> tuple[Graphs, list[LayerReport]]:
    """An INT8 copy of the model's graphs, and what was decided for each large layer."""
    graphs = Graphs(copy.deepcopy(graphs.model), graphs.text)
    pipeline = serve(graphs)
    layers = {
        name: layer
        for name, layer in graphs.model.named_modules(prefix="model")
        if isinstance(layer, Dense) and min(layer.weight.shape) >= NARROWEST
    }
    if not layers:
        return graphs, []
    observers = _observe(pipeline, layers, sample)
    replacements = {
        name: quantise_layer(layers[name], observers[name])
        for name in progress(list(layers), "Choosing INT8 ranges")
        if observers[name].largest is not None
    }

    sentences = sample.sentences[:: -(-len(sample.sentences) // PROBE_SENTENCES)]
    embeddings, case = pipeline.embed(sentences), sample.probe
    expected = case.answer(pipeline, embeddings)

    sensitivity = {}
    for name in progress(list(replacements), "Measuring sensitivity"):
        graphs.set_submodule(name, replacements[name])
        sensitivity[name] = deviation(case.answer(pipeline, embeddings), expected)
        graphs.set_submodule(name, layers[name])
    sizes = {name: layers[name].weight.numel() for name in sensitivity}
    fragile = most_fragile(sensitivity, sizes)
    reports = [LayerReport(name, sizes[name], value, name not in fragile) for name, value in sensitivity.items()]
    for report in reports:
        if report.int8:
            graphs.set_submodule(report.name, replacements[report.name])
    return graphs, reports


def _observe(pipeline: Pipeline, layers: dict[str, Dense], sample: Sample) -> dict[str, Observer]:
    observers = {name: Observer() for name in layers}
    modules: dict[str, nn.Module] = dict(layers)
    hooks = [modules[name].register_forward_pre_hook(observer) for name, observer in observers.items()]
    embeddings = pipeline.embed(sample.sentences)
    shares = np.array_split(
        np.resize(embeddings, (max(len(embeddings), len(sample.videos)), embeddings.shape[1])), len(sample.videos)
    )
    for load, text in progress(list(zip(sample.videos, shares, strict=True)), "Observing activations"):
        load().answer(pipeline, text)
    for hook in hooks:
        hook.remove()
    return observers


def most_fragile(sensitivity: dict[str, float], sizes: dict[str, int]) -> set[str]:
    """Take out the layers with the most error per weight until the rest are within budget, or no more may be kept."""
    fragile: set[str] = set()
    room = FLOAT_SHARE * sum(sizes.values())
    for name in sorted(sensitivity, key=lambda name: -(sensitivity[name] ** 2) / sizes[name]):
        if math.hypot(*(value for each, value in sensitivity.items() if each not in fragile)) <= ERROR_BUDGET:
            break
        if sizes[name] <= room:
            fragile.add(name)
            room -= sizes[name]
    return fragile

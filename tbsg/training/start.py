"""Set up a new run, or reopen one to resume it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from tbsg.config import PRESETS, Config, FastConfig, TextConfig
from tbsg.data.dataset import Dataset
from tbsg.data.findings import Findings
from tbsg.data.graphs import check_graphs, spec_like
from tbsg.data.survey import DataFiles
from tbsg.encoders.text_sources import Text, load_text
from tbsg.evaluation.baselines import BASELINES_FILE, Baselines
from tbsg.model.fast.grid import TYPICAL_LENGTH
from tbsg.model.localiser import TrainingVideo
from tbsg.model.network import TbsgNet
from tbsg.model.zero_shot.evidence import Evidence
from tbsg.training.parent import Parent
from tbsg.training.run import INITIAL_WEIGHTS, PREPARED, RECORD, RUN, Run, RunRecord, keep_word_vectors, save_weights
from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.spec import CLIP_SOURCE, GraphSpec, Origin
from tbsg_runtime.io.features import check_rows
from tbsg_runtime.io.storage import write_bytes, write_record
from tbsg_runtime.scene.clip_source import PHRASES_FILE, Phrases


def graph_spec(config: Config, data: Dataset) -> GraphSpec | None:
    if not config.graph.enabled:
        return None
    longest_s = max(video.duration_s for video in data.videos.values())
    t_max_s = config.graph.t_max_s(longest_s)
    if first := data.outline(next(iter(data.videos))):
        return spec_like(first, config.graph.rules, t_max_s)
    if not data.spec.shared_columns:
        log.warning(
            "The graph stream is off: no --graphs were given, and none can be derived from %s rows.", data.spec.backbone
        )
        return None
    if not config.graph.derive:
        if config.graph != PRESETS["fast"].graph:
            log.warning("The graph settings have no effect: no --graphs were given, and graph.derive is false.")
        return None
    return GraphSpec(source=CLIP_SOURCE, features={}, rules=config.graph.rules, t_max_s=t_max_s)


def _settled(model: FastConfig, config: Config, data: Dataset, text: Text) -> dict[str, object]:
    """The settings of `fast` that were left to the data."""
    encoder = data.spec.encoder
    shared = bool(
        encoder and data.spec.shared_columns and config.text.encoder != "glove" and text.encoder.width == encoder.width
    )
    pools = model.point_s is not None and round(model.point_s / data.spec.time.step_s) > 1
    if model.from_zero_shot and (pools or not shared):
        raise TbsgError(
            "model.from_zero_shot takes rows that share a space with the text encoder, and no model.point_s."
        )
    grid_settings = model.point_s is not None or config.decoding != PRESETS["fast"].decoding
    if model.from_zero_shot or (model.from_zero_shot is None and shared and not grid_settings):
        return {"from_zero_shot": True, "point_s": data.spec.time.step_s}
    median_s = np.median([end - start for query in data.queries for start, end in query.spans])
    return {"from_zero_shot": False, "point_s": model.point_s or round(float(median_s) / TYPICAL_LENGTH, 3)}


def create_run(
    folder: Path,
    config: Config,
    data: Dataset,
    files: DataFiles | None,
    init: Parent | None = None,
    overwrite: bool = False,
) -> Run:
    """Check all that can be checked, then write the run's description and first weights in one step."""
    RUN.check_free(folder, overwrite)
    if config.model.localiser == "training-free":
        raise TbsgError("The training-free model has nothing to train. Use it by its name, zero-shot.")
    text = load_text(config.text, data.spec.encoder)
    text.embed_queries(data.queries + data.negatives)  # so that a bad validation sentence is found now
    training, _ = data.split(config.train.validation, config.train.seed)
    if not training.queries:
        raise TbsgError("No video that is left to train on has a right moment. Add some, or set train.validation=0.")
    embeddings = text.embed_queries(training.queries)

    if isinstance(config.model, FastConfig):
        config = config.changed({"model": _settled(config.model, config, training, text)})
    if init and init.spec.derives_graph:
        config = config.changed({"graph": {"derive": True}})
    graph = graph_spec(config, training)
    if init and graph and init.spec.graph:
        graph = graph.model_copy(update={"t_max_s": init.spec.graph.t_max_s})
    torch.manual_seed(config.train.seed)
    origin: Origin = "trained" if files else "synthetic"
    if (graph and data.oracle) or (init and init.spec.origin == "oracle"):
        origin = "oracle"
        log.warning("This is an oracle run: its scene graphs give the answers away.")
    model = TbsgNet(config, data.spec, graph, text.encoder.width, origin)
    if graph and data.read_graph:
        graphs = {name: (each, video.duration_s) for name, video in data.videos.items() if (each := data.outline(name))}
        check_graphs(graphs, graph, data.spec, Findings())
    phrases = None
    if data.spec.shared_columns and (config.text.encoder == "clip" or model.spec.derives_graph or model.spec.spans):
        phrases = Phrases.embed(
            (load_text(TextConfig(), data.spec.encoder) if config.text.encoder == "glove" else text).embed_kept
        )
        if phrases.embeddings.shape[1] != (width := len(range(data.spec.width)[data.spec.shared_columns])):
            raise TbsgError(f"Deriving scene graphs from these rows takes a text encoder of width {width}.")
    prepared = {"videos": np.array([video.checksum for video in training.videos.values()])}
    if init:
        _take_weights(model, init)
    if isinstance(evidence := getattr(model.localiser, "evidence", None), Evidence) and not init:
        evidence.measure(text)
    # What `init` fitted is kept for new videos. On videos that it has seen, it would match far too well.
    if not init or np.isin(prepared["videos"], init.videos).any():
        known = torch.from_numpy(phrases.embeddings) if phrases else None
        extra = model.localiser.prepare(partial(_videos, training), torch.from_numpy(embeddings), known, bool(init))
        prepared |= {} if extra is None else {"queries": extra.numpy()}

    inherited = init.spec.confidence if init else model.spec.confidence
    record = RunRecord(
        config=config,
        spec=model.spec.model_copy(update={"confidence": inherited}),
        fine_tunes=bool(init),
        data=files and files.absolute(),
        fingerprint=data.fingerprint,
    )
    with RUN.writing(folder, overwrite) as scratch:
        write_record(scratch / RECORD, record)
        save_weights(model, scratch / INITIAL_WEIGHTS)
        Baselines.fit(training, embeddings).save(scratch / BASELINES_FILE)
        write_bytes(scratch / PREPARED, safetensors.numpy.save(prepared))
        if phrases and model.spec.derives_graph:
            phrases.save(scratch / PHRASES_FILE)
        if config.text.vectors:
            keep_word_vectors(Path(config.text.vectors), scratch)
    return Run(folder, record)


def _videos(data: Dataset) -> Iterator[TrainingVideo]:
    for name, indices in progress(list(data.by_video.items()), "Fitting the sentence matcher"):
        spans = data.spec.time.to_rows(np.array([data.queries[index].spans[0] for index in indices]))
        yield torch.from_numpy(data.read_rows(name)), torch.tensor(indices), torch.from_numpy(spans)


def _take_weights(model: TbsgNet, init: Parent) -> None:
    check_rows(model.spec.rows, init.spec.rows, f"To fine-tune {init.folder}: the data")
    if model.config.text != init.config.text:
        raise TbsgError(f"Fine-tuning keeps the text encoder of {init.folder}. Leave the text settings as they are.")
    weights = init.model().state_dict()
    wanted, found = ({name: each.shape for name, each in state.items()} for state in (model.state_dict(), weights))
    if differing := sorted(name for name, _ in wanted.items() ^ found.items()):
        raise TbsgError(f"The model in {init.folder} has another shape than this one, starting at {differing[0]}.")
    model.load_state_dict(weights)


def check_resumable(run: Run, config: Config, data: Dataset) -> None:
    if data.fingerprint != run.record.fingerprint:
        raise TbsgError(
            f"{run.folder} was started on other data, so it cannot resume on this. To fine-tune, use --init."
        )
    ours, theirs = config.model_dump(), run.record.config.model_dump()
    if ours.pop("preset") != theirs.pop("preset"):
        raise TbsgError(f"{run.folder} was started with the {run.record.config.preset} preset.")
    for section, values in theirs.items():
        for key, value in values.items():
            if ours[section][key] != value:
                raise TbsgError(
                    f"{run.folder} was started with {section}.{key}={value}, and resuming cannot change it."
                )

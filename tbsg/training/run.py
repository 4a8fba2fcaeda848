"""A run: the folder that training writes, and that evaluation and export read."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
import safetensors.torch
from torch import nn

from tbsg.config import Config
from tbsg.data import sample
from tbsg.data.dataset import Dataset
from tbsg.data.survey import DataFiles, open_dataset
from tbsg.encoders.text_sources import Text, glove_text, load_text, read_glove
from tbsg.evaluation.baselines import BASELINES_FILE
from tbsg.model.backend import TorchPipeline
from tbsg.model.network import TbsgNet
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError, reading
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.core.spec import ModelSpec
from tbsg_runtime.io.storage import FolderKind, Frozen, newest, read_record, write_bytes, write_record
from tbsg_runtime.scene.clip_source import PHRASES_FILE, Phrases

RECORD = "run.json"
WEIGHTS = "model.safetensors"
PREPARED = "prepared.safetensors"
WORD_VECTORS = "word-vectors.safetensors"
INITIAL_WEIGHTS = "initial.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
BOARD = "tensorboard"
REPLACEMENT = "replacement"  # where, inside a run, --overwrite trains the one that will take its place
FILES = (RECORD, WEIGHTS, PREPARED, WORD_VECTORS, INITIAL_WEIGHTS, CHECKPOINT, METRICS, BASELINES_FILE, PHRASES_FILE)
DEFAULT_PARENT = Path("runs")


class RunRecord(Frozen):
    format_version: Literal[1, 2] = 2
    config: Config  # resolved, with the seed
    spec: ModelSpec
    data: DataFiles | None  # None is the synthetic sample
    fingerprint: str
    fine_tunes: bool = False
    finished: bool = False


@dataclass
class Run:
    folder: Path
    record: RunRecord

    @classmethod
    def open(cls, folder: Path) -> "Run":
        return cls(folder, read_record(folder, RECORD, "run", RunRecord))

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update={**changes, "format_version": 2})
        write_record(self.folder / RECORD, self.record)

    def model(self) -> TbsgNet:
        """The weights that training kept."""
        if not (self.folder / WEIGHTS).is_file():
            raise TbsgError(f"The run {self.folder} has no {WEIGHTS}. If training was cut short, add --resume to it.")
        if not self.record.finished:
            log.warning("The run %s has not finished. Using its weights so far.", self.folder)
        return load_model(self.record.config, self.record.spec, self.folder / WEIGHTS)

    def initial_model(self) -> TbsgNet:
        return load_model(self.record.config, self.record.spec, self.folder / INITIAL_WEIGHTS)

    @cached_property
    def text(self) -> Text:
        if self.record.config.text.encoder != "glove":
            return load_text(self.record.config.text, self.record.spec.rows.encoder)
        path = self.folder / WORD_VECTORS
        with reading(path, "word vectors"):
            arrays = safetensors.numpy.load_file(path)
            words, vectors = json.loads(arrays["words"].tobytes()), arrays["vectors"]
        return glove_text(words, vectors)

    @cached_property
    def phrases(self) -> Phrases | None:
        return Phrases.load(self.folder / PHRASES_FILE) if self.record.spec.derives_graph else None

    def prepared(self) -> dict[str, np.ndarray]:
        """The checksums of its training `videos`, and anything that `Localiser.prepare` gave for its `queries`."""
        with reading(self.folder / PREPARED, "safetensors"):
            return safetensors.numpy.load_file(self.folder / PREPARED)

    def pipeline(self, model: TbsgNet | None = None) -> Pipeline:
        return TorchPipeline(model or self.model(), self.text, self.phrases)

    def dataset(self) -> Dataset:
        """The data that it was trained on, validation videos included."""
        if self.record.data is None:
            return sample.built_in(self.record.fingerprint)
        data = open_dataset(self.record.data, for_training=True)
        if data.fingerprint != self.record.fingerprint:
            raise TbsgError(f"The data that {self.folder} was trained on has changed since.")
        return data

    def split(self, data: Dataset) -> tuple[Dataset, Dataset]:
        return data.split(self.record.config.train.validation, self.record.config.train.seed)


def _written(folder: Path) -> list[str]:
    Run.open(folder)
    events = [f"{BOARD}/{path.name}" for path in folder.glob(f"{BOARD}/events.out.tfevents.*")]
    inner = _written(folder / REPLACEMENT) if (folder / REPLACEMENT / RECORD).is_file() else []
    return [*FILES, *events, *(f"{REPLACEMENT}/{name}" for name in inner)]


RUN = FolderKind("run", RECORD, _written)


def newest_run() -> Path:
    return newest(DEFAULT_PARENT, RECORD, "run", "start one with `tbsg train`")


def save_weights(model: nn.Module, path: Path) -> None:
    write_bytes(path, safetensors.torch.save({name: each.contiguous() for name, each in model.state_dict().items()}))


def load_model(config: Config, spec: ModelSpec, weights: Path) -> TbsgNet:
    model = TbsgNet.like(config, spec)
    with reading(weights, "this model's weights"):
        model.load_state_dict(safetensors.torch.load_file(weights))
    model.spec = spec.model_copy(update={"confidence": model.localiser.confidence or spec.confidence})
    return model.eval()


def keep_word_vectors(source: Path, folder: Path) -> None:
    """Copy the user's GloVe file into the run, which then opens wherever it is moved."""
    words, vectors = read_glove(source)
    arrays = {"words": np.frombuffer(json.dumps(words).encode(), np.uint8), "vectors": vectors}
    write_bytes(folder / WORD_VECTORS, safetensors.numpy.save(arrays))

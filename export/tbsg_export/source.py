"""What a bundle is made from: a run, or a preset with random weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from tbsg.config import TRAINING_FREE, Config, resolve
from tbsg.data import annotations
from tbsg.data.dataset import Dataset
from tbsg.data.survey import DataFiles, open_dataset
from tbsg.encoders.names import encoder_named
from tbsg.encoders.text_sources import Text, load_text
from tbsg.model.backend import TorchBackend
from tbsg.model.layers import ConvNeXtBlock
from tbsg.model.network import Graphs, TbsgNet
from tbsg.model.zero_shot.localiser import TrainingFreeLocaliser
from tbsg.training.run import Run, newest_run
from tbsg_calibration.int8 import Sample
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bench import workload
from tbsg_runtime.bundles import built_in
from tbsg_runtime.bundles.reference import Case
from tbsg_runtime.core.encoder import DEFAULT, Encoder
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.core.spec import GraphSpec, RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.detection.settings import DetectorSettings
from tbsg_runtime.scene.clip_source import Phrases

CALIBRATION_VIDEOS, CALIBRATION_SENTENCES = 32, 512
HELD_OUT_VIDEOS = 200
PROBE_S = 5.0


@dataclass(frozen=True)
class Source:
    model: TbsgNet
    text: Text
    phrases: Phrases | None = None
    run: Run | None = None
    with_detector: bool = False  # even if the model takes no graphs from it

    @classmethod
    def from_run(cls, run: Run) -> "Source":
        return cls(run.model(), run.text, run.phrases, run)

    @classmethod
    def untrained(cls, config: Config) -> "Source":
        """Random weights at the paper's input sizes. Nothing is downloaded."""
        config = config.changed({"text": {"encoder": "random"}})
        text = load_text(config.text)
        t_max_s = config.graph.t_max_s(workload.PAPER_LONGEST_VIDEO_S)
        graph = GraphSpec(
            source="workload", features=workload.PAPER_FEATURES, rules=config.graph.rules, t_max_s=t_max_s
        )
        torch.manual_seed(config.train.seed)
        model = TbsgNet(
            config, workload.PAPER_ROWS, graph if config.graph.enabled else None, text.encoder.width, "untrained"
        )
        for block in model.modules():
            if isinstance(block, ConvNeXtBlock) and block.scale is not None:
                block.scale.data.fill_(0.3)  # At its first value of 1e-6, a broken block would pass every check.
        return cls(model.eval(), text)

    @classmethod
    def zero_shot(cls, config: Config = TRAINING_FREE, encoder: Encoder = DEFAULT) -> "Source":
        text = load_text(config.text, encoder)
        model = TbsgNet(config, RowSpec.of(encoder, TimeBase(step_s=1)), None, encoder.width, "training-free")
        assert isinstance(model.localiser, TrainingFreeLocaliser)
        model.localiser.evidence.measure(text)
        return cls(model.eval(), text)

    @property
    def detects(self) -> bool:
        """Whether its bundle has the detector. Graphs of version 1 need CLIP too, so a built-in bundle makes those."""
        settings = DetectorSettings.of(self.model.spec.graph)
        return self.with_detector or bool(settings and settings.version > 1)

    def serve(self, graphs: Graphs) -> Pipeline:
        return Pipeline(graphs.model.spec, TorchBackend(graphs), self.text.tokeniser, self.phrases)

    def data(self, files: DataFiles | None, required: bool) -> tuple[Dataset, Dataset] | None:
        """Videos to calibrate on, and others to check on: from `files`, or else the run's own data."""
        if files and self.model.spec.origin == "untrained":
            raise TbsgError("--untrained is calibrated on the generated workload, and takes no data.")
        if files:
            calibration, held_out = open_dataset(files, self.model.spec.rows, for_training=True).split(0.5, 0)
        elif self.run is None:
            return None
        else:
            try:
                calibration, held_out = self.run.split(self.run.dataset())
            except TbsgError as error:
                remedy = "Pass --annotations and --features to use other data."
                if required:
                    raise TbsgError(f"INT8 is calibrated on the run's training data. {error} {remedy}") from error
                log.warning("Accuracy is not checked on held-out data. %s %s", error, remedy)
                return None
            if not held_out.queries:  # Trained on everything: at least keep these out of calibration.
                calibration, held_out = calibration.split(0.1, 0)
        if not held_out.queries:
            raise TbsgError("Checking a precision takes at least two annotated videos.")
        return calibration, held_out.only(list(held_out.videos)[:HELD_OUT_VIDEOS])

    def sample(self, data: Dataset | None) -> Sample:
        spec = self.model.spec

        def generated(seed: int, duration_s: float = workload.PAPER_DURATION_S) -> Case:
            video = workload.video(spec, duration_s, seed)
            return Case(video.rows, video.graph)

        if data is None:
            sentences = [*islice(workload.sentences(1), CALIBRATION_SENTENCES // 4)]
            return Sample([partial(generated, 1000 + seed) for seed in range(8)], sentences, generated(999, PROBE_S))

        def real(name: str) -> Case:
            return Case(data.read_rows(name), data.graph(name) if spec.graph else None)

        names, sentences = (
            list(data.videos),
            list(dict.fromkeys(annotations.sentences(self.text.tokeniser, data.queries))),
        )
        return Sample(
            [partial(real, name) for name in names[:: -(-len(names) // CALIBRATION_VIDEOS)]],
            sentences[:: -(-len(sentences) // CALIBRATION_SENTENCES)],
            real(min(names, key=lambda name: abs(data.videos[name].duration_s - PROBE_S))),
        )


def open_source(
    run: Path | str | None, untrained: str | None, settings: Sequence[str], backbone: str | None = None
) -> Source:
    if untrained and run:
        raise TbsgError("Export either a run or --untrained, not both.")
    if settings and not untrained:
        raise TbsgError("--set goes with --untrained. A run keeps the settings that it was trained with.")
    if run and built_in.is_built_in(run):
        return Source.zero_shot(encoder=encoder_named(built_in.backbone_of(built_in.resolve(run, backbone))))
    if untrained:
        source = Source.untrained(resolve(untrained, None, settings))
    else:
        source = Source.from_run(Run.open(Path(run or newest_run())))
    if backbone:
        source.model.spec.rows.check_backbone(backbone)
    return source

"""One video's rows and scene graph, as an extraction's settings ask for them."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from tbsg.extraction.settings import DetectorSettings, Settings
from tbsg_runtime.backends.base import Precision
from tbsg_runtime.bundles.built_in import ZERO_SHOT
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.scene.clip_source import Phrases, derive
from tbsg_runtime.scene.graph import SceneGraph


class _Quiet(Retriever):
    _announces = False


@lru_cache(maxsize=2)
def _towers(backbone: str, precision: Precision | None, threads: int | None) -> Retriever:
    """A built-in bundle, for its two encoders."""
    return _Quiet(f"{ZERO_SHOT}:{backbone}", precision=precision, threads=threads)


@lru_cache(maxsize=1)
def _phrases(towers: Retriever) -> Phrases:
    return towers.phrases or Phrases.embed(towers.embed)


@lru_cache(maxsize=1)
def detector(settings: DetectorSettings, threads: int | None) -> Callable[[Path], SceneGraph]:
    from tbsg.extraction.detector import Detector

    clip = _towers("clip", "fp32", threads)  # whatever the rows are, since its relations are CLIP's
    return Detector(settings, clip.image_encoder, clip.embed)


def prepare(settings: Settings) -> None:
    """If an encoder cannot be had, that is said once and not tried for every video."""
    if settings.backbone != "vgg":
        _towers(settings.backbone, settings.precision, None)
    if settings.graph == "detector":
        _towers("clip", "fp32", None)


def make(video: Path, settings: Settings, threads: int | None) -> tuple[FeatureFile, SceneGraph | None]:
    time = TimeBase(step_s=settings.step_s)
    if settings.backbone == "vgg":
        from tbsg.extraction import vgg

        found = vgg.rows(video, time)
    else:
        towers = _towers(settings.backbone, settings.precision, threads)
        encoder = towers.image_encoder.encoder.seeing(settings.view)
        found = towers.image_encoder.rows(video, time, encoder)
        if settings.graph == "clip":
            return found, derive(found.rows, RowSpec.of(encoder, time), _phrases(towers))
    return found, detector(settings.detector, threads)(video) if settings.graph == "detector" else None

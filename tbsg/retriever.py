"""The runtime's retriever, which is here given the extractors that need torch. They load it only when called."""

from collections.abc import Callable
from pathlib import Path

from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.scene.graph import SceneGraph

__all__ = ["Retriever"]

VGG_MODEL = "timm/vgg16.tv_in1k"
DETECTOR_SOURCE = "detector"


def _vgg_rows(path: Path, time: TimeBase) -> FeatureFile:
    from tbsg.extraction import vgg

    return vgg.rows(path, time)


def _detector(settings: str, threads: int | None) -> Callable[[Path], SceneGraph]:
    from tbsg.extraction.makers import detector
    from tbsg.extraction.settings import DetectorSettings

    return detector(DetectorSettings.model_validate_json(settings), threads)


Retriever.row_makers[VGG_MODEL] = _vgg_rows
Retriever.graph_makers[DETECTOR_SOURCE] = _detector

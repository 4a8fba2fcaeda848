"""One video's rows and scene graph, as an extraction's settings ask for them."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from tbsg.extraction.settings import DetectorSettings, Settings
from tbsg_runtime.bundles.built_in import ZERO_SHOT, locate
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.spec import CLIP_WIDTH, RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.scene import clip_source
from tbsg_runtime.scene.graph import SceneGraph


class _Quiet(Retriever):
    _announces = False


@lru_cache(maxsize=1)
def clip(threads: int | None) -> Retriever:
    return _Quiet(ZERO_SHOT, precision="fp32", threads=threads)


@lru_cache(maxsize=1)
def detector(settings: DetectorSettings, threads: int | None) -> Callable[[Path], SceneGraph]:
    from tbsg.extraction.detector import Detector

    return Detector(settings, clip(threads).image_encoder, clip(threads).embed)


def prepare(settings: Settings) -> None:
    """If an encoder cannot be had, that is said once and not tried for every video."""
    if settings.backbone == "clip" or settings.graph != "none":
        locate(ZERO_SHOT)


def make(video: Path, settings: Settings, threads: int | None) -> tuple[FeatureFile, SceneGraph | None]:
    time = TimeBase(step_s=settings.step_s)
    if settings.backbone == "vgg":
        from tbsg.extraction import vgg

        found = vgg.rows(video, time)
    else:
        found = clip(threads).image_encoder.rows(video, time)
    if settings.graph == "detector":
        return found, detector(settings.detector, threads)(video)
    if settings.graph == "clip" and (phrases := clip(threads).phrases):
        return found, clip_source.derive(found.rows, RowSpec(backbone="clip", widths=(CLIP_WIDTH,), time=time), phrases)
    return found, None

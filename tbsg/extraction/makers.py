"""One video's rows and scene graph, as an extraction's settings ask for them."""

from pathlib import Path

from tbsg.extraction.settings import Settings
from tbsg.retriever import ZERO_SHOT, clip, detector, locate
from tbsg_runtime.core.spec import CLIP_WIDTH, RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.scene import clip_source
from tbsg_runtime.scene.graph import SceneGraph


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

"""One video's rows and scene graph, as an extraction's settings ask for them."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from tbsg.extraction.settings import Settings
from tbsg.torch_rows import vgg_rows
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.built_in import ZERO_SHOT
from tbsg_runtime.bundles.retriever import Retriever, towers
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.storage import cache_folder, digest
from tbsg_runtime.io.video.frames import Tap
from tbsg_runtime.scene.clip_source import SENTENCES, Phrases, derive
from tbsg_runtime.scene.graph import SceneGraph


def _towers(settings: Settings, bundle: Path | None, threads: int | None) -> Retriever:
    """With VGG's rows only the detector is wanted, and the smaller built-in bundle has that too."""
    name = bundle or f"{ZERO_SHOT}:{'clip' if settings.backbone == 'vgg' else settings.backbone}"
    return towers(str(name), settings.precision, threads, detects=bool(settings.detector))


@lru_cache(maxsize=1)
def _phrases(towers: Retriever) -> Phrases:
    """SigLIP 2 takes over a second to embed them, so the cache keeps them."""
    if towers.phrases:
        return towers.phrases
    kept = cache_folder() / towers.bundle.fingerprint / f"phrases-{digest([towers.precision, SENTENCES])}.safetensors"
    with suppress(TbsgError):
        return Phrases.load(kept)
    phrases = Phrases.embed(towers.embed)
    with suppress(OSError):
        phrases.save(kept)
    return phrases


def prepare(settings: Settings, bundle: Path | None) -> None:
    """If an encoder cannot be had or a word cannot be read, that is said once and not for every video."""
    if bundle:
        towers.cache_clear()  # It may have been exported again since the last call.
    if settings.detector:
        _towers(settings, bundle, None).watcher(settings.detector)
    elif settings.backbone != "vgg":
        _towers(settings, bundle, None)


def make(
    video: Path, settings: Settings, bundle: Path | None, threads: int | None
) -> tuple[FeatureFile, SceneGraph | None]:
    def rows(tap: Tap | None) -> FeatureFile:
        if settings.backbone == "vgg":
            return vgg_rows(video, time, tap)
        image = _towers(settings, bundle, threads).image_encoder
        return image.rows(video, time, image.encoder.seeing(settings.view), tap=tap)

    time = TimeBase(step_s=settings.step_s)
    if settings.detector:
        return _towers(settings, bundle, threads).watcher(settings.detector).watch(rows)
    found = rows(None)
    if settings.graph == "none":
        return found, None
    assert found.encoder
    return found, derive(found.rows, RowSpec.of(found.encoder, time), _phrases(_towers(settings, bundle, threads)))

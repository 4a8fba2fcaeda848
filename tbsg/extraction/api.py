"""`tbsg.extract`, which the command of that name calls."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from tbsg.encoders.names import encoder_named
from tbsg.extraction import extract as jobs
from tbsg.extraction.settings import MadeFrom, Settings, read_words
from tbsg_runtime.backends.base import Precision
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.built_in import FILES_ASKED, backbone_of, is_built_in, resolve
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.encoder import DEFAULT, VGG_MODEL
from tbsg_runtime.detection import settings
from tbsg_runtime.detection.settings import SOURCE, DetectorSettings
from tbsg_runtime.io.features import FeatureFile, read_features
from tbsg_runtime.io.folders import walk
from tbsg_runtime.io.identity import made_from
from tbsg_runtime.scene.action_genome import OBJECTS


def extract(
    videos: Path | str | Sequence[Path | str],
    out: Path | str,
    *,
    backbone: str | None = None,
    bundle: Path | str | None = None,
    step_s: float | None = None,
    graph: Literal["none", "clip", "detector"] | None = None,
    words: Path | str | None = None,
    fps: float | None = None,
    precision: Precision | None = None,
    ray: str | None = None,
    overwrite: bool = False,
) -> list[jobs.Outcome]:
    """Write features and scene graphs to the folder `out`, for videos or the folders that hold them.

        failed = [each for each in tbsg.extract("videos", "extracted") if each.state == "failed"]

    Each video's outcome has its `video`, a `state` (extracted, skipped or failed) and the `reason` for a failure.
    `backbone` is siglip2, clip, open_clip's NAME/TAG or vgg. By default it is that of the features already in `out`,
    or else siglip2. `step_s` is the time between rows, 1 s by default. `precision` defaults to this machine's fastest.
    With `bundle`, its own encoders run, which needs no torch, and the defaults are what its model was trained on.
    `graph` defaults to graphs derived from the rows, or to none for vgg; `words` and `fps` are for the detector.
    `ray` is the address of a cluster to spread the work over. `overwrite` replaces files that tbsg did not write.
    """
    if bundle and is_built_in(bundle):
        backbone = backbone_of(resolve(bundle, backbone))
        bundle = None
    usual = _as_trained(Bundle(bundle), backbone) if bundle else _as_before(Path(out), backbone)
    graph = graph or usual.graph
    asked = ({"words": read_words(Path(words))} if words else {}) | ({} if fps is None else {"fps": fps})
    if asked and graph != SOURCE:
        raise TbsgError("--words and --fps are for --graph detector. The time between feature rows is --step.")
    if graph == "clip" and usual.backbone == "vgg":
        raise TbsgError("No graph can be derived from vgg rows. Choose --graph detector or --graph none.")
    changes: dict[str, Any] = {"graph": graph, "detector": (usual.detector or settings.DEFAULT).model_dump() | asked}
    changes |= {"step_s": usual.step_s if step_s is None else step_s}
    changes |= {"precision": None if usual.backbone == "vgg" else precision}
    paths = [videos] if isinstance(videos, Path | str) else videos
    chosen = Settings.checked(usual.model_dump() | changes)
    return jobs.extract(
        list(map(Path, paths)), Path(out), chosen, overwrite, ray, Path(bundle).absolute() if bundle else None
    )


def _as_trained(bundle: Bundle, backbone: str | None) -> Settings:
    """The settings that give what a bundle's model takes."""
    rows, detector = bundle.manifest.spec.rows, DetectorSettings.of(bundle.manifest.spec.graph)
    if not (rows.encoder and "image" in bundle.graphs):
        raise TbsgError(f"The bundle {bundle.folder} takes {rows.backbone} rows, so it has no image encoder.")
    if backbone:
        rows.check_backbone(backbone)
    return Settings(
        backbone=rows.encoder.backbone,
        view=rows.encoder.view,
        step_s=rows.time.step_s,
        graph="detector" if detector else "clip",
        detector=detector,
    )


def _as_before(out: Path, backbone: str | None) -> Settings:
    """A folder keeps one view and one version of the detector's graphs, so that what is done stays done."""
    earlier = _earlier(out)
    if backbone is None and earlier:
        backbone = earlier.encoder.backbone if earlier.encoder else "vgg"
        if backbone != DEFAULT.backbone:
            log.info("%s holds %s features, so this makes more of those. --backbone names another.", out, backbone)
    encoder = None if backbone == "vgg" else encoder_named(backbone or DEFAULT.backbone)
    if encoder and earlier and earlier.encoder and earlier.encoder.shares_space(encoder):
        encoder = earlier.encoder
    usual = (
        Settings(backbone=encoder.backbone, view=encoder.view) if encoder else Settings(backbone="vgg", graph="none")
    )
    made = earlier and MadeFrom.of(made_from(earlier.path))
    if made and made.settings.detector and made.settings.detector.version == 1:
        log.info("%s holds the detector's graphs of version 1. For today's, name another --out.", out)
        return usual.model_copy(update={"detector": DetectorSettings(words=OBJECTS)})
    return usual


def _earlier(out: Path) -> FeatureFile | None:
    """A feature file that an earlier extraction left."""
    for path in islice((each for each in walk(out) if each.suffix == ".npz") if out.is_dir() else (), FILES_ASKED):
        with suppress(TbsgError):
            if (found := read_features(path)).video_sha256 and (found.encoder or found.model == VGG_MODEL):
                return found
    return None

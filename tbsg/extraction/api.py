"""`tbsg.extract`, which the command of that name calls."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from tbsg.encoders.names import encoder_named
from tbsg.extraction import extract as jobs
from tbsg.extraction.settings import Settings, read_words
from tbsg.retriever import DETECTOR_SOURCE, VGG_MODEL
from tbsg_runtime.backends.base import Precision
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.built_in import FILES_ASKED
from tbsg_runtime.core.encoder import DEFAULT
from tbsg_runtime.io.features import FeatureFile, read_features
from tbsg_runtime.io.folders import walk


def extract(
    videos: Path | str | Sequence[Path | str],
    out: Path | str,
    *,
    backbone: str | None = None,
    step_s: float = 1.0,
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
    or else siglip2. `step_s` is the time between rows, and `precision` defaults to this machine's fastest.
    `graph` defaults to graphs derived from the rows, or to none for vgg; `words` and `fps` are for the detector.
    `ray` is the address of a cluster to spread the work over. `overwrite` replaces files that tbsg did not write.
    """
    earlier = _earlier(Path(out))
    if backbone is None and earlier:
        backbone = earlier.encoder.backbone if earlier.encoder else "vgg"
        if backbone != DEFAULT.backbone:
            log.info("%s holds %s features, so this makes more of those. --backbone names another.", out, backbone)
    encoder = None if backbone == "vgg" else encoder_named(backbone or DEFAULT.backbone)
    if encoder and earlier and earlier.encoder and earlier.encoder.shares_space(encoder):
        encoder = earlier.encoder  # A folder keeps one view, so that what is done stays done.
    detector = ({"words": read_words(Path(words))} if words else {}) | ({} if fps is None else {"fps": fps})
    graph = graph or ("clip" if encoder else "none")
    if detector and graph != DETECTOR_SOURCE:
        raise TbsgError("--words and --fps are for --graph detector. The time between feature rows is --step.")
    if graph == "clip" and not encoder:
        raise TbsgError("No graph can be derived from vgg rows. Choose --graph detector or --graph none.")
    rows = {"backbone": encoder.backbone, "view": encoder.view, "precision": precision} if encoder else {}
    settings = Settings.checked({"backbone": "vgg", **rows, "step_s": step_s, "graph": graph, "detector": detector})
    paths = [videos] if isinstance(videos, Path | str) else videos
    return jobs.extract(list(map(Path, paths)), Path(out), settings, overwrite, ray)


def _earlier(out: Path) -> FeatureFile | None:
    """A feature file that an earlier extraction left."""
    for path in islice((each for each in walk(out) if each.suffix == ".npz") if out.is_dir() else (), FILES_ASKED):
        with suppress(TbsgError):
            if (found := read_features(path)).video_sha256 and (found.encoder or found.model == VGG_MODEL):
                return found
    return None

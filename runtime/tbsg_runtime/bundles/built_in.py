"""The names `zero-shot` and `zero-shot:BACKBONE`: which encoder they mean, and their bundles in the cache folder."""

import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.bundle import MANIFEST
from tbsg_runtime.core.encoder import CLIP, DEFAULT, built_in
from tbsg_runtime.io.features import SUFFIXES, FeatureFile, read_features
from tbsg_runtime.io.storage import cache_folder

ZERO_SHOT = "zero-shot"
VERSION = 4  # Raise it when the bundle changes, so that cached copies are made again.
FILES_ASKED = 8


def is_built_in(bundle: Path | str) -> bool:
    return str(bundle).partition(":")[0] == ZERO_SHOT and not Path(bundle, MANIFEST).is_file()


def backbone_of(bundle: Path | str) -> str:
    """The backbone that a built-in name means."""
    return _usual(Path(bundle).as_posix().partition(":")[2]) or DEFAULT.backbone


def _usual(backbone: str) -> str:
    return known.backbone if (known := built_in(backbone)) else backbone


def resolve(
    bundle: Path | str,
    backbone: str | None = None,
    *,
    known: str | None = None,
    features: Iterable[Path | FeatureFile] = (),
) -> Path | str:
    """A built-in name with its backbone spelt out. A folder is returned as it is.

    A bare `zero-shot` takes `backbone`, the user's option; or else `known`, such as a library's; or else what the
    first of `features` says of itself; or else the default. Paths that are not feature files are passed over.
    """
    if not is_built_in(bundle):
        return bundle
    if ":" not in str(bundle):
        return f"{ZERO_SHOT}:{_usual(backbone or known or _made(features) or DEFAULT.backbone)}"
    if backbone and _usual(backbone) != backbone_of(bundle):
        raise TbsgError(f"{bundle} and --backbone {backbone} name different encoders. Leave one out.")
    return f"{ZERO_SHOT}:{backbone_of(bundle)}"


def _made(features: Iterable[Path | FeatureFile]) -> str | None:
    files = (each for each in features if isinstance(each, FeatureFile) or each.suffix.lower() in SUFFIXES)
    for each in islice(files, FILES_ASKED):
        with suppress(TbsgError):  # It is reported when its turn comes.
            file = each if isinstance(each, FeatureFile) else read_features(each)
            if stated := file.encoder or built_in(file.model or ""):
                return stated.backbone
            if file.model and file.model.count("/") == 1 and file.model.startswith(("ViT-", "RN", "convnext", "EVA")):
                return file.model
            if file.rows.shape[1] == CLIP.width:  # as nearly all published features of this width are
                return CLIP.backbone
    return None


def locate(bundle: Path | str) -> Path:
    """A bundle's folder. A built-in one is made on first use."""
    if not is_built_in(bundle):
        return Path(bundle)
    from filelock import FileLock

    folder = cache_folder() / f"{ZERO_SHOT}-{VERSION}"
    if not (folder / MANIFEST).is_file():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / MANIFEST).is_file():
                _export(folder)
    return folder


def _export(folder: Path) -> None:
    """In a child process, so that this one never loads torch and gets the memory back."""
    log.info("Making the training-free bundle from CLIP. This happens once, and downloads 600 MB.")
    command = [sys.executable, "-P", "-m", "tbsg", "export", ZERO_SHOT, "--fp16", "--no-tensorrt", "--out", str(folder)]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode and not (folder / MANIFEST).is_file():  # The child of a killed process may have made it.
        reason = (child.stderr.strip() or "it gave no reason").splitlines()[-1].removeprefix("error: ")
        raise TbsgError(f"The training-free bundle could not be made: {reason}")

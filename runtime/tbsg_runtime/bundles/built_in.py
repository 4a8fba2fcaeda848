"""The names `zero-shot` and `zero-shot:BACKBONE`: which encoder they mean, and their bundles in the cache folder."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tbsg_runtime.backends.base import Form
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import DamagedBundleError, TbsgError
from tbsg_runtime.bundles.bundle import MANIFEST, Bundle
from tbsg_runtime.core.encoder import CLIP, DEFAULT, NAMES, built_in, usual_name
from tbsg_runtime.io.features import SUFFIXES, FeatureFile, read_features
from tbsg_runtime.io.storage import cache_folder

ZERO_SHOT = "zero-shot"
VERSION = 9  # Raise it when the bundle changes, so that cached copies are made again.
FILES_ASKED = 8
DOWNLOADS = {"siglip2": "1.5 GB", "clip": "600 MB"}


def is_built_in(bundle: Path | str) -> bool:
    return str(bundle).partition(":")[0] == ZERO_SHOT and not Path(bundle, MANIFEST).is_file()


def backbone_of(bundle: Path | str) -> str:
    """The backbone that a built-in name means."""
    return usual_name(Path(bundle).as_posix().partition(":")[2]) or DEFAULT.backbone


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
        return f"{ZERO_SHOT}:{usual_name(backbone or known or _made(features) or DEFAULT.backbone)}"
    if backbone and usual_name(backbone) != backbone_of(bundle):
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


def cached_folder(backbone: str, form: Form, detects: bool = False) -> Path:
    return cache_folder() / re.sub(r"[^\w.-]", "-", f"{ZERO_SHOT}-{VERSION}-{backbone}-{form}{'-detector' * detects}")


class BuiltInBundle(Bundle):
    """It is made on first use, and again if it is ever found damaged. With `detects` it has the detector too."""

    def __init__(self, backbone: str, form: Form, detects: bool = False) -> None:
        self._backbone, self._form, self._detects = backbone, form, detects
        self.folder = cached_folder(backbone, form, detects)
        try:
            super().__init__(self.folder)
        except TbsgError:
            self._make()
        if self.files != self.manifest.files.keys():
            self._make()

    def file(self, name: str) -> Path:
        try:
            return super().file(name)
        except DamagedBundleError:
            self._make()
            return super().file(name)

    def _make(self) -> None:
        from filelock import FileLock

        if "/" not in self._backbone and self._backbone not in DOWNLOADS:
            raise TbsgError(f"There is no encoder '{self._backbone}'. {NAMES}")
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.folder}.lock"):
            if not self._is_whole():  # Another process may have made it meanwhile.
                self._export()
        super().__init__(self.folder)

    def _is_whole(self) -> bool:
        try:
            bundle = Bundle(self.folder)
            return all(map(bundle.file, bundle.manifest.files))
        except TbsgError:
            return False

    def _export(self) -> None:
        """In a child process, so that this one never loads torch and gets the memory back."""
        name = f"{ZERO_SHOT}:{self._backbone}"
        if self.folder.exists():
            log.warning("The cached bundle %s is damaged, so it is made again.", self.folder)
            shutil.rmtree(self.folder)
        else:
            size = DOWNLOADS.get(self._backbone, "its weights") + ", and 600 MB for the detector" * self._detects
            log.info("Making %s in %s. This happens once, and the first time downloads %s.", name, self._form, size)
        options = [f"--only={self._form}", "--no-tensorrt", f"--out={self.folder}", *["--detector"] * self._detects]
        command = [sys.executable, "-P", "-m", "tbsg", "export", name, *options]
        child = subprocess.run(command, capture_output=True, errors="replace", check=False)
        if child.returncode and not (self.folder / MANIFEST).is_file():  # A killed process's child may have made it.
            reason = (child.stderr.strip() or "it gave no reason").splitlines()[-1].removeprefix("error: ")
            raise TbsgError(f"{name} could not be made: {reason}")

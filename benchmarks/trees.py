"""This source and the first release's, to run the same script under each."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tbsg_runtime.io.hub import LONGEST_WAIT_S

RELEASED = "2c6cae5"
ROOT = Path(__file__).resolve().parent.parent
Figures = dict[str, float]


@dataclass(frozen=True)
class Tree:
    """One version of the source, with its own bundles and cache."""

    source: Path
    package: str  # its runtime's
    work: Path

    @classmethod
    def current(cls, work: Path) -> "Tree":
        return cls(ROOT, "tbsg_runtime", work.resolve() / "now")

    @classmethod
    def released(cls, work: Path) -> "Tree":
        work = work.resolve() / "released"
        if not (source := work / "source").is_dir():
            work.mkdir(parents=True, exist_ok=True)
            subprocess.run(["git", "archive", RELEASED, "-o", work / "source.tar"], cwd=ROOT, check=True)
            shutil.unpack_archive(work / "source.tar", source)
        return cls(source, "runtime", work)

    @property
    def is_current(self) -> bool:
        return self.source == ROOT

    def python(self, *arguments: object) -> str:
        folders = [self.source, *(self.source / name for name in ("runtime", "export", "calibration"))]
        path = os.pathsep.join(map(str, folders if self.is_current else folders[:1]))
        environment = os.environ | {"PYTHONPATH": path, "TBSG_CACHE": str(self.work / "cache")}
        if not self.is_current:
            environment["HF_HUB_ETAG_TIMEOUT"] = str(LONGEST_WAIT_S)  # It would overflow on a mirror's setting.
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

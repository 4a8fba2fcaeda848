"""The one extractor that runs in PyTorch, which is loaded only when a video is read."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile

if TYPE_CHECKING:
    from tbsg_runtime.io.video.frames import Tap


def vgg_rows(path: Path, time: TimeBase, tap: "Tap | None") -> FeatureFile:
    if not importlib.util.find_spec("torch"):
        raise TbsgError("VGG rows are made with torch, which is not installed here. Pass a feature file.")
    from tbsg.extraction import vgg

    return vgg.rows(path, time, tap)

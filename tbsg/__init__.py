"""Find the moment in a video that a sentence describes. This is the only package to import from.

Importing it loads no torch: `extract`, `train`, `evaluate` and `export` are loaded when first asked for.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tbsg.torch_rows import vgg_rows
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.retriever import OTHER_EXTRACTORS, Retriever
from tbsg_runtime.core.encoded import EncodedVideo, Moment
from tbsg_runtime.core.encoder import VGG_MODEL
from tbsg_runtime.library.library import Library
from tbsg_runtime.results.hits import Hit
from tbsg_runtime.scene.graph import SceneGraph
from tbsg_runtime.speech.transcript import Transcript

__all__ = [
    "EncodedVideo",
    "Hit",
    "Library",
    "Moment",
    "Retriever",
    "SceneGraph",
    "TbsgError",
    "Transcript",
    "evaluate",
    "export",
    "extract",
    "train",
]

OTHER_EXTRACTORS[VGG_MODEL] = vgg_rows

if TYPE_CHECKING:
    from tbsg.evaluation.api import evaluate
    from tbsg.extraction.api import extract
    from tbsg_calibration.api import train
    from tbsg_export.api import export
else:
    _HOMES = {
        "evaluate": "tbsg.evaluation",
        "export": "tbsg_export",
        "extract": "tbsg.extraction",
        "train": "tbsg_calibration",
    }

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tbsg' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{_HOMES[name]}.api"), name)

"""Find the moment in a video that a sentence describes. This is the only package to import from.

Importing it loads no torch.
"""

from tbsg.library import Library
from tbsg.retriever import Retriever
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.pipeline import EncodedVideo, Moment
from tbsg_runtime.library.search import Hit
from tbsg_runtime.scene.graph import SceneGraph

__all__ = ["EncodedVideo", "Hit", "Library", "Moment", "Retriever", "SceneGraph", "TbsgError"]

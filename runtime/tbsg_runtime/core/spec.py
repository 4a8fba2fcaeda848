"""What a model expects and how its output is decoded: all that serving needs to know about it."""

from typing import Literal

from pydantic import Field

from tbsg_runtime.base.limits import MAX_FRAMES_PER_CLIP
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.storage import Frozen

Backbone = Literal["clip", "vgg", "i3d", "sf-clip", "synthetic"]
Origin = Literal["trained", "synthetic", "untrained", "training-free", "oracle"]
TextKind = Literal["clip", "glove", "random"]
CLIP_WIDTH = 512
CLIP_SOURCE = "clip"


class RowSpec(Frozen):
    """Feature rows: one or more streams, joined side by side."""

    backbone: Backbone
    widths: tuple[int, ...]
    time: TimeBase
    model: str | None = None  # what made them, where their files say

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def clip_columns(self) -> slice | None:
        """Where the CLIP stream lies in a joined row, if there is one."""
        if self.backbone not in ("clip", "sf-clip") or CLIP_WIDTH not in self.widths:
            return None
        first = sum(self.widths[: self.widths.index(CLIP_WIDTH)])
        return slice(first, first + CLIP_WIDTH)


class GraphRules(Frozen):
    """How frame-level scene graphs become clips."""

    frames_per_clip: int = Field(4, ge=1, le=MAX_FRAMES_PER_CLIP)
    max_objects: int = Field(25, ge=1, le=128)
    max_relations: int = Field(30, ge=1, le=128)
    object_threshold: float | None = Field(None, ge=0, le=1)  # None takes the one stored with the graph
    relation_threshold: float | None = Field(None, ge=0, le=1)
    span: Literal["duration", "none", "binary", "random"] = "duration"  # Table X


class GraphSpec(Frozen):
    """The scene graphs that a model was trained on."""

    source: str
    features: dict[str, int]  # the width of each kind of node feature that they carry
    rules: GraphRules
    settings: str = ""  # of their source, which it needs in order to make more of the same
    t_max_s: float | None  # None divides spans by the clip's own length


class Decoding(Frozen):
    """How candidate windows become ranked moments."""

    consensus: bool = False  # rank by agreement with the other candidates instead of by a candidate's own score
    candidates: int = Field(200, ge=1)
    sigma: float = Field(0.5, gt=0)  # of Gaussian soft-NMS


class ModelSpec(Frozen):
    origin: Origin
    rows: RowSpec
    graph: GraphSpec | None
    text: TextKind
    text_width: int
    row_multiple: int  # the video graph takes a multiple of this many rows
    window_rows: int  # longer videos go through overlapping windows
    decoding: Decoding
    confidence: tuple[float, ...] | None = None  # fitted after training; see `tbsg_runtime.core.decoding.confidence`

    @property
    def derives_graph(self) -> bool:
        """Whether it makes its own scene graphs, from CLIP rows."""
        return bool(self.graph and self.graph.source == CLIP_SOURCE and self.rows.clip_columns)

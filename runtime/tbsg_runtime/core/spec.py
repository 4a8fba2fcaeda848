"""What a model expects and how its output is decoded: all that serving needs to know about it."""

from typing import Any, Literal

from pydantic import Field, model_validator

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.limits import MAX_FRAMES_PER_CLIP
from tbsg_runtime.core.encoder import BUILT_IN, CLIP, Encoder, usual_name
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.storage import Frozen

Origin = Literal["trained", "synthetic", "untrained", "training-free", "oracle"]
TextKind = Literal["clip", "glove", "random"]  # clip: the text tower of the rows' encoder, or CLIP's if they have none
CLIP_SOURCE = "clip"
UNNAMED = "other"  # the backbone of rows from an extractor that we do not know
# What rows that carry no record are taken to be. Other tools, and version 1, show CLIP the middle of the frame.
ASSUMED = {**BUILT_IN, **dict.fromkeys(("clip", "sf-clip"), CLIP.seeing("centre"))}


class RowSpec(Frozen):
    """Feature rows: one or more streams, joined side by side."""

    backbone: str
    widths: tuple[int, ...]
    time: TimeBase
    model: str | None = None  # what made them, where their files say
    encoder: Encoder | None = None  # of the stream that shares a space with text, if one does

    @model_validator(mode="before")
    @classmethod
    def _assume_encoder(cls, values: Any) -> Any:
        if isinstance(values, dict) and "encoder" not in values:
            return {**values, "encoder": ASSUMED.get(str(values.get("backbone")))}
        return values

    @classmethod
    def of(cls, encoder: Encoder, time: TimeBase) -> "RowSpec":
        """The rows that an encoder makes."""
        return cls(backbone=encoder.backbone, widths=(encoder.width,), time=time, model=encoder.name, encoder=encoder)

    def check_backbone(self, named: str) -> None:
        if usual_name(named) != self.backbone and not (
            self.reads_video and self.encoder and self.encoder.answers_to(named)
        ):
            raise TbsgError(f"The model takes {self.backbone} features, not {named}.")

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def shared_columns(self) -> slice | None:
        """Where the encoder's stream lies in a joined row, if there is one."""
        if self.encoder is None or self.encoder.width not in self.widths:
            return None
        first = sum(self.widths[: self.widths.index(self.encoder.width)])
        return slice(first, first + self.encoder.width)

    @property
    def reads_video(self) -> bool:
        """Whether the encoder alone makes these rows, so that a bundle can."""
        return self.encoder is not None and self.widths == (self.encoder.width,)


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
    confidence: tuple[float, ...] | None = None  # fitted after training; see `tbsg_runtime.core.decoding.chance`
    spans: bool = False  # whether the query graph describes rows for `core.spans`, and does not propose moments itself

    @property
    def takes_any_time(self) -> bool:
        """Whether it has learnt no step, and encodes each row by itself."""
        return self.spans and self.origin == "training-free"

    @property
    def text_encoder(self) -> Encoder:
        """Whose rules its sentences follow. Word vectors follow CLIP's."""
        return self.rows.encoder if self.rows.encoder and self.text != "glove" else CLIP

    @property
    def derives_graph(self) -> bool:
        """Whether it makes its own scene graphs, from its encoder's rows."""
        return bool(self.graph and self.graph.source == CLIP_SOURCE and self.rows.shared_columns)

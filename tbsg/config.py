"""Every setting of a model and its training, the two presets, and overrides from a file or the command line."""

import re
import tomllib
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, model_validator

from tbsg_runtime.base.errors import TbsgError, describe, reading
from tbsg_runtime.base.limits import MAX_RECORD_BYTES, check_bytes
from tbsg_runtime.core.spec import Decoding, GraphRules, TextKind
from tbsg_runtime.io.storage import Frozen


class GraphConfig(GraphRules):
    enabled: bool = True
    derive: bool = True  # whether, with no graphs given, they are derived from the rows
    width: int = Field(256, ge=8, le=2048)
    attention_layers: int = Field(2, ge=0, le=16)
    gcn_layers: int = Field(3, ge=0, le=16)
    order: Literal["attention-first", "gcn-first", "parallel"] = "attention-first"  # Table IX
    directed: bool = False  # whether a relation's subject and object have edges of separate kinds
    t_max: Literal["video", "clip"] = "video"  # the longest training video, or the clip's own length

    def t_max_s(self, longest_video_s: float) -> float | None:
        return longest_video_s if self.t_max == "video" else None

    @property
    def rules(self) -> GraphRules:
        return GraphRules(**{name: getattr(self, name) for name in GraphRules.model_fields})


class PaperConfig(Frozen):
    localiser: Literal["pyramid"] = "pyramid"
    width: int = Field(512, ge=8, le=4096)
    window_s: float | None = Field(None, ge=10, le=2000)  # longer videos go through windows; None is 200 s
    levels: int = Field(6, ge=2, le=8)
    neck_repeats: int = Field(3, ge=0, le=8)
    drop_path: float = Field(0.4, ge=0, lt=1)


class FastConfig(Frozen):
    localiser: Literal["windows"] = "windows"
    width: int = Field(48, ge=8, le=4096)
    window_s: float | None = Field(None, ge=10, le=2000)  # None is 80 points
    from_zero_shot: bool | None = None  # None: if the rows share a space with text, and `point_s` is not given
    point_s: float | None = Field(None, gt=0)  # rows are pooled to this; None is a seventh of the median moment
    row_rank: int = Field(32, ge=1)
    query_rank: int = Field(16, ge=1)


class TrainingFreeConfig(Frozen):
    localiser: Literal["training-free"] = "training-free"


LOCALISERS: dict[str, type[Frozen]] = {
    "pyramid": PaperConfig,
    "windows": FastConfig,
    "training-free": TrainingFreeConfig,
}


class TextConfig(Frozen):
    encoder: TextKind = "clip"  # random: CLIP's shape with seeded weights, no download
    vectors: str | None = None  # the GloVe text file
    random_layers: int = Field(12, ge=1, le=12)
    random_width: int = Field(512, ge=64, le=512, multiple_of=64)

    @model_validator(mode="after")
    def _glove_needs_vectors(self) -> "TextConfig":
        if (self.encoder == "glove") != (self.vectors is not None):
            raise ValueError("text.encoder=glove and text.vectors=FILE go together")
        return self


class LossConfig(Frozen):
    classification: Literal["bce", "focal"] = "bce"
    regression: Literal["iou", "diou"] = "iou"
    classification_weight: float = Field(1.0, ge=0)
    regression_weight: float = Field(1.0, ge=0)


class TrainConfig(Frozen):
    seed: int = Field(0, ge=0, lt=2**64)  # as torch takes
    epochs: int = Field(100, ge=1)
    batch_videos: int = Field(4, ge=1)  # across all processes
    learning_rate: float = Field(1e-4, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    warmup: float = Field(0.1, ge=0, le=1)  # share of the steps
    clip_norm: float = Field(1.0, gt=0)
    ema: float = Field(0.999, ge=0, lt=1)
    validation: float = Field(0.1, ge=0, le=0.5)  # share of the videos held out
    keep: Literal["best", "last"] = "best"  # best: by validation mIoU; with no validation videos, always the last
    crop: float = Field(0.0, ge=0, le=1)  # chance that a video is cropped around one of its moments
    stretch: float = Field(0.0, ge=0, le=1)  # playback speed varies by up to exp(+-stretch)
    splice: float = Field(0.0, ge=0, le=1)  # chance that part of another video is joined on
    checkpoint_s: float = Field(60.0, ge=0)  # the most work that a kill can lose
    device: Literal["auto", "cpu", "cuda"] = "auto"
    mixed_precision: bool | None = None  # None: on a GPU only


class Config(Frozen):
    """The defaults are the `paper` preset."""

    preset: Literal["paper", "fast", "zero-shot"] = "paper"
    model: PaperConfig | FastConfig | TrainingFreeConfig = Field(PaperConfig(), discriminator="localiser")
    graph: GraphConfig = GraphConfig()
    text: TextConfig = TextConfig()
    loss: LossConfig = LossConfig()
    train: TrainConfig = TrainConfig()
    decoding: Decoding = Decoding()

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, values: Any) -> Any:
        """It stored every localiser's settings, whichever it used, and its `fast` did not start from `zero-shot`."""
        model = values.get("model") if isinstance(values, dict) else None
        if not (
            isinstance(model, dict) and {"levels", "neck_repeats", "drop_path", "point_s", "row_rank"} <= set(model)
        ):
            return values
        fields = LOCALISERS.get(str(model.get("localiser")), PaperConfig).model_fields
        return {**values, "model": {key: x for key, x in {**model, "from_zero_shot": False}.items() if key in fields}}

    def changed(self, changes: dict[str, Any], origin: object = "--set") -> "Config":
        values = self.model_dump()
        if (
            isinstance(model := changes.get("model"), dict)
            and model.get("localiser", self.model.localiser) != self.model.localiser
        ):
            values["model"] = {}  # Another localiser starts from its own defaults.
        try:
            config = Config.model_validate(_merged(values, changes))
        except ValidationError as error:
            reason = re.sub(rf"model\.({'|'.join(LOCALISERS)})\.", "model.", describe(error))
            raise TbsgError(f"{origin}: {reason}. docs/training.md lists the settings of each preset.") from error
        if idle := next((key for key in config._idle() if attrgetter(key)(config) != attrgetter(key)(self)), None):
            raise TbsgError(f"{origin}: {idle} has no effect on this model. docs/training.md lists what has.")
        return config

    def _idle(self) -> list[str]:
        """Settings of other sections that this localiser does not read."""
        if isinstance(self.model, PaperConfig):
            return []
        idle = ["loss.classification", "loss.regression"]
        if not isinstance(self.model, FastConfig) or self.model.from_zero_shot:
            idle += [f"decoding.{key}" for key in Decoding.model_fields]
        return idle

    def with_settings(self, settings: Sequence[str]) -> "Config":
        """Apply `section.key=value` strings."""
        changes: dict[str, Any] = {}
        for setting in settings:
            key, equals, value = (part.strip() for part in setting.partition("="))
            if not equals or not key or key.count(".") > 1:
                raise TbsgError(f"--set takes section.key=value, such as train.epochs=5, not '{setting}'.")
            if key == "preset":
                raise TbsgError("Choose the preset with --preset, not with --set.")
            change: Any = None if value == "null" else value  # pydantic reads numbers and booleans from text
            for part in reversed(key.split(".")):
                change = {part: change}
            changes = _merged(changes, change)
        return self.changed(changes)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if nested else value
    return merged


PRESETS = {
    "paper": Config(),
    "fast": Config(
        preset="fast",
        model=FastConfig(),
        graph=GraphConfig(derive=False, width=32, directed=True, t_max="clip"),
        train=TrainConfig(
            epochs=15,
            batch_videos=16,
            learning_rate=8e-3,
            weight_decay=0.2,
            warmup=0.04,
            clip_norm=10,
            ema=0.98,
            keep="last",
            crop=0.3,
            stretch=0.2,
            splice=0.3,
        ),
        decoding=Decoding(consensus=True, candidates=128),
    ),
}

TRAINING_FREE = Config(
    preset="zero-shot",
    model=TrainingFreeConfig(),
    graph=GraphConfig(enabled=False),
)


def resolve(preset: str | None, file: Path | None, settings: Sequence[str], base: Config | None = None) -> Config:
    """`base`, or else the preset if that is another, or else `fast`; then the TOML file's values, then the settings."""
    changes: dict[str, Any] = {}
    if file:
        with reading(file, "TOML"):
            check_bytes(file.stat().st_size, MAX_RECORD_BYTES)
            changes = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    in_file = changes.pop("preset", None)
    name = preset or in_file
    if name is not None and name not in list(PRESETS):
        raise TbsgError(f"There is no preset '{name}'. Choose from {', '.join(PRESETS)}.")
    start = base if base and name in (None, base.preset) else PRESETS[name or "fast"]
    return start.changed(changes, file).with_settings(settings)

"""The DATA options of a command, as a run stores them."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.storage import Frozen

Paths = Path | str | Sequence[Path | str]


class DataFiles(Frozen):
    """The DATA options of a command."""

    annotations: tuple[Path, ...]
    features: tuple[Path, ...] = ()  # one folder or HDF5 file for each stream
    backbone: str | None = None
    graphs: Path | None = None
    durations: Path | None = None
    step_s: float | None = Field(None, gt=0)
    offset_s: float | None = None
    oracle: bool = False

    @classmethod
    def given(
        cls,
        annotations: Paths | None,
        features: Paths | None,
        backbone: str | None = None,
        graphs: Path | str | None = None,
        durations: Path | str | None = None,
        step: float | None = None,
        offset: float | None = None,
        oracle: bool = False,
        needs_features: bool = True,
    ) -> "DataFiles | None":
        """From a command's options or a call's arguments. None if there are none."""
        if not (annotations or features or backbone or graphs or durations) and step is None and offset is None:
            return None
        if not annotations or (needs_features and not features):
            raise TbsgError("Data takes both --annotations FILE and --features DIR.")
        lists = {"annotations": annotations, "features": features or ()}
        lists = {name: [each] if isinstance(each, Path | str) else each for name, each in lists.items()}
        time = {"step_s": step, "offset_s": offset}
        return cls.checked(
            {**lists, **time, "backbone": backbone, "graphs": graphs, "durations": durations, "oracle": oracle}
        )

    def absolute(self) -> "DataFiles":
        paths = {name: tuple(path.resolve() for path in getattr(self, name)) for name in ("annotations", "features")}
        single = {name: path.resolve() for name in ("graphs", "durations") if (path := getattr(self, name))}
        return self.model_copy(update=paths | single)

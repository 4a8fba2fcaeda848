"""The DATA options of a command, as a run stores them."""

from pathlib import Path

from pydantic import Field

from tbsg_runtime.io.storage import Frozen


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

    def absolute(self) -> "DataFiles":
        paths = {name: tuple(path.resolve() for path in getattr(self, name)) for name in ("annotations", "features")}
        single = {name: path.resolve() for name in ("graphs", "durations") if (path := getattr(self, name))}
        return self.model_copy(update=paths | single)

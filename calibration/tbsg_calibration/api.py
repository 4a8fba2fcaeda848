"""`tbsg.train`, which the command of that name calls: training, and then fitting the scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from tbsg.data.options import DataFiles, Paths
from tbsg.training.command import train_run
from tbsg_calibration.confidence import calibrate


def train(
    annotations: Paths = (),
    features: Paths = (),
    out: Path | str | None = None,
    *,
    backbone: str | None = None,
    graphs: Path | str | None = None,
    durations: Path | str | None = None,
    step: float | None = None,
    offset: float | None = None,
    oracle: bool = False,
    preset: Literal["fast", "paper"] | None = None,
    config: Path | str | None = None,
    settings: Sequence[str] = (),
    resume: bool = False,
    init: Path | str | None = None,
    overwrite: bool = False,
) -> Path | None:
    """Train a model, and return its run's folder. Under torchrun, every process but the first gets None.

        run = tbsg.train("moments.csv", "extracted", "run", settings=["train.epochs=5"])

    With no data, it trains on a built-in synthetic sample. `out` defaults to a new folder in runs/.
    `backbone` says what made the features, and `step` and `offset` when their rows are, if the files do not.
    `graphs` is a folder of scene graphs, `durations` a CSV, and `oracle` accepts graphs that give the answers away.
    The settings are the `preset`'s, then those in the TOML file `config`, then the `section.key=value` strings.
    `resume` continues the run at `out`, or the newest. `init` names a run or a bundle to fine-tune.
    """
    files = DataFiles.given(annotations, features, backbone, graphs, durations, step, offset, oracle)
    config, out, init = (Path(path) if path else None for path in (config, out, init))
    if not (trained := train_run(files, preset, config, settings, out, resume, init, overwrite)):
        return None
    calibrate(*trained)
    return trained[0].folder

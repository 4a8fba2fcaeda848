"""`tbsg.export`, which the command of that name calls."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from tbsg.data.options import DataFiles, Paths
from tbsg_export import assemble, precision_report
from tbsg_export.source import open_source
from tbsg_runtime.backends.base import Form, Precision
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.bundle import BUNDLE, DEFAULT_PARENT
from tbsg_runtime.io.storage import reserved


def export(
    run: Path | str | None = None,
    out: Path | str | None = None,
    *,
    fp16: bool = False,
    int8: bool = False,
    only: Form | None = None,
    tensorrt: bool | None = None,
    backbone: str | None = None,
    detector: bool = False,
    untrained: str | None = None,
    settings: Sequence[str] = (),
    annotations: Paths = (),
    features: Paths = (),
    graphs: Path | str | None = None,
    durations: Path | str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a bundle of ONNX graphs, checked against PyTorch, and return its folder. Its report.json has the figures.

        bundle = tbsg.export("run", "bundle", fp16=True, int8=True)

    `run` is a run's folder, "zero-shot" or "zero-shot:BACKBONE", and by default the newest run. `untrained` names a
    preset to export with random weights instead, changed by `settings`. `out` defaults to a new folder in bundles/.
    A bundle has FP32, and `fp16` and `int8` add to it; or `only` names the one form that it is to have.
    `tensorrt` requires or skips engines, which by default are built if TensorRT is installed.
    `backbone` chooses the encoder of "zero-shot"; a run must agree with it.
    `detector` adds the detector, for `extract`. A model that was trained on its graphs always has it.
    `annotations`, `features`, `graphs` and `durations` replace the run's own data for calibrating and checking.
    """
    if only not in (None, *get_args(Form)):
        raise TbsgError(f"--only takes one of {', '.join(get_args(Form))}, not {only!r}.")
    if only and (fp16 or int8):
        raise TbsgError("--only writes one form, so it does not go with --fp16 or --int8.")
    files = DataFiles.given(annotations, features, graphs=graphs, durations=durations)
    if target := Path(out) if out else None:
        BUNDLE.check_free(target, overwrite)
    source = replace(open_source(run, untrained, settings, backbone), with_detector=detector)
    asked: dict[Precision, bool] = {"fp16": fp16, "int8": int8}
    with reserved(target, DEFAULT_PARENT, source.model.config.preset) as folder:
        report = assemble.export(source, folder, [p for p in asked if asked[p]], files, tensorrt, overwrite, only)
    log.info("%s", precision_report.render(report["precisions"]))
    return folder

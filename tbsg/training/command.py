"""What `tbsg train` does with its options."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tbsg.config import resolve
from tbsg.data import sample
from tbsg.data.dataset import Dataset
from tbsg.data.survey import DataFiles, open_dataset
from tbsg.training.loop import train
from tbsg.training.parent import Parent
from tbsg.training.processes import joined
from tbsg.training.run import DEFAULT_PARENT, RECORD, REPLACEMENT, RUN, Run, newest_run
from tbsg.training.start import check_resumable, create_run
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.storage import remove_leftovers, reserved, write_bytes


def train_run(
    files: DataFiles | None,
    preset: str | None = None,
    config_file: Path | None = None,
    settings: Sequence[str] = (),
    out: Path | None = None,
    resume: bool = False,
    init: Path | None = None,
    overwrite: bool = False,
) -> tuple[Run, Dataset] | None:
    """Start or resume a run, and finish it. Under torchrun, only the leading process gets it back."""
    if resume and overwrite:
        raise TbsgError("--resume keeps a run and --overwrite replaces it. Choose one.")
    with joined() as processes:
        if not processes.leads:
            log.setLevel(logging.ERROR)
        if resume and out is None:
            out = newest_run()
        # A kill can come before the run was first written, and --resume then starts it.
        started = processes.on_leader(lambda: _latest(out)) if resume and out else None
        earlier = Run.open(started) if started else None
        source = Parent.open(init) if init and not earlier else None
        base = earlier.record if earlier else source
        config = resolve(preset, config_file, settings, base.config if base else None)
        if out and not earlier:
            processes.on_leader(lambda: _check_out(out, overwrite))

        if earlier and files is None:
            files = earlier.record.data
        if files is None:
            log.info("No data was given, so this trains on the built-in synthetic sample, which is not real video.")
        elif base:
            rows = base.spec.rows
            offset_s = rows.time.offset_s if files.offset_s is None else files.offset_s
            files = files.model_copy(update={"backbone": files.backbone or rows.backbone, "offset_s": offset_s})
        fingerprint = earlier.record.fingerprint if earlier else None
        data = open_dataset(files, for_training=True) if files else sample.built_in(fingerprint)

        def start() -> Path:
            if out and overwrite and (out / RECORD).is_file():
                log.info("The run in %s stays until this one has finished.", out)
                (out / RECORD).touch()  # so that a bare --resume finds it
                return create_run(out / REPLACEMENT, config, data, files, source, overwrite).folder
            with reserved(out, DEFAULT_PARENT, config.preset) as folder:
                return create_run(folder, config, data, files, source, overwrite).folder

        if earlier:
            check_resumable(earlier, config, data)
        run = earlier or Run.open(processes.on_leader(start))
        train(run, data, processes)
    if not processes.leads:
        return None
    if out and run.folder != out:
        with RUN.writing(out, overwrite=True) as scratch:  # A copy, so that a kill now loses neither run.
            for name in (name for name in RUN.written(run.folder) if (run.folder / name).is_file()):
                write_bytes(scratch / name, (run.folder / name).read_bytes())
        run = Run(out, run.record)
    return run, data


def _latest(out: Path) -> Path | None:
    """The folder of the run that was last started at `out`."""
    remove_leftovers(out.resolve().parent)
    return next((folder for folder in (out / REPLACEMENT, out) if (folder / RECORD).is_file()), None)


def _check_out(out: Path, overwrite: bool) -> None:
    if not overwrite and (started := _latest(out)) and not Run.open(started).record.finished:
        raise TbsgError(f"{out} already holds a run, unfinished. Continue it with --resume, or pass --overwrite.")
    RUN.check_free(out, overwrite)

"""The training loop: epochs, validation, checkpoints and the metric log."""

import json
import math
import tempfile
import time
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from tbsg.data.dataset import Dataset
from tbsg.evaluation import metrics
from tbsg.evaluation.predictions import predict
from tbsg.model.network import TbsgNet
from tbsg.training.batches import Batches
from tbsg.training.processes import Processes
from tbsg.training.run import BOARD, CHECKPOINT, METRICS, WEIGHTS, Run, save_weights
from tbsg.training.trainer import Trainer
from tbsg.training.trust import compare, trusted
from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.storage import write_bytes

ESTIMATE_AFTER_STEPS = 5


def train(run: Run, data: Dataset, processes: Processes | None = None) -> None:
    """Train from wherever the run has got to, until it is finished."""
    if run.record.finished:
        return
    processes = processes or Processes()
    config = run.record.config.train
    device = processes.device(config.device)
    training, validation = run.split(data)
    batches = Batches(run, training, processes.rank, processes.count)
    total = config.epochs * batches.steps_per_epoch
    trainer = Trainer(run.initial_model(), total, device)
    if (run.folder / CHECKPOINT).is_file():
        trainer.load(run.folder / CHECKPOINT)
        log.info("Resuming %s at step %d of %d.", run.folder, trainer.step, total)
    log.info(
        "Training %s (%s parameters) on %s: %d queries from %d videos, and %d videos held out.",
        *(run.record.config.preset, f"{trainer.model.parameter_count:,}", device),
        *(len(training.queries), len(training.videos), len(validation.videos)),
    )

    first_step, started, saved = trainer.step, time.monotonic(), time.monotonic()
    upcoming = batches.stream(range(first_step, total), device)
    for epoch in range(first_step // batches.steps_per_epoch, config.epochs):
        for _ in progress(range(trainer.step, (epoch + 1) * batches.steps_per_epoch), f"Epoch {epoch + 1}"):
            trainer.train_on(next(upcoming))
            if trainer.step == first_step + 1:
                started = time.monotonic()  # The first step pays for warming up.
            elif trainer.step == first_step + 1 + ESTIMATE_AFTER_STEPS:
                left_s = (time.monotonic() - started) / ESTIMATE_AFTER_STEPS * (total - trainer.step)
                log.info(
                    "%d steps to go: about %s at this speed, plus validation.", total - trainer.step, _span(left_s)
                )
            ends_epoch = trainer.step % batches.steps_per_epoch == 0
            if processes.leads and ends_epoch:
                kept = trusted(trainer.average, run, len(batches.queries))
                _end_epoch(run, trainer, kept, validation, batches.steps_per_epoch)
            if processes.leads and (trainer.step == total or time.monotonic() - saved >= config.checkpoint_s):
                trainer.save(run.folder / CHECKPOINT)
                saved = time.monotonic()
    if processes.leads:
        run.update(finished=True)
        compare(run, validation)


def _end_epoch(run: Run, trainer: Trainer, kept: TbsgNet, validation: Dataset, steps: int) -> None:
    config = run.record.config.train
    entry = {"epoch": trainer.step // steps, "loss": float(trainer.epoch_loss) / steps}
    if not math.isfinite(entry["loss"]):
        raise TbsgError(f"The loss stopped being finite in epoch {entry['epoch']}. Lower train.learning_rate.")
    trainer.epoch_loss.zero_()
    summary = ""
    if validation.queries:
        embeddings = run.text.embed_queries(validation.queries)
        entry |= metrics.score(predict(run.pipeline(kept), validation, embeddings), validation.queries)
        summary = ", validation " + ", ".join(f"{name} {entry[name]:.1f}" for name in ("R1@0.5", "R1@0.7", "mIoU"))
    log.info("Epoch %d of %d: loss %.3f%s", entry["epoch"], config.epochs, entry["loss"], summary)

    # A kill between these writes and the next checkpoint is harmless: the resumed run makes them again.
    if config.keep == "last" or all(entry.get("mIoU", 1) > each.get("mIoU", 0) for each in trainer.history):
        save_weights(kept, run.folder / WEIGHTS)
    trainer.history.append(entry)
    write_bytes(run.folder / METRICS, "".join(json.dumps(each) + "\n" for each in trainer.history).encode())
    scores = {f"validation/{name}": value for name, value in entry.items() if name not in ("epoch", "queries", "loss")}
    # Each epoch is a whole file, which a resumed run replaces. TensorBoard reads them in order of name.
    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch) as board:
            for name, value in {"loss": entry["loss"], **scores}.items():
                board.add_scalar(name, value, trainer.step)
        (events,) = Path(scratch).iterdir()
        write_bytes(run.folder / BOARD / f"events.out.tfevents.epoch-{entry['epoch']:06}", events.read_bytes())


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"

"""TensorBoard's event files. Its own writer works on a thread, where a full disk prints a traceback."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from tbsg_runtime.base.errors import writing


class Board:
    """Each has a file of its own, so nothing is ever appended to a record that a kill cut short."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, scalars: Mapping[str, float], step: int) -> None:
        for name, value in scalars.items():
            self._append(Event(wall_time=time.time(), step=step, summary=scalar_pb(name, value)))

    def _append(self, event: Event) -> None:
        with writing(self._path):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())

"""`tbsg improve` in a child process, so that the server goes on searching and never loads torch."""

import subprocess
import sys
import threading
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Literal

import psutil
from fastapi import Depends, HTTPException
from pydantic import BaseModel

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.library.improvements import Improvements, Report
from tbsg_runtime.library.library import Library
from tbsg_runtime.server.service import Service

COMMAND = (sys.executable, "-P", "-m", "tbsg", "improve", "--json")
LOW_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10)


class Status(BaseModel):
    state: Literal["idle", "running", "done", "failed"] = "idle"
    note: str = ""  # what it is doing, or why it failed
    report: Report | None = None  # of the last try, or else of the model in use
    improved: bool = False  # whether the model in use was trained here, so that there is one to go back to


class _Trainer:
    def __init__(self, library: Library) -> None:
        self.improvements, self._status = Improvements(library), Status()
        self._lock = threading.Lock()
        self._child: psutil.Popen | None = None

    def status(self) -> Status:
        status, current = self._status, self.improvements.current
        report = status.report or (current.report if current and status.state == "idle" else None)
        return status.model_copy(update={"improved": bool(current), "report": report})

    def start(self, undo: bool) -> Status:
        library = self.improvements.library
        options = (
            ["--undo"] if undo else [f"--bundle={library.retriever.bundle.folder}"] * (not library.store.about.built_in)
        )
        options += [f"--backend={library.retriever.backend}", f"--precision={library.retriever.precision}"]
        command = [*COMMAND, *options, str(self.improvements.folder.parent)]
        with self._lock:
            if self._status.state == "running":
                raise HTTPException(409, "The library is being improved already.")
            self._status = Status(state="running", note="Switching back." if undo else "Starting.")
            threading.Thread(target=self._run, args=(command, undo), daemon=True).start()
        return self.status()

    def _run(self, command: list[str], undo: bool) -> None:
        ended = Status(state="failed", note="It stopped with no reason given, perhaps for lack of memory.")
        try:
            with TemporaryFile() as out:
                self._child = child = psutil.Popen(command, stdout=out, stderr=subprocess.PIPE)
                with child:
                    with suppress(psutil.Error):
                        child.nice(LOW_PRIORITY)
                    for line in (each.decode(errors="replace").rstrip() for each in child.stderr):
                        log.info("improve: %s", line)
                        if line.startswith("Step "):
                            self._status = Status(state="running", note=line)
                        elif line.startswith(("error: ", "Traceback")):
                            ended.note = line.partition("error: ")[2] or "It failed. The server's log says why."
                if not child.returncode:
                    out.seek(0)
                    self.improvements.library.search("a person")  # so that no visitor waits for the new model
                    report = None if undo else Report.model_validate_json(out.read())
                    ended = Status(state="done", note="The earlier model is in use again." * undo, report=report)
        except (TbsgError, OSError) as error:
            ended.note = str(error)
        finally:
            self._status = ended

    def stop(self) -> None:
        if self._child:
            with suppress(psutil.Error):
                self._child.terminate()


def add_improving(service: Service, library: Library) -> None:
    app, trainer, writes = service.app, _Trainer(library), [Depends(service.may_write)]
    service.at_end.append(trainer.stop)

    @app.get("/improve")
    def status() -> Status:
        return trainer.status()

    @app.post("/improve", status_code=202, dependencies=writes)
    def improve() -> Status:
        """Train on the library's marks, and switch to the new model if it is better on held-out videos."""
        trainer.improvements.check_can_train()
        return trainer.start(undo=False)

    @app.post("/improve/undo", status_code=202, dependencies=writes)
    def undo() -> Status:
        """Switch back to the model before the last improvement."""
        return trainer.start(undo=True)

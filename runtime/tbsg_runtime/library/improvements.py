"""The models that a library has trained on its own marks: where they lie, how they scored, and the way back."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from tbsg_runtime.base.console import table
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.built_in import is_built_in
from tbsg_runtime.bundles.bundle import MANIFEST
from tbsg_runtime.io.scratch import claim_for, claimed
from tbsg_runtime.io.storage import Frozen, read_record, write_record
from tbsg_runtime.library.library import Library

MODELS, RECORD, STEM = "models", "improvement.json", "improved"


class Report(Frozen):
    """Each sentence is scored by a model that saw nothing of its video."""

    sentences: int
    videos: int
    before: dict[str, float]  # percentages, by metric
    after: dict[str, float]
    switched: bool
    verdict: str

    def __str__(self) -> str:
        rows = [[name, f"{before:.1f}", f"{self.after[name]:.1f}"] for name, before in self.before.items()]
        heading = f"Held out: {self.sentences:,} sentences in {self.videos:,} videos"
        return f"{heading}\n\n{table(['metric', 'before', 'after'], rows)}\n\n{self.verdict}"


class Improvement(Frozen):
    """It lies beside its bundle's manifest."""

    format_version: Literal[1] = 1
    report: Report
    earlier: tuple[str, ...]  # where to look for the models before it, the latest first
    held_out: dict[str, list[tuple[float, float, float]]]  # what it answered for each sentence before it saw that


class Improvements:
    def __init__(self, library: Library) -> None:
        self.library = library

    @property
    def folder(self) -> Path:
        if not self.library.store.folder:
            raise TbsgError("A library in an object store has nowhere to keep a model. Use `tbsg marks` and `train`.")
        return self.library.store.folder / MODELS

    @property
    def current(self) -> Improvement | None:
        """Of the library's model, if that is one of these."""
        self.library.catalogue()  # It may have been switched.
        bundle = self.library.retriever.bundle.folder
        return read_record(bundle, RECORD, "trained model", Improvement) if (bundle / RECORD).is_file() else None

    def check_can_train(self) -> None:
        self.folder  # noqa: B018
        if not find_spec("torch"):
            raise TbsgError("Training needs PyTorch, which is not installed. In a clone of tbsg, run: pip install .")

    @contextmanager
    def alone(self) -> Iterator[None]:
        self.library.store.check_writable()
        self.folder.mkdir(exist_ok=True)
        with claimed(claim_for(self.folder / STEM), wait=False) as ours:
            if not ours:
                raise TbsgError(f"{self.library.location} is being improved already.")
            yield

    def adopt(self, bundle: Path, report: Report, held_out: dict[str, list[tuple[float, float, float]]]) -> None:
        """Switch to a new bundle in `folder`. Of the others there, only the one that it replaces is kept."""
        current, replaced = self.current, self.library.retriever.bundle.folder.resolve()
        earlier = (*self.library.store.about.bundles, *(current.earlier if current else ()))
        write_record(bundle / RECORD, Improvement(report=report, earlier=earlier, held_out=held_out))
        self._switch(bundle)
        for old in {record.parent.resolve() for record in self.folder.glob(f"*/{RECORD}")} - {
            bundle.resolve(),
            replaced,
        }:
            shutil.rmtree(old, ignore_errors=True)

    def switch_back(self) -> str:
        """Returns the name of the model."""
        with self.alone():
            if not (current := self.current):
                raise TbsgError("The library's model was not trained on its marks, so there is nothing to undo.")
            for place in current.earlier:
                name = place if is_built_in(place) else os.path.normpath(self.folder.parent / place)
                if is_built_in(name) or Path(name, MANIFEST).is_file():
                    self._switch(name)
                    return name
            raise TbsgError(f"The earlier model, {current.earlier[-1]}, is gone. Name another to `tbsg switch`.")

    def _switch(self, bundle: Path | str) -> None:
        Library(self.folder.parent, bundle, switch=True).close()

"""What is wrong with a data set. Training stops at the first fault; `tbsg check` runs the same code and goes on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError

Topic = Literal["options", "annotations", "durations", "missing", "features", "graphs", "time"]
LISTED = 10  # faults of one topic


@dataclass
class Findings:
    keep_going: bool = False
    faults: list[tuple[Topic, str]] = field(default_factory=list)  # the first few of each topic
    counts: Counter[Topic] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def fault(self, topic: Topic, message: str) -> None:
        with self.about(topic):
            raise TbsgError(message)

    @contextmanager
    def about(self, topic: Topic) -> Iterator[None]:
        """A fault ends the block. With `keep_going`, it is recorded and the work after the block goes on."""
        try:
            yield
        except TbsgError as error:
            if not self.keep_going:
                raise
            self.counts[topic] += 1
            if self.counts[topic] <= LISTED:
                self.faults.append((topic, str(error)))

    def note(self, message: str, warn: bool = False) -> None:
        """Something that the user should know, and that does not stop training."""
        if self.keep_going:
            self.notes.append(message)
        else:
            (log.warning if warn else log.info)("%s", message)

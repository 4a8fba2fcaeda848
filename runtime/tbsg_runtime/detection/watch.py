"""Run the detector on the decoding pass that makes a video's rows."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.detection.detector import OWL, Detector
from tbsg_runtime.detection.settings import SOURCE, DetectorSettings
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.video.changes import differs
from tbsg_runtime.io.video.frames import Tap
from tbsg_runtime.scene.builder import GraphBuilder
from tbsg_runtime.scene.graph import SceneGraph

OBJECT_THRESHOLD = 0.1
SHRINK = 4  # Changes are looked for at about the image encoder's size.


class Changes:
    """Tells which pictures have changed since the last that had."""

    _last: np.ndarray | None = None

    def thumbnail(self, picture: np.ndarray) -> Image.Image | None:
        """None for one that has not."""
        thumbnail = Image.fromarray(picture).reduce(SHRINK)
        if self._last is not None and not differs(self._last, np.asarray(thumbnail)):
            return None
        self._last = np.asarray(thumbnail)
        return thumbnail


class Watcher[Seen](ABC):
    """Makes scene graphs of one version."""

    def __init__(self, detector: Detector, settings: DetectorSettings) -> None:
        self.detector, self.settings, self.time = detector, settings, TimeBase(step_s=1 / settings.fps)
        self.names = detector.names(settings.words)

    @abstractmethod
    def see(self, picture: np.ndarray, thumbnail: Image.Image) -> Seen:
        """All that is kept of one picture. Several threads call it."""

    @abstractmethod
    def graph(self, frames: Sequence[Seen], cuts_s: Sequence[float]) -> SceneGraph: ...

    def tap(self, take: Callable[[np.ndarray], None]) -> Tap:
        return Tap(self.time, (OWL.side, OWL.side), take)

    def watch(self, read: Callable[[Tap], FeatureFile]) -> tuple[FeatureFile, SceneGraph]:
        """`read` makes the rows. A picture that has not changed is not looked at again."""
        threads, frames, running = self.detector.graphs.threads, list[Future[Seen]](), deque[Future[Seen]]()
        changes = Changes()

        def take(picture: np.ndarray) -> None:
            if thumbnail := changes.thumbnail(picture):
                running.append(pool.submit(self.see, picture, thumbnail))
            frames.append(running[-1])
            if len(running) > 2 * threads:  # Decoding waits, so that pictures do not pile up.
                running.popleft().result()

        with ThreadPoolExecutor(threads) as pool:
            rows = read(self.tap(take))
        return rows, self.graph([each.result() for each in frames], rows.cuts_s or ())

    def _built(self, builder: GraphBuilder, frames: int, **about: Any) -> SceneGraph:
        about |= {"source": SOURCE, "settings": self.settings.text, "object_threshold": OBJECT_THRESHOLD}
        return builder.build(self.time.centres_s(frames), **about)

"""The public way to serve a bundle."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from tbsg_runtime.backends.base import Precision
from tbsg_runtime.backends.cpu import default_threads
from tbsg_runtime.backends.selection import BackendName, choices, forms, open_backend
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import DamagedBundleError, TbsgError
from tbsg_runtime.bundles import reference
from tbsg_runtime.bundles.built_in import ZERO_SHOT, BuiltInBundle, backbone_of, is_built_in, resolve
from tbsg_runtime.bundles.bundle import WORD_TOKENISER, Bundle
from tbsg_runtime.core.pipeline import EncodedVideo, Pipeline
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.detection.detector import Detector
from tbsg_runtime.detection.settings import DetectorSettings
from tbsg_runtime.encoders.image import ImageEncoder, PictureGraphs
from tbsg_runtime.encoders.tokeniser import Tokeniser
from tbsg_runtime.io.features import SUFFIXES as FEATURE_SUFFIXES
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.scene.clip_source import PHRASES_FILE, Phrases
from tbsg_runtime.scene.graph import SceneGraph

if TYPE_CHECKING:
    from tbsg_runtime.detection.watch import Watcher
    from tbsg_runtime.io.video.frames import Tap

LEAST_STEP_S = 0.01
# By `RowSpec.model`, those that need torch and so lie outside the runtime. The package `tbsg` adds them.
OTHER_EXTRACTORS: dict[str | None, Callable[[Path, TimeBase, "Tap | None"], FeatureFile]] = {}


class RowMaker(Protocol):
    def __call__(self, path: Path, tap: "Tap | None" = None) -> FeatureFile: ...


def _is_video(features: Any) -> bool:
    return isinstance(features, str | Path) and Path(features).suffix.lower() not in FEATURE_SUFFIXES


def _start_numba() -> None:
    from tbsg_runtime.base.compiling import start

    start()


def _attempts(
    bundle: Path | str, backend: str, precision: str | None, detects: bool
) -> Iterator[tuple[Bundle, str, Precision]]:
    """Fastest first. A built-in bundle is made in one form at a time, and only when its turn comes."""
    bundles: Iterator[Bundle]
    if is_built_in(bundle):
        bundles = (BuiltInBundle(backbone_of(bundle), form, detects) for form in forms(backend, precision))
    else:
        bundles = iter([Bundle(bundle)])
    return ((each, *pair) for each in bundles for pair in choices(each, backend, precision))


class Retriever(Pipeline):
    """Finds moments with a bundle's folder, "zero-shot" or "zero-shot:BACKBONE". It can be shared between threads.

        with Retriever("zero-shot") as retriever:
            video = retriever.encode("video.mp4")
            moments = retriever.find(video, "person opens the door", top_k=5)

    By default it takes the fastest backend and precision that reproduce the bundle's reference outputs on this
    machine. A backend or precision that you name is used or raises `TbsgError`: nothing stands in for it.
    `threads` is for the CPU backend, and defaults to the physical cores. `backbone` chooses the encoder of
    "zero-shot", which is otherwise SigLIP 2; a folder must agree with it. `step_s` is the time between the rows
    that "zero-shot" takes from a video, 1 s by default, and between those of features that do not state theirs.
    """

    _detects = False
    _accepts_untrained = False
    _announces = True

    def __init__(
        self,
        bundle: Path | str,
        backend: BackendName = "auto",
        precision: Precision | None = None,
        threads: int | None = None,
        *,
        backbone: str | None = None,
        step_s: float | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise TbsgError(f"threads must be 1 or more, not {threads}.")
        self.threads, self._loading, failure = threads, threading.Lock(), None
        for each, name, chosen in _attempts(resolve(bundle, backbone), backend, precision, self._detects):
            if failure:
                log.warning("Skipping %s %s: %s", *failure)
            self._check(each, backbone)
            try:
                self._start(each, name, chosen)
                break
            except DamagedBundleError:
                raise
            except TbsgError as error:
                failure = (name, chosen, error)
        else:
            assert failure
            raise failure[-1]
        if step_s is not None:
            self._take_step(step_s)
        if self._announces:
            log.info("%s, on %s in %s.", self.description, self.backend, self.precision)

    def _take_step(self, step_s: float) -> None:
        rows = self.spec.rows
        if self.spec.takes_any_time and LEAST_STEP_S <= step_s < np.inf:
            rows = rows.model_copy(update={"time": TimeBase(step_s=step_s)})
            self.spec = self.spec.model_copy(update={"rows": rows})
        elif not rows.time.same_step(step_s):
            self.close()
            if self.spec.takes_any_time:
                raise TbsgError(f"A step must be {LEAST_STEP_S} s or more, not {step_s}.")
            raise TbsgError(f"This model takes a row every {rows.time.step_s:.3g} s, not {step_s:.3g} s.")

    def _check(self, bundle: Bundle, backbone: str | None) -> None:
        spec = bundle.manifest.spec
        if spec.origin == "untrained" and not self._accepts_untrained:
            raise TbsgError(f"{bundle.folder} has random weights (--untrained), so only `tbsg serve-bench` accepts it.")
        if backbone and not isinstance(bundle, BuiltInBundle):
            spec.rows.check_backbone(backbone)

    def _start(self, bundle: Bundle, name: str, precision: Precision) -> None:
        spec = bundle.manifest.spec
        phrases = Phrases.load(bundle.file(PHRASES_FILE)) if PHRASES_FILE in bundle.manifest.files else None
        tokeniser = Tokeniser(bundle.tokeniser_description, spec.text_encoder)
        with ThreadPoolExecutor(1) as other:  # ONNX Runtime loads without the GIL.
            if spec.graph:
                other.submit(_start_numba)
            self.bundle, engine = bundle, open_backend(bundle, name, precision, self.threads)
        try:
            super().__init__(spec, engine, tokeniser, phrases)
            reference.once(partial(reference.verify, self, bundle), "model", engine, bundle)
        except BaseException:
            engine.close()
            raise

    @property
    def backend(self) -> str:
        return self.engine.name

    @property
    def precision(self) -> Precision:
        return self.engine.precision

    @property
    def cores(self) -> int:
        """How many it may keep busy."""
        return self.threads or default_threads()

    @property
    def description(self) -> str:
        manifest = self.bundle.manifest
        if manifest.spec.origin == "training-free":
            return f"The training-free model on {manifest.spec.rows.backbone}"
        notes = {
            "synthetic": ", trained on the synthetic sample",
            "untrained": ", untrained",
            "oracle": ", an oracle run",
        }
        return f"The {manifest.preset} model in {self.bundle.folder}{notes.get(manifest.spec.origin, '')}"

    def read(self, features: Any, duration_s: float | None = None) -> FeatureFile:
        """Also takes a video file, and extracts from it exactly the rows that the model was trained on."""
        return super().read(self.row_extractor()(Path(features)) if _is_video(features) else features, duration_s)

    def encode(
        self, features: Any, graph: SceneGraph | Path | str | None = None, *, duration_s: float | None = None
    ) -> EncodedVideo:
        if _is_video(features) and self.spec.graph and not (graph or self.spec.derives_graph):
            features, graph = self.extract(Path(features))
        return super().encode(features, graph, duration_s=duration_s)

    def extract(self, video: Path) -> tuple[FeatureFile, SceneGraph]:
        """The rows and the graph that a model of the detector's graphs takes, from one decoding pass."""
        make_rows = self.row_extractor()
        rows, graph = self.watcher().watch(lambda tap: make_rows(video, tap=tap))
        return self.read(rows), graph

    @property
    def image_encoder(self) -> ImageEncoder:
        """It is loaded, and proves itself, when first asked for."""
        with self._loading:
            return self._image_encoder

    @cached_property
    def _image_encoder(self) -> ImageEncoder:
        if not (self.spec.rows.encoder and "image" in self.bundle.graphs):
            raise TbsgError(f"This model takes {self.spec.rows.backbone} rows, so its bundle has no image encoder.")
        encoder = ImageEncoder(self._picture_graphs, self.spec.rows.encoder)
        reference.once(partial(reference.verify_image, encoder, self.bundle), "image", self.engine, self.bundle)
        return encoder

    @property
    def detector(self) -> Detector:
        """So is this."""
        with self._loading:
            return self._detector

    @cached_property
    def _detector(self) -> Detector:
        if "detector" not in self.bundle.graphs:
            raise TbsgError(f"The bundle {self.bundle.folder} has no detector. Export it again with --detector.")
        check = partial(reference.verify_detector, self._picture_graphs, self.bundle)
        reference.once(check, "detector", self.engine, self.bundle)
        return Detector(self._picture_graphs, self.bundle.file(WORD_TOKENISER).read_text(encoding="utf-8"))

    @cached_property
    def _picture_graphs(self) -> PictureGraphs:
        return PictureGraphs(self.engine, self._call)

    def row_extractor(self) -> RowMaker:
        """What turns a video into this model's rows."""
        rows = self.spec.rows
        if rows.reads_video:
            return lambda path, tap=None: self.image_encoder.rows(path, rows.time, tap=tap)
        if make := OTHER_EXTRACTORS.get(rows.model):
            return lambda path, tap=None: make(path, rows.time, tap)
        if rows.backbone == "synthetic":
            raise TbsgError("This model was trained on the synthetic sample and knows nothing of real videos.")
        raise TbsgError(
            f"This model takes {rows.backbone} rows from {rows.model or 'an extractor that their files did not name'}, "
            "which tbsg cannot make from a video. Pass a feature file made in the same way."
        )

    def watcher(self, settings: DetectorSettings | None = None) -> "Watcher[Any]":
        """What makes detector graphs: as this model's were made, or else by `settings`."""
        from tbsg_runtime.detection import graphs, version_1  # A search need not load the decoders.

        if not (settings := settings or DetectorSettings.of(self.spec.graph)):
            source = self.spec.graph and self.spec.graph.source
            raise TbsgError(f"This model takes '{source}' scene graphs, which tbsg cannot make from a video. Pass one.")
        if settings.version == 1:
            clip = towers(f"{ZERO_SHOT}:clip", None, self.threads, detects=True)
            return version_1.PairWatcher(clip.detector, settings, clip.image_encoder, clip.embed)
        return graphs.TrackWatcher(self.detector, settings)

    def pin(self, array: Any) -> np.ndarray:
        """The array in page-locked memory on a GPU backend, where it uploads faster; unchanged on the CPU."""
        return self._call(lambda: self.engine.pin(np.asarray(array)))

    def load_graph(self, graph: SceneGraph | Path | str) -> SceneGraph:
        """A scene graph, or the one in a file, with its node features pinned."""
        if not isinstance(graph, SceneGraph):
            graph = SceneGraph.load(graph)
        pinned: dict[str, Any] = {name: self.pin(array) for name, array in graph.features.items()}
        return replace(graph, **pinned)

    def warm(self) -> None:
        """Check every bucket against the reference outputs now, so that no later call waits for a graph capture."""
        self._replay_references()
        if self.backend != "cpu":  # Other threads have captures of their own.
            with ThreadPoolExecutor(1) as other:
                other.submit(self._replay_references).result()

    def _replay_references(self) -> None:
        reference.verify(self, self.bundle)
        if self.backend != "cpu" and "image" in self.bundle.graphs:
            reference.verify_image(self.image_encoder, self.bundle)
        if self.backend != "cpu" and "detector" in self.bundle.graphs:
            reference.verify_detector(self.detector.graphs, self.bundle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class TimingRetriever(Retriever):
    """Also opens bundles with random weights, whose answers mean nothing."""

    _accepts_untrained = True


class _Towers(Retriever):
    _announces = False


class _DetectingTowers(_Towers):
    _detects = True


@lru_cache(maxsize=2)
def towers(bundle: str, precision: Precision | None, threads: int | None, *, detects: bool) -> Retriever:
    """A bundle that is opened for its encoders, and kept open. With `detects`, a built-in one has the detector."""
    return (_DetectingTowers if detects else _Towers)(bundle, precision=precision, threads=threads)

"""Training batches. Each depends only on the seed and its step, so a resumed run sees the same ones."""

from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tbsg.data.dataset import Dataset
from tbsg.model.backend import UNLIMITED
from tbsg.model.localiser import Targets
from tbsg.training.augment import Example, augment
from tbsg.training.run import Run
from tbsg_runtime.core.pipeline import label_text
from tbsg_runtime.scene.chunks import chunks
from tbsg_runtime.scene.constructor import Layout, construct

READERS = 4
CACHE_BYTES = 256 << 20
LIMITS = dict.fromkeys(("blocks", "labels", "objects", "relations"), UNLIMITED)


@dataclass(frozen=True)
class Batch:
    table: Tensor  # [rows, width]: the rows of all its videos, end to end
    scene: dict[str, Tensor]  # the scene encoder's inputs, for one clip to each row of `table`
    index: Tensor  # [examples, length], into `table`
    positions: Tensor  # [examples, length]
    targets: Targets


class Batches:
    """Reads videos as they are needed. A cache of bounded size keeps memory from growing with the data set."""

    def __init__(self, run: Run, data: Dataset, rank: int = 0, ranks: int = 1) -> None:
        self.data, self.spec, self.config = data, run.record.spec, run.record.config.train
        self.phrases, self.rank, self.ranks = run.phrases, rank, ranks
        self.names = sorted(data.videos)
        self.steps_per_epoch = -(-len(self.names) // self.config.batch_videos)
        everything = replace(data, queries=data.queries + data.negatives)
        self.queries, self.by_video = everything.queries, everything.by_video
        self.text = run.text.embed_queries(self.queries)
        if (extra := run.prepared().get("queries")) is not None:
            self.text = np.concatenate([self.text, np.pad(extra, ((0, len(data.negatives)), (0, 0)))], axis=1)
        labels = data.labels or (self.phrases.labels if self.phrases else ())
        self.label_index = {label: index for index, label in enumerate(labels)}
        self.labels = run.text.embed([label_text(label) for label in labels]) if self.spec.graph else None
        self._cache: dict[str, tuple[np.ndarray, dict[str, np.ndarray]]] = {}
        self._cached_bytes = 0
        self._plan = lru_cache(maxsize=2)(self._plan_epoch)

    def _plan_epoch(self, epoch: int) -> list[np.ndarray]:
        """Videos of similar length share a batch, so that little is padded."""
        rng = np.random.default_rng([self.config.seed, epoch])
        lengths = np.array([self.data.videos[name].rows for name in self.names])
        order = np.argsort(lengths * rng.uniform(0.85, 1.15, len(lengths)))
        batches = np.array_split(order, self.steps_per_epoch)
        return [batches[index] for index in rng.permutation(len(batches))]

    def _load(self, name: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if name in self._cache:
            return self._cache[name]
        rows, inputs = self.data.read_rows(name), {}
        if self.spec.graph:
            graph = self.data.graph_or_derived(name, self.phrases)
            clips = construct(graph, self.spec.rows.time.centres_s(len(rows)), self.spec.graph)
            labels = np.array([self.label_index[label] for label in graph.labels], np.int32)
            features = {feature: graph.features[feature] for feature in self.spec.graph.features}
            (chunk,) = chunks(clips, labels, features, LIMITS, lambda array, used: np.asarray(array)[used])
            inputs = {key: np.asarray(array) for key, array in chunk.items() if key != "labels"}
            inputs |= {key: labels[inputs[key]] for key in ("object_label", "relation_label")}
        size = rows.nbytes + sum(array.nbytes for array in inputs.values())
        if self._cached_bytes + size <= CACHE_BYTES:
            self._cache[name], self._cached_bytes = (rows, inputs), self._cached_bytes + size
        return rows, inputs

    def _example(self, name: str, rows: np.ndarray) -> Example:
        queries, whole = (
            [self.queries[index] for index in self.by_video[name]],
            [(0, self.data.videos[name].duration_s)],
        )
        listed = [[*query.spans, *(whole if query.absent else query.wrong)] for query in queries]
        spans = np.zeros((len(queries), max(map(len, listed)), 2))
        for row, moments in zip(spans, listed, strict=True):
            row[: len(moments)] = self.spec.rows.time.to_rows(np.array(moments))
        is_right = np.arange(spans.shape[1]) < np.array([[len(query.spans)] for query in queries])
        return Example(rows, np.array(self.by_video[name]), spans, is_right)

    def _shots(self, name: str) -> np.ndarray:
        """How many cuts come before each row."""
        video = self.data.videos[name]
        return np.searchsorted(video.cuts_s or (), self.spec.rows.time.centres_s(video.rows) + 0.002, "right")

    def _scene_parts(self, videos: list[dict[str, np.ndarray]]) -> dict[str, list[np.ndarray]]:
        if not self.spec.graph or self.labels is None:
            return {}
        parts: dict[str, list[np.ndarray]] = defaultdict(list)
        offsets: dict[str, int] = defaultdict(int)
        for inputs in videos:
            for key, array in inputs.items():
                parts[key].append(array + offsets[key] if key in offsets else array)
            offsets["clip_index"] += len(inputs["object_label"]) * Layout.packed(self.spec.graph.rules).clips
            for kind, count in {name.split("_")[0]: len(inputs[name]) for name in self.spec.graph.features}.items():
                offsets[f"{kind}_rows"] += count
        return {"labels": [self.labels], **parts}

    def batch(self, step: int, device: torch.device) -> Batch:
        members = self._plan(step // self.steps_per_epoch)[step % self.steps_per_epoch]
        members = np.resize(members, max(len(members), self.ranks))[self.rank :: self.ranks]
        names = [self.names[index] for index in members]
        loaded = [self._load(name) for name in names]
        table = np.concatenate([rows for rows, _ in loaded])
        own_rows = np.split(np.arange(len(table)), np.cumsum([len(rows) for rows, _ in loaded])[:-1])

        rng = np.random.default_rng([self.config.seed, step, self.rank, 1])
        sizes = (self.spec.rows.time.step_s, self.spec.window_rows)
        examples = [
            augment(self._example(name, own_rows[i]), own_rows[:i] + own_rows[i + 1 :], self.config, *sizes, rng)
            for i, name in enumerate(names)
        ]
        lengths = np.array([len(example.rows) for example in examples])
        count = np.arange(1, -(-lengths.max() // self.spec.row_multiple) * self.spec.row_multiple + 1)
        real = count <= lengths[:, None]
        index = np.zeros(real.shape, np.int64)
        index[real] = np.concatenate([example.rows for example in examples])
        most = max(example.spans.shape[1] for example in examples)
        # Another video's rows count as another shot only if its cuts are known, as they would when serving.
        shots = np.concatenate(
            [self._shots(x) + (i << 20) * (self.data.videos[x].cuts_s is not None) for i, x in enumerate(names)]
        )

        def spans(right: bool) -> Tensor:
            parts = [each.spans * (each.is_right == right)[..., None] for each in examples]
            return moved(
                np.concatenate([np.pad(x, ((0, 0), (0, most - x.shape[1]), (0, 0))) for x in parts], dtype=np.float32)
            )

        def moved(array: np.ndarray) -> Tensor:
            tensor = torch.from_numpy(array)
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

        return Batch(
            table=moved(table),
            scene={  # Joined on the device, which spares the host a copy of the wide features.
                key: torch.cat([moved(array) for array in arrays])
                for key, arrays in self._scene_parts([inputs for _, inputs in loaded]).items()
            },
            index=moved(index),
            positions=moved((count * real).astype(np.float32)),
            targets=Targets(
                video=moved(np.repeat(np.arange(len(examples)), [len(example.queries) for example in examples])),
                text=moved(self.text[np.concatenate([example.queries for example in examples])]),
                right=spans(True),
                wrong=spans(False),
                shots=moved(shots[index]),
            ),
        )

    def stream(self, steps: range, device: torch.device, readers: int | None = None) -> Iterator[Batch]:
        """Batches in order. On a GPU, threads read the next few while one trains; a CPU has no idle core for that."""
        readers = READERS * (device.type == "cuda") if readers is None else readers
        if not readers:
            yield from (self.batch(step, device) for step in steps)
            return
        with ThreadPoolExecutor(readers) as pool:
            pending: deque[Future[Batch]] = deque()
            for step in steps:
                pending.append(pool.submit(self.batch, step, device))
                if len(pending) > readers:
                    yield pending.popleft().result()
            yield from (each.result() for each in pending)

"""Cut a video's clips into inputs for the scene network. Clips are independent, so the cuts change no result."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tbsg_runtime.core.arrays import Array
from tbsg_runtime.scene.constructor import Clips

Take = Callable[[Array, np.ndarray], Array]


def chunks(
    clips: Clips, labels: Array, features: Mapping[str, Array], limit: Mapping[str, int], take: Take
) -> Iterator[dict[str, Array]]:
    """Yield, in clip order, inputs that fit `limit`: the most blocks, labels, objects and relations in one call."""
    blocks = len(clips.first_clip) - 1
    if blocks <= limit["blocks"] and len(labels) <= limit["labels"] and _are_dense(clips, features, limit):
        whole = {**clips.blocks, **features, "labels": labels, "clip_index": clips.clip_index}
        for kind in {"object", "relation"} - {name.partition("_")[0] for name in features}:
            del whole[f"{kind}_rows"], whole[f"{kind}_weights"]
        yield whole
        return
    calls = -(-blocks // limit["blocks"])
    cuts = [blocks * call // calls for call in range(calls + 1)]
    todo = list(zip(cuts[-2::-1], cuts[:0:-1], strict=True))
    while todo:
        first, last = todo.pop()
        inputs = _cut(clips, first, last, labels, features, limit, take)
        if inputs is None:  # One block always fits, so halving ends.
            middle = (first + last) // 2
            todo += [(middle, last), (first, middle)]
        else:
            yield inputs


def _are_dense(clips: Clips, features: Mapping[str, Array], limit: Mapping[str, int]) -> bool:
    """Whether the features fit one call as they are, and most of them are used."""
    for name, array in features.items():
        kind = name.partition("_")[0]
        if not 0 < len(array) <= min(limit[f"{kind}s"], 2 * clips.detections[kind]):
            return False
    return True


def _cut(
    clips: Clips,
    first: int,
    last: int,
    labels: Array,
    features: Mapping[str, Array],
    limit: Mapping[str, int],
    take: Take,
) -> dict[str, Array] | None:
    # Copies, since the blocks may lie where the backend is about to put the first piece.
    blocks = {name: array[first:last].copy() for name, array in clips.blocks.items()}
    tables = {"labels": labels}
    if len(labels) > limit["labels"]:
        used = np.union1d(blocks["object_label"], blocks["relation_label"])
        if len(used) > limit["labels"]:
            return None
        tables["labels"] = take(labels, used)
        for name in ("object_label", "relation_label"):
            blocks[name] = np.searchsorted(used, blocks[name]).astype(np.int32)

    for kind in ("object", "relation"):
        rows, weights = blocks.pop(f"{kind}_rows"), blocks.pop(f"{kind}_weights")
        wide = {name: array for name, array in features.items() if name.startswith(kind)}
        if not wide:
            continue
        used = rows.compress(weights.ravel() > 0)
        if not len(used):  # Padding gathers row 0, so there has to be one.
            tables |= {name: np.zeros((1, array.shape[1]), array.dtype) for name, array in wide.items()}
        elif (high := int(used.max()) + 1) - (low := int(used.min())) <= min(limit[f"{kind}s"], 2 * len(used)):
            tables |= {name: array[low:high] for name, array in wide.items()}
            rows = np.maximum(rows - low, 0)
        elif len(used := np.unique(used)) <= limit[f"{kind}s"]:
            tables |= {name: take(array, used) for name, array in wide.items()}
            rows = np.searchsorted(used, rows).astype(np.int32)
        else:
            return None
        blocks |= {f"{kind}_rows": rows, f"{kind}_weights": weights}

    clip_index = clips.clip_index[clips.first_clip[first] : clips.first_clip[last]] - first * clips.layout.clips
    return {**blocks, **tables, "clip_index": clip_index}

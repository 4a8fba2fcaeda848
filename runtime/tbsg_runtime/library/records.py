"""An encoded video as rows of a library's table, and back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.pipeline import EncodedVideo
from tbsg_runtime.io.storage import digest
from tbsg_runtime.library.shortlist import window_codes


class Entry(NamedTuple):
    """What a library knows of a video's files."""

    id: str
    video: str  # the file to play, or else the features
    source: str  # the file that was encoded
    stamp: str  # changes when any of its files may have
    content: str  # changes when one has


def video_id(video: Path | str) -> str:
    return digest(str(video))


def model_identity(bundle: Bundle) -> str:
    """The same for every export of one model, and for no other: encodings fit any bundle that has it.

    The training-free model has no trained weight, and its derived ones differ in their last bits between machines.
    """
    manifest = bundle.manifest
    weights = None if manifest.spec.origin == "training-free" else manifest.files["model.safetensors"]
    widths = {name: tensor.shape[1] for name, tensor in manifest.graphs["video"].outputs.items()}
    return digest([weights, widths, manifest.spec.rows.time.step_s, manifest.spec.text])


def to_rows(entry: Entry, video: EncodedVideo) -> list[dict[str, Any]]:
    probed, rows = video.pipeline.engine.signatures["probe"].outputs, []
    for index, (window, tensors) in enumerate(zip(video.windows, video.pipeline.on_host(video), strict=True)):
        codes, scales = zip(*(window_codes(tensors[name]) for name in sorted(probed)), strict=True)
        rows.append(
            {
                **entry._asdict(),
                **window._asdict(),
                "window": index,
                "duration_s": video.duration_s,
                "codes": codes,
                "scales": scales,
                "tensors": b"".join(tensors[name].astype("<f4", copy=False).tobytes() for name in sorted(tensors)),
                "graph": video.graph.to_bytes() if video.graph and not index else None,
            }
        )
    return rows


def read_tensors(stored: memoryview, widths: Mapping[str, int]) -> dict[str, np.ndarray]:
    """One window's tensors, as views of the stored bytes."""
    values, tensors, first = np.frombuffer(stored, "<f4"), {}, 0
    points = len(values) // sum(widths.values())
    for name, width in sorted(widths.items()):
        tensors[name] = values[first : first + points * width].reshape(points, width)
        first += points * width
    return tensors

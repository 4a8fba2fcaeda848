"""Boxes: x1, y1, x2, y2 on the last axis, as fractions of the picture. Arrays of them broadcast."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Detection:
    label: str
    score: float
    box: np.ndarray
    visual: np.ndarray
    rival: float = 0.0  # the score of the next best class for this box


def size(box: np.ndarray) -> np.ndarray:
    return np.maximum(box[..., 2:] - box[..., :2], 0)


def centre(box: np.ndarray) -> np.ndarray:
    return (box[..., :2] + box[..., 2:]) / 2


def area(box: np.ndarray) -> np.ndarray:
    return size(box).prod(-1)


def gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The room between two boxes, across and down. It is negative where they overlap."""
    return np.maximum(first[..., :2], second[..., :2]) - np.minimum(first[..., 2:], second[..., 2:])


def shared_area(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum(-gaps(first, second), 0).prod(-1)


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = shared_area(first, second)
    return shared / np.maximum(area(first) + area(second) - shared, 1e-9)

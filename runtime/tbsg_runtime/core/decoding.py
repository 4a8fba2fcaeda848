"""What every decoder shares: a candidate's columns, overlap, and the confidence model."""

import numpy as np

SCORE, START, END = range(3)  # columns of a candidate; a fourth, if any, is a logit for the query's being present


def iou(start_a: np.ndarray, end_a: np.ndarray, start_b: np.ndarray, end_b: np.ndarray) -> np.ndarray:
    overlap = np.maximum(np.minimum(end_a, end_b) - np.maximum(start_a, start_b), 0)
    return overlap / np.maximum(np.maximum(end_a, end_b) - np.minimum(start_a, start_b), 1e-12)


def chance(evidence: np.ndarray, weights: tuple[float, ...]) -> np.ndarray:
    """That a moment is right, by the logistic model that `tbsg_calibration.confidence` fitted.

    evidence [moments, kinds]; an intercept, then a weight for each kind
    """
    logit = (evidence * weights[1:]).sum(axis=1) + weights[0]  # `@` rounds one row unlike several.
    return 1 / (1 + np.exp(np.minimum(-logit, 80)))

"""How good predictions are. `truth` is 0 or 1 for a binary task."""

from collections.abc import Callable

import numpy as np

from paramhub._data.batch import Batch
from paramhub._data.spill import Spill
from paramhub._models.target import Doubles, Target

_SUREST = 1e-15  # one confident mistake must not make the mean infinite


def predict_all(rows: Spill, target: Target, predict: Callable[[Batch], Doubles]) -> tuple[Doubles, Doubles]:
    """The truth and the predictions, with one block of features in memory at a time."""
    pairs = [(target.of(batch.labels), predict(batch)) for batch in map(Spill.load, rows.blocks())]
    truth, predictions = np.concatenate(pairs, axis=1)
    return truth, predictions


def logloss(truth: Doubles, predictions: Doubles) -> float:
    return float(-np.log(np.maximum(np.where(truth > 0, predictions, 1 - predictions), _SUREST)).mean())


def rmse(truth: Doubles, predictions: Doubles) -> float:
    return float(np.sqrt(np.square(predictions - truth).mean()))


def auc(truth: Doubles, predictions: Doubles) -> float | None:
    """The chance that a positive row is ranked above a negative one, ties counting half. None with one class."""
    positive, negative = np.sort(predictions[truth > 0]), np.sort(predictions[truth <= 0])
    if not len(positive) or not len(negative):
        return None
    twice_below = np.searchsorted(negative, positive, "left") + np.searchsorted(negative, positive, "right")
    return float(twice_below.mean() / (2 * len(negative)))

"""How labels become what the model learns, and how its scores become predictions."""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray

from paramhub._data.labels import Task

Doubles = NDArray[np.float64]


class Target(msgspec.Struct, frozen=True):
    """A prediction is `centre + scale · score`, through the logistic function if the task is binary.

    A score of 0 then predicts the mean label, and scores have the same size whatever the label's unit.
    """

    task: Task
    centre: float
    scale: float

    @classmethod
    def binary(cls, positives: int, rows: int) -> "Target":
        return cls("binary", math.log(positives / (rows - positives)), 1.0)

    def of(self, labels: Doubles) -> Doubles:
        """What predictions are compared with: 0 or 1, or the label itself."""
        return (labels > 0).astype(np.float64) if self.task == "binary" else labels

    def predictions(self, scores: Doubles) -> Doubles:
        values = self.centre + self.scale * scores
        return np.exp(-np.logaddexp(0, -values)) if self.task == "binary" else values


class Spread:
    """The mean and deviation of labels, batch by batch."""

    def __init__(self) -> None:
        self._origin = self._sum = self._squares = 0.0
        self._count = 0

    def add(self, labels: Doubles) -> None:
        if not self._count:
            self._origin = float(labels[0])  # sums about 0 would lose a small spread around a large mean
        shifted = labels - self._origin
        self._count += len(labels)
        self._sum += float(shifted.sum())
        self._squares += float(np.square(shifted).sum())

    @property
    def mean(self) -> float:
        return self._origin + self._sum / self._count

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self._squares / self._count - (self._sum / self._count) ** 2, 0))

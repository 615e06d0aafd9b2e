"""A model's tables, whether they live on servers or in a saved folder."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import paramhub as ph
from paramhub._data.batch import Batch
from paramhub._models import arithmetic
from paramhub._models.arithmetic import Floats
from paramhub._models.target import Target

BIAS_ID = 0


class Parameters(NamedTuple):
    weights: ph.Table
    factors: ph.Table | None

    def predict(self, batch: Batch, target: Target) -> NDArray[np.float64]:
        """A probability or a value for each row of features."""
        ids, positions = batch.distinct()
        rows = self._pull(np.append(ids, BIAS_ID), "zeros")
        return target.predictions(arithmetic.scores(*rows, batch.offsets, positions, batch.values))

    def push_gradients(self, batch: Batch, target: Target, penalties: tuple[float, float], mean_weight: float) -> float:
        """Returns the batch's loss."""
        ids, positions = batch.distinct()
        ids = np.append(ids, BIAS_ID)
        shares = np.ones(batch.rows, np.float32) if batch.weights is None else batch.weights / np.float32(mean_weight)
        of_weights, of_factors, loss = arithmetic.gradients(
            *self._pull(ids, "init"),
            batch.offsets,
            positions,
            batch.values,
            batch.labels / target.scale,
            shares,
            target.centre / target.scale,
            target.task == "binary",
            penalties,
        )
        self.weights.push(ids, of_weights)
        if self.factors is not None:
            self.factors.push(ids, of_factors)
        return target.reported(loss / max(float(shares.sum()), 1e-30))

    def copy_to(self, other: "Parameters") -> None:
        for source, copy in zip(self, other, strict=True):
            if source is not None and copy is not None:
                for ids, rows in source.chunks():
                    copy.assign(ids, rows)

    def _pull(self, ids: NDArray[np.int64], missing: Literal["init", "zeros"]) -> tuple[Floats, Floats]:
        factors = np.empty((len(ids), 0), np.float32) if self.factors is None else self.factors.pull(ids, missing)
        return self.weights.pull(ids, missing), factors

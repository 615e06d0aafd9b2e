"""Brings raw values to a size near 1, so that one learning rate suits all features."""

import numpy as np
from numpy.typing import NDArray

import paramhub as ph
from paramhub._data.batch import Batch

CLIP = 10.0  # in units of a feature's scale: the square of an outlier would swamp the model


class Moments:
    """Count, sum and sum of squares of features' values. Its memory grows with the number of ids, not of rows.

    `columns` are the ids of a table's columns of numbers, which are centred. None stands for libsvm data, where any
    feature may be a number. An absent one is 0 there, so only those that every row has can be centred.
    """

    def __init__(self, columns: NDArray[np.int64] | None) -> None:
        self._columns = columns
        self._rows = 0
        self._ids = [np.empty(0, np.int64)]
        self._sums: list[NDArray[np.floating | np.integer]] = [np.empty((3, 0))]

    def add(self, batch: Batch) -> None:
        self._rows += batch.rows
        if self._columns is not None and not len(self._columns):
            return
        if self._columns is None and (batch.values == 1).all():
            return
        ids, positions = batch.distinct()
        present = positions >= 0
        positions, values = positions[present], batch.values[present].astype(np.float64)
        sums = np.array([np.bincount(positions, weights, len(ids)) for weights in (None, values, values**2)])
        wanted = np.full(len(ids), True) if self._columns is None else np.isin(ids, self._columns)
        self._ids.append(ids[wanted])
        self._sums.append(sums[:, wanted])
        if sum(map(len, self._ids)) > 2 * len(self._ids[0]):
            self._merge()

    def _merge(self) -> None:
        ids, positions = np.unique(np.concatenate(self._ids), return_inverse=True)
        self._ids = [ids]
        self._sums = [np.array([np.bincount(positions, sums, len(ids)) for sums in np.hstack(self._sums)])]

    def scaling(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Ids, and for each its centre and scale. Features that need neither are left out."""
        self._merge()
        count, total, squares = self._sums[0]
        centre = np.where((count == self._rows) | (self._columns is not None), total / count, 0)
        variance = squares / count - centre**2
        # What is left of a constant column's variance is rounding error.
        scale = np.sqrt(np.where(variance > 1e-13 * centre**2, variance, np.maximum(centre**2, 1)))
        rows = np.column_stack([centre, scale]).astype(np.float32)
        needed = (rows != (0, 1)).any(axis=1)
        return self._ids[0][needed], rows[needed]


def scaled(batch: Batch, scaling: ph.Table | None) -> Batch:
    """The batch with each value centred, divided by its scale and clipped. Unknown ids have centre 0 and scale 1."""
    values = batch.values
    if scaling is not None and not np.isnan(values).all():
        ids, positions = batch.distinct()
        centre, scale = scaling.pull(ids, missing="zeros").T
        scale = np.where(scale > 0, scale, np.float32(1))
        with np.errstate(over="ignore"):
            values = (values - centre[positions]) / scale[positions]
    return batch._replace(values=np.clip(values, -CLIP, CLIP))

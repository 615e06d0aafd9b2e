"""From rows as they were read to the features of a model. docs/reference/files-in-detail.md gives the formulas."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from paramhub._core.ids import hash_ids
from paramhub._core.jit import kernel
from paramhub.tabular._data.batch import AHEAD, Batch, prefetch
from paramhub.tabular._data.cells import NO_ID

CLIP = 10.0  # in units of a feature's scale: the square of an outlier would swamp the model
MOST_QUANTILES = 17


class Features(Protocol):
    needs_values: bool

    def encode(self, batch: Batch, rows: NDArray[np.int64] | None = None) -> Batch:
        """The features of these rows, by default of all."""


class Number(msgspec.Struct, frozen=True):
    """The features that a column's numbers give.

    There is always the scaled value. With `quantiles` there is also the rank, which is interpolated between `ranks`,
    and with `buckets` an id for the place among the quantiles. With `ids`, the cell's text keeps its own id too.
    """

    centre: float
    scale: float
    quantiles: tuple[float, ...] = ()
    ranks: tuple[float, ...] = ()
    buckets: bool = False
    ids: bool = False

    def __post_init__(self) -> None:
        if not len(self.quantiles) == len(self.ranks) <= MOST_QUANTILES:
            raise ValueError(f"there must be as many ranks as quantiles, and at most {MOST_QUANTILES}")


def number_ids(column: str) -> NDArray[np.int64]:
    """The ids of a column's value, its rank and its buckets. No cell has them, as cells lose their leading blanks."""
    return hash_ids(["", " rank", *(f" bucket {bucket}" for bucket in range(MOST_QUANTILES))], column)


def find(ids: NDArray[np.int64], wanted: NDArray[np.int64]) -> NDArray[np.int64]:
    """Positions among the sorted `ids`, or -1."""
    places = np.minimum(np.searchsorted(ids, wanted), len(ids) - 1)
    return np.where(ids[places] == wanted, places, -1)


class TableFeatures:
    """`columns` are those with one entry in each row, and `numbers` has those whose numbers count."""

    def __init__(self, columns: Sequence[str], numbers: Mapping[str, Number]) -> None:
        self.needs_values, chosen = bool(numbers), list(numbers.values())
        places = {name: place for place, name in enumerate(numbers)}
        self._places = np.array([places.get(name, -1) for name in columns], np.int64)
        self._ids = np.array([number_ids(name) for name in numbers], np.int64).reshape(-1, MOST_QUANTILES + 2)
        self._scaling = np.array([(n.centre, n.scale) for n in chosen], np.float32).reshape(-1, 2)
        self._parts = np.array([(n.ids, len(n.quantiles), n.buckets) for n in chosen], np.int64).reshape(-1, 3)
        self._curves = np.zeros((len(chosen), 2, MOST_QUANTILES), np.float32)
        for curve, number in zip(self._curves, chosen, strict=True):
            curve[:, : len(number.quantiles)] = number.quantiles, number.ranks
        self._most_added = sum(n.ids + bool(n.quantiles) + n.buckets for n in chosen)

    def encode(self, batch: Batch, rows: NDArray[np.int64] | None = None) -> Batch:
        rows = np.arange(batch.rows) if rows is None else rows
        starts, ends = batch.offsets.take(rows), batch.offsets[1:].take(rows)
        room = int((ends - starts).sum()) + len(rows) * self._most_added
        offsets, ids, values = np.zeros(len(rows) + 1, np.int64), np.empty(room, np.int64), np.empty(room, np.float32)
        columns = self._places, self._ids, self._scaling, self._parts, self._curves
        _encode(starts, ends, batch.ids, batch.values, *columns, offsets, ids, values)
        weights = None if batch.weights is None else batch.weights[rows]
        return Batch(batch.labels.take(rows), offsets, ids[: offsets[-1]], values[: offsets[-1]], weights)


@kernel
def _encode(
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    cell_ids: NDArray[np.int64],
    numbers: NDArray[np.floating],
    places: NDArray[np.int64],
    ids_of_numbers: NDArray[np.int64],
    scaling: NDArray[np.float32],
    parts: NDArray[np.int64],
    curves: NDArray[np.float32],
    offsets: NDArray[np.int64],
    ids: NDArray[np.int64],
    values: NDArray[np.float32],
) -> None:
    at = 0
    for row in range(len(starts)):
        coming = starts[min(row + AHEAD, len(starts) - 1)]
        prefetch(cell_ids, coming)
        prefetch(cell_ids, coming + 8)
        if len(parts):
            prefetch(numbers, coming)
        for column in range(ends[row] - starts[row]):
            entry, place = starts[row] + column, places[column] if column < len(places) else -1
            if cell_ids[entry] != NO_ID and (place < 0 or parts[place, 0]):
                ids[at], values[at] = cell_ids[entry], 1
                at += 1
            if place < 0 or not np.isfinite(numbers[entry]):
                continue
            number, count = numbers[entry], parts[place, 1]
            ids[at] = ids_of_numbers[place, 0]
            values[at] = min(max((number - scaling[place, 0]) / scaling[place, 1], -CLIP), CLIP)
            at += 1
            if count:
                below = 0
                for quantile in range(count):
                    below += curves[place, 0, quantile] < number
                left, right = max(below - 1, 0), min(below, count - 1)
                rank = curves[place, 1, left]
                if left < right:
                    share = (number - curves[place, 0, left]) / (curves[place, 0, right] - curves[place, 0, left])
                    rank += share * (curves[place, 1, right] - rank)
                ids[at], values[at] = ids_of_numbers[place, 1], rank
                at += 1
                if parts[place, 2]:
                    ids[at], values[at] = ids_of_numbers[place, 2 + min(below, count - 1)], 1
                    at += 1
        offsets[row + 1] = at

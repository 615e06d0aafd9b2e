"""The weights that training starts from: a linear model, solved by Newton's method on a sample of the rows.

Gradient steps are slow to fit correlated numbers, and overfit a small file first. Here each group of features, such
as the buckets of one column, has its own L2 penalty, which is chosen to maximise the marginal likelihood (MacKay's
evidence approximation). A group that tells nothing then gets weights near zero, with no rows held out to find that.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paramhub._data.batch import Batch, joined
from paramhub._jit import kernel
from paramhub._models.features import Number, TableFeatures, find, number_ids
from paramhub._models.parameters import BIAS_ID
from paramhub._models.target import Doubles, Target

_MOST_FEATURES = 1000  # the most frequent, which are solved together; the others take steps one by one
_MOST_PRODUCTS = 10**8  # of two entries of a row, over the sample
_ITERATIONS = 6
_LEAST_EVIDENCE = 2.0  # the gain in log likelihood that a column's curve must bring
_POOLING = 2.0  # how many weights' worth of evidence a group borrows from the other groups of its kind
_VALUE, _RANK, _BUCKET, _WHOLE_NUMBER, _ID = _KINDS = range(5)


class Linear(NamedTuple):
    """Weights by id. The ids are sorted, and the bias is among them."""

    ids: NDArray[np.int64]
    weights: Doubles

    def scores(self, batch: Batch) -> Doubles:
        rows = _Rows.of(batch, self.ids)
        return _scores(rows.offsets, rows.places, rows.values, self.weights)


class Start(NamedTuple):
    """`trained` has seen no held-out row, so epochs are compared with it. `complete` is kept if none does better."""

    trained: Linear
    complete: Linear


class _Rows(NamedTuple):
    """A sparse matrix of the chosen features, with an entry for the bias in each row."""

    offsets: NDArray[np.int64]
    places: NDArray[np.int64]
    values: NDArray[np.float32]

    @classmethod
    def of(cls, batch: Batch, ids: NDArray[np.int64]) -> "_Rows":
        distinct, positions = batch.distinct()
        places = find(ids, distinct)[positions]
        offsets = np.append(0, np.cumsum(places >= 0))[batch.offsets]
        return cls(
            offsets + np.arange(len(offsets)),
            np.insert(places[places >= 0], offsets[1:], np.searchsorted(ids, BIAS_ID)),
            np.insert(batch.values[places >= 0], offsets[1:], 1).astype(np.float32),
        )


def solve(
    sample: Batch, held_out: Batch | None, columns: Sequence[str], numbers: Mapping[str, Number], target: Target
) -> Start | None:
    """Takes rows as they were read. Gives None if the table is too wide to solve in a second or two."""
    features = TableFeatures(columns, numbers)
    batch = features.encode(sample)
    affordable = int(np.searchsorted(np.cumsum(np.diff(batch.offsets) ** 2 / 2), _MOST_PRODUCTS))
    if affordable < min(batch.rows, 2 * _MOST_FEATURES) or len(numbers) > _MOST_FEATURES:
        return None
    if affordable < batch.rows:
        batch, held_out = batch.between(0, affordable), None
    distinct, positions = batch.distinct()
    counts = np.bincount(positions, minlength=len(distinct))
    frequent = np.argsort(-counts, kind="stable")[:_MOST_FEATURES]
    everything = batch if held_out is None else joined([batch, features.encode(held_out)])
    ids = np.union1d(everything.distinct()[0], [BIAS_ID])
    is_frequent = np.isin(ids, [BIAS_ID, *distinct[frequent[counts[frequent] > 1]]])
    as_read = sample if held_out is None else joined([sample, held_out])
    fit = _Fit(ids, is_frequent, _groups(ids, as_read, columns, numbers), target)
    fit.run(batch, _ITERATIONS)
    fit.drop_weak_curves(batch)
    trained = fit.run(batch, _ITERATIONS)
    return Start(trained, trained if held_out is None else fit.run(everything, 3))


def _groups(
    ids: NDArray[np.int64], sample: Batch, columns: Sequence[str], numbers: Mapping[str, Number]
) -> NDArray[np.int64]:
    """Each id's group, which is its column times the number of kinds, plus its kind. Items of lists share the last."""
    groups = np.full(len(ids) + 1, len(columns) * len(_KINDS) + _ID)  # the extra one takes what `find` did not find
    for column, name in enumerate(columns):
        first = column * len(_KINDS)
        cells = np.unique(sample.ids[sample.offsets[:-1] + column])
        are_buckets = name in numbers and not numbers[name].buckets  # a few ids are their own buckets
        groups[find(ids, cells)] = first + (_WHOLE_NUMBER if are_buckets else _ID)
        if name in numbers:
            places = find(ids, number_ids(name))
            groups[places] = first + np.minimum(np.arange(len(places)), _BUCKET)
    return groups[:-1]


class _Fit:
    def __init__(
        self, ids: NDArray[np.int64], is_frequent: NDArray[np.bool], groups: NDArray[np.int64], target: Target
    ) -> None:
        self._ids, self._is_frequent, self._target = ids, is_frequent, target
        self._penalised = ids != BIAS_ID
        names, self._groups = np.unique(groups[self._penalised], return_inverse=True)
        self._columns, self._kinds = np.divmod(names, len(_KINDS))
        self._dropped = np.full(len(names), False)
        self._penalties = np.array([3.0, 30, 100, 100, 10])[self._kinds]  # a first guess, in which curves cost more
        self._weights, self._noise = np.zeros(len(ids)), 1.0
        self._covariance: NDArray[np.floating] = np.empty((0, 0))  # of the frequent features' weights

    def run(self, batch: Batch, iterations: int) -> Linear:
        """Takes turns between a step of the weights and new penalties."""
        target, frequent, binary = self._target, self._is_frequent, self._target.task == "binary"
        rows, frequent_rows = _Rows.of(batch, self._ids), _Rows.of(batch, self._ids[frequent])
        rare_entries = np.diff(rows.offsets) - np.diff(frequent_rows.offsets)
        shares = np.ones(batch.rows) if batch.weights is None else batch.weights.astype(np.float64)
        shares *= shares.sum() / np.square(shares).sum()  # they now add up to the effective number of rows
        penalties = np.full(len(self._ids), 1e-6)

        def predictions(weights: Doubles) -> Doubles:
            return target.predictions(_scores(*rows, weights))

        def gradient() -> Doubles:
            errors = shares * (predictions(self._weights) - batch.labels) / target.scale
            total: Doubles = _sums(*rows, errors, 1, len(self._ids)) + penalties * self._weights
            return total

        def descend(chosen: NDArray[np.bool], step: Doubles) -> None:
            """A whole step can overshoot where one class is rare, so a binary task tries shorter ones too."""
            before = self._weights[chosen]
            for size in (1, 0.3, 0.05, 0):
                weights = self._weights.copy()
                weights[chosen] = before - size * step
                if not binary or cost(weights) <= cost(self._weights):
                    break
            self._weights = weights

        def cost(weights: Doubles) -> float:
            return float(shares @ target.losses(batch.labels, predictions(weights)) + penalties @ weights**2 / 2)

        for iteration in range(iterations):
            penalties[self._penalised] = self._penalties[self._groups]
            if binary or not iteration:
                predicted = predictions(self._weights)
                curvatures = shares * (predicted * (1 - predicted) if binary else 1)
                gram = _gram(*frequent_rows, curvatures, int(frequent.sum()))
                diagonal = _sums(*rows, curvatures, 2, len(self._ids))
                # The rare features of one row all correct the same error, so they share the step.
                bound = _sums(*rows, curvatures * rare_entries, 2, len(self._ids))
            self._covariance = np.linalg.inv(gram + np.diag(penalties[frequent]))
            descend(frequent, self._covariance @ gradient()[frequent])
            for _ in range(int(min(rare_entries.max(), 3))):
                descend(~frequent, (gradient() / (bound + penalties))[~frequent])
            if iteration < iterations - 1:
                determined = diagonal / (diagonal + penalties)
                determined[frequent] = np.clip(1 - penalties[frequent] * np.diag(self._covariance), 0, 1)
                if not binary:
                    squares = np.sum(shares * np.square((predictions(self._weights) - batch.labels) / target.scale))
                    self._noise = max(squares / max(shares.sum() - determined.sum(), 1), 1e-12)
                self._update_penalties(determined[self._penalised])
        return Linear(self._ids, self._weights.astype(np.float32).astype(np.float64))

    def drop_weak_curves(self, batch: Batch) -> None:
        """Leaves a numeric column its straight line alone, unless the data clearly show more."""
        target, frequent = self._target, self._is_frequent
        rows = _Rows.of(batch, self._ids[frequent])
        predictions = target.predictions(Linear(self._ids, self._weights).scores(batch))
        squared_errors = np.square((predictions - batch.labels) / target.scale)
        is_curve = np.isin(self._kinds, (_RANK, _BUCKET, _WHOLE_NUMBER))
        member_of = self._groups[frequent[self._penalised]]
        for column in np.unique(self._columns[is_curve]):
            groups = is_curve & (self._columns == column)
            members = groups[member_of]
            places = np.flatnonzero(self._penalised[frequent])[members]
            weights, covariance = self._weights[frequent][places], self._covariance[np.ix_(places, places)]
            # The Savage-Dickey ratio compares the model with one in which these weights are zero.
            direction, noise = np.linalg.solve(covariance, weights), self._noise
            if target.task == "regression":
                # A curve may rest on a few rows with large errors, as in a heavy tail. Then their noise counts.
                influence = np.square(_scores(*rows, self._covariance[:, places] @ direction)) + 1e-300
                noise = max(noise, float(np.average(squared_errors, weights=influence)))
            fit = weights @ direction / noise
            cost = -np.linalg.slogdet(covariance)[1] - np.log(self._penalties[member_of[members]]).sum()
            self._dropped |= groups & ((fit - cost) / 2 < _LEAST_EVIDENCE)
        self._penalties[self._dropped] = 1e7

    def _update_penalties(self, determined: Doubles) -> None:
        """`determined` says how far each weight follows the data, from 0 to 1, and not its penalty."""
        counts = np.bincount(self._groups, determined)
        squares = np.bincount(self._groups, self._weights[self._penalised] ** 2) / self._noise
        typical = np.bincount(self._kinds, squares) / np.maximum(np.bincount(self._kinds, counts), 1e-9)
        variances = (squares + _POOLING * typical[self._kinds]) / (counts + _POOLING)
        self._penalties = 1 / np.clip(variances * ~self._dropped, 1e-7, 100 if self._target.task == "binary" else 1e5)


@kernel
def _scores(
    offsets: NDArray[np.int64], places: NDArray[np.int64], values: NDArray[np.float32], weights: Doubles
) -> Doubles:
    scores = np.zeros(len(offsets) - 1)
    for row in range(len(scores)):
        for entry in range(offsets[row], offsets[row + 1]):
            scores[row] += weights[places[entry]] * values[entry]
    return scores


@kernel
def _sums(
    offsets: NDArray[np.int64],
    places: NDArray[np.int64],
    values: NDArray[np.float32],
    of_rows: Doubles,
    power: int,
    size: int,
) -> Doubles:
    """For each feature, the sum of its values or their squares, each times its row's number in `of_rows`."""
    sums = np.zeros(size)
    for row in range(len(of_rows)):
        for entry in range(offsets[row], offsets[row + 1]):
            sums[places[entry]] += of_rows[row] * values[entry] * (values[entry] if power == 2 else 1)
    return sums


@kernel
def _gram(
    offsets: NDArray[np.int64], places: NDArray[np.int64], values: NDArray[np.float32], shares: Doubles, size: int
) -> Doubles:
    """XᵀSX, where S is the diagonal matrix of `shares`."""
    gram = np.zeros((size, size))
    for row in range(len(shares)):
        for first in range(offsets[row], offsets[row + 1]):
            scaled, place = shares[row] * values[first], np.uint64(places[first])
            gram[place, place] += scaled * values[first] / 2
            for second in range(np.uint64(offsets[row]), np.uint64(first)):
                gram[place, np.uint64(places[second])] += scaled * values[second]
    for i in range(size):
        for j in range(i + 1):
            gram[i, j] = gram[j, i] = gram[i, j] + gram[j, i]
    return gram

"""Chooses the features of each numeric column from a sample of the training rows.

Whole numbers may be amounts or ids. Neighbouring amounts have similar labels, and neighbouring ids do not.
Other numbers give their scaled value alone, because users' programs score them by the formula of format version 1.
"""

from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paramhub.tabular._data.batch import Batch
from paramhub.tabular._models.features import CLIP, MOST_QUANTILES, Number
from paramhub.tabular._models.target import Doubles

# The quantiles lie closer in the tails, where skewed amounts change fastest.
_SHARES = np.array([0, *map(NormalDist().cdf, np.linspace(-2.1, 2.1, MOST_QUANTILES - 2)), 1])
_MANY_ROWS = 20_000
_MANY_COLUMNS = 100  # in a wider table, such as one of pixels, a number gives its value alone
_MANY_VALUES = 32
_OFTEN = 50  # rows of the sample: so many, and more beyond it, teach a value its own weight
_GROUPS = 8
_HEAVY_TAIL = 5  # how much further the numbers reach above their median than below it


class _Evidence(NamedTuple):
    """What the labels clearly depend on, in a column of whole numbers."""

    order: bool = False
    own_effects: bool = False  # each value has an effect beyond that of its order
    mostly_own_effects: bool = False
    jumps: bool = False  # many frequent values have other labels than both their neighbours


def choose_numbers(sample: Batch, kinds: Mapping[str, str], rows: int) -> dict[str, Number]:
    """`kinds` has the columns with one entry in each row, in order. The sample is of `rows` rows in all."""
    numeric = {name: column for column, (name, kind) in enumerate(kinds.items()) if kind != "ids"}
    table = sample.values[sample.offsets[:-1] + np.array([*numeric.values()], int)[:, None]].astype(np.float64)
    table[~np.isfinite(table)] = np.nan
    chosen, is_wide = {}, len(numeric) > _MANY_COLUMNS
    # The noise of a few huge counts can hide what all other rows show, so the labels' ranks are tested too.
    tested = [sample.labels, *[_ranks(sample.labels)] * (len(np.unique(sample.labels)) > 2)]
    residuals = [_partial_residuals(table, labels) for labels in tested]
    for name, numbers, *labels in zip(numeric, table, *residuals, strict=True):
        present = ~np.isnan(numbers)
        values, places, counts = np.unique(numbers[present], return_inverse=True, return_counts=True)
        keeps_ids = kinds[name] == "both"
        if keeps_ids:
            if len(values) < 2:
                continue
            seen = _Evidence(*np.any([_evidence(places, counts, each[present]) for each in labels], axis=0).tolist())
            if rows > _MANY_ROWS:
                # Where nearly every value repeats, its id can learn what little the order would tell.
                are_ids = not seen.order or (seen.mostly_own_effects and np.sum(counts == 1) < len(places) / 10)
                are_ids |= rows > sample.rows and counts.min() >= _OFTEN
            else:
                # Few rows may hide a trend that still helps, so the column must show that it holds ids.
                are_ids = not seen.order and seen.own_effects and len(values) > _MANY_VALUES
            # Ids that are numbered by their frequency lie as counts do, so only the labels can tell them apart.
            shows_ids = rows > _MANY_ROWS and seen.jumps and seen.mostly_own_effects and not seen.order
            if are_ids and not is_wide and (shows_ids or not _are_counts(values, counts)):
                continue
            # A sample may miss the repeats that would show ids to matter.
            are_amounts = seen.order and not seen.own_effects and len(values) > _MANY_VALUES and sample.rows == rows
            keeps_ids = not (are_amounts or is_wide)
        chosen[name] = _describe(values, counts, keeps_ids, with_ranks=kinds[name] == "both" and not is_wide)
    return chosen


def _describe(values: Doubles, counts: NDArray[np.int64], ids: bool, with_ranks: bool) -> Number:
    if len(values) < 2:
        centre = float(values.sum())
        return Number(centre, max(abs(centre), 1.0), ids=ids)
    centre = float(np.float32(np.average(values, weights=counts)))
    scale = max(float(np.sqrt(np.average((values - centre) ** 2, weights=counts))), 1e-30)
    scale = max(scale, 2 * float(np.abs(values - centre).max()) / CLIP)  # so that a heavy tail is not clipped
    if len(values) == 2 or not with_ranks:
        return Number(centre, scale, ids=ids)
    up_to = counts.cumsum() / counts.sum()
    places = np.unique(np.searchsorted(up_to, _SHARES))
    # A rank is the place that the value would have in a normal distribution: a logarithm, for log-normal amounts.
    ranks = tuple(map(NormalDist().inv_cdf, (up_to - counts / counts.sum() / 2)[places].tolist()))
    buckets = not ids or len(values) > _MANY_VALUES  # a few ids are their own buckets
    return Number(centre, scale, tuple(values[places].tolist()), ranks, buckets, ids)


def _are_counts(values: Doubles, counts: NDArray[np.int64]) -> bool:
    """Whether the numbers lie as counts do: with a heavy tail, and each about as frequent as its neighbours.

    The large ones hardly repeat, so as ids they would teach nothing, even where the labels show no clear order.
    """
    low, middle, high = values[np.searchsorted(counts.cumsum() / counts.sum(), [0.01, 0.5, 0.99])]
    if len(values) <= _MANY_VALUES or high - middle <= _HEAVY_TAIL * max(middle - low, 1):
        return False
    # Chance moves the root of a frequency by about 1/2, whatever its size. A popular id stands out by far more.
    bumps = np.abs(np.diff(np.sqrt(counts), 2))[counts[1:-1] >= 10]
    return not len(bumps) or bool(np.median(bumps) < 3)


def _ranks(labels: Doubles) -> Doubles:
    _, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    ranks: Doubles = (counts.cumsum() - counts / 2)[places]
    return ranks


def _partial_residuals(table: Doubles, labels: Doubles) -> Doubles:
    """For each column, the labels less what the other columns explain by a straight line, which could hide it."""
    if not 1 < len(table) <= min(_MANY_COLUMNS, len(labels) / 20):
        return np.broadcast_to(labels, table.shape)
    present = ~np.isnan(table)
    means = np.nansum(table, axis=1, keepdims=True) / np.maximum(present.sum(axis=1, keepdims=True), 1)
    centred = np.where(present, table - means, 0)
    centred /= np.maximum(centred.std(axis=1, keepdims=True), 1e-30)
    slopes = np.linalg.solve(centred @ centred.T + np.eye(len(table)), centred @ (labels - labels.mean()))
    residuals: Doubles = labels - slopes @ centred + slopes[:, None] * centred
    return residuals


def _evidence(places: NDArray[np.intp], counts: NDArray[np.int64], labels: Doubles) -> _Evidence:
    """`places` has each row's value, as its position among the sorted distinct values."""
    labels = labels - labels.mean()
    if not labels.any():
        return _Evidence()
    labels /= labels.std()
    # Each distinct value is one observation. Otherwise one frequent id with a large effect would pass for a trend.
    between = min(max(_covariance(places, counts, labels)[0], 0), 1)
    weights = 1 / (between + (1 - between) / counts)
    means = np.bincount(places, labels) / counts
    means -= np.average(means, weights=weights)
    order = np.arange(len(counts)) - np.average(np.arange(len(counts)), weights=weights)
    trend = np.sum(weights * order * means) ** 2 / np.sum(weights * order**2)  # chi-squared, with 1 degree of freedom
    groups = np.arange(len(counts)) * min(_GROUPS, len(counts)) // len(counts)
    group_weights = np.bincount(groups, weights)
    group_means = np.bincount(groups, weights * means) / group_weights
    bends = np.sum(group_weights * group_means**2)  # likewise, with 7
    # The trend cannot exceed the number of values by much, so a few values need a lower bar.
    is_ordered = trend > min(12, 0.6 * len(counts)) or bends > 25
    beyond_order = labels - group_means[groups[places]]
    own_effects = _covariance(places, counts, beyond_order - beyond_order.mean())[1] > 4
    of_neighbours = np.average(means[1:] * means[:-1], weights=weights[1:] * weights[:-1])
    mostly = own_effects and len(counts) > _MANY_VALUES and of_neighbours < between / 2
    noise = np.sqrt(1 / counts[:-2] + 4 / counts[1:-1] + 1 / counts[2:])
    stand_out = (np.abs(np.diff(means, 2)) > 2 * noise)[counts[1:-1] >= _OFTEN]  # One in twenty does so by chance.
    jumps = stand_out.sum() > max(len(stand_out), _MANY_VALUES) / 5
    return _Evidence(bool(is_ordered and len(counts) > 2), own_effects, bool(mostly), bool(jumps))


def _covariance(places: NDArray[np.intp], counts: NDArray[np.int64], labels: Doubles) -> tuple[float, float]:
    """The covariance of the centred labels of two rows with the same value, and its z-score."""
    sums, squares, fourths = (np.bincount(places, power) for power in (labels, labels**2, (labels**2) ** 2))
    products, repeated = (sums**2 - squares) / counts, counts > 1  # divided, so that frequent values do not dominate
    variance = 2 * np.sum(((squares**2 - fourths) / counts**2)[repeated])
    if variance <= 0:
        return 0.0, 0.0
    return float(products.sum() / (counts - 1).sum()), float(products.sum() / np.sqrt(variance))

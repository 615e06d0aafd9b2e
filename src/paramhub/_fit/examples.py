"""Training data: a tuple of arrays with a row for each example, and each worker's part of it."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from paramhub._store.arrays import Ids

Examples = tuple[Any, ...]
Scheme = Literal["contiguous", "round_robin", "random", "overlap"]


def checked(data: object, what: str) -> Examples:
    """NumPy arrays or SciPy's CSR matrices, all of one length."""
    if isinstance(data, list) and all(getattr(each, "shape", ()) for each in data):
        data = tuple(data)  # Any other list is ambiguous, as it may be the rows of one array.
    if not isinstance(data, tuple) or not data:
        raise TypeError(f"{what} must be a tuple of arrays, such as (x, y) or (x,), not {data!r:.80}")
    arrays = tuple(each.tocsr() if hasattr(each, "tocsr") else np.asarray(each) for each in data)
    shapes = [array.shape for array in arrays]
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"{what} must be arrays of the same length, a row an example; their shapes are {shapes}")
    return arrays


def count(examples: Examples) -> int:
    return int(examples[0].shape[0])


def shuffled(examples: Examples, seed: int, rank: int) -> Examples:
    return _take(examples, np.random.default_rng([seed, rank]).permutation(count(examples)))


@dataclass(frozen=True)
class Partition:
    """Makes one part at a time, so that the driver needs little memory beside the data."""

    examples: Examples
    scheme: Scheme
    workers: int
    seed: int

    def part(self, rank: int) -> Examples:
        if self.scheme == "overlap":
            return shuffled(self.examples, self.seed, rank)
        if self.scheme == "round_robin":
            return _take(self.examples, np.arange(rank, count(self.examples), self.workers))
        share = -(-count(self.examples) // self.workers)
        rows = slice(rank * share, (rank + 1) * share)
        return _take(self.examples, self._permutation[rows] if self.scheme == "random" else rows)

    @functools.cached_property
    def _permutation(self) -> Ids:
        return np.random.default_rng(self.seed).permutation(count(self.examples))


def _take(examples: Examples, rows: slice | Ids) -> Examples:
    return tuple(array[rows] for array in examples)

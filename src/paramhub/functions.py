"""Built-in functions for `compute`. They see a table's stored rows only."""

import builtins
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paramhub._core import limits
from paramhub._core.function import function

__all__ = ["axpy", "copy", "dot", "fill", "max", "min", "nnz", "norm", "scale", "sum", "top_k"]

_Ids = NDArray[np.int64]
_Rows = NDArray[np.float32]


def _extremes(results: list[float]) -> list[float]:
    if not results:
        raise ValueError("there is no least or greatest value, as the parameter stores none")
    return results


@function(merge=math.fsum)
def sum(ids: _Ids, rows: _Rows) -> float:
    """The sum of all values."""
    return float(rows.sum(dtype=np.float64))


@function(merge=lambda results: builtins.min(_extremes(results)))
def min(ids: _Ids, rows: _Rows) -> float:
    """The least value."""
    return float(rows.min())


@function(merge=lambda results: builtins.max(_extremes(results)))
def max(ids: _Ids, rows: _Rows) -> float:
    """The greatest value."""
    return float(rows.max())


@function(merge=lambda squares: math.sqrt(math.fsum(squares)))
def norm(ids: _Ids, rows: _Rows) -> float:
    """The Euclidean norm of all values."""
    return float(np.square(rows, dtype=np.float64).sum())


@function(merge=builtins.sum)
def nnz(ids: _Ids, rows: _Rows) -> int:
    """How many values are not zero."""
    return int(np.count_nonzero(rows))


@function(writes=True)
def scale(ids: _Ids, rows: _Rows, factor: float) -> None:
    """Multiplies every value by `factor`.

    Args:
        factor: Any finite number.
    """
    rows *= factor


@function(writes=True)
def fill(ids: _Ids, rows: _Rows, value: float) -> None:
    """Sets every value to `value`.

    Args:
        value: Any finite number.
    """
    rows[:] = value


def _checked(other: object, rows: _Rows) -> _Rows:
    if not isinstance(other, np.ndarray) or other.flags.writeable or other.shape != rows.shape:
        raise ValueError("other must be a tensor of the same shape, or a table of the same dim")
    return other


@function(merge=math.fsum)
def dot(ids: _Ids, rows: _Rows, other: Any) -> float:
    """Returns the sum of the products of all values with those of another parameter.

    Args:
        other: A tensor of the same shape, or a table of the same dim.
    """
    return float(np.einsum("ij,ij", rows, _checked(other, rows), dtype=np.float64))


@function(writes=True)
def axpy(ids: _Ids, rows: _Rows, alpha: float, other: Any) -> None:
    """Adds a multiple of another parameter.

    Args:
        alpha: The factor for `other`.
        other: A tensor of the same shape, or a table of the same dim.
    """
    rows += np.float32(limits.real("alpha", alpha, -3e38, 3e38)) * _checked(other, rows)


@function(writes=True)
def copy(ids: _Ids, rows: _Rows, other: Any) -> None:
    """Takes the values of another parameter.

    Args:
        other: A tensor of the same shape, or a table of the same dim.
    """
    rows[:] = _checked(other, rows)


def _best(ids: _Ids, scores: _Rows, k: int) -> tuple[_Ids, _Rows]:
    if len(ids) > k > 0:
        good = scores >= np.partition(scores, -k)[-k]
        ids, scores = ids[good], scores[good]
    order = np.lexsort((ids, -scores))[:k]  # ties go to the lower id, however the rows are spread
    return ids[order], scores[order]


def _merge_best(results: list[Any]) -> tuple[_Ids, _Rows]:
    if not results:
        return np.empty(0, np.int64), np.empty(0, np.float32)
    ids, scores, ks = zip(*results, strict=True)
    return _best(np.concatenate(ids), np.concatenate(scores), ks[0])


@function(merge=_merge_best)
def top_k(ids: _Ids, rows: _Rows, query: ArrayLike, k: int) -> list[Any]:
    """Finds the rows with the greatest inner product with a query.

    Args:
        query: A vector of the table's dim.
        k: The most rows to return.

    Returns:
        Their ids and their scores, best first.
    """
    vector = np.asarray(query, np.float32)
    if vector.shape != rows.shape[1:]:
        raise ValueError(f"query must have the shape of a row, {rows.shape[1:]}, not {vector.shape}")
    return [*_best(ids, rows @ vector, limits.whole("k", k)), k]

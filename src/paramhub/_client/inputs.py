"""Turning what users pass into flat arrays, or into an error that names the cause."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from paramhub import _limits
from paramhub._store.arrays import Floats, Ids

INT64, FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


def name(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a parameter's name must be a string, not {value!r:.80}")
    if not 0 < len(value.encode()) <= _limits.NAME_LENGTH:
        raise ValueError(f"a parameter's name must have 1 to {_limits.NAME_LENGTH} bytes, not {len(value.encode())}")
    return str(value)


def ids(value: ArrayLike, dim: int) -> tuple[Ids, tuple[int, ...]]:
    """The flat ids, and their shape."""
    if type(value) is range:
        _check_count(len(value), dim)
    array = np.asarray(value)
    _check_count(array.size, dim)  # before a broadcast view becomes a copy
    if array.dtype.kind not in "iu" and array.size:
        cure = "turn strings into ids with ph.hash_ids" if array.dtype.kind in "USOT" else "convert them first"
        raise TypeError(f"ids must be integers that all fit int64 or all fit uint64, not {array.dtype}; {cure}")
    return array.astype(INT64, copy=False).ravel(), array.shape


def _check_count(count: int, dim: int) -> None:
    if count > _limits.IDS_PER_CALL or count * dim > _limits.VALUES_PER_CALL:
        most = min(_limits.IDS_PER_CALL, _limits.VALUES_PER_CALL // dim)
        raise ValueError(f"{count:,} ids are past the limit of {most:,} for one call at dim {dim}; split them")


def numbers(value: ArrayLike, what: str) -> np.ndarray[Any, Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{what} must be real numbers, not {array.dtype}")
    return array


def floats(value: ArrayLike, shape: tuple[int, ...], what: str) -> Floats:
    """The flat values. One too large for float32 becomes infinite, which the callers refuse."""
    array = numbers(value, what)
    if array.shape != shape and not (array.shape == (0,) and 0 in shape):
        raise ValueError(f"{what} must have shape {shape}, not {array.shape}")
    if array.dtype != FLOAT32:
        with np.errstate(over="ignore"):
            array = array.astype(FLOAT32, order="C")
    return np.ascontiguousarray(array).reshape(-1)

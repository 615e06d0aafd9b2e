"""Turning what users pass into flat arrays, or into an error that names the cause."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from paramhub._core import limits
from paramhub._core.spec import Decay, Dtype
from paramhub._store.arrays import Floats, Ids

INT64, FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_MOST = {"min_count": 2**24, "max_rows": 2**63 - 1, "expire_after": limits.EXPIRY_ROUNDS}


def name(value: object, of: str = "a parameter") -> str:
    if not isinstance(value, str):
        raise TypeError(f"the name of {of} must be a string, not {value!r:.80}")
    if not 0 < len(value.encode()) <= limits.NAME_LENGTH:
        raise ValueError(f"the name of {of} must have 1 to {limits.NAME_LENGTH} bytes, not {len(value.encode())}")
    return str(value)


def as_array(value: Any) -> np.ndarray[Any, Any]:
    """Also takes a torch tensor that NumPy does not: one with a gradient, on a GPU, or of bfloat16."""
    if type(value) is np.ndarray or not hasattr(value, "detach"):
        return np.asarray(value)
    is_narrow = value.is_floating_point() and value.element_size() < 4
    return np.asarray((value.float() if is_narrow else value).numpy(force=True))


def ids(value: ArrayLike, dim: int) -> tuple[Ids, tuple[int, ...]]:
    """The flat ids, and their shape."""
    if type(value) is range:
        _check_count(len(value), dim)
    array = as_array(value)
    _check_count(array.size, dim)  # before a broadcast view becomes a copy
    if array.dtype.kind not in "iu" and array.size:
        cure = "turn strings into ids with ph.hash_ids" if array.dtype.kind in "USOT" else "convert them first"
        raise TypeError(f"ids must be integers that all fit int64 or all fit uint64, not {array.dtype}; {cure}")
    return array.astype(INT64, copy=False).ravel(), array.shape


def unflattened(value: ArrayLike) -> tuple[ArrayLike, int]:
    """The ids and their number, without a copy of an array or of a range."""
    if type(value) is range:
        return value, len(value)
    return (array := as_array(value)), array.size


def _check_count(count: int, dim: int) -> None:
    if count > limits.IDS_PER_CALL or count * dim > limits.VALUES_PER_CALL:
        most = min(limits.IDS_PER_CALL, limits.VALUES_PER_CALL // dim)
        raise ValueError(f"{count:,} ids are past the limit of {most:,} for one call at dim {dim}; split them")


def check_total(count: int, values: int) -> None:
    if count > limits.IDS_PER_CALL or values > limits.VALUES_PER_CALL:
        raise ValueError(
            f"{count:,} ids with {values:,} values are past the limits of {limits.IDS_PER_CALL:,} and "
            f"{limits.VALUES_PER_CALL:,} for one call; split them"
        )


def point(value: object) -> tuple[int, ...]:
    """A barrier's point. A number stands for a tuple of one."""
    parts = value if isinstance(value, tuple | list) else (value,)
    if not 0 < len(parts) <= limits.POINT_LENGTH:
        raise ValueError(f"at must have 1 to {limits.POINT_LENGTH} numbers, not {len(parts)}")
    return tuple(limits.whole("at", part, -(2**63)) for part in parts)


def limit(option: str, value: object) -> int | None:
    """One of a table's limits."""
    return None if value is None else limits.whole(option, value, 1, _MOST[option])


def decay(value: object) -> Decay | None:
    if not isinstance(value, Decay | None):
        raise TypeError(f"decay must be ph.Decay(l2=..., l1=...) or None, not {value!r:.80}")
    return None if value == Decay() else value


def secure_range(secure: object, range: object) -> float | None:
    """The range of a secure tensor, or None for any other."""
    if not isinstance(secure, bool | None):
        raise TypeError(f"secure must be True or False, not {secure!r:.80}")
    if range is not None and not secure:
        raise ValueError("secure_range needs secure=True")
    return limits.real("secure_range", 8 if range is None else range, 1e-30, 1e30) if secure else None


def bits(value: object, of: str, *choices: int) -> int | None:
    if value is not None and limits.whole("bits", value) not in choices:
        raise ValueError(f"bits of {of} must be one of {', '.join(map(str, choices))}, not {value}")
    return None if value is None else limits.whole("bits", value)


def numbers(value: ArrayLike, what: str, name: str) -> np.ndarray[Any, Any]:
    array = as_array(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{what} {name!r} must be real numbers, not {array.dtype}")
    return array


def floats(value: ArrayLike, shape: tuple[int, ...], what: str, name: str) -> Floats:
    """The flat values. One too large for float32 becomes infinite, which the callers refuse."""
    array = numbers(value, what, name)
    if array.shape != shape and not (array.shape == (0,) and 0 in shape):
        raise ValueError(f"{what} {name!r} must have shape {shape}, not {array.shape}")
    if array.dtype != FLOAT32:
        with np.errstate(over="ignore"):
            array = array.astype(FLOAT32, order="C")
    return np.ascontiguousarray(array).reshape(-1)


def dtype(value: object) -> Dtype | None:
    """The type that a table is trained in."""
    choices: tuple[Dtype, ...] = "float32", "bfloat16", "float16"
    return None if value is None else limits.one_of("dtype", value, *choices)

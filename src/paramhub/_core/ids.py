"""The id hash: strings to int64 ids. Saved models depend on it, so it never changes.

With all arithmetic modulo 2**64, and text as its UTF-8 bytes:

    digest(seed, bytes) = mix(FNV-1a of the bytes, starting from seed)
    id = digest(digest(0xCBF29CE484222325, namespace), string), read as a signed number

A missing value is the bytes `\\xffmissing`, which are no UTF-8 text.
`mix` is SplitMix64's finaliser. FNV-1a alone leaves the low bits of similar strings alike.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paramhub._core.jit import inline, kernel

_FNV_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)
_MINUS, _ZERO = b"-0"
_MISSING = b"\xffmissing"


@inline
def digest(seed: np.uint64, data: NDArray[np.uint8], start: int, end: int) -> np.uint64:
    """The hash of `data[start:end]`, for use inside kernels."""
    state = seed
    for at in range(np.uint64(start), np.uint64(end)):  # unsigned, so that Numba adds no check for negative indices
        state = (state ^ np.uint64(data[at])) * _FNV_PRIME
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel
def _digest_all(seed: np.uint64, data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for i in range(len(hashes)):
        hashes[i] = digest(seed, data, offsets[i], offsets[i + 1])
    return hashes


@kernel
def _digest_integers(seed: np.uint64, bits: NDArray[np.uint64], signed: bool) -> NDArray[np.uint64]:
    hashes, text = np.empty(len(bits), np.uint64), np.empty(21, np.uint8)
    for i in range(len(bits)):
        negative = signed and np.int64(bits[i]) < 0
        rest, start = np.uint64(0) - bits[i] if negative else bits[i], len(text)
        while rest or start == len(text):
            start -= 1
            text[start] = np.uint64(_ZERO) + rest % np.uint64(10)
            rest //= np.uint64(10)
        text[start - 1] = _MINUS
        hashes[i] = digest(seed, text, start - int(negative), len(text))
    return hashes


def _digest_texts(seed: np.uint64, texts: list[bytes]) -> NDArray[np.uint64]:
    offsets = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)), out=offsets[1:])
    return _digest_all(seed, np.frombuffer(b"".join(texts), np.uint8), offsets)


def namespace_seed(namespace: str) -> np.uint64:
    """The seed that `digest` takes for the strings of a namespace."""
    return np.uint64(_digest_texts(_FNV_BASIS, [namespace.encode()])[0])


def hash_ids(strings: ArrayLike, namespace: str = "") -> NDArray[np.int64]:
    """Turns strings or integers into int64 ids, which are the same in every process and release.

    Args:
        strings: A value, a list, a NumPy array, a torch tensor, an Arrow array, or a pandas or Polars series. An
            integer has the id of its decimal text, and bytes are hashed as they are. All missing values, such as None
            or NaN, share one id.
        namespace: Give each column its own, so that user "7" and item "7" differ.

    Returns:
        The ids, in the shape of the input.

    Raises:
        TypeError: A value is of another type. A float or a boolean has no single spelling.

    Examples:
        >>> ids = ph.hash_ids(["7", 7, "8"], namespace="user").tolist()
        >>> ids[0] == ids[1] != ids[2]
        True
    """
    if not isinstance(namespace, str):
        raise TypeError(f"namespace must be a str, not {type(namespace).__name__}")
    seed = namespace_seed(namespace)
    if (column := _as_arrow(strings)) is not None:
        return _hash_arrow(column, namespace)
    if isinstance(strings, np.ma.MaskedArray):
        return np.where(
            np.ma.getmaskarray(strings), hash_ids([_MISSING], namespace)[0], hash_ids(strings.filled(), namespace)
        )
    # A list is kept as objects, because NumPy would turn [True, 2] into integers and [1.5, "a"] into strings.
    items = np.asarray(strings, dtype=None if hasattr(strings, "__array__") else object)
    if items.dtype.kind in "iu":
        bits = items.astype(np.uint64, order="C").ravel()
        hashes = _digest_integers(seed, bits, items.dtype.kind == "i")
    else:
        flat = items.ravel().tolist() if items.dtype.kind in "OSUT" else items.flat
        hashes = _digest_texts(seed, [item.encode() if isinstance(item, str) else _text(item) for item in flat])
    return hashes.view(np.int64).reshape(items.shape)


def _text(item: object) -> bytes:
    if isinstance(item, bytes):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool | np.timedelta64):
        return b"%d" % int(item)
    if item is None or type(item).__name__ == "NAType" or (isinstance(item, float | np.floating) and np.isnan(item)):
        return _MISSING
    cure = '; if they are integers with gaps, use astype("Int64") in pandas' if isinstance(item, float) else ""
    raise TypeError(f"hash_ids takes strings or integers, but got {item!r:.60} of type {type(item).__name__}{cure}")


def _as_arrow(values: Any) -> Any:
    """Returns a column as a chunked array, or None if it is none. NumPy would round integers with gaps to floats."""
    is_pandas = hasattr(values, "isna") and values.ndim == 1 and not isinstance(values.dtype, np.dtype)
    is_arrow = not hasattr(values, "isna") and any(
        hasattr(values, f"__arrow_c_{kind}__") for kind in ("array", "stream")
    )
    if not (is_pandas or is_arrow):
        return None
    import pyarrow as pa

    column = pa.chunked_array(values) if is_arrow and hasattr(values, "__arrow_c_stream__") else pa.array(values)
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _hash_arrow(column: Any, namespace: str) -> NDArray[np.int64]:
    import pyarrow as pa

    missing, parts = hash_ids([_MISSING], namespace)[0], [np.empty(0, np.int64)]
    for chunk in column.chunks:
        if chunk.null_count == len(chunk):
            hashes = np.empty(len(chunk), np.int64)
        elif pa.types.is_dictionary(chunk.type):
            hashes = hash_ids(chunk.dictionary, namespace)[chunk.indices.fill_null(0).to_numpy()]
        elif pa.types.is_integer(chunk.type):
            hashes = hash_ids(chunk.fill_null(0).to_numpy(), namespace)
        elif "string" in str(chunk.type).partition("<")[0] or "binary" in str(chunk.type).partition("<")[0]:
            text = chunk.cast(pa.large_binary())
            _, offsets, data = text.buffers()
            edges = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1].copy()
            content = np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8)
            hashes = _digest_all(namespace_seed(namespace), content, edges).view(np.int64)
        else:
            raise TypeError(f"hash_ids takes strings or integers, but got a column of {chunk.type}")
        parts.append(np.where(chunk.is_null().to_numpy(False), missing, hashes) if chunk.null_count else hashes)
    return np.concatenate(parts)

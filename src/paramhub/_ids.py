"""The id hash: strings to int64 ids. Saved models depend on it, so it never changes.

With all arithmetic modulo 2**64, and text as its UTF-8 bytes:

    digest(seed, bytes) = mix(FNV-1a of the bytes, starting from seed)
    id = digest(digest(0xCBF29CE484222325, namespace), string), read as a signed number

`mix` is SplitMix64's finaliser. FNV-1a alone leaves the low bits of similar strings alike.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paramhub._jit import inline, kernel

_FNV_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)


@inline
def digest(seed: np.uint64, data: NDArray[np.uint8], start: int, end: int) -> np.uint64:
    """The hash of `data[start:end]`, for use inside kernels."""
    state = seed
    for at in range(start, end):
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


def _digest_texts(seed: np.uint64, texts: list[bytes]) -> NDArray[np.uint64]:
    offsets = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)), out=offsets[1:])
    return _digest_all(seed, np.frombuffer(b"".join(texts), np.uint8), offsets)


def namespace_seed(namespace: str) -> np.uint64:
    """The seed that `digest` takes for the strings of a namespace."""
    return np.uint64(_digest_texts(_FNV_BASIS, [namespace.encode()])[0])


def hash_ids(strings: ArrayLike, namespace: str = "") -> NDArray[np.int64]:
    """Map strings to int64 ids, in an array of the input's shape.

    An id depends on the UTF-8 bytes of the string and of `namespace` alone, and is the same in every process and
    release. Give each column its own namespace, so that user "7" and item "7" differ. Bytes are hashed as they are.
    Anything else is a `TypeError`: whole numbers are ids already, and `1` and `1.0` have no one spelling.
    """
    if not isinstance(namespace, str):
        raise TypeError(f"namespace must be a str, not {type(namespace).__name__}")
    items = np.asarray(strings, dtype=object)
    texts = [item.encode() if isinstance(item, str) else item for item in items.ravel().tolist()]
    for text in texts:
        if not isinstance(text, bytes):
            raise TypeError(f"hash_ids takes strings, but got {text!r:.60} of type {type(text).__name__}")
    return _digest_texts(namespace_seed(namespace), texts).view(np.int64).reshape(items.shape)

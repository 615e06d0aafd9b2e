"""Lazy decay: a stored row has a stamp, the round up to which it is decayed, and whoever reads it makes up the rest.

With q = 1 - l2, n rounds turn a value w into `sign(w) * max(0, |w| * q**n - l1 * (1 + q + ... + q**(n-1)))`. That
factor and that shrinkage are looked up for each byte of n. They come from float64 products and sums alone, so every
machine gets the same bits.
"""

import functools

import numpy as np

from paramhub._core.jit import inline
from paramhub._core.spec import Decay
from paramhub._store.arrays import Floats, Ids
from paramhub._store.intrinsics import array_at, pointer, shrink_row

# A stamp is two whole float32 numbers: its upper bits, and one more than its lower ones. So a new row, whose other
# words are all zero, has no stamp yet.
STAMP_WORDS, _LOW_BITS = 2, 20
_LOW = 2**_LOW_BITS - 1


@functools.cache  # Kernels keep the address.
def powers_of(decay: Decay) -> np.ndarray:
    """`[k, b]` has the factor and the shrinkage of `b * 256**k` rounds."""
    powers, step = np.empty((8, 256, 2)), (1 - decay.l2, decay.l1)
    for level in powers:
        factor, shrinkage = 1.0, 0.0
        for entry in level:
            entry[:] = factor, shrinkage
            factor, shrinkage = factor * step[0], shrinkage * step[0] + step[1]
        step = factor, shrinkage
    return powers


def stamps_in(packed: Floats) -> Ids:
    high, low = packed[:, -STAMP_WORDS:].astype(np.int64).T
    return (high << _LOW_BITS) + low - 1  # type: ignore[no-any-return]


def set_stamps(packed: Floats, stamps: Ids | int) -> None:
    packed[:, -2], packed[:, -1] = stamps >> _LOW_BITS, (stamps & _LOW) + 1


@inline
def catch_up(values: Floats, at: int, dim: int, words: Floats, stamp_at: int, powers_at: int, t: int) -> None:
    """Decays `dim` values from their stamp up to round `t`."""
    stamp, powers = pointer(words, stamp_at), pointer(array_at(powers_at, 0, np.float64), 0)
    rounds = t - (np.int64(stamp[0]) << _LOW_BITS) - np.int64(stamp[1]) + 1
    if rounds > 0 and stamp[1] != 0:
        low, high = 2 * (rounds & 255), 512 + 2 * (rounds >> 8 & 255)
        factor, shrinkage = powers[low] * powers[high], powers[low + 1] * powers[high] + powers[high + 1]
        rounds, level = rounds >> 16, 1024
        while rounds:
            entry = level + 2 * (rounds & 255)
            factor, shrinkage = factor * powers[entry], shrinkage * powers[entry] + powers[entry + 1]
            rounds, level = rounds >> 8, level + 512
        shrink_row(values, at, dim, factor, shrinkage)


@inline
def stamp_row(words: Floats, stamp_at: int, t: int) -> None:
    stamp = pointer(words, stamp_at)
    stamp[0], stamp[1] = t >> _LOW_BITS, (t & _LOW) + 1

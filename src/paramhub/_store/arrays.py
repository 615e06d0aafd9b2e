"""Array types, and memory that grows without a copy."""

import contextlib
import ctypes
import mmap
import threading
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from paramhub._core import memory

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool]

_Item = TypeVar("_Item", bound=np.generic)
HUGE_PAGE = 2 << 20
_LARGE = HUGE_PAGE // 2  # From here on, one huge page is quicker to fault in than the small ones would be.
_WARM = 4 * HUGE_PAGE  # At most this many bytes of an array are faulted in ahead,
_SHARE_AHEAD = 64  # and at most one in this many.
_KEPT_ADDRESSES = 192 << 20  # Under `ulimit -v`, no array maps these ahead of their use, as a save needs them.
_POPULATE_WRITE = 23
madvise = ctypes.CDLL(None).madvise  # `mmap.madvise` would hold the GIL.
madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _mapped_size(nbytes: int) -> int:
    unit = HUGE_PAGE if nbytes >= _LARGE else mmap.PAGESIZE
    return max(-(-nbytes // unit), 1) * unit


def _advise(mapping: mmap.mmap, huge_from: int) -> None:
    if len(mapping) >= huge_from:  # Huge pages help, as TLB misses bound random access to a large table.
        with contextlib.suppress(OSError):  # Linux may have been built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)


def _map(nbytes: int, huge_from: int = HUGE_PAGE) -> mmap.mmap:
    try:
        mapping = mmap.mmap(-1, _mapped_size(nbytes), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"no memory for {nbytes:,} bytes") from error
    _advise(mapping, huge_from)
    return mapping


def _prefault(start: int, stop: int) -> None:
    """Takes one huge page at a time, as no thread of this process can map or free memory during a call."""
    for address in range(start, stop, HUGE_PAGE):
        madvise(address, HUGE_PAGE, _POPULATE_WRITE)


def zeros(count: int, dtype: type[_Item]) -> NDArray[_Item]:
    """Zeros that start on a page, cost nothing until they are touched, and go back to the system when freed."""
    return np.frombuffer(_map(count * np.dtype(dtype).itemsize), dtype, count)


class Growing(Generic[_Item]):
    """A flat array of zeros that can be made longer. The system moves its pages, so there are never two copies.

    Drop every view of `array` before `reserve`, or it must copy.
    """

    def __init__(self, dtype: type[_Item], scattered: bool = True) -> None:
        """A partly used huge page wastes memory, so an array takes them early only if its use is `scattered`."""
        self._dtype, self._huge_from = dtype, HUGE_PAGE if scattered else 16 * HUGE_PAGE
        self._memory = _map(0)
        self._warm = 0  # Pages are faulted in up to this byte.
        self.array: NDArray[_Item] = np.frombuffer(self._memory, dtype)
        self.address: int = self.array.ctypes.data

    def reserve(self, count: int) -> None:
        if count <= len(self.array):
            return
        ahead = min(len(self._memory), len(self._memory) // 2 + HUGE_PAGE)
        if ahead >= HUGE_PAGE and (limit := memory.addresses())[1]:  # All arrays share an eighth of what is spare.
            ahead = min(ahead, int(len(self._memory) * (limit[0].bytes - _KEPT_ADDRESSES) / (8 * limit[1])))
        size = _mapped_size(max(count * self.array.itemsize, len(self._memory) + ahead))
        del self.array
        try:
            # Small pages never join into a huge one, so the first huge page is filled by a copy.
            if len(self._memory) < HUGE_PAGE <= size or not self._resize(size):
                old, self._memory = self._memory, _map(size, self._huge_from)
                np.frombuffer(self._memory, np.uint8, len(old))[:] = np.frombuffer(old, np.uint8)  # without the GIL
        finally:
            self.array = np.frombuffer(self._memory, self._dtype)
            self.address = self.array.ctypes.data

    def shrink(self, count: int) -> None:
        """Gives the pages after `count` items back to the system, unless a view keeps them."""
        if (size := _mapped_size(count * self.array.itemsize)) < len(self._memory):
            del self.array
            try:
                self._resize(size)
            finally:
                self.array, self._warm = np.frombuffer(self._memory, self._dtype), min(self._warm, size)
                self.address = self.array.ctypes.data

    def prefault_after(self, count: int) -> int:
        """Has another core fault in the pages after `count` items, as a first touch costs more than filling them.

        Returns the count at which to call again. It changes no value, so it does no harm if the array moves meanwhile.
        """
        used = count * self.array.itemsize // HUGE_PAGE * HUGE_PAGE
        ahead = min(used // _SHARE_AHEAD // HUGE_PAGE * HUGE_PAGE, _WARM)
        if ahead and self._warm < used + ahead:
            start, self._warm = max(self._warm, used), min(used + 2 * ahead, len(self._memory))
            if start < self._warm:
                arguments = (self.address + start, self.address + self._warm)
                with contextlib.suppress(RuntimeError):  # If no thread can be started, the pages fault in when used.
                    memory.require_for_thread()
                    threading.Thread(target=_prefault, args=arguments, daemon=True).start()
        return max(self._warm - ahead + HUGE_PAGE, _SHARE_AHEAD * HUGE_PAGE) // self.array.itemsize

    def _resize(self, size: int) -> bool:
        """Returns False if a view keeps the memory from moving."""
        try:
            self._memory.resize(size)
        except BufferError:
            return False
        except OSError as error:
            raise MemoryError(f"no memory for {size:,} bytes") from error
        _advise(self._memory, self._huge_from)
        return True

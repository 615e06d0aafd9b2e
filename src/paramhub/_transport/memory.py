"""Memory that a client shares with the servers on its host.

It is one nameless, sparse file, handed over a Unix socket. So only this user's processes see it, it is gone with the
last of them, and the size of /dev/shm does not matter. The file is cut into regions that are far apart, so that each
can grow in place. Where there can be no such file, the same regions are private and their arrays go by socket.
"""

import fcntl
import itertools
import os
import weakref

import numpy as np
from msgspec import Struct

from paramhub._protocol.queries import INLINE
from paramhub._store.arrays import HUGE_PAGE, Bytes, zeros
from paramhub._transport import memfd
from paramhub._transport.channel import FileSpan

REGION_BITS = 40
_FILE_BYTES = 1 << 62
_ALIGNMENT = 64
_WORTH_NO_COPY = 1 << 18  # bytes
# A Python that was built for old systems, as conda's is, lacks these in `fcntl`.
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK = 1033, 1034, 2


class Buffer(Struct, frozen=True, gc=False):
    """A flat array, and where servers find it."""

    array: np.ndarray
    address: int = INLINE

    def part(self, start: int, stop: int) -> "Buffer":
        address = self.address if self.address == INLINE else self.address + start * self.array.itemsize
        return Buffer(self.array[start:stop], address)

    def sendable(self, descriptor: int | None) -> np.ndarray | FileSpan:
        """What to give a channel, which sends a large buffer straight from the file of this descriptor."""
        if self.array.nbytes < _WORTH_NO_COPY or self.address == INLINE or descriptor is None:
            return self.array
        return FileSpan(descriptor, self.address, self.array.nbytes)


NO_IDS = Buffer(np.empty(0, np.int64))


class Memory:
    """A client's shared file, from which it takes regions."""

    def __init__(self, share: bool) -> None:
        self.descriptor = _sparse_file() if share else None
        self._numbers = itertools.count()
        if self.descriptor is not None:
            weakref.finalize(self, os.close, self.descriptor)

    def region(self) -> "Region":
        return Region(self, next(self._numbers) << REGION_BITS)


def _sparse_file() -> int | None:
    try:
        descriptor = memfd.create("shared memory")
    except OSError:
        return None
    try:
        os.ftruncate(descriptor, _FILE_BYTES)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)  # A server's mapping can then never fault.
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


class Region:
    """Hands out buffers one after another, until `used` is reset. Growing leaves earlier buffers valid."""

    def __init__(self, memory: Memory, address: int) -> None:
        self._memory, self._address = memory, address
        self._is_mapped = False
        self._bytes: Bytes = np.empty(0, np.uint8)
        self._ready = 0  # Up to this many bytes can be used without a call of `_grow`.
        self._huge = 0  # bytes on huge pages
        self.used = 0

    def take(self, count: int, dtype: np.dtype) -> Buffer:
        start = self.used
        stop = start + count * dtype.itemsize
        if stop > self._ready:
            self._grow(stop)
        self.used = stop + -stop % _ALIGNMENT
        address = self._address + start if self._is_mapped else INLINE
        return Buffer(np.frombuffer(self._bytes, dtype, count, start), address)

    def extend(self, count: int, dtype: np.dtype) -> np.ndarray:
        """Makes the region's one array longer, and returns the new part. `contents` gives all of it."""
        before, used = self._bytes, self.used
        self.used += count * dtype.itemsize
        if self.used > self._ready:
            self._grow(self.used)
            if not self._is_mapped:
                self._bytes[:used] = before[:used]
        return np.frombuffer(self._bytes, dtype, count, used)

    def contents(self, dtype: np.dtype) -> Buffer:
        return Buffer(self._bytes[: self.used].view(dtype), self._address if self._is_mapped else INLINE)

    def release(self) -> None:
        """Gives the pages back to the system. Call it only when no server needs them any more."""
        if self._is_mapped:
            memfd.free(self._bytes)
        self._bytes, self._is_mapped = np.empty(0, np.uint8), False
        self._ready = self._huge = self.used = 0

    def _grow(self, needed: int) -> None:
        """Shared memory goes onto a huge page once half of that page is needed."""
        size = -(-max(needed, 2 * len(self._bytes)) // 65536) * 65536
        if self._memory.descriptor is None:
            self._bytes, self._ready = zeros(size, np.uint8), size
            return
        if needed > len(self._bytes):
            self._bytes, self._is_mapped = memfd.map_part(self._memory.descriptor, self._address, size), True
        if (huge := (needed + HUGE_PAGE // 2) // HUGE_PAGE * HUGE_PAGE) > self._huge:
            memfd.make_huge(self._bytes[self._huge : huge])
            self._huge = huge
        self._ready = min(len(self._bytes), self._huge + HUGE_PAGE // 2 - 1)


class ClientMemory:
    """A server's view of one client's file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        if not fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK:
            raise ConnectionError("shared memory must be sealed against shrinking")
        self.unmap()

    def unmap(self) -> None:
        """Gives up the mappings, each of which ends once no view of it is left."""
        self._set_regions({})

    def view(self, address: int, size: int) -> Bytes:
        number, start = divmod(address, 1 << REGION_BITS)
        region = self.regions.get(number)
        if region is None or start + size > len(region):
            length = max(start + size, 2 * len(region) if region is not None else 65536)
            region = memfd.map_part(self._descriptor, address - start, length)
            self._set_regions(self.regions | {number: region})
        return region[start : start + size]

    def _set_regions(self, regions: dict[int, Bytes]) -> None:
        """`regions` is replaced and never changed, so whoever holds it keeps the addresses in `mapped` valid."""
        self.regions = regions
        self.mapped = np.array([(at, each.ctypes.data, len(each)) for at, each in regions.items()], np.int64).ravel()

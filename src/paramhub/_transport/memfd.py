"""Files in memory that have no name, so that nothing is left of them when their last user ends."""

import ctypes
import mmap
import os

import numpy as np

from paramhub._store.arrays import HUGE_PAGE, Bytes, madvise

# A Python that was built for old systems, as conda's is, lacks `os.memfd_create`. No Python maps at a given address.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _MAP_FIXED, _MADV_COLLAPSE = 1, 2, 0x10, 25


def create(purpose: str) -> int:
    """Returns the descriptor of a new, empty file. `purpose` appears in errors, and in /proc/PID/fd."""
    descriptor: int = _libc.memfd_create(f"paramhub {purpose}".encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"cannot create the {purpose}: {os.strerror(ctypes.get_errno())}")
    return descriptor


def map_part(descriptor: int, offset: int, size: int) -> Bytes:
    """Maps at least `size` bytes of a file. A large part starts and ends on a huge page, as `offset` must too."""
    try:
        if size < HUGE_PAGE // 2:
            return np.frombuffer(mmap.mmap(descriptor, size, offset=offset), np.uint8)
        size += -size % HUGE_PAGE
        # The first mapping only finds the addresses, and frees them all in the end.
        room = np.frombuffer(mmap.mmap(descriptor, size + HUGE_PAGE, offset=offset), np.uint8)
        part, access = room[-room.ctypes.data % HUGE_PAGE :][:size], mmap.PROT_READ | mmap.PROT_WRITE
        if _libc.mmap(part.ctypes.data, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return part
    except OSError as error:
        raise MemoryError(f"no memory for {size:,} shared bytes: {error.strerror}") from error


def make_huge(part: Bytes) -> None:
    """Asks for huge pages, which Linux gives from version 6.1 on. They are quicker to send, and to go through."""
    part[::HUGE_PAGE].max()  # Each must have a small page first.
    madvise(part.ctypes.data, len(part), _MADV_COLLAPSE)


def free(part: Bytes) -> None:
    """Gives the pages back to the system. A sandbox such as gVisor frees them only with the file."""
    madvise(part.ctypes.data, len(part), mmap.MADV_REMOVE)

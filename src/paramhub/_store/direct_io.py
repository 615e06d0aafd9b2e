"""Reads many scattered records of a file at once, with Linux's asynchronous I/O.

A disk gives several times as many reads a second if many are in flight. This needs no thread for each of them.
"""

import ctypes
import errno
import functools
import itertools
import os
import platform
import threading

import numpy as np

from paramhub._store import moves
from paramhub._store.arrays import Floats, Ids, zeros

PAGE = 4096  # Direct I/O moves whole blocks of the disk, and this is a multiple of their size.
_IN_FLIGHT = 512  # pages
# The C library does not wrap io_setup, io_submit and io_getevents, so they are called by their numbers.
_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4), "ppc64le": (227, 230, 229)}
# The kernel's `struct iocb` and `struct io_event`. An operation of 0 is a read, and `data` comes back in its event.
_REQUEST = np.dtype(
    {
        "names": ["data", "descriptor", "address", "size", "offset"],
        "formats": ["u8", "u4", "u8", "u8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([("data", "i8"), ("request", "u8"), ("result", "i8"), ("unused", "i8")])
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long


class RecordReader:
    """Has one batch of reads in flight at a time. Any thread may call it."""

    def __init__(self) -> None:
        if platform.machine() not in _CALLS:
            raise OSError(errno.ENOSYS, f"spilling works on {', '.join(_CALLS)}, not on {platform.machine()}")
        setup, self._submit, self._get_events = _CALLS[platform.machine()]
        self._context, self._lock = ctypes.c_ulong(), threading.Lock()
        self._buffer = zeros(0, np.float32)
        _call(setup, _IN_FLIGHT, ctypes.addressof(self._context))

    def read(self, descriptor: int, starts: Ids, words: int) -> Floats:
        """Returns a row of `words` for each of the rising offsets. Neighbouring records share one read."""
        out = np.empty((len(starts), words), np.float32)
        low, high = starts // PAGE, (starts + 4 * words + PAGE - 1) // PAGE
        pages = np.cumsum(high - np.maximum(low, np.append(0, high[:-1])))
        edges = np.flatnonzero(np.diff(pages // (_IN_FLIGHT - 1), prepend=-1)).tolist()
        for batch in itertools.starmap(slice, itertools.pairwise([*edges, len(starts)])):
            with self._lock:
                self._read_batch(descriptor, starts[batch], low[batch], high[batch], out[batch])
        return out

    def _read_batch(self, descriptor: int, starts: Ids, low: Ids, high: Ids, out: Floats) -> None:
        begins_run = np.append(True, low[1:] > high[:-1])
        offsets = low[begins_run] * PAGE
        sizes = high[np.append(begins_run[1:], True)] * PAGE - offsets
        places = np.cumsum(sizes) - sizes
        if len(self._buffer) < (needed := int(sizes.sum()) // 4):
            self._buffer = zeros(max(needed, _IN_FLIGHT * PAGE // 4), np.float32)
        requests = np.zeros(len(sizes), _REQUEST)
        requests["descriptor"], requests["offset"] = descriptor, offsets
        requests["address"], requests["size"], requests["data"] = self._buffer.ctypes.data + places, sizes, sizes
        self._run(requests)
        positions = ((places - offsets)[np.cumsum(begins_run) - 1] + starts) // 4
        moves.gather(self._buffer, 1, positions, out.reshape(-1), out.shape[1])

    def _run(self, requests: np.ndarray) -> None:
        addresses = requests.ctypes.data + _REQUEST.itemsize * np.arange(len(requests))
        events, context, sent, done = np.empty(len(requests), _EVENT), self._context.value, 0, 0
        try:
            while sent < len(requests):
                sent += _call(self._submit, context, len(requests) - sent, addresses[sent:].ctypes.data)
        finally:
            while done < sent:  # The buffer is not free while any read is in flight.
                done += _call(self._get_events, context, sent - done, sent - done, events[done:].ctypes.data, 0)
        if (worst := int(events["result"].min())) < 0:
            raise OSError(-worst, os.strerror(-worst))
        if (events["result"] != events["data"]).any():
            raise OSError(errno.EIO, "the file has been cut short")


def _call(*arguments: int) -> int:
    while (result := _syscall(*map(ctypes.c_long, arguments))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(result)


record_reader = functools.cache(RecordReader)
os.register_at_fork(after_in_child=record_reader.cache_clear)

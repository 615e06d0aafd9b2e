"""One safetensors file, written from the arrays' own memory and read into one buffer.

The safetensors library copies every array, holds the GIL meanwhile, and opens only local files.
"""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from paramhub._checkpoint import storage
from paramhub._core.spec import Count
from paramhub._protocol.saved import File

# NumPy has no bfloat16, so such values are held as their bits.
_TYPES = {name: np.dtype(code) for name, code in {"I64": "<i8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}.items()}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}

_libc = ctypes.CDLL(None, use_errno=True)  # Python's `mmap` keeps a file descriptor, and a model may have many files.
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Entry(Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def write(path: str, arrays: Mapping[str, Sequence[np.ndarray]]) -> tuple[int, str]:
    """Each array is given as runs of its rows. Returns the file's size and checksum."""
    entries, pieces, end = {}, [], 0
    for key, runs in sorted(arrays.items(), key=lambda item: (-item[1][0].itemsize, item[0])):  # This aligns them all.
        shape, size = (sum(map(len, runs)), *runs[0].shape[1:]), sum(run.nbytes for run in runs)
        entries[key] = _Entry(_TYPE_NAMES[runs[0].dtype], shape, (end, end + size))
        pieces += [np.ascontiguousarray(run).reshape(-1).view(np.uint8).data for run in runs]
        end += size
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % 8)
    pieces.insert(0, memoryview(len(header).to_bytes(8, "little") + header))
    checksum = xxhash.xxh3_64()
    for piece in pieces:
        checksum.update(piece)
    storage.at(path).write(path, pieces)
    return sum(map(len, pieces)), checksum.hexdigest()


def read(path: str, file: File, data: np.ndarray) -> dict[str, np.ndarray]:
    """Reads and verifies a file, and returns its arrays as views of `data`, which is a buffer of the file's size."""
    with storage.at(path).open(path) as stream:
        if stream.readinto(data.data) != file.bytes or stream.read(1):
            raise ValueError(f"it does not have {file.bytes:,} bytes")
    return _verified(file, data)


def map_file(path: str, file: File) -> dict[str, np.ndarray]:
    """Like `read` for a local file, whose arrays then take memory only in the system's page cache."""
    with Path(path).open("rb") as stream:
        if os.fstat(stream.fileno()).st_size != file.bytes:
            raise ValueError(f"it does not have {file.bytes:,} bytes")
        if (address := _libc.mmap(None, file.bytes, mmap.PROT_READ, mmap.MAP_SHARED, stream.fileno(), 0)) == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
    mapping = (ctypes.c_uint8 * file.bytes).from_address(address)
    weakref.finalize(mapping, _libc.munmap, address, file.bytes).atexit = False  # Other threads may still read then.
    arrays = _verified(file, np.frombuffer(memoryview(mapping), np.uint8))
    arrays = {key: array.copy() if array.dtype == np.int64 else array for key, array in arrays.items()}
    _libc.madvise(address, file.bytes, mmap.MADV_DONTNEED)
    _libc.madvise(address, file.bytes, mmap.MADV_RANDOM)
    return arrays


def _verified(file: File, data: np.ndarray) -> dict[str, np.ndarray]:
    if xxhash.xxh3_64_hexdigest(data.data) != file.xxh3:
        raise ValueError("its checksum does not match")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    entries = msgspec.json.decode(data[8:start].data, type=dict[str, msgspec.Raw])
    entries.pop("__metadata__", None)
    arrays = {}
    for key, text in entries.items():
        entry = msgspec.json.decode(text, type=_Entry)
        (low, high), dtype = entry.data_offsets, _TYPES[entry.dtype]
        if start + high > len(data) or high - low != math.prod(entry.shape) * dtype.itemsize:
            raise ValueError(f"the array {key!r} does not fit its place")
        arrays[key] = np.require(data[start + low : start + high].view(dtype).reshape(entry.shape), requirements="A")
    return arrays

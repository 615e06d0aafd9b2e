"""How much more memory this process can take before the system refuses it or kills the process."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import resource
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from paramhub._core.cpus import cgroup_folders

_SLACK = 16 << 20  # These bytes are left for Python's own objects.
_PLENTY = 256 << 20  # bytes
_STACK = 8 << 20  # A thread's stack has this size unless it is set otherwise.
_M_ARENA_MAX = -8  # from glibc's malloc.h
_UNLIMITED = 2**60  # Version 1 of cgroups says "no limit" with a number above this.
# For versions 2 and 1 of cgroups: the files with the limit and the usage, and the counts of what can be reclaimed.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


class Spare(NamedTuple):
    """The bytes that are left under one `limit`, which is named as in an error's text."""

    bytes: float
    limit: str


def resident(root: str = "/") -> Spare:
    """The bytes that may still be written to, on this host and in this process's cgroups. Others share them."""
    return min([Spare(math.inf, ""), *_of_host(root), *_of_cgroups(root)])


def addresses() -> tuple[Spare, int]:
    """The bytes that may still be mapped, under `ulimit -v` and `ulimit -d`, and those that are mapped now."""
    least, mapped = Spare(math.inf, ""), 0
    for kind, column, name in ((resource.RLIMIT_AS, 0, "RLIMIT_AS"), (resource.RLIMIT_DATA, 5, "RLIMIT_DATA")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError):
                used = int(_read("/proc/self/statm").split()[column]) * mmap.PAGESIZE
                least, mapped = min(least, Spare(limit - used, f"its {name}")), max(mapped, used)
    return least, mapped


def is_plentiful() -> bool:
    """Whether there is room for what only makes a job faster."""
    return min(resident(), addresses()[0]).bytes > _PLENTY


def require(nbytes: int) -> None:
    """Raises `MemoryError` where writing to this many more bytes would get the process killed."""
    if nbytes > _SLACK // 16 and nbytes + _SLACK > (spare := resident()).bytes:
        raise MemoryError(f"no memory for {nbytes:,} bytes, with {max(spare.bytes, 0):,.0f} left of {spare.limit}")


def require_for_thread() -> None:
    """Raises `RuntimeError`, as `Thread.start` does if there is no room for a stack.

    That call waits for ever if there is room for the stack, but none for the thread's first frame.
    """
    if (spare := addresses()[0]).bytes < (threading.stack_size() or _STACK) + _SLACK // 4:
        raise RuntimeError(f"only {max(spare.bytes, 0):,.0f} bytes of memory are left of {spare.limit}")


def share_one_heap() -> None:
    """Stops glibc from mapping 64 MiB for each new thread's own heap, which would use up the spare addresses.

    A thread that gets no heap maps a page for each allocation, and the compiler then aborts the process.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # Other C libraries have no such heaps.
        mallopt(_M_ARENA_MAX, 1)


def _of_host(root: str) -> Iterator[Spare]:
    with contextlib.suppress(OSError, ValueError):
        if "MemAvailable:" in (text := _read(f"{root}/proc/meminfo")):
            yield Spare(1024 * (_number(text, "MemAvailable:") + _number(text, "SwapFree:")), "its host's memory")


def _of_cgroups(root: str) -> Iterator[Spare]:
    """The page cache counts as used, but the kernel gives it up before it kills a process."""
    with contextlib.suppress(OSError):
        for folder, (limit_file, usage_file, caches) in _cgroups(root, _read(f"{root}/proc/self/cgroup")):
            with contextlib.suppress(OSError, ValueError):  # Version 2 says "max" where there is no limit.
                if (limit := int(_read(f"{folder}/{limit_file}"))) < _UNLIMITED:
                    counts, used = _read(f"{folder}/memory.stat"), int(_read(f"{folder}/{usage_file}"))
                    cache = sum(_number(counts, f"{key} ") for key in caches)
                    yield Spare(limit - used + cache, "its cgroup's memory limit")


@functools.lru_cache(maxsize=1)
def _cgroups(root: str, membership: str) -> list[tuple[str, tuple[str, str, tuple[str, ...]]]]:
    """The folders that can limit memory, with their kind of files. They stay until the `membership` changes."""
    folders = cgroup_folders(Path(root), "memory")
    return [(str(folder), files) for folder in folders for files in _CGROUP_FILES if (folder / files[0]).exists()]


def _read(path: str) -> str:
    file = os.open(path, os.O_RDONLY)  # A server measures between two steps, and `open` takes several times as long.
    try:
        return os.read(file, 1 << 14).decode()
    finally:
        os.close(file)


def _number(text: str, key: str) -> int:
    """The number after the key that starts a line, or 0 if there is no such line."""
    return int((f"\n{text}".partition(f"\n{key}")[2] or "0").split(None, 1)[0])

"""How many cores this process can keep busy, and which of them a thread runs on."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_current_core = ctypes.PyDLL(None).sched_getcpu
_EVERY_CORE = range(os.cpu_count() or 1)


def usable_cores() -> int:
    """The cores that it may run on, or fewer under a cgroup's CPU quota, as in `docker run --cpus` or Kubernetes."""
    return min([len(os.sched_getaffinity(0)), *_quota_cores(Path("/"))])


def on_this_core(wait: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Calls a function that sleeps, and has this thread wake on its present core. It must start no lasting thread.

    Linux tends to wake a thread on its waker's core. Workers that one server wakes then share a core until the
    scheduler's next tick, while another is idle.
    """
    allowed = os.sched_getaffinity(0)
    try:
        with contextlib.suppress(OSError, ValueError):  # A sandbox may refuse these calls.
            os.sched_setaffinity(0, (_current_core(),))
        return wait(*args, **kwargs)
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, _EVERY_CORE)  # A thread that only its cgroup had limited goes on following that.
            if os.sched_getaffinity(0) != allowed:
                os.sched_setaffinity(0, allowed)


@functools.cache
def _quota_cores(root: Path) -> tuple[int, ...]:
    """The quota of this process's cgroup and of each of its ancestors, rounded up to whole cores."""
    cores = []
    for folder in cgroup_folders(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Versions 2 and 1.
            with contextlib.suppress(OSError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    cores.append(math.ceil(int(quota) / int(period)))
    return tuple(cores)


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, for a controller such as "cpu" or "memory".

    The last is the mount point, where a container without a cgroup namespace has its own group.
    """
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, group = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
                yield from (mount / each for each in (group, *group.parents))

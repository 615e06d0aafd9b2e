"""How many cores this process can keep busy."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """The cores that it may run on, or fewer under a cgroup's CPU quota, as in `docker run --cpus` or Kubernetes."""
    return min([len(os.sched_getaffinity(0)), *_quota_cores(Path("/"))])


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

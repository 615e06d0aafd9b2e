"""What a `Cluster` is configured with: the sync modes, the balance check and checkpoints."""

import os
import tempfile
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from paramhub._core import limits


def _set_whole(settings: Struct, name: str, least: int) -> None:
    structs.force_setattr(settings, name, limits.whole(name, getattr(settings, name), least))


class BSP(Struct, frozen=True, tag=True):
    """Bulk synchronous training: a round has one step of each live worker, and all wait for it.

    Args:
        backups: A round closes without this many workers. Their late steps are dropped.
        min_workers: While deaths leave fewer ranks than this, the rounds wait for one to come back. Ranks that have
            finished or are at a barrier do not count as dead.
    """

    backups: int = 0
    min_workers: int = 1

    def __post_init__(self) -> None:
        _set_whole(self, "min_workers", 1)
        _set_whole(self, "backups", 0)


class SSP(Struct, frozen=True, tag=True):
    """Stale synchronous training: each step is a round, and fast workers wait for slow ones.

    Args:
        staleness: The number of steps by which a worker may lead the slowest.
    """

    staleness: int

    def __post_init__(self) -> None:
        _set_whole(self, "staleness", 0)


class ASP(Struct, frozen=True, tag=True):
    """Asynchronous training: each step is a round, and no worker waits.

    Args:
        max_lag: A step is dropped if more rounds than this have passed since it began.
    """

    max_lag: int | None = None

    def __post_init__(self) -> None:
        if self.max_lag is not None:
            _set_whole(self, "max_lag", 0)


class Groups(Struct, frozen=True, tag=True):
    """Training that is synchronous within groups of workers, and asynchronous between the groups.

    Args:
        group_size: The number of consecutive ranks in a group.
        server_groups: The servers are divided into this many groups, each of which trains a model of its own.
        reconcile_every: After this many of its rounds, a server group adds its change to the master model, and takes
            the result.
    """

    group_size: int
    server_groups: int = 1
    reconcile_every: int = 1

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            _set_whole(self, name, 1)


Sync = BSP | SSP | ASP | Groups


class BalanceCheck(Struct, frozen=True):
    """The check that finds tables whose pushes load the servers unevenly.

    Args:
        steps: It looks at this many first steps of each worker, of those with at least 64 distinct ids a server.
        ratio: It acts if more than this share of those steps is unbalanced.
        degree: A step is unbalanced if a server gets over `degree` times the mean of the bytes, or under 1/`degree` of
            it.
        action: "raise" raises `UnbalancedError`, and "warn" only warns.
    """

    steps: int = 100
    ratio: float = 0.6
    degree: float = 2.0
    action: Literal["raise", "warn"] = "raise"

    def __post_init__(self) -> None:
        _set_whole(self, "steps", 1)
        structs.force_setattr(self, "ratio", limits.real("ratio", self.ratio, 0, 1))
        structs.force_setattr(self, "degree", limits.real("degree", self.degree, 1))
        limits.one_of("action", self.action, "raise", "warn")


class Checkpoints(Struct, frozen=True):
    """Where and how often a cluster saves. The cluster resumes from the newest state there, with each rank's `steps`.

    Args:
        path: A folder that the driver and all servers share, or a URL such as `s3://models/ranker`.
        every: The rounds between two full checkpoints. One is also written at the end of the run.
        keep: The number of checkpoints that stay.
        delta_seconds: The changed rows are also written this often, for `ph.follow` and for a later resume.
    """

    path: "str | os.PathLike[str]"
    every: int = 1000
    keep: int = 2
    delta_seconds: float | None = None

    def __post_init__(self) -> None:
        os.fspath(self.path)
        _set_whole(self, "every", 1)
        _set_whole(self, "keep", 1)
        if self.delta_seconds is not None:
            structs.force_setattr(self, "delta_seconds", limits.real("delta_seconds", self.delta_seconds, 0.001, 1e9))


class MemorySettings(Struct, frozen=True):
    """The bytes that a server's parameters may take, and the folder that it spills cold rows to."""

    limit: int | None = None
    spill_dir: str | None = None

    @classmethod
    def of(cls, limit: int | float | str | None, spill_dir: "str | os.PathLike[str] | None") -> "MemorySettings":
        """Checks a user's arguments."""
        if not isinstance(spill_dir, str | os.PathLike | None):
            raise TypeError(f"spill_dir must be the path of a folder, not {spill_dir!r:.80}")
        if spill_dir is not None and ("://" in os.fspath(spill_dir) or not os.fspath(spill_dir)):
            raise ValueError(f"spill_dir must be a folder on each server's own disk, not {spill_dir!r:.80}")
        folder = None if spill_dir is None else str(Path(spill_dir).expanduser().absolute())
        return cls(None if limit is None else limits.size("memory_limit", limit), folder)

    def make_spill_dir(self) -> None:
        """Raises `ValueError` unless files can be made there, on this host."""
        try:
            if self.spill_dir:
                Path(self.spill_dir).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.spill_dir).close()
        except OSError as error:
            host = os.uname().nodename
            raise ValueError(f"cannot use the spill_dir {self.spill_dir} on {host}: {error.strerror}") from None


class ClusterConfig(Struct, frozen=True):
    """All that every process must know of its cluster."""

    workers: int
    servers: int
    sync: Sync
    seed: int
    transport: Literal["auto", "tcp"]
    timeout: float
    balance_check: BalanceCheck | None
    replicas: int
    encrypt: bool = True
    memory: MemorySettings = MemorySettings()

    def __post_init__(self) -> None:
        set_field = structs.force_setattr
        set_field(self, "workers", limits.whole("workers", self.workers, 1, limits.WORKERS))
        set_field(self, "servers", limits.whole("servers", self.servers, 1, limits.SERVERS))
        set_field(self, "replicas", limits.whole("replicas", self.replicas, 1))
        set_field(self, "seed", limits.whole("seed", self.seed))
        set_field(self, "timeout", limits.real("timeout", self.timeout, 0.1, 1e9))
        limits.one_of("transport", self.transport, "auto", "tcp")
        if not isinstance(self.encrypt, bool):
            raise TypeError(f"encrypt must be True or False, not {self.encrypt!r:.80}")
        if not isinstance(self.sync, Sync):
            raise TypeError(f"sync must be ph.BSP(), ph.SSP(...), ph.ASP() or ph.Groups(...), not {self.sync!r:.80}")
        if not isinstance(self.balance_check, BalanceCheck | None):
            raise TypeError(f"balance_check must be ph.BalanceCheck(...) or None, not {self.balance_check!r:.80}")
        if self.replicas > self.servers:
            raise ValueError(f"replicas={self.replicas} needs as many servers, but servers={self.servers}")
        if isinstance(self.sync, BSP) and self.sync.backups >= self.workers:
            raise ValueError(f"backups={self.sync.backups} must be fewer than workers={self.workers}")
        if isinstance(self.sync, BSP) and self.sync.min_workers > self.workers:
            raise ValueError(f"min_workers={self.sync.min_workers} cannot be more than workers={self.workers}")
        if self.servers % self.server_groups:
            raise ValueError(f"servers={self.servers} cannot be divided into server_groups={self.server_groups}")
        if self.server_groups > 1 and self.replicas > 1:
            raise ValueError("server_groups above 1 cannot be combined with replicas")

    @property
    def group_size(self) -> int:
        """Workers whose steps form a round together."""
        if isinstance(self.sync, Groups):
            return self.sync.group_size
        return self.workers if isinstance(self.sync, BSP) else 1

    @property
    def max_lag(self) -> int | None:
        """Rounds that may close during a step before it is dropped."""
        if isinstance(self.sync, BSP):
            return 0 if self.sync.backups else None
        return self.sync.max_lag if isinstance(self.sync, ASP) else None

    @property
    def server_groups(self) -> int:
        return self.sync.server_groups if isinstance(self.sync, Groups) else 1

    @property
    def in_lockstep(self) -> bool:
        """Whether every round has one step of every live worker, so that results repeat to the bit."""
        return self.group_size >= self.workers and self.max_lag is None

    @property
    def tick(self) -> float:
        """Seconds between two heartbeats."""
        return min(self.timeout / 10, 2.0)

    @property
    def timeout_ticks(self) -> int:
        """Ticks of silence that mean death. Counting ticks, not seconds, lets a suspended machine wake unharmed."""
        return round(self.timeout / self.tick) - 2

    @property
    def startup_ticks(self) -> int:
        """Ticks that a new process gets to join."""
        return round(max(self.timeout, limits.STARTUP_SECONDS) / self.tick)

    def server_group_of(self, rank: int) -> int:
        groups = -(-self.workers // self.group_size)
        return rank // self.group_size * self.server_groups // groups

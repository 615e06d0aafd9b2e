"""The settings of a small training job, drawn from a seed."""

import random
from dataclasses import dataclass, replace

import paramhub as ph

SYNC_MODES = (
    *(ph.BSP(), ph.ASP(), ph.BSP(backups=1), ph.BSP(), ph.SSP(0), ph.ASP(max_lag=1), ph.BSP(), ph.SSP(1)),
    *(ph.Groups(2), ph.Groups(1, server_groups=2, reconcile_every=2)),
)


@dataclass(frozen=True)
class Job:
    seed: int
    sync: object
    long: bool  # Most jobs are short and have few faults, as more of those fit into a given time.
    workers: int
    servers: int
    replicas: int
    epochs: int
    steps: int  # Of each worker, in each epoch.
    tasks: bool
    launches_workers: bool  # Otherwise they connect by themselves, and some never come back.
    launches_servers: bool  # Otherwise a user starts them by hand.
    has_total: bool
    learns: bool
    prefetch: str  # "", "exact" or "stale".
    table_bits: int
    tensor_bits: int
    tensor_size: int
    min_count: int
    expire_after: int | None
    max_rows: int | None
    # With "ends" there is a barrier without a point before the first epoch and after the last. The others evaluate each
    # epoch between two barriers: a restarted worker has "skipped" or "repeated" their points, or they are "counted".
    barriers: str
    sets_up: bool  # Workers change the counters before their first step.
    clips: bool
    meets: bool
    saves: str  # "", "checkpoints" or "deltas".
    dtype: str
    memory_limit: int | None  # Servers spill past it. At 1, only the rows of staged steps stay in memory.
    secure: bool  # Most pushes to the tensor "total" are masked.
    decay: ph.Decay | None
    in_pieces: bool  # The tensor "dense" is uploaded and streamed.

    @classmethod
    def draw(cls, seed):
        choice = random.Random(f"job {seed}").choice
        sync = SYNC_MODES[seed % len(SYNC_MODES)]
        grouped, long = getattr(sync, "server_groups", 1) > 1, choice((False,) * 4 + (True,))
        servers = choice((1, 2, 2, 2, 2, 3, 3) if long else (1, 1, 2, 2, 2, 2))
        job = cls(
            seed,
            sync,
            long,
            workers=3 if sync == ph.Groups(2) else choice((2, 2, 2, 2 + long)),
            servers=choice((2, 2, 2 + 2 * long)) if grouped else servers,
            replicas=1 if grouped else min(servers, choice((1, 2, 2, 2, 2, 2, 2, 3))),
            epochs=choice((1, 2, 3) if long else (1, 2)),
            steps=choice((2, 3, 3, 4, 5, 12) if long else (1, 2, 2, 3)),
            tasks=choice((False, True)),
            launches_workers=choice((False, True)),
            launches_servers=choice((False, True, True)),
            has_total=choice((False, False, True)),
            learns=not grouped and choice((False, sync == ph.BSP(), sync == ph.BSP(), True)),
            prefetch=choice(("", "", "exact", "exact", "stale")),
            table_bits=choice((32, 32, 16, 8)),
            tensor_bits=choice((32, 8, 4, 1) if isinstance(sync, ph.BSP) else (32, 32, 16, 8)),
            tensor_size=choice((3,) * 9 + (16384 + 3,)),
            min_count=1 if grouped else choice((1, 1, 2)),
            expire_after=None if grouped else choice((None, None, 2, 3)),
            max_rows=choice((None, None, None, 5)),
            barriers=choice(("", "", "ends", "skipped", "skipped", "repeated", "counted")),
            sets_up=choice((False, True)),
            clips=choice((False, False, True)),
            meets=choice((False, False, True)),
            saves=choice(("", "", "", "checkpoints", "deltas")),
            dtype=choice(("float32", "float32", "bfloat16", "float16")),
            memory_limit=choice((None, None, None, 1, 1, 16_800)),
            secure=choice((False, False, sync == ph.BSP())),
            decay=choice((None, None, ph.Decay(l2=0.1, l1=0.01))),
            in_pieces=choice((False, False, True)),
        )
        if job.secure:
            job = replace(job, has_total=True, workers=choice((2, 3, 3, 4)))
        return replace(job, tensor_size=16384 + 3) if job.in_pieces else job

    @property
    def task_count(self):
        return self.steps * self.workers - 1

    @property
    def all_work(self):
        if self.tasks:
            return {(f"epoch {epoch}", number) for epoch in range(self.epochs) for number in range(self.task_count)}
        return {(rank, step) for rank in range(self.workers) for step in range(self.epochs * self.steps)}

    @property
    def drops_steps(self):
        return self.secure or bool(getattr(self.sync, "backups", 0)) or getattr(self.sync, "max_lag", None) is not None

    @property
    def changes_counters(self):
        """Such a change renews a stale prefetch, so its timing would decide the bits."""
        return not (self._is_repeatable and self.prefetch == "stale")

    def repeats_to_the_bit(self, counts):
        """Whether the docs promise the bits of an undisturbed run, after what `counts` says has happened."""
        refused = counts["calls refused for lack of memory"] or counts["calls refused for lack of a journal"]
        if counts["workers lost"] or (refused and (self.tasks or self.prefetch == "stale")):
            return False
        return self._is_repeatable and not (counts["resumes"] and (self.tensor_bits < 32 or self.prefetch == "stale"))

    @property
    def _is_repeatable(self):
        return self.learns and self.sync == ph.BSP() and not (self.max_rows or self.secure)

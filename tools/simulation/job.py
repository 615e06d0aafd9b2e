"""A small training job, drawn from a seed, that uses only the public interface and checks all that it reads.

The table "ledger" and the tensor "total" add up whole numbers, which the reference follows exactly. The table "rows"
and the tensor "dense" learn from what they pull, so one stale or lost value changes their bits for good.
"""

import contextlib
import random
from dataclasses import dataclass

import numpy as np

import paramhub as ph
from paramhub._client.models import handle
from paramhub._client.session import ClusterSession
from paramhub._messages import control
from simulation.reference import TOTAL, Intent
from simulation.scheduler import Violation, sleep, world

IDS = range(8)
SYNC_MODES = (
    *(ph.BSP(), ph.ASP(), ph.BSP(backups=1), ph.BSP(), ph.SSP(0), ph.ASP(max_lag=1), ph.BSP(), ph.SSP(1)),
    *(ph.Groups(2), ph.Groups(1, server_groups=2, reconcile_every=2)),
)
ADD, ADAM, INITIAL = ph.rules.Add(), ph.rules.Adam(0.1), ph.init.Normal(1.0)


@dataclass(frozen=True)
class Job:
    seed: int
    sync: object
    long: bool  # Most jobs are short and have few faults, as more of those fit into a given time.
    workers: int
    servers: int
    replicas: int
    steps: int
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
    barriers: str  # "", or "first" for one after the set-up, or "periodic".
    saves: str  # "", "checkpoints" or "deltas".

    @classmethod
    def draw(cls, seed):
        choice = random.Random(f"job {seed}").choice
        sync = SYNC_MODES[seed % len(SYNC_MODES)]
        grouped, long = getattr(sync, "server_groups", 1) > 1, choice((False,) * 4 + (True,))
        servers = choice((1, 2, 2, 2, 2, 3, 3) if long else (1, 1, 2, 2, 2, 2))
        return cls(
            seed,
            sync,
            long,
            workers=3 if sync == ph.Groups(2) else choice((2, 2, 2, 2 + long)),
            servers=choice((2, 2, 2 + 2 * long)) if grouped else servers,
            replicas=1 if grouped else min(servers, choice((1, 2, 2, 2, 2, 2, 2, 3))),
            steps=choice((3, 4, 5) if long else (2, 2, 3)),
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
            barriers=choice(("", "", "first", "periodic")),
            saves=choice(("", "", "", "", "checkpoints", "deltas")),
        )

    @property
    def task_count(self):
        return self.steps * self.workers - 1

    @property
    def repeats_to_the_bit(self):
        return self.learns and self.sync == ph.BSP() and not self.max_rows

    @property
    def changes_counters(self):
        """Such a change renews a stale prefetch, so its timing would decide the bits."""
        return not (self.repeats_to_the_bit and self.prefetch == "stale")


class Actor:
    """A worker or the driver, which tells the reference what it is about to do."""

    def __init__(self, run):
        self.run, self.job, self.reference = run, run.job, run.reference
        self.seen = 0  # The position of the last entry that its pulls must include.

    def attempt(self, intent, action, *args, **kwargs):
        self.reference.intents[world.process.pid] = intent
        world.note("begins", intent)
        result = action(*args, **kwargs)
        if intent.kind != "other" and bool(intent.position) != (result is not False):
            raise Violation(f"{intent} returned {result}")
        self.seen = max(self.seen, intent.position)
        if intent.kind != "step":
            self.run.last_action = max(self.run.last_action, intent.position)
        return result

    def change(self, ledger, total):
        """Changes counters between two rounds."""
        rng = world.rng
        amounts = {key: rng.randrange(1, 1000) for key in rng.sample(IDS, 3)}
        kind = rng.choice(("assign", "assign", "delete", "delete", "double", TOTAL if total else "assign"))
        if kind == "assign":
            self.attempt(Intent(kind, amounts), ledger.assign, list(amounts), [[each] for each in amounts.values()])
        elif kind == "delete":
            self.attempt(Intent(kind, amounts), ledger.delete, list(amounts))
        elif kind == "double":
            self.attempt(Intent(kind), ledger.compute, ph.functions.scale, 2.0)
        else:
            self.attempt(Intent("assign", {TOTAL: 7}), total.assign, [7])

    def check(self, ids, arrays, since):
        if self.run.config.server_groups == 1:  # Otherwise a group's values lag behind the sum of all steps.
            keys = [*ids, TOTAL][: len(ids) + len(arrays) - 1]
            self.reference.check_read(keys, [value for array in arrays for value in array.ravel().tolist()], since)


class Operator(Actor):
    """The driver, which reads, changes, saves and loads the model while the workers train."""

    def __init__(self, run):
        super().__init__(run)
        self._session, self._call = ClusterSession(run.member, None), run.member.call

    def operate(self):
        rng, session, names = world.rng, self._session, self._session.names()
        ledger, total = (name in names and handle(session, session.find(name)) for name in ("ledger", TOTAL))
        if "scratch" in names:
            self._call(control.DropParameter("scratch"), control.Reached)
        kind = rng.choice(("change", "change", "limits", "save", "load")) if self.job.changes_counters else "save"
        if kind == "change":
            self.change(ledger, total)
        elif kind == "limits" and self.run.config.server_groups == 1:
            limits = {"min_count": rng.choice((1, 2)), "expire_after": rng.choice((None, 1, 3))}
            self.attempt(Intent("limits", limits), ledger.set_limits, **limits)
        else:
            self._call(control.SaveModel("/model"), control.Reached)
        if kind == "load" and bool(total) == self.job.has_total:
            sleep(world.log_uniform(1e-3, 0.2))
            intent = Intent("load", {"position": self.run.saved[1]})
            self.attempt(intent, self._call, control.LoadModel("/model"), control.Reached)
        since = self.reference.position
        self.check(IDS, [ledger.pull(IDS)], since)


class Trainer(Actor):
    def __init__(self, run, worker):
        super().__init__(run)
        self._worker, job = worker, run.job
        self._hinted = None  # The position that a stale prefetch must include.
        limits = {"min_count": job.min_count, "expire_after": job.expire_after}
        try:
            self._ledger = self._declare(worker.table, "ledger", 1, ADD, **limits)
        except ValueError:  # The driver has changed the limits.
            self._ledger = worker.table("ledger")
        self._total = job.has_total and self._declare(worker.tensor, TOTAL, [0], ADD)
        if job.learns:
            options = limits | {"max_rows": job.max_rows, "bits": job.table_bits}
            self._rows = self._declare(worker.table, "rows", 2, ADAM, INITIAL, **options)
            self._dense = self._declare(worker.tensor, "dense", np.ones(job.tensor_size), ADAM, bits=job.tensor_bits)

    def train(self):
        worker, job = self._worker, self.job
        if job.barriers == "first":
            self._barrier()
        if job.tasks:
            for number in (work := worker.tasks("epoch", job.task_count)):
                work.done(number)
                self._step(number, hint=number + job.workers, tasks=(number,))
            if len(self.reference.now.done) < job.task_count:
                raise Violation(f"its loop ended with only the tasks {sorted(self.reference.now.done)} done")
            return
        for step in range(worker.steps, job.steps):
            if job.barriers == "periodic" and step in (1, 2, 3):
                self._barrier()
                if job.launches_workers and min(self.run.coordinator.state.run.ranks, key=_steps).steps < step:
                    raise Violation(f"it passed the barrier before all ranks had taken {step} steps")
            batch = step * job.workers + worker.rank
            self._step(batch, hint=batch + job.workers)

    def _declare(self, declare, *args, **options):
        return self.attempt(Intent("other"), declare, *args, **options)

    def _use_scratch(self):
        """The driver drops this table, so it comes back with another width."""
        dim = world.rng.choice((1, 2))
        with contextlib.suppress(KeyError, ValueError):
            scratch = self._declare(self._worker.table, "scratch", dim, ADD)
            self._declare(scratch.assign, world.rng.sample(IDS, 3), np.ones((3, dim)))

    def _barrier(self):
        position = self.reference.position
        self._worker.barrier()
        self.seen = position

    def _reads(self, batch):
        ids = [(self.job.seed + batch * 3 + step * (batch % 2 + 1)) % len(IDS) for step in range(3)]
        counters = [(self._ledger, ids), *([self._total] if self._total else [])]
        return ids, counters, [(self._rows, ids), self._dense] if self.job.learns else []

    def _step(self, batch, hint, tasks=()):
        worker, job, (ids, counters, learned) = self._worker, self.job, self._reads(batch)
        since = max(self.seen, self.run.last_action) if self._hinted is None else self._hinted
        arrays = worker.pull(*counters, *learned)
        self.check(ids, arrays[: len(counters)], since)
        sleep(world.log_uniform(1e-3, 0.05))
        amounts = {key: world.rng.randrange(1, 1000) for key in ids}
        self._ledger.push(ids, np.array([[amounts[key]] for key in ids], np.float32))
        if self._total:
            amounts[TOTAL] = batch + 1
            self._total.push([batch + 1])
        if learned:
            rows, dense = arrays[-2:]
            self._rows.push(ids, rows * dense[-1] + batch)
            self._dense.push(dense * rows.sum() - 1)
            if batch == 2:
                self._rows.configure(lr=0.05)
        if job.prefetch:
            _, counters, learned = self._reads(hint)
            self._hinted = max(self.seen, self.run.last_action) if job.prefetch == "stale" else None
            worker.prefetch(*counters, *learned, stale=job.prefetch == "stale")
        if job.changes_counters and (chance := world.rng.random()) < 0.07:
            self.change(self._ledger, self._total) if chance < 0.05 else self._use_scratch()
        self.attempt(Intent("step", amounts, tasks), worker.step)


def _steps(rank):
    return rank.steps + rank.unsettled

"""What the workers and the driver of a job do. They check all that a user's code would see.

The table "ledger" and the tensor "total" add up whole numbers, which the reference follows exactly. The table "rows"
and the tensor "dense" learn from what they pull, so one stale or lost value changes their bits for good.
"""

import collections
import contextlib

import numpy as np

import paramhub as ph
from paramhub._client.adapter import WorkerAdapter
from paramhub._client.editor import Editor
from paramhub._client.models import handle
from paramhub._client.reader import ServerReader
from paramhub._client.router import Router
from paramhub._client.session import Session
from paramhub._core.errors import BarrierInDoubt, JournalFull
from paramhub._protocol import control
from simulation.reference import TOTAL, Intent, whole
from simulation.scheduler import Violation, sleep, world

IDS = range(8)
ADD, ADAM, INITIAL = ph.rules.Add(), ph.rules.Adam(0.1), ph.init.Normal(1.0)
REFUSALS = ph.OutOfMemory, JournalFull


class Bug(Exception):
    """An exception in a user's own code."""


class Actor:
    """A worker or the driver, which tells the reference what it is about to do."""

    def __init__(self, run):
        self.run, self.job, self.reference = run, run.job, run.reference
        self.seen = 0  # The position of the last entry that its pulls must include.

    def attempt(self, intent, action, *args, **kwargs):
        """Makes a call that may change the model. Unless it is a step, it is repeated for as long as it is refused."""
        self.reference.intents[world.process.pid] = intent
        while True:
            world.note("begins", intent)
            began = self.reference.last_change
            try:
                result = action(*args, **kwargs)
                break
            except REFUSALS as error:
                if intent.position and intent.kind != "other":
                    raise Violation(f"{intent} was applied, and raised {error!r}") from None
                self.run.note_failure(error, began if intent.kind in ("step", "assign", "delete", "double") else None)
                sleep(0.1)
                if intent.kind == "step":
                    raise
        if intent.kind != "other" and bool(intent.position) not in self.expected(intent, result):
            raise Violation(f"{intent} returned {result}")
        self.seen = max(self.seen, intent.position)
        if intent.kind != "step":
            self.run.last_action = max(self.run.last_action, intent.position)
        return result

    def expected(self, intent, result):
        """Whether a call that has returned may have been applied, and whether it may not."""
        return {result is not False}

    def change(self, ledger, total, kind=None, amounts=None):
        """Changes counters between two rounds."""
        rng = world.rng
        amounts = amounts or {key: rng.randrange(1, 1000) for key in rng.sample(IDS, 3)}
        kind = kind or rng.choice(("assign", "assign", "delete", "delete", "double", TOTAL if total else "assign"))
        if kind == "assign":
            rows = [[each] for each in amounts.values()]
            self.attempt(self.intent(kind, amounts), ledger.assign, list(amounts), rows)
        elif kind == "delete":
            self.attempt(self.intent(kind, dict.fromkeys(amounts)), ledger.delete, list(amounts))
        elif kind == "double":
            self.attempt(self.intent(kind, {}), ledger.compute, ph.functions.scale, 2.0)
        else:
            self.attempt(self.intent("assign", {TOTAL: 7}), total.assign, [7])

    def intent(self, kind, amounts):
        return Intent(kind, amounts)

    def check(self, ids, arrays, since):
        if self.run.config.server_groups == 1:  # Otherwise a group's values lag behind the sum of all steps.
            keys = [*ids, TOTAL][: len(ids) + len(arrays) - 1]
            self.reference.check_read(
                keys, [whole(value) for array in arrays for value in array.ravel().tolist()], since
            )


class Operator(Actor):
    """The driver, which reads, changes, saves and loads the model while the workers train."""

    def __init__(self, run):
        super().__init__(run)
        router = Router(run.member)
        self._session, self._call = Session(ServerReader(router), Editor(router, None)), run.member.call

    def operate(self):
        rng, session, names = world.rng, self._session, self._session.reader.names()
        ledger, total = (name in names and handle(session, session.reader.find(name)) for name in ("ledger", TOTAL))
        if "scratch" in names:
            self.attempt(Intent("other"), self._call, control.DropParameter("scratch"), control.Reached)
        kind = rng.choice(("change", "change", "limits", "save", "load")) if self.job.changes_counters else "save"
        if kind == "change":
            self.change(ledger, total)
        elif kind == "limits" and self.run.config.server_groups == 1:
            limits = {"min_count": rng.choice((1, 2)), "expire_after": rng.choice((None, 1, 3))}
            self.attempt(Intent("limits", limits), ledger.set_limits, **limits)
        else:
            self._call(control.SaveModel("/model"), control.Reached)
        if kind == "load" and bool(total) == self.job.has_total and not self.run.resume:
            sleep(world.log_uniform(1e-3, 0.2))
            intent = Intent("load", {"position": self.run.disk.model.position})
            self.attempt(intent, self._call, control.LoadModel("/model"), control.Reached)
        since = self.reference.position
        self.check(IDS, [ledger.pull(IDS)], since)
        if self.run.config.server_groups == 1 and rng.random() < 0.5:
            self._scan(ledger)

    def _scan(self, ledger):
        since, found = self.reference.position, []
        for ids, rows in ledger.chunks():
            self.check(ids.tolist(), [rows], since)
            found += ids.tolist()
            sleep(world.log_uniform(1e-3, 0.3))
        always = set(IDS).intersection(*(each.values for each in self.reference.states_since(since)))
        if len(set(found)) < len(found) or not always <= set(found):
            raise Violation(f"chunks gave the ids {found}, while {always} were stored throughout")


class Trainer(Actor):
    def __init__(self, run, worker):
        super().__init__(run)
        self.process, self.waits, self.point = world.process, False, ()  # It `waits` for the other workers.
        self._worker, job, run.trainers[worker.rank] = worker, run.job, self
        self._is_alone = False  # Its last step was refused, as no other worker had a masked push.
        self._hinted = None  # The position that a stale prefetch must include.
        self._made, self._first_step = collections.Counter(), worker.steps
        if worker.restarted != bool(run.resume or run.joined[worker.rank][0] != self.process.pid):
            raise Violation(f"restarted is {worker.restarted}, though the rank has had {run.joined[worker.rank]}")
        limits = {"min_count": job.min_count, "expire_after": job.expire_after}
        try:
            self._ledger = self._declare(worker.table, "ledger", 1, ADD, **limits)
        except ValueError:  # The driver has changed the limits.
            self._ledger = worker.table("ledger")
        secure = {"secure": True, "secure_range": 256} if job.secure else {}
        self._total = job.has_total and self._declare(worker.tensor, TOTAL, [0], ADD, **secure)
        if job.learns:
            options = limits | {"max_rows": job.max_rows, "bits": job.table_bits, "dtype": job.dtype}
            self._rows = self._declare(worker.table, "rows", 2, ADAM, INITIAL, decay=job.decay, **options)
            self._dense = self._declare(worker.tensor, "dense", np.ones(job.tensor_size), ADAM, bits=job.tensor_bits)

    @property
    def is_live(self):
        """Whether the coordinator must count on this worker."""
        return self.process.alive and not (self.process.struck or self.process.leaves)

    def train(self):
        worker, job = self._worker, self.job
        if job.sets_up and job.changes_counters:
            self.change(self._ledger, self._total, "assign", {0: 500, 3: 800})
            if worker.rank == 0:
                self.change(self._ledger, self._total, "double")
                self.change(self._ledger, self._total, "delete", {1: 0})
        if job.barriers:
            self._barrier((-1, 0))
        for epoch in range(0 if job.tasks or job.barriers == "repeated" else worker.steps // job.steps, job.epochs):
            (self._do_tasks if job.tasks else self._take_steps)(epoch)
            if job.barriers not in ("", "ends") or (job.barriers and epoch == job.epochs - 1):
                self._evaluate(epoch)
        if job.meets:
            self._meet(everyone=True)

    def intent(self, kind, amounts):
        if self._worker.steps > self._first_step:
            return Intent(kind, amounts)
        self._made[call := (kind, *amounts.items())] += 1
        return Intent(kind, amounts, set_up=(self._worker.rank, (call, self._made[call]), self._first_step))

    def expected(self, intent, result):
        """A restarted rank must not repeat its first set-up, and must make every call that nobody has made yet."""
        if not (intent.set_up and self._worker.restarted):
            return super().expected(intent, result)
        rank, call, _ = intent.set_up
        made = self.reference.at(intent.position - 1 if intent.position else self.reference.position).set_up
        self.run.counts["set-up calls left out"] += not intent.position
        if (rank, call, 0) in made:
            return {False}
        known = any(its == call and (other == rank or intent.kind != "double") for other, its, _ in made)
        return {True, False} if known else {True}

    def _do_tasks(self, epoch):
        job, name = self.job, f"epoch {epoch}"
        work = self._worker.tasks(name, job.task_count)
        while (number := self._waiting(next, work, None)) is not None:
            work.done(number)
            with contextlib.suppress(*REFUSALS):  # The number is dealt again.
                self._step(epoch * job.task_count + number, (name, number))
        if len(done := [number for its, number in self.reference.now.done if its == name]) < job.task_count:
            raise Violation(f"its loop ended with only the tasks {sorted(done)} of {name} done")

    def _take_steps(self, epoch):
        worker, job = self._worker, self.job
        while (step := worker.steps) < (epoch + 1) * job.steps:
            with contextlib.suppress(*REFUSALS):
                self._step(step * job.workers + worker.rank, (worker.rank, step))

    def _evaluate(self, epoch):
        """Between the two barriers, rank 0 must find all of the epoch's steps, and nobody who is there may train."""
        run, job = self.run, self.job
        self._barrier((epoch, 0))
        steps = min(rank.committed for rank in run.coordinator.state.run.ranks)
        if job.launches_workers and not job.tasks and steps < (epoch + 1) * job.steps and not run.stopping:
            self._note_out_of_step(f"it passed the barrier of epoch {epoch} while a rank had only {steps} steps")
        if self._worker.rank == 0:
            # The others may have passed the second barrier before this process began.
            points = [(epoch, 0)] if self._worker.restarted else [(epoch, 0), (epoch, 1)]
            here = {each: each._worker.steps for each in run.trainers.values() if each.point in points}
            self._compute(0.1)
            self.check(IDS, [self._ledger.pull(IDS)], self.seen)
            if self.is_live and any(each._worker.steps != before for each, before in here.items()):
                self._note_out_of_step(f"a worker trained on while epoch {epoch} was evaluated")
            run.counts["evaluations"] += 1
        self._barrier((epoch, 1))

    def _barrier(self, point):
        run, rank, numbered = self.run, self._worker.rank, self.job.barriers in ("skipped", "repeated")
        self._compute(0.003)
        others = [(each, each.point) for each in run.trainers.values() if each is not self]
        position, self.point, run.furthest[rank] = (
            self.reference.position,
            point,
            max(point, run.furthest.get(rank, ())),
        )
        try:
            self._waiting(self._worker.barrier, point if numbered else None)
        except BarrierInDoubt:
            if numbered or not (run.resume or any(len(pids) > 1 for pids in run.joined.values())):
                raise Violation(f"the barrier {point} was in doubt with no cause") from None
            run.out_of_step = ""
            raise
        self.seen = position
        for other, before in others:  # A process that has yet to come to a barrier may rely on its rank's last one.
            reached = other.point if before else run.furthest.get(other._worker.rank, ())
            if other.is_live and reached < point and not run.stopping:
                self._note_out_of_step(f"it passed the barrier {point} while {other.process} was at {reached}")

    def _note_out_of_step(self, what):
        """After a restart, barriers without points may be matched wrongly, if an error then ends the job."""
        run = self.run
        restarts = run.resume or any(len(pids) > 1 for pids in run.joined.values())
        if self.job.barriers in ("skipped", "repeated") or not restarts:
            raise Violation(what)
        if self.job.launches_workers:  # Otherwise the worker that would get the error may die for good.
            run.out_of_step = what

    def _meet(self, everyone):
        offers = {"steps": self._worker.steps}
        found = self._waiting(WorkerAdapter(self._worker).meet, offers, everyone)
        if found.get(self._worker.rank) != offers:
            raise Violation(f"a meeting with the offers {offers} gave {found}")
        self.run.counts["meetings"] += 1

    def _waiting(self, call, *args):
        self.waits = True
        try:
            return call(*args)
        finally:
            self.waits = False

    def _compute(self, most_seconds):
        sleep(world.log_uniform(1e-3, most_seconds))
        if self.process.raises:
            world.note("FAULT: raises an exception")
            raise Bug

    def _declare(self, declare, *args, **options):
        return self.attempt(Intent("other"), declare, *args, **options)

    def _use_scratch(self):
        """The driver drops this table, so it comes back with another width."""
        dim = world.rng.choice((1, 2))
        with contextlib.suppress(KeyError, ValueError):
            scratch = self._declare(self._worker.table, "scratch", dim, ADD)
            self._declare(scratch.assign, world.rng.sample(IDS, 3), np.ones((3, dim)))

    def _reads(self, batch):
        ids = [(self.job.seed + batch * 3 + step * (batch % 2 + 1)) % len(IDS) for step in range(3)]
        counters = [(self._ledger, ids), *([self._total] if self._total else [])]
        return ids, counters, [(self._rows, ids), self._dense] if self.job.learns else []

    def _step(self, batch, work):
        worker, job, (ids, counters, learned) = self._worker, self.job, self._reads(batch)
        if job.meets and world.rng.random() < 0.15:
            self._meet(everyone=False)
        if self.process.before_pull:
            self.process.before_pull()
        since = max(self.seen, self.run.last_action) if self._hinted is None else self._hinted
        arrays = worker.pull(*counters, *learned)
        self.check(ids, arrays[: len(counters)], since)
        self._compute(0.05)
        amounts = {key: world.rng.randrange(1, 1000) for key in ids}
        self._ledger.push(ids, np.array([[amounts[key]] for key in ids], np.float32))
        is_alone, self._is_alone = self._is_alone, False
        if self._total and not (job.secure and (is_alone or world.rng.random() < 0.1)):
            amounts[TOTAL] = batch + 1
            self._total.push([batch + 1])
        if learned:
            rows, dense = arrays[-2:]
            self._rows.push(ids, rows * dense[-1] + batch)
            self._dense.push(dense * rows.sum() - 1)
            if batch == 2:
                self._rows.configure(lr=0.05)
        if job.prefetch:
            _, counters, learned = self._reads(batch + job.workers)
            self._hinted = max(self.seen, self.run.last_action) if job.prefetch == "stale" else None
            worker.prefetch(*counters, *learned, stale=job.prefetch == "stale")
        if job.changes_counters and (chance := world.rng.random()) < 0.07:
            self.change(self._ledger, self._total) if chance < 0.05 else self._use_scratch()
        clip = control.Clip(1.0, ["rows", "dense"]) if job.clips and job.learns else None
        if job.in_pieces:
            self._compute(0.02)  # Uploads leave meanwhile.
        try:
            applied = self.attempt(Intent("step", amounts, work), self._waiting, WorkerAdapter(worker).step, 1.0, clip)
        except ValueError as error:
            if "needs at least two workers" not in str(error) or self.reference.intents[self.process.pid].position:
                raise
            self._is_alone = True
            return
        if job.secure and TOTAL in amounts:
            self.run.counts["masked steps" if applied else "masked steps dropped"] += 1
        self.run.counts["clipped steps"] += bool(clip)

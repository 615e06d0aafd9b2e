"""Kills, freezes and resizes a real cluster at random moments, and checks every result.

    python tools/inject_faults.py --faults 1000 --seed 0

Each step adds 1 to rows of its own, one on each shard, and to a row and a tensor that all steps share. So a lost step
leaves a gap, a repeated one a 2, and one applied in part some rows without the others. Between steps, workers assign,
compute and meet at barriers, and the driver saves. The seed fixes the faults, and the kind of call that each one waits
for; where in that call it falls is up to the machine.
"""

import argparse
import collections
import contextlib
import logging
import os
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import paramhub as ph

WORKERS, SERVERS, MOST_SERVERS = 2, 3, 4
TIMEOUT, HANG = 4.0, 150.0  # In seconds.
MODES = (ph.BSP(), ph.SSP(staleness=2), ph.ASP())
TENSOR = 16384 * MOST_SERVERS
SHARED, OWN = -1, np.arange(1000)
BARRIER_EVERY = 5
CALLS = ("step", "pull", "assign", "compute", "barrier", "save")
FAULTS = {"kill": 10, "freeze": 2, "resize": 2}  # With their weights.
MOST_DEATHS = 8  # Of one process in one job, as the cluster gives up at 10.


class Violation(Exception):
    pass


class Board:
    """A shared file, in which each worker shows its pid, its steps and the call that it is at."""

    def __init__(self, folder, mode="r+"):
        cells = np.memmap(folder / "board", np.int64, mode, shape=(4, WORKERS))
        self.pids, self.steps, self.calls, self.stop = cells


@ph.function(merge=sum, writes=True)
def add_one(ids, rows):
    rows += 1
    return len(ids)


def expect(found, expected, what):
    if not np.array_equal(found, np.broadcast_to(expected, np.shape(found))):
        raise Violation(f"{what} gave {np.unique(found)}, not {expected}")


def ledger_ids(rank, steps):
    return (np.asarray(steps)[..., None] * WORKERS + rank) * MOST_SERVERS + np.arange(MOST_SERVERS)


def work(worker, folder, break_commit):
    board, rank = Board(folder), worker.rank
    ledger = worker.table("ledger", 1, ph.rules.Add(), placement="modulo")
    total = worker.tensor("total", np.zeros(TENSOR), ph.rules.Add())
    own = worker.table(f"own {rank}", 1, ph.rules.Add())

    def call(name, function, *args):
        board.calls[rank] = CALLS.index(name)
        return function(*args)

    while board.pids[rank] != os.getpid() or not board.stop[0]:
        board.steps[rank] = step = worker.steps
        if step and step % BARRIER_EVERY == 0:
            call("barrier", worker.barrier)
            if board.steps.min() < step and not board.stop[0]:
                raise Violation(f"worker {rank} passed the barrier of step {step}, while the steps were {board.steps}")
        ids = ledger_ids(rank, step)
        pushed = np.append(ids[: -1 if break_commit and not step else None], SHARED)
        ledger.push(pushed, np.ones((len(pushed), 1)))
        total.push(np.ones(TENSOR, np.float32))
        if step % 2:
            worker.prefetch((ledger, ids), total)
        call("step", worker.step)
        rows, _ = call("pull", worker.pull, (ledger, ids), total)
        if not break_commit:
            expect(rows, 1, f"a pull of worker {rank} after its step {step}")
        call("assign", own.assign, OWN, np.full((len(OWN), 1), step))
        expect(call("compute", own.compute, add_one), len(OWN), "a writing function")
        expect(call("compute", own.compute, ph.functions.sum), len(OWN) * (step + 1), "a sum")
        expect(call("pull", own.pull, OWN), step + 1, "a pull after an assignment and a writing function")
        board.pids[rank] = os.getpid()
    return worker.steps


def verify(model, steps=None):
    """The model must hold each rank's first `steps` steps and nothing else. A save may hold any number."""
    ledger, counts = model["ledger"], []
    for rank in range(WORKERS):
        rows = ledger.pull(ledger_ids(rank, np.arange(len(ledger) // MOST_SERVERS + 2)))[..., 0]
        counts.append(count := steps[rank] if steps else int(rows.any(axis=1).sum()))
        for step, row in enumerate(rows.tolist()):
            if row != [float(step < count)] * MOST_SERVERS:
                what = "applied in part" if len(set(row)) > 1 else "repeated" if row[0] else "lost"
                raise Violation(f"step {step} of worker {rank} was {what}: {row}")
        if len(set(model[f"own {rank}"].pull(OWN).ravel())) > 1:
            raise Violation(f"an assignment or a function of worker {rank} was applied in part")
    expect(np.append(ledger.pull(SHARED), model["total"].pull()), sum(counts), "the total of all steps")


class Injector:
    def __init__(self, cluster, replicas, job, folder, threads, rng, tally):
        self._cluster, self._replicas, self._job, self._folder = cluster, replicas, job, folder
        self._threads, self._rng, self._tally, self._board = threads, rng, tally, Board(folder)
        self._deaths = collections.Counter()

    def wait_until(self, condition, what, pause=0.05):
        deadline = time.monotonic() + HANG
        while not condition():
            if self._job.done():
                self._job.result()
            if time.monotonic() > deadline:
                raise Violation(f"a hang: waited {HANG:g} s until {what}")
            time.sleep(pause)

    def inject(self, count):
        """Up to `count` faults at once. It returns once the cluster has noticed them."""
        self.wait_until(self._is_whole, "all workers step, and all copies are there")
        rng, status = self._rng, self._cluster.status()
        kinds = rng.choices(list(FAULTS), list(FAULTS.values()), k=count)
        victims = list(zip([kind for kind in kinds if kind != "resize"], self._victims(status), strict=False))
        calls, during = [], rng.choice(CALLS)
        if "resize" in kinds:
            size = rng.choice([n for n in range(self._replicas, MOST_SERVERS + 1) if n != len(status.servers)])
            calls.append(self._threads.submit(self._resize, size))
            time.sleep(rng.uniform(0, 0.05 if size < len(status.servers) else 2) * bool(victims))
        if during == "save":
            calls.append(self._threads.submit(self._save))
            time.sleep(rng.uniform(0, 0.03))
        else:
            self.wait_until(lambda: CALLS.index(during) in self._board.calls, f"a worker is at a {during}", 0.0005)
        for kind, (role, process) in victims:
            with contextlib.suppress(ProcessLookupError):  # The resize may have ended it.
                os.kill(process.pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
                self._tally[f"{role}s {'killed' if kind == 'kill' else 'frozen'}"] += 1
                self._tally["faults"] += 1
                self._tally[f"during a call of {during}"] += 1
        self._tally["times two faults at once"] += len(victims) + ("resize" in kinds) > 1
        pids = {process.pid for _, (_, process) in victims}
        self.wait_until(lambda: not pids & self._living(), "the faults are noticed")
        self.wait_until(lambda: all(each.done() for each in calls), "the resize or save returns")
        for each in calls:
            each.result()

    def _victims(self, status):
        """In random order. Together they leave a copy of every shard."""
        rng, servers = self._rng, list(enumerate(status.servers))
        processes = {("server", index): each for index, each in rng.sample(servers, self._replicas - 1)}
        processes |= {("worker", 0): rng.choice(status.workers), ("coordinator", 0): status.coordinator}
        for key in rng.sample(list(processes), len(processes)):
            if self._deaths[key] < MOST_DEATHS or key[0] == "worker":
                self._deaths[key] += 1
                yield key[0], processes[key]

    def _living(self):
        status = self._cluster.status()
        return {each.pid for each in (*status.servers, *status.workers, status.coordinator) if each.alive}

    def _is_whole(self):
        status = self._cluster.status()
        stepping = [each.alive and each.pid for each in status.workers] == self._board.pids.tolist()
        return stepping and all(self._board.pids) and status.copies == self._replicas

    def _resize(self, servers):
        self._cluster.resize(servers)
        expect(len(self._cluster.status().servers), servers, "the number of servers after a resize")
        self._tally.update(["resizes", "faults"])

    def _save(self):
        self._cluster.save(self._folder / "model")
        verify(ph.load(self._folder / "model"))


def run_job(number, faults, rng, tally, break_commit):
    replicas, transport = 2 + (number % 5 == 4), ("auto", "tcp")[number % 2]
    options = {"transport": transport, "timeout": TIMEOUT, "replicas": replicas, "balance_check": None}
    with (
        tempfile.TemporaryDirectory() as name,
        ThreadPoolExecutor(3) as threads,
        ph.Cluster(WORKERS, SERVERS, MODES[number % len(MODES)], **options) as cluster,
    ):
        board, goal = Board(folder := Path(name), "w+"), tally["faults"] + faults
        job = threads.submit(cluster.run, work, folder, break_commit, restarts=2 * faults)
        injector = Injector(cluster, replicas, job, folder, threads, rng, tally)
        while (left := goal - tally["faults"]) > 0:
            injector.inject(min(rng.choice((1, 1, 2)), left))
        board.stop[0] = True
        injector.wait_until(job.done, "the job ends")
        verify(cluster, job.result())
        tally["steps"] += sum(job.result())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--per-job", type=int, default=20, help="faults before a new cluster and the next sync mode")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--break-commit", action="store_true", help="leave a row out of a step, which must be reported")
    parser.add_argument("--verbose", action="store_true", help="show the driver's log")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO if args.verbose else logging.ERROR)
    rng, tally = random.Random(args.seed), collections.Counter()
    for number, done in enumerate(range(0, args.faults, args.per_job), args.seed):
        try:
            run_job(number, min(args.per_job, args.faults - done), rng, tally, args.break_commit)
        except (Violation, ph.Error) as error:
            sys.exit(f"FAILED in job {number}, under {MODES[number % len(MODES)]}: {error}")
    print(f"{tally.pop('faults')} faults in {tally.pop('steps'):,} steps: none lost, repeated or applied in part")
    for name, count in sorted(tally.items()):
        print(f"{count:6} {name}")


if __name__ == "__main__":
    main()

"""Kills and freezes workers and servers at random moments, and checks that every step counted exactly once.

    python tools/inject_faults.py --faults 300 --seed 0

Each step adds 1 to rows of its own, one on each shard, and to a row and a tensor that all steps share. So a lost step
leaves a gap, a repeated one a 2, and one applied in part some rows without the others. The seed fixes the victims and
the pauses; where they fall in a step is up to the machine.
"""

import argparse
import collections
import contextlib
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

WORKERS, SERVERS, REPLICAS = 2, 3, 3
TIMEOUT, HANG = 4.0, 150.0  # seconds
MODES = (ph.BSP(), ph.SSP(staleness=2), ph.ASP())
TENSOR = 16384 * SERVERS
SHARED = -1


class Violation(Exception):
    pass


def ledger_ids(rank, steps):
    return (np.asarray(steps)[..., None] * WORKERS + rank) * SERVERS + np.arange(SERVERS)


def work(worker, folder, break_commit):
    ledger = worker.table("ledger", 1, ph.rules.Add(), placement="modulo")
    total = worker.tensor("total", np.zeros(TENSOR), ph.rules.Add())
    if break_commit:
        commit_once_without_the_last_shard(worker)
    while not (started := folder / str(os.getpid())).exists() or not (folder / "stop").exists():
        ids = np.append(ledger_ids(worker.rank, worker.steps), SHARED)
        ledger.push(ids, np.ones((len(ids), 1)))
        total.push(np.ones(TENSOR, np.float32))
        worker.step()
        total.pull()
        if (seen := ledger.pull(ids[:-1]).ravel().tolist()) != [1] * SERVERS and not break_commit:
            raise Violation(f"worker {worker.rank} sees {seen} after its step {worker.steps}")
        started.touch()
    return worker.steps


def commit_once_without_the_last_shard(worker):
    servers = worker._session._servers
    tell_all = servers.tell_all

    def tell_all_but_one(asks, copies, need):
        servers.tell_all = tell_all
        return tell_all(asks[:-1], copies, need)

    servers.tell_all = tell_all_but_one


def wait_until(condition, what, job):
    deadline = time.monotonic() + HANG
    while not condition():
        if job.done():
            job.result()
        if time.monotonic() > deadline:
            raise Violation(f"a hang: waited {HANG:g} s until {what}")
        time.sleep(0.005)


def inject(cluster, job, folder, rng, delays):
    """One fault. It returns once the cluster has noticed, and may then wake a frozen victim."""

    def all_stepping():
        return all(each.alive and (folder / str(each.pid)).exists() for each in cluster.status().workers)

    wait_until(all_stepping, "all workers step", job)
    status = cluster.status()
    spare = [index for index, server in enumerate(status.servers) if server.alive]
    role = "servers" if len(spare) > SERVERS - REPLICAS + 1 and rng.random() < 0.35 else "workers"
    index = rng.choice(spare if role == "servers" else range(WORKERS))
    how, victim = rng.choices([signal.SIGKILL, signal.SIGSTOP], [2, 1])[0], getattr(status, role)[index]
    time.sleep(rng.uniform(0, 0.1))
    start = time.monotonic()
    os.kill(victim.pid, how)
    wait_until(lambda: getattr(cluster.status(), role)[index] != victim, "the fault is noticed", job)
    delays[f"{'killed' if how == signal.SIGKILL else 'frozen'} {role}"].append(time.monotonic() - start)
    if rng.random() < 0.7 and role == "servers" and how == signal.SIGSTOP:  # the driver kills a frozen worker itself
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim.pid, signal.SIGCONT)


def verify(cluster, steps):
    for rank, count in enumerate(steps):
        rows = cluster["ledger"].pull(ledger_ids(rank, np.arange(count + 1)))[..., 0]
        for step, row in enumerate(rows.tolist()):
            if row != [float(step < count)] * SERVERS:
                what = "applied in part" if len(set(row)) > 1 else "repeated" if row[0] else "lost"
                raise Violation(f"step {step} of worker {rank} was {what}: {row}")
    totals = {cluster["ledger"].pull(SHARED).item(), *cluster["total"].pull().tolist()}
    if totals != {sum(steps)}:
        raise Violation(f"{sum(steps)} steps add up to {totals}")


def run_job(sync, transport, faults, rng, delays, break_commit):
    options = {"transport": transport, "timeout": TIMEOUT, "replicas": REPLICAS, "balance_check": None}
    with (
        tempfile.TemporaryDirectory() as name,
        ThreadPoolExecutor(1) as thread,
        ph.Cluster(WORKERS, SERVERS, sync, **options) as cluster,
    ):
        job = thread.submit(cluster.run, work, folder := Path(name), break_commit, restarts=faults)
        for _ in range(faults):
            inject(cluster, job, folder, rng, delays)
        (folder / "stop").touch()
        wait_until(job.done, "the job ends", job)
        verify(cluster, job.result())
        return sum(job.result())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--per-job", type=int, default=6, help="faults before a new cluster and the next sync mode")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--break-commit", action="store_true", help="show that the check can fail")
    args = parser.parse_args()
    rng, delays, steps = random.Random(args.seed), collections.defaultdict(list), 0
    for number, done in enumerate(range(0, args.faults, args.per_job)):
        sync, transport = MODES[number % len(MODES)], ("auto", "tcp")[number % 2]
        try:
            steps += run_job(sync, transport, min(args.per_job, args.faults - done), rng, delays, args.break_commit)
        except (Violation, ph.Error) as error:
            sys.exit(f"FAILED under {sync} on {transport}: {error}")
    print(f"{sum(map(len, delays.values()))} faults in {steps:,} steps: none lost, repeated or applied in part")
    for kind, seconds in sorted(delays.items()):
        print(f"{len(seconds):4} {kind}, noticed within {max(seconds):.2f} s (the timeout is {TIMEOUT:g} s)")


if __name__ == "__main__":
    main()

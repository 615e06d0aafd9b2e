"""Runs small jobs on a simulated cluster, under random delays and faults, and checks every guarantee.

    python tools/simulate.py --schedules 1000     # The seeds 0 to 999.
    python tools/simulate.py --replay 417         # One seed again, with every call, log entry and fault.
    python tools/simulate.py --plant no_lease     # Shows that it finds a bug that is planted on purpose.

The coordinator, servers and workers are paramhub's own code. Only threads, sockets, the clock, free memory and
the disks are simulated, so a seed decides everything. docs/checks.md lists the faults and the invariants.
"""

import argparse
import collections
import dataclasses
import functools
import gc
import itertools
import random
import sys
import time
import warnings

from simulation import bugs, checks, system
from simulation.faults import Faults
from simulation.job import Job
from simulation.run import Run, WatchedCoordinator
from simulation.scheduler import Violation, world

from paramhub._coordinator import journal

SCHEDULES_PER_JOB = 4
MOST_FAILURES = 10
MOST_RUNS = 3  # A job with checkpoints is run again if it was stopped.
DEADLOCK = 150.0  # In simulated seconds. The longest wait that may end well, for a process to start, takes 60.


def execute(job, seed, faults, trace=False, earlier=None):
    world.reset(random.Random(seed), trace)
    journal._LEAST_BYTES = world.rng.choice((0, 1 << 20))  # With 0, a whole state is written every few inputs.
    run = Run(job, earlier)
    if faults:
        Faults(run)
    world.run(DEADLOCK)
    if world.failure:
        raise Violation(world.failure)
    return run


@functools.lru_cache(maxsize=1)
def undisturbed(job):
    """What the job learns on one server, with no fault, no spilling, no pieces and no exact prefetch."""
    prefetch = job.prefetch.replace("exact", "")
    simpler = {"servers": 1, "replicas": 1, "saves": "", "memory_limit": None, "in_pieces": False}
    plain = dataclasses.replace(job, prefetch=prefetch, **simpler)
    return learned(execute(plain, job.seed, faults=False))


def learned(run):
    return {key: value for key, value in run.model.items() if key[0] in ("rows", "dense")}


def simulate(seed, trace=False):
    """Raises `Violation`, or returns counts of what happened."""
    job = Job.draw(seed // SCHEDULES_PER_JOB)
    if trace:
        print(job)
    run, counts = None, collections.Counter()
    while not run or (run.stopping and job.saves and run.number + 1 < MOST_RUNS):
        run = execute(job, f"{seed} {run.number}" if run else seed, faults=True, trace=trace, earlier=run)
        counts += run.counts + collections.Counter(messages=world.messages)
    if job.repeats_to_the_bit(counts) and run.model and not run.stopping:
        checks.require_equal(learned(run), undisturbed(job), "the bits differ from those of an undisturbed run")
        counts["comparisons with an undisturbed run"] += 1
    return counts


def series(seeds, counts, trace=False):
    """Yields each seed that fails, with the violation."""
    for seed in seeds:
        counts["schedules"] += 1
        try:
            counts += simulate(seed, trace)
        except Violation as violation:
            yield seed, violation
        if seed % 4 == 0:
            gc.collect()  # Only here, as a collection closes sockets, which would change a schedule.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--replay", type=int, metavar="SEED")
    parser.add_argument("--plant", nargs="+", choices=[*bugs.BUGS, "all"], help="stop at the schedule that finds each")
    args = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)  # Restarted workers warn of the settings that they keep.
    system.substitute(WatchedCoordinator)
    gc.disable()
    gc.freeze()
    replay = args.replay is not None
    seeds = [args.replay] if replay else range(args.first, args.first + args.schedules)
    counts, start, failures = collections.Counter(), time.process_time(), 0
    for name in bugs.BUGS if args.plant == ["all"] else args.plant or []:
        with bugs.BUGS[name]():
            seed, violation = next(series(seeds, counts, replay), (None, None))
        print(f"{name}: " + (f"found by seed {seed}: {violation}" if violation else "NOT FOUND"))
        failures += not violation
    if not args.plant:
        for seed, violation in itertools.islice(series(seeds, counts, replay), MOST_FAILURES):
            print(f"FAILED with seed {seed}: {violation}", flush=True)
            failures += 1
        each = 1000 * (time.process_time() - start) / (total := counts.pop("schedules"))
        print(f"{total:,} schedules, {failures} failed, {each:.1f} ms of CPU each")
        for name, count in sorted(counts.items()):
            print(f"{count:12,} {name}")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()

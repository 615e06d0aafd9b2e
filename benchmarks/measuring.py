"""What costs.py and scale.py share: a sparse step, fair timing, and a verdict on each ratio."""

import argparse
import sys
import time

import numpy as np

import paramhub as ph

DIM, BATCH = 16, 16_384
GRADS = np.random.default_rng(1).random((BATCH, DIM), np.float32)
rng = np.random.default_rng(0)
_misses = []


def filled(worker, name, rows, rule=None, **options):
    table = worker.table(name, DIM, rule or ph.rules.Adagrad(), ph.init.Normal(), **options)
    for start in range(0, rows, 100_000):
        ids = np.arange(start, min(start + 100_000, rows))
        table.assign(ids, np.full((len(ids), DIM), 0.5, np.float32))
    return table


def known_ids(rows):
    return lambda: rng.choice(rows, BATCH, replace=False)


def new_ids():
    return rng.integers(2**40, 2**62, BATCH)


def stepper(worker, table, next_ids):
    """A function that takes one step of pull, push and apply, and returns its seconds."""

    def step():
        ids = next_ids()
        start = time.perf_counter()
        table.pull(ids)
        table.push(ids, GRADS)
        worker.step()
        table.pull(ids[:64])  # returns once the servers have applied the step
        return time.perf_counter() - start

    return step


def side_by_side(*measures, turns=30, each=10, average=np.median):
    """Takes turns, so that a noisy machine affects all alike."""
    for measure in measures:
        measure()
    seconds = [[[measure() for _ in range(each)] for measure in measures] for _ in range(turns)]
    return average(seconds, axis=(0, 2)).tolist()


def report(what, ratio, most, details):
    print(f"{what:58} {ratio:6.3f} (at most {most:g})  {details}", flush=True)
    if ratio > most:
        _misses.append(what)


def main(doc, *benchmarks):
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(by_name)}; by default all")
    for name in parser.parse_args().names or by_name:
        by_name[name]()
    if _misses:
        sys.exit(f"missed: {'; '.join(_misses)}")

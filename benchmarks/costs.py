"""What each feature costs, as a ratio to the same step without it. Exits 1 on a miss."""

import subprocess
import sys
import time

import numpy as np
import psutil
from measuring import BATCH, filled, known_ids, main, new_ids, report, side_by_side, stepper

import paramhub as ph
from paramhub._stats import Recorder

ROWS = 2_000_000
FIRST_STEP = """
import time, paramhub as ph
def work(worker):
    table = worker.table("t", 16, ph.rules.Adagrad())
    table.push([1], table.pull([1]) + 1)
    worker.step()
    table.pull([1])
    return time.time()
with ph.Cluster(workers=1, servers=1) as cluster:
    {}
"""


def milliseconds(*seconds):
    return " against ".join(f"{each * 1e3:.2f} ms" for each in seconds)


def users_rule():
    @ph.rule(slots=1)
    def MyAdagrad(w, g, slots, t, lr=0.01, eps=1e-10):
        for i in range(len(w)):
            slots[0, i] += g[i] * g[i]
            w[i] -= lr * g[i] / (np.sqrt(slots[0, i]) + eps)

    with ph.Cluster(workers=1) as cluster, cluster.connect() as worker:
        tables = filled(worker, "own", ROWS, MyAdagrad()), filled(worker, "built in", ROWS)
        own, built_in = side_by_side(*(stepper(worker, table, known_ids(ROWS)) for table in tables))
    report("a user's Adagrad / the built-in", own / built_in, 1.1, milliseconds(own, built_in))


def growth():
    with ph.Cluster(workers=1) as cluster, cluster.connect() as worker:
        growing, known = filled(worker, "growing", ROWS), filled(worker, "known", ROWS)
        steps = stepper(worker, growing, new_ids), stepper(worker, known, known_ids(ROWS))
        new, old = side_by_side(*steps, turns=100, average=np.mean)  # the mean, so that growth counts
    report("a step of new ids / of known ids", new / old, 2, milliseconds(new, old))


def bounds():
    def stream():
        """Half of each batch is new, and the other half was new in the last."""
        last = new_ids()[: BATCH // 2]
        while True:
            yield np.concatenate([last, last := new_ids()[: BATCH // 2]])

    with ph.Cluster(workers=1) as cluster, cluster.connect() as worker:
        tables = filled(worker, "bounded", 0, min_count=2, max_rows=1_000_000), filled(worker, "unbounded", 0)
        steps = [stepper(worker, table, stream().__next__) for table in tables]
        bounded, unbounded = side_by_side(*steps, turns=60, average=np.mean)
    report("a step with min_count and max_rows / without", bounded / unbounded, 1.5, milliseconds(bounded, unbounded))


def replicas():
    with (
        ph.Cluster(1, 2, replicas=2) as two,
        ph.Cluster(1, 2) as one,
        two.connect() as first,
        one.connect() as second,
    ):
        steps = [stepper(worker, filled(worker, "t", ROWS), known_ids(ROWS)) for worker in (first, second)]
        doubled, single = side_by_side(*steps)
    report("a step with two replicas / with one", doubled / single, 2, milliseconds(doubled, single))


def statistics():
    """They cannot be turned off, so this repeats a step's recording by itself."""
    with ph.Cluster(workers=1) as cluster, cluster.connect() as worker:
        (step,) = side_by_side(stepper(worker, filled(worker, "t", ROWS), known_ids(ROWS)))
        stats = cluster.stats()
    spans = (
        round(sum(series.count for series in stats.values()) / stats.counters["steps"]) + 2
    )  # and the server's pulls
    recorder, start = Recorder("worker 0"), time.perf_counter()
    for number in range(20_000):
        for _ in range(spans):
            recorder.span("worker.pull", time.perf_counter(), time.perf_counter())
            recorder.count("bytes_pulled", 1)
        if number % 1000 == 0:
            recorder.drain()
    recording = (time.perf_counter() - start) / 20_000
    report("statistics / a step", recording / step, 0.03, f"{spans} spans take {recording * 1e6:.1f} µs")


def logging():
    """The same step without logging takes part twice, which shows how far chance alone moves the ratio."""
    with ph.Cluster(workers=1) as cluster, cluster.connect() as worker:
        step = stepper(worker, filled(worker, "t", ROWS), known_ids(ROWS))

        def logged_step():
            start = time.perf_counter()
            worker.log(loss=0.31, auc=0.78)
            return time.perf_counter() - start + step()

        logged, plain, again = side_by_side(logged_step, step, step, turns=1500, each=1)
    details = f"{milliseconds(logged, plain)}; without, twice: {again / plain:.3f}"
    report("a step that logs two values / one that does not", logged / plain, 1.02, details)


def logged_memory():
    with ph.Cluster(workers=1) as cluster, cluster.connect() as worker:
        processes = psutil.Process(cluster.status().coordinator.pid), psutil.Process()

        def resident_after(steps):
            while worker.steps < steps:
                worker.log(loss=1 / (1 + worker.steps), auc=0.78)
                worker.step()
            return [process.memory_info().rss for process in processes]

        early, late = resident_after(100_000), resident_after(1_000_000)
        rounds, _ = cluster.stats().metrics["loss"]
    for who, before, after in zip(("coordinator", "worker"), early, late, strict=True):
        details = f"{after / 1e6:.1f} MB against {before / 1e6:.1f} MB; {len(rounds)} points to round {rounds[-1]:,}"
        report(f"the {who} after 1,000,000 logged steps / 100,000", after / before, 1.02, details)


def start_up():
    def until_printed(script):
        def measure():
            start = time.time()
            return float(subprocess.check_output([sys.executable, "-c", script])) - start

        return measure

    def import_numba():
        start = time.time()
        subprocess.check_call([sys.executable, "-c", "import numba"])
        return time.time() - start

    ways = {"run": "print(*cluster.run(work))", "connect": "with cluster.connect() as worker: print(work(worker))"}
    measures = [until_printed(FIRST_STEP.format(line)) for line in ways.values()]
    *seconds, numba = side_by_side(*measures, import_numba, turns=7, each=1)
    for way, each in zip(ways, seconds, strict=True):
        report(f"start to first step, by {way} / import numba", each / numba, 3, milliseconds(each, numba))


if __name__ == "__main__":
    main(__doc__, users_rule, growth, bounds, replicas, statistics, logging, logged_memory, start_up)

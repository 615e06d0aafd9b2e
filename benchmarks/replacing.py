"""What it costs to replace a process: a rebuild and a resize with 1 GB, a coordinator's restart, and the journal.

One worker takes sparse steps throughout. Each figure is a ratio to something measured in the same run.
"""

import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from measuring import BATCH, DIM, filled, known_ids, main, report, stepper

import paramhub as ph

ROWS = 10**9 // (2 * DIM * 4)  # With Adagrad's state, these rows are 1 GB.
PAUSE = 0.01  # Between two steps, in place of a model's computing.


class Training:
    """Steps in a thread, and keeps how long each step took."""

    def __init__(self, worker, table, rows):
        self._step = stepper(worker, table, known_ids(rows))
        self._steps, self._stopping = [], False
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._step()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()

    def during(self, action):
        """The seconds that the action takes, and those of the longest step that overlaps it."""
        first, start = len(self._steps), time.perf_counter()
        action()
        seconds = time.perf_counter() - start
        self.await_steps(2)
        return seconds, max(self._steps[first:])

    def await_steps(self, count):
        wanted = len(self._steps) + count
        while len(self._steps) < wanted:
            assert self._thread.is_alive()
            time.sleep(0.001)

    def _run(self):
        while not self._stopping:
            self._steps.append(self._step())
            time.sleep(PAUSE)


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def await_status(cluster, condition):
    while not condition(cluster.status()):
        time.sleep(0.01)


def compare_moves(replicas, moves):
    with ph.Cluster(1, 2, replicas=replicas) as cluster, cluster.connect() as worker:
        table = filled(worker, "rows", ROWS)
        with tempfile.TemporaryDirectory() as folder:
            cluster.save(f"{folder}/first")  # Code is compiled on first use.
            save, load = timed(lambda: cluster.save(f"{folder}/model")), timed(lambda: cluster.load(f"{folder}/model"))
        with Training(worker, table, ROWS) as training:
            for name, move in moves.items():
                seconds, longest = training.during(lambda move=move: move(cluster))
                details = f"{seconds:.2f} s; a save {save:.2f} s, a load {load:.2f} s"
                report(f"{name} / a save and a load", seconds / (save + load), 3, details)
                report(f"the longest step during it / {name}", longest / seconds, 0.1, f"{longest * 1e3:.0f} ms")


def rebuild():
    """From the kill until every shard has two copies again, so with the new server's start."""

    def replace_a_server(cluster):
        os.kill(pid := cluster.status().servers[1].pid, signal.SIGKILL)
        await_status(cluster, lambda status: status.servers[1].pid != pid and status.copies == 2)

    compare_moves(2, {"a rebuild": replace_a_server})


def resize():
    moves = {"2 to 4 servers": lambda cluster: cluster.resize(4), "4 to 3 servers": lambda cluster: cluster.resize(3)}
    compare_moves(1, moves)


def restart():
    """Start-up is the time until a new coordinator with no servers answers, measured beside the same training."""
    from paramhub._cluster.driver import ByHand, Driver, new_credentials
    from paramhub._engines.local import LocalEngine

    def start_alone():
        start = time.perf_counter()
        driver = Driver(cluster._driver.config, None, LocalEngine(1), new_credentials(), ByHand("127.0.0.1:0"))
        seconds = time.perf_counter() - start
        driver.close()
        return seconds

    def kill():
        os.kill(cluster.status().coordinator.pid, signal.SIGKILL)
        training.await_steps(2)

    with ph.Cluster(1, 2) as cluster, cluster.connect() as worker:
        table = filled(worker, "rows", ROWS)
        starts, gaps = [], []
        with Training(worker, table, ROWS) as training:
            for _ in range(5):
                training.await_steps(100)
                starts.append(start_alone())
                gaps.append(training.during(kill)[1])
    details = f"{np.median(gaps):.2f} s and {np.median(starts):.2f} s; the longest of 5 took {max(gaps):.2f} s"
    report("the step over a coordinator's death / its start-up", np.median(gaps) / np.median(starts), 3, details)


TIMED_JOURNAL = """
import os, sys, time
if "paramhub coordinator" in sys.orig_argv:
    import mmap, struct
    from paramhub._coordinator.journal import Journal

    shared = mmap.mmap(os.open(os.environ["JOURNAL_TOTALS"], os.O_RDWR), 16)
    record, seconds, most = Journal.record, 0.0, 0.0

    def timed_record(self, *args):
        global seconds, most
        start = time.perf_counter()
        record(self, *args)
        seconds, most = seconds + time.perf_counter() - start, max(most, self._size)
        struct.pack_into("dd", shared, 0, seconds, most)

    Journal.record = timed_record
"""


def journal():
    """A clock around every write of the real coordinator, whole states included."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(TIMED_JOURNAL)
        (totals := Path(folder, "totals")).write_bytes(bytes(16))
        environment = dict(os.environ)
        os.environ |= {"JOURNAL_TOTALS": str(totals), "PYTHONPATH": os.pathsep.join([folder, *sys.path])}
        with ph.Cluster(1, 1) as cluster, cluster.connect() as worker:
            os.environ.clear()
            os.environ |= environment
            step = stepper(worker, filled(worker, "rows", 10**6), known_ids(10**6))
            step()
            before, steps = np.fromfile(totals)[0], sum(step() for _ in range(3000))
            seconds = np.fromfile(totals)[0] - before
            assert seconds > 0
            details = f"{seconds / 3000 * 1e6:.1f} µs and {steps / 3000 * 1e3:.2f} ms, with {BATCH:,} ids"
            report("the journal's time / a sparse step", seconds / steps, 0.05, details)
            sizes = []
            for _ in range(2):
                for _ in range(50_000):
                    worker.step()
                sizes.append(np.fromfile(totals)[1])
    details = f"{sizes[1] / 1e6:.2f} MB and {sizes[0] / 1e6:.2f} MB"
    report("its largest size in 100,000 steps / in the first 50,000", sizes[1] / sizes[0], 1.1, details)


if __name__ == "__main__":
    main(__doc__, rebuild, resize, restart, journal)

"""What every scheduler's engine must do. `under_ray` and `under_spark` run it, each with a session of five slots."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import paramhub as ph

IDS = np.arange(100)


def until(condition):
    """Ends with the test's own time limit at the latest."""
    while not condition():
        time.sleep(0.05)


def disturb(cluster):
    """Replaces a server and the coordinator of a cluster with two servers and two replicas, and resizes it twice."""
    before = cluster.status()
    os.kill(before.servers[0].pid, signal.SIGKILL)
    os.kill(before.coordinator.pid, signal.SIGKILL)
    until(lambda: (now := cluster.status()).servers[0].pid != before.servers[0].pid and now.copies == 2)
    assert cluster.status().coordinator.pid != before.coordinator.pid

    cluster.resize(servers=3)
    grown = cluster.status()
    assert [server.alive for server in grown.servers] == [True] * 3
    cluster.resize(servers=2)
    assert (cluster.status().servers, cluster.status().copies) == (grown.servers[:2], 2)
    until(lambda: not psutil.pid_exists(grown.servers[2].pid))


def train(worker):
    table = worker.table("rows", dim=4, rule=ph.rules.Adagrad(lr=0.1), init=ph.init.Normal(std=0.1))
    head = worker.tensor("head", np.ones(4), rule=ph.rules.SGD(lr=0.1))
    for step in range(10):
        ids = np.random.default_rng([worker.rank, step]).integers(50, size=16)
        rows, weights = table.pull(ids), head.pull()
        table.push(ids, rows * weights - 1)
        head.push(rows.sum(axis=0))
        worker.step(weight=1 + worker.rank)
    print(f"rank {worker.rank} has trained")
    parent = psutil.Process().parent()
    shown = Path("/proc/self/cmdline").read_text() + " ".join(parent.cmdline()) + str(os.environ)
    return bits_of(table, head), shown


def bits_of(table, head):
    return table.pull(range(50)).tobytes() + head.pull().tobytes()


def train_in_this_process(worker):
    with worker:
        return train(worker)[0]


def die_twice_then_fail(worker):
    total = worker.tensor("total", 0, rule=ph.rules.Add())
    for step in range(worker.steps, 4):
        total.push(1)
        worker.step()
        if step == 0 and worker.rank == 0:
            os._exit(3)
        if step == 1 and worker.rank == 1:
            os.kill(os.getppid(), signal.SIGKILL)  # the scheduler's own process, which takes this one along
            signal.pause()
    worker.barrier()
    if worker.rank == 1:
        raise KeyError("on purpose")
    signal.pause()


class Contract:
    engine: str
    scheduler: str  # in the command line of the scheduler's Python processes

    def test_bits_restarts_resizing_failure_and_closing(self, capsys, monkeypatch):
        with ph.Cluster(workers=2, servers=1) as cluster, ThreadPoolExecutor(2) as threads:
            expected = list(threads.map(train_in_this_process, [cluster.connect(rank) for rank in range(2)]))
        capsys.readouterr()
        with ph.Cluster(workers=2, servers=2, replicas=2, engine=self.engine) as cluster:
            results = cluster.run(train)
            assert [bits for bits, _ in results] == expected
            assert all(self.scheduler in shown and cluster.token not in shown for _, shown in results)
            assert "rank 1 has trained\n" in capsys.readouterr().out

            monkeypatch.setattr(f"paramhub._engines.on_{self.engine}._MIN_WAIT_SECONDS", 0)
            with pytest.raises(ValueError, match=r"need 5 .* has 5\b.* with [0-4]\b.*free"):
                ph.Cluster(workers=4, servers=1, engine=self.engine, timeout=1)

            disturb(cluster)
            assert bits_of(cluster["rows"], cluster["head"]) == expected[0]
            with pytest.raises(ValueError, match=r"servers=4 need 6 .* has 5\b"):
                cluster.resize(servers=4)

            with pytest.raises(ph.WorkerFailed, match="on purpose"):
                cluster.run(die_twice_then_fail, restarts=1)
            assert cluster["total"].pull() == 8
            status = cluster.status()
            assert not any(psutil.pid_exists(worker.pid) for worker in status.workers)
        assert not psutil.pid_exists(status.servers[0].pid)

    def test_too_few_slots_gives_both_numbers(self):
        with pytest.raises(ValueError, match=r"need 9 .* has 5\b"):
            ph.Cluster(workers=7, servers=2, engine=self.engine)

"""What every scheduler's engine must do. `under_ray` and `under_spark` run it, each with a session of four slots."""

import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

import paramhub as ph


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
    return table.pull(range(50)).tobytes() + head.pull().tobytes(), shown


def die_twice(worker):
    total = worker.tensor("total", 0, rule=ph.rules.Add())
    for step in range(worker.steps, 4):
        total.push(1)
        worker.step()
        if step == 0 and worker.rank == 0:
            os._exit(3)
        if step == 1 and worker.rank == 1:
            os.kill(os.getppid(), signal.SIGKILL)  # the scheduler's own process, which takes this one along
            signal.pause()


def fail_alone(worker):
    worker.barrier()
    if worker.rank == 1:
        raise KeyError("on purpose")
    signal.pause()


class Contract:
    engine: str
    scheduler: str  # in the command line of the scheduler's Python processes

    def test_bits_restarts_failure_and_closing(self, capsys, monkeypatch):
        with ph.Cluster(workers=2, servers=1) as cluster:
            expected = [bits for bits, _ in cluster.run(train)]
        capsys.readouterr()
        with ph.Cluster(workers=2, servers=1, engine=self.engine) as cluster:
            results = cluster.run(train)
            assert [bits for bits, _ in results] == expected
            assert all(self.scheduler in shown and cluster.token not in shown for _, shown in results)
            assert "rank 1 has trained\n" in capsys.readouterr().out

            monkeypatch.setattr(f"paramhub._engines.on_{self.engine}._MIN_WAIT_SECONDS", 0)
            with pytest.raises(ValueError, match=r"need 4 .* has 4\b.* with [0-3]\b.*free"):
                ph.Cluster(workers=3, servers=1, engine=self.engine, timeout=1)

            cluster.run(die_twice, restarts=1)
            assert cluster["total"].pull() == 8

            with pytest.raises(ph.WorkerFailed, match="on purpose"):
                cluster.run(fail_alone)
            status = cluster.status()
            assert not any(psutil.pid_exists(worker.pid) for worker in status.workers)
        assert not psutil.pid_exists(status.servers[0].pid)

    def test_too_few_slots_gives_both_numbers(self):
        with pytest.raises(ValueError, match=r"need 9 .* has 4\b"):
            ph.Cluster(workers=7, servers=2, engine=self.engine)

"""Situations that could give a wrong result, or an endless wait, with no word of it."""

import logging
import os
import signal
import socket
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import until

import paramhub as ph

IDS = np.arange(100)


@ph.rule()
def Guarded(w, g, slots, t):
    for i in range(len(w)):
        if g[i] > 100:
            raise ValueError("gradient too large")
        w[i] += g[i]


def die_once(mark):
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_failover_keeps_a_functions_result_and_a_rules_exception(tmp_path):
    @ph.function(merge=sum, writes=True)
    def halve_and_count(ids, rows, victim, calls):
        if os.getpid() == victim:
            with open(calls, "a") as file:  # noqa: PTH123
                file.write("x")
                if file.tell() > 2:  # past the trial runs on its two shards
                    os.kill(victim, signal.SIGKILL)
        rows *= 0.5
        return len(ids)

    with ph.Cluster(1, 2, replicas=2) as cluster, cluster.connect() as worker:
        (table := worker.table("t", 1, Guarded())).assign(IDS, np.ones((100, 1)))
        victim = cluster.status().servers[0].pid
        assert table.compute(halve_and_count, victim, str(tmp_path / "calls")) == 100
        assert (table.pull(IDS) == 0.5).all()

        until(lambda: cluster.status().servers[0].pid != victim and cluster.status().copies == 2)
        table.push(IDS, np.where(IDS == 10, 1000, 1)[:, None])
        worker.step()
        os.kill(cluster.status().servers[1].pid, signal.SIGKILL)
        with pytest.raises(ValueError, match=r"(?s)too large.*'t' is changed only in part"):
            table.pull(IDS)
        table.pull(IDS)  # It is raised once.
        until(lambda: cluster.status().copies == 2 and cluster.status().servers[1].alive)
        with pytest.raises(ph.CheckpointError, match="'t' is changed only in part"):
            cluster.save(tmp_path / "model")
        cluster.drop("t")
        cluster.save(tmp_path / "model")


def test_a_barrier_waits_for_a_restarted_rank_but_is_not_passed_twice(tmp_path):
    def train(worker):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            total = worker.tensor("total", 0.0, ph.rules.SGD(lr=1))
        if worker.rank == 0 and not worker.steps:
            until((tmp_path / "waiting").exists)
            die_once(tmp_path / "before")
            total.assign(1000.0)
        (tmp_path / "waiting").touch()
        worker.barrier()
        first = float(total.pull())
        if worker.rank == 1:  # It stays in its loop until the other is back from its second death.
            while not (tmp_path / "back").exists():
                worker.step()
        elif not worker.steps:
            total.configure(lr=0.5)
            worker.step()
            die_once(tmp_path / "after")
        else:
            (tmp_path / "back").touch()
        return first, [str(each.message) for each in caught]

    with ph.Cluster(2) as cluster:
        (first, said), (second, _) = cluster.run(train, restarts=2)
    assert first == second == 1000
    assert len(said) == 1
    assert "keeps SGD(lr=0.5" in said[0]


def test_a_new_rate_holds_after_a_block_that_failed(shared_cluster, name):
    with pytest.raises(NameError), shared_cluster.connect() as worker:
        worker.tensor(name, 0.0, ph.rules.SGD(lr=1))
        raise NameError
    with shared_cluster.connect() as worker:
        (tensor := worker.tensor(name, 0.0, ph.rules.SGD(lr=0.25))).push(1)
        worker.step()
        assert tensor.pull() == -0.25


def test_an_admitted_id_loses_its_count(worker, name):
    table, stored = worker.table(name, 1, ph.rules.Add(), min_count=3), []
    for _ in range(6):
        table.push([7], [[1]])
        worker.step()
        stored.append(len(table))
        table.delete([7] * len(table))
    assert stored == [0, 0, 1, 0, 0, 1]


def test_what_is_stuck_or_has_overflowed_is_named(caplog, tmp_path):
    @ph.function()
    def dawdle(ids, rows, until_file):
        while not os.path.exists(until_file):  # noqa: PTH110
            time.sleep(0.05)

    caplog.set_level(logging.WARNING)
    with ThreadPoolExecutor() as threads, ph.Cluster(2, timeout=5) as cluster:
        quick, slow = cluster.connect(), cluster.connect()
        tensor = quick.tensor("huge", 3e38, ph.rules.Add())
        tensor.push(3e38)
        step = threads.submit(quick.step)
        call = threads.submit(cluster["huge"].compute, dawdle, str(tmp_path / "enough"))
        until(lambda: "for worker 1" in caplog.text and "dawdle on 'huge'" in caplog.text)
        (tmp_path / "enough").touch()
        slow.step()
        assert step.result()
        call.result()
        until(lambda: "'huge' has overflowed" in caplog.text)


def test_connect_waits_for_its_rank_and_warns_of_another_world_size(shared_cluster, monkeypatch):
    address, token = shared_cluster.address, shared_cluster.token
    with shared_cluster.connect() as first:
        with pytest.raises(ValueError, match="rank 0 is taken"):
            ph.connect(address, token, rank=0, timeout=0.5)
        threading.Timer(0.5, first.close).start()
        monkeypatch.setenv("WORLD_SIZE", "4")
        with pytest.warns(RuntimeWarning, match="WORLD_SIZE is 4, but the cluster has workers=1"):
            ph.connect(address, token, rank=0, timeout=200).close()


def test_connect_keeps_trying_until_its_timeout():
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        start = time.monotonic()
        with pytest.raises(ph.ClusterLost, match="refused"):
            ph.connect(f"127.0.0.1:{unopened.getsockname()[1]}", "token", timeout=1)
    assert time.monotonic() - start > 0.7

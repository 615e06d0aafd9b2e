"""Runs in real processes: results, exceptions, and what is left afterwards."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import running, until

import paramhub as ph


def test_parameters_outlive_runs_and_exceptions():
    def work(worker, failing_rank):
        total = worker.tensor("total", 0, ph.rules.Add())
        while worker.steps < 3 or failing_rank is not None:
            if worker.rank == failing_rank and worker.steps == 2:
                raise ZeroDivisionError("on purpose")
            total.push(1)
            worker.step()
        return worker.rank, worker.size, worker.steps

    with ph.Cluster(workers=2) as cluster:
        with pytest.raises(ph.WorkerFailed, match=r"(?s)in work.*on purpose") as failure:
            cluster.run(work, 1, restarts=3)
        assert failure.value.rank == 1
        assert not any(running(worker.pid) for worker in cluster.status().workers)
        assert cluster["total"].pull() == 4  # no round closed without the failed worker
        assert cluster.run(work, None) == [(0, 2, 3), (1, 2, 3)]
        assert cluster["total"].pull() == 10
    assert cluster.stats()["driver.fit"].count == 2
    with pytest.raises(ph.ClusterLost, match="closed"):
        cluster.run(work, None)


@pytest.mark.slow
def test_how_a_worker_can_fail(shared_cluster):
    def unbalanced(worker):
        raise ph.UnbalancedError("as it is")

    class Diverged(ph.Error):
        pass

    def diverge(worker, *more):
        raise Diverged("a user's own", *more)

    for function, error, text in [
        (unbalanced, ph.UnbalancedError, "^as it is$"),
        (diverge, Diverged, "^a user's own$"),
        (lambda worker: diverge(worker, socket.socket()), ph.WorkerFailed, "Diverged"),
        (lambda worker: sys.exit("no data"), ph.WorkerFailed, r"^worker 0 failed: it called sys.exit\('no data'\)$"),
        (lambda worker: 1 / 0, ph.WorkerFailed, r'test_runs.py", line \d+, in <lambda>\n.*1 / 0'),
        (lambda worker: os._exit(7), ph.WorkerFailed, "exited with code 7"),
        (lambda worker: socket.socket(), ph.WorkerFailed, "pickle"),
        (lambda worker: shared_cluster, TypeError, "stays in the driver"),
    ]:
        with pytest.raises(error, match=text):
            shared_cluster.run(function)


def test_a_worker_can_pickle_what_the_script_defines():
    script = """
import pickle, paramhub as ph
class Net: size = 3
def main(worker): return pickle.loads(pickle.dumps(Net())), pickle.loads(pickle.dumps(main)) is main
with ph.Cluster(1) as cluster: [(net, same)] = cluster.run(main)
print(isinstance(net, Net), net.size, same)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True 3 True\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_a_workers_own_processes_know_what_the_script_defines(method):
    script = """
import dataclasses, multiprocessing, sys, threading, paramhub as ph
@dataclasses.dataclass
class Example: value: int
def square(example): return Example(example.value ** 2)
def main(worker):
    global lock
    context, lock = multiprocessing.get_context(sys.argv[1]), lock
    with context.Pool(1) as pool: squares = pool.map(square, [Example(3)])
    lock = threading.Lock()
    with context.Pool(1) as pool: return squares, pool.map(abs, [-4])
lock = None
with ph.Cluster(1) as cluster: print(cluster.run(main) == [([Example(9)], [4])])
"""
    assert subprocess.check_output([sys.executable, "-c", script, method], text=True) == "True\n"


def test_ranks_of_connected_workers():
    with ph.Cluster(workers=2, timeout=3) as cluster:
        with pytest.raises(RuntimeError), cluster.connect() as first:
            first.tensor("total", 0, ph.rules.Add()).push(1)
            assert first.step()  # once nobody has taken rank 1 within the timeout
            raise RuntimeError
        with cluster.connect() as again, ph.connect(cluster.address, token=cluster.token) as late:
            assert [(again.rank, again.steps), (late.rank, late.steps)] == [(0, 1), (1, 0)]
            assert [worker.alive for worker in cluster.status().workers] == [True, True]
            for rank, text in [(None, "all 2 ranks"), (1, "rank 1 is taken"), (2, "workers=2")]:
                with pytest.raises(ValueError, match=text):
                    cluster.connect(rank)
            with pytest.raises(ValueError, match="connected"):
                cluster.run(print)


def test_connect_reads_the_environment(shared_cluster, monkeypatch):
    monkeypatch.delenv("PARAMHUB_ADDRESS", raising=False)
    with pytest.raises(ValueError, match="PARAMHUB_ADDRESS"):
        ph.connect()
    for name, value in {"PARAMHUB_ADDRESS": shared_cluster.address, "PARAMHUB_TOKEN": shared_cluster.token}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("RANK", "3")
    with pytest.raises(ValueError, match="not 3"):
        ph.connect()
    monkeypatch.setenv("RANK", "0")
    with ph.connect() as worker:
        assert worker.rank == 0


DRIVER = """
import signal, sys, paramhub as ph

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored

def work(worker):
    worker.tensor("w", [0.0] * 1000, ph.rules.Add()).pull()
    print("training", flush=True)
    while not ending.exists():
        worker.step()
    assert ending.read_text() == "return"

from pathlib import Path
ending = Path(sys.argv[1])
with ph.Cluster(workers=1) as cluster:
    print(cluster.address, cluster.token, flush=True)
    cluster.run(work)
"""


@pytest.mark.parametrize("ending", ["return", "raise", signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_behind(tmp_path, ending):
    command = [sys.executable, "-c", DRIVER, tmp_path / "ending"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
        address, token = driver.stdout.readline().split()
        assert driver.stdout.readline() == "training\n"
        children = psutil.Process(driver.pid).children(recursive=True)
        assert len(children) == 3
        for child in children:
            assert token not in repr((child.cmdline(), child.environ()))
            assert "/dev/shm" not in Path(f"/proc/{child.pid}/maps").read_text()  # shared memory has no name to leave
        if isinstance(ending, str):
            (tmp_path / "draft").write_text(ending)
            (tmp_path / "draft").rename(tmp_path / "ending")
        else:
            driver.send_signal(ending)
        assert token not in driver.stderr.read()
        assert (driver.wait() == 0) == (ending == "return")
    until(lambda: not any(running(child.pid) for child in children))
    with pytest.raises(ph.Error):
        ph.connect(address, token, timeout=0.2)

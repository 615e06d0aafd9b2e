"""SIGTERM and Ctrl-C, as terminals and schedulers send them."""

import contextlib
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from engine_contract import until

import paramhub as ph

pytestmark = pytest.mark.slow

PARAMHUB = [sys.executable, "-m", "paramhub"]
RARELY = ["--checkpoints", "saved", "--checkpoint-every", "1000000"]
JOB = """
import multiprocessing, signal, subprocess, paramhub as ph

with ph.connect() as worker:
    for _ in range(20):  # The signal may arrive at any moment of the child's start.
        forked = multiprocessing.get_context("fork").Process(target=signal.pause)
        forked.start(), forked.terminate(), forked.join()
    program = subprocess.Popen(["sleep", "1000"])
    program.terminate()
    total = worker.tensor("total", 0, rule=ph.rules.Add())
    while True:
        total.push(1), worker.step()
        if worker.steps == 50 and worker.rank == 0:
            print(forked.exitcode, program.wait(), flush=True)
"""


@pytest.fixture
def start(examples):
    started = []

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(process := subprocess.Popen([*PARAMHUB, *arguments], **pipes))
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def terminate_until_gone(*processes):
    """Signals every process of the job, children first, and again and again."""
    everyone = [psutil.Process(each.pid) for each in processes]
    everyone = [child for each in everyone for child in each.children(recursive=True)] + everyone
    while any(each.poll() is None for each in processes):
        for each in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.terminate()
        threading.Event().wait(0.005)
    return [each.returncode for each in processes]


def saved_rounds(folder):
    return [int(path.name.rpartition("-")[2]) for path in sorted(Path(folder).glob("round-*"))]


def test_run_saves_whole_rounds_when_all_its_processes_are_signalled(start):
    Path("job.py").write_text(JOB)
    job = start("run", "--restarts", "1", *RARELY, "job.py")
    assert job.stdout.readline() == "-15 -15\n"
    assert terminate_until_gone(job) == [143], job.stderr.read()
    (rounds,) = saved_rounds("saved")
    assert rounds >= 50
    assert ph.load("saved")["total"].pull() == 2 * rounds


def test_the_children_of_workers_end_when_run_is_killed(start):
    Path("job.py").write_text(
        "import signal, subprocess\nprint(subprocess.Popen(['sleep', '1000']).pid, flush=True)\nsignal.pause()"
    )
    job = start("run", "--workers", "1", "job.py")
    child = psutil.Process(int(job.stdout.readline()))
    job.kill()
    assert job.stdout.read() == ""  # The pipe ends when the last process that has it is gone.
    with contextlib.suppress(psutil.NoSuchProcess):
        until(lambda: child.status() == "zombie")


@pytest.mark.parametrize("folder_works", [True, False])
def test_serve_exits_with_0_only_after_its_last_checkpoint(start, monkeypatch, folder_works):
    monkeypatch.setenv("PARAMHUB_TOKEN", "secret")
    first = start("serve", "--workers", "1", "--servers", "2", *RARELY)
    joined = start("serve", "--join", address := first.stdout.readline().strip())
    assert joined.stdout.readline()
    with pytest.raises(ph.ClusterLost), ph.connect(address) as worker:
        worker.table("t", 1, ph.rules.Add()).push(np.arange(100), np.ones((100, 1)))
        worker.step()
        if not folder_works:
            shutil.rmtree("saved")
            Path("saved").touch()
        joined.terminate()
        assert any("waiting for the cluster to stop" in line for line in joined.stderr)
        codes = terminate_until_gone(joined, first)
        worker.step()
    assert codes == ([0, 0] if folder_works else [1, 1]), first.stderr.read()
    if folder_works:
        assert (ph.load("saved")["t"].pull(np.arange(100)) == 1).all()


def test_ctrl_c_in_a_connect_block_saves_and_the_cluster_goes_on(tmp_path):
    def step(worker):
        worker.tensor("total", 0, rule=ph.rules.Add()).push(1)
        worker.step()

    with pytest.raises(KeyboardInterrupt), ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path, keep=9)) as cluster:
        for rounds in (1, 2):
            with pytest.raises(KeyboardInterrupt), cluster.connect() as worker:
                step(worker)
                signal.default_int_handler(signal.SIGINT, None)
            assert ph.load(tmp_path)["total"].pull() == rounds
        step(cluster.connect())  # This worker is still connected when the cluster's own block is left.
        signal.default_int_handler(signal.SIGINT, None)
    assert saved_rounds(tmp_path) == [1, 2, 3]
    assert ph.load(tmp_path)["total"].pull() == 3

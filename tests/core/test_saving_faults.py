"""Saves and checkpoints when a rule fails, values overflow, memory runs out, or the disk stalls."""

import contextlib
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import contents, until

import paramhub as ph


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def cluster(root):
    with ph.Cluster(1, timeout=4, checkpoints=ph.Checkpoints(root, every=1, keep=1, delta_seconds=0.01)) as started:
        yield started


@pytest.fixture(scope="module")
def job(cluster):
    """The worker of the cluster's one run."""
    with cluster.connect() as worker:
        yield worker


def checkpoints(root):
    return sorted(int(file.parent.name[6:]) for file in root.glob("round-*/manifest.json"))


@pytest.mark.parametrize("culprit", ["rule", "function"])
def test_a_half_applied_change_reaches_no_file(cluster, job, root, tmp_path, caplog, culprit):
    @ph.rule()
    def Picky(w, g, slots, t):
        if g[0] < 0:
            raise ValueError("a negative gradient")
        w[0] += g[0]

    @ph.function(writes=True)
    def fickle(ids, rows, trial):
        os.mkdir(trial)  # noqa: PTH102 - This works only in the trial run.

    table = job.table(culprit, 1, Picky())
    table.push([1, 2, 3], [[1], [2], [3]])
    job.step()
    until(lambda: checkpoints(root) == [job.steps])
    with pytest.raises((ValueError, ph.Error, OSError), match=f"'{culprit}' is changed only in part"):
        if culprit == "rule":
            table.push([1, 2, 3], [[1], [-1], [1]])
            job.step()
            table.pull([1])
        else:
            table.compute(fickle, str(tmp_path / "trial"))
    with pytest.raises(ph.CheckpointError, match=f"nothing is saved. '{culprit}'"):
        cluster.save(tmp_path / "model")
    until(lambda: f"failed, and training goes on: nothing is saved. '{culprit}'" in caplog.text)
    assert contents(ph.load(root)[culprit]) == {1: [1], 2: [2], 3: [3]}
    cluster.drop(culprit)
    until(lambda: culprit not in ph.load(root))


def test_the_last_finite_checkpoint_outlives_an_overflow(cluster, job, root, caplog):
    table = job.table("growing", 1, ph.rules.Add())
    for _ in range(4):
        table.push([1], [[3e38]])
        job.step()
        until(lambda: job.steps in checkpoints(root))
    until(lambda: checkpoints(root) == [job.steps - 3, job.steps])
    until(lambda: "'growing' has overflowed" in caplog.text)
    assert ph.load(root / f"round-{job.steps - 3:09}")["growing"].pull(1) == np.float32(3e38)
    cluster.drop("growing")
    job.step()
    until(lambda: checkpoints(root) == [job.steps])


@contextlib.contextmanager
def stalled_save(cluster, path):
    """Gives a save whose first file is a pipe that nobody reads, until the end of the block."""
    with ThreadPoolExecutor(1) as thread:
        os.kill(server := cluster.status().servers[0].pid, signal.SIGSTOP)
        try:
            saving = thread.submit(cluster.save, path)
            os.mkfifo(pipe := until(lambda: list(path.glob("parts-*")))[0] / "0-0-0.safetensors")
        finally:
            os.kill(server, signal.SIGCONT)
        try:
            yield saving
        finally:
            pipe.read_bytes()


def test_a_stalled_disk_is_named_and_holds_up_no_round(cluster, job, tmp_path, caplog):
    total = job.tensor("total", 0, ph.rules.Add())
    (tmp_path / "in").mkdir()
    os.mkfifo(manifest := tmp_path / "in" / "manifest.json")
    with ThreadPoolExecutor(1) as thread, stalled_save(cluster, tmp_path / "out") as saving:
        loading = thread.submit(cluster.load, manifest.parent)  # This one stalls in the coordinator.
        try:
            until(lambda: f"has not answered for 4 s, at {manifest.parent}" in caplog.text)
            until(lambda: f"busy for over 4 s with writing {tmp_path / 'out'}" in caplog.text)
            total.push(1)
            job.step()
            assert (total.pull(), saving.done(), loading.done()) == (1, False, False)
        finally:
            pipe = os.open(manifest, os.O_RDWR)
            manifest.unlink()
            os.close(pipe)
    for call in (saving, loading):
        with pytest.raises(ph.CheckpointError):
            call.result()
    cluster.drop("total")


@contextlib.contextmanager
def no_memory_to_spare(server):
    limits = server.rlimit(resource.RLIMIT_DATA)
    server.rlimit(resource.RLIMIT_DATA, (server.memory_info().data + 2**22, limits[1]))
    try:
        yield
    finally:
        server.rlimit(resource.RLIMIT_DATA, limits)


def test_a_save_that_runs_out_of_memory_or_threads_fails_and_training_goes_on(tmp_path):
    ones = np.ones(2**23, np.float32)
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        server, tensor = psutil.Process(cluster.status().servers[0].pid), worker.tensor("w", ones, ph.rules.Adam(lr=1))

        def step():
            tensor.push(ones)
            worker.step()
            assert tensor.pull()[-1] == pytest.approx(1 - worker.steps, abs=1e-4)

        step()
        with no_memory_to_spare(server), pytest.raises(ph.CheckpointError, match="can start no thread"):
            cluster.save(tmp_path)
        with stalled_save(cluster, tmp_path) as saving:
            until(lambda: len(list(tmp_path.glob("parts-*/*"))) >= 2)  # It cannot end without the first.
            with no_memory_to_spare(server):
                step()  # This has to copy what the save has yet to write.
        with pytest.raises(ph.CheckpointError):
            saving.result()
        step()
        cluster.save(tmp_path)
    assert ph.load(tmp_path)["w"].pull()[-1] == pytest.approx(-2, abs=1e-4)


def test_saves_during_training_hold_one_round_and_a_reader_gets_the_old_or_the_new(shared_cluster, name, tmp_path):
    ids, first, rounds = np.arange(20_000), shared_cluster.status().round, set()

    def train():
        while len(rounds) < 10 and not done:
            rows.push(ids[worker.steps % 2 :: 2], np.ones((10_000, 1)))
            head.push(np.ones(50_000))
            worker.step()

    def save():
        while len(rounds) < 10 and not done:
            shared_cluster.save(tmp_path)

    with shared_cluster.connect() as worker, ThreadPoolExecutor(2) as threads:
        rows, head = (
            worker.table(name, 1, ph.rules.Add()),
            worker.tensor(f"{name} head", np.zeros(50_000), ph.rules.Add()),
        )
        shared_cluster.save(tmp_path)
        done = False
        running = [threads.submit(train), threads.submit(save)]
        try:
            while not any(each.done() for each in running):
                model = ph.load(tmp_path, names={name: "rows", head.name: "head"})
                rounds.add(steps := model.round - first)
                assert (model["head"].pull() == steps).all()
                assert (model["rows"].pull(ids).reshape(-1, 2) == [(steps + 1) // 2, steps // 2]).all()
        finally:
            done = True
        for each in running:
            each.result()

"""Saved models and checkpoints."""

import json
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
from support import contents, in_threads, until

import paramhub as ph

IDS = np.arange(-300, 300)


def train(worker, steps, then=lambda: None):
    table = worker.table("a/../rows", 3, ph.rules.Adam(lr=0.1), ph.init.Normal(std=1), min_count=2)
    tensor = worker.tensor("head", np.zeros((200, 201)), ph.rules.Adam(lr=0.1))
    for step in range(worker.steps, steps):
        rng = np.random.default_rng([worker.rank, step])
        ids = rng.choice(IDS, 50)
        table.push(ids, table.pull(ids) - rng.random((50, 3)))
        tensor.push(tensor.pull() - rng.random((200, 201)))
        if step == 2:
            tensor.configure(lr=0.03)
        worker.step(weight=1 + worker.rank)
        then()


def bits(model):
    table = model["a/../rows"]
    return len(table), table.pull(IDS).tobytes(), model["head"].pull().tobytes()


@pytest.fixture(scope="module")
def pair():
    with ph.Cluster(workers=2, servers=2) as cluster:
        in_threads(cluster, 2, lambda worker: train(worker, 14))
        yield cluster


def test_a_killed_job_resumes_on_other_servers_with_the_same_bits(pair, tmp_path):
    def until_killed(worker):
        def die():
            if worker.rank == 1 and worker.steps == 10:
                until((tmp_path / "round-000000008" / "manifest.json").exists)
                os.kill(os.getpid(), signal.SIGKILL)

        train(worker, 14, die)

    checkpoints = ph.Checkpoints(tmp_path, every=4, keep=2)
    (tmp_path / "notes.txt").write_text("mine")
    with ph.Cluster(2, 1, checkpoints=checkpoints) as cluster, pytest.raises(ph.WorkerFailed, match="signal 9"):
        cluster.run(until_killed)
    with ph.Cluster(2, 3, checkpoints=checkpoints, seed=99) as cluster:
        assert cluster.status().round == 10  # Closing the first cluster saved it.
        assert cluster.run(lambda worker: (worker.steps, train(worker, 14))[0]) == [10, 10]
        assert bits(cluster) == bits(pair) == bits(ph.load(tmp_path))
        with pytest.raises(ValueError, match="one run"):
            cluster.run(print)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "round-000000012", "round-000000014"]
    with pytest.raises(ph.CheckpointError, match="workers=3"):
        ph.Cluster(3, checkpoints=checkpoints)


def test_a_saved_model_is_read_only_and_readable_by_hand(pair, tmp_path):
    pair.save(tmp_path)
    model = ph.load(tmp_path)
    assert list(model) == ["a/../rows", "head"]
    assert model["head"].compute(ph.functions.sum, slot=1) == pytest.approx(
        pair["head"].compute(ph.functions.sum, slot=1)
    )
    for change in (lambda: model["head"].assign(np.zeros((200, 201))), lambda: model["head"].configure(lr=1)):
        with pytest.raises(TypeError, match="read-only"):
            change()
    manifest = json.loads((tmp_path / "manifest.json").read_text())["model"]
    parts = [
        safetensors.numpy.load_file(tmp_path / manifest["parts"] / file["name"])
        for file in manifest["parameters"][0]["files"]
    ]
    by_hand = {
        key: row[:3]
        for part in parts
        if "ids" in part
        for key, row in zip(part["ids"].tolist(), part["rows"].tolist(), strict=True)
    }
    assert by_hand == contents(pair["a/../rows"])


def test_damage_is_named_and_a_failed_load_changes_nothing(pair, tmp_path):
    pair.save(tmp_path)
    before, files = bits(pair), [tmp_path / "manifest.json", *sorted(tmp_path.glob("parts-*/*"))]
    pair["head"].compute(ph.functions.scale, factor=2)
    changed = bits(pair)
    for file in (files[0], files[1], files[-1]):
        good = file.read_bytes()
        altered = (
            good.replace(b'"rounds": 14', b'"rounds": 15')
            if file.suffix == ".json"
            else good[:-1] + bytes([good[-1] ^ 1])
        )
        for bad in (good[: len(good) // 2], altered, b"", None):
            file.unlink() if bad is None else file.write_bytes(bad)
            for read in (ph.load, pair.load):
                with pytest.raises(ph.CheckpointError, match=file.name):
                    read(tmp_path)
        file.write_bytes(good)
    assert bits(pair) == changed
    pair.load(tmp_path)
    assert bits(pair) == before
    files[0].write_text(files[0].read_text().replace('"version": 3', '"version": 4'))
    with pytest.raises(ph.CheckpointError, match="version 4"):
        ph.load(tmp_path)


def test_saving_deletes_only_a_saved_model(pair, tmp_path):
    for foreign in ("notes.txt", "manifest.json"):
        (tmp_path / foreign).write_text('{"name": "mine"}')
        for target in (tmp_path, tmp_path / foreign):
            with pytest.raises(ph.CheckpointError, match="cannot save"):
                pair.save(target)
        assert [path.read_text() for path in tmp_path.iterdir()] == ['{"name": "mine"}']
        (tmp_path / foreign).unlink()
    pair.save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    pair.save(tmp_path)
    assert sorted(path.name[:5] for path in tmp_path.iterdir()) == ["manif", "notes", "parts"]


def test_a_full_disk_leaves_the_previous_save_whole(pair, tmp_path):
    pair.save(tmp_path)
    server = psutil.Process(pair.status().servers[1].pid)
    limits = server.rlimit(resource.RLIMIT_FSIZE)
    server.rlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(ph.CheckpointError, match=r"safetensors: File too large"):
            pair.save(tmp_path)
    finally:
        server.rlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(tmp_path.iterdir())) == 2
    assert bits(ph.load(tmp_path)) == bits(pair)


def test_a_kill_during_a_save_leaves_the_previous_one_whole(tmp_path):
    with ph.Cluster(1, 2) as cluster, ThreadPoolExecutor() as threads:
        with cluster.connect() as worker:
            worker.tensor("w", np.ones(100_000), ph.rules.Add())
        cluster.save(tmp_path)
        cluster["w"].assign(np.zeros(100_000))
        (old,), victim = tmp_path.glob("parts-*"), cluster.status().servers[1].pid
        os.kill(victim, signal.SIGSTOP)
        saving = threads.submit(cluster.save, tmp_path)
        until(lambda: any(file.parent != old for file in tmp_path.glob("parts-*/*")))
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(ph.ClusterLost, match="server 1"):
            saving.result()
    assert ph.load(tmp_path)["w"].pull().all()


def test_bounds_and_their_order_survive_a_load_on_other_servers(shared_cluster, tmp_path):
    def push(worker, *steps):
        for ids in steps:
            worker.table("bounded").push(ids, np.ones((len(ids), 1)))
            worker.step()

    with ph.Cluster(1, 1) as cluster, cluster.connect() as worker:
        worker.table("bounded", 1, ph.rules.Add(), placement="modulo", min_count=2, max_rows=4)
        push(worker, [0, 1, 2, 4, 6], [0, 1, 2, 4], [2], [0])
        cluster.save(tmp_path)
    shared_cluster.load(tmp_path)
    assert sorted(contents(shared_cluster["bounded"])) == [0, 1, 2, 4]
    with shared_cluster.connect() as worker:
        push(worker, [6])  # its second round; the server of even ids has room for two
    assert contents(shared_cluster["bounded"]) == {0: [2], 1: [1], 6: [1]}


def test_format_version_1_still_opens(shared_cluster, tmp_path):
    """The folder was written by the first release, and must never be written again."""
    shutil.copytree(Path(__file__).with_name("saved_v1"), tmp_path / "model")
    shared_cluster.load(tmp_path / "model")
    for model in (ph.load(tmp_path / "model"), shared_cluster):
        assert contents(model["v1 rows"]) == {-1: [1, 2], 2**63 - 1: [3, 4]}
        assert model["v1 rows"].pull(7).tolist() == [0.49128082394599915, -1.762961506843567]
        assert np.array_equal(model["v1 head"].pull(), np.arange(6).reshape(2, 3) - 1)
        assert model["v1 head"].compute(ph.functions.sum, slot=0) == 12
    with shared_cluster.connect() as worker:
        worker.tensor("v1 head").push(np.zeros((2, 3)))
        worker.table("v1 rows").push([5], [[0, 0]])
        worker.step()
    assert shared_cluster["v1 head"].pull()[0, 0] == -1.5
    assert len(shared_cluster["v1 rows"]) == 3


@pytest.mark.slow
def test_a_job_that_starts_from_a_saved_model_resumes_from_its_checkpoint(tmp_path):
    def train(cluster, steps):
        with cluster.connect() as worker:
            total = worker.tensor("total", 0, ph.rules.Add())
            while worker.steps < steps:
                total.push(1)
                worker.step()

    with ph.Cluster(1) as cluster:
        train(cluster, 100)
        cluster.save(tmp_path / "model")
    with pytest.raises(ph.CheckpointError, match="holds a saved model"):
        ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path / "model"))
    for steps in (10, 12):
        with ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path / "checkpoints", every=1)) as cluster:
            if not cluster.status().round:
                cluster.load(tmp_path / "model")
            else:
                with pytest.raises(ValueError, match="has resumed"):
                    cluster.load(tmp_path / "model")
            train(cluster, steps)
            assert cluster["total"].pull() == 100 + steps

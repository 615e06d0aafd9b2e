"""Deltas, and followers of them, against a real trainer."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from support import contents, until

import paramhub as ph
from paramhub._cli.export import export
from paramhub._client import follower as following
from paramhub._client import overlay
from paramhub._protocol import control

IDS, NAMES = np.arange(-200, 200), ("fading", "bounded", "head")


def bits(model):
    found = {}
    for name in model:
        if isinstance(parameter := model[name], ph.Table):
            found[name] = len(parameter), parameter.contains(IDS).tobytes(), parameter.pull(IDS).tobytes()
        else:
            found[name] = parameter.pull().tobytes()
    return found


def at_round(follower, round):
    def look():
        with follower.read() as model:
            return model.round == round and [bits(model)]

    return until(look)[0]


def with_deltas(path, every=10**9, keep=2):
    return ph.Checkpoints(path, every=every, keep=keep, delta_seconds=0.01)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(following, "_POLL_SECONDS", 0.005)


@pytest.fixture
def loads(monkeypatch):
    """The rounds of the followers' full loads."""
    rounds, read_whole = [], following.read_whole

    def counted(*args, **kwargs):
        rounds.append((found := read_whole(*args, **kwargs))[1].round)
        return found

    monkeypatch.setattr(following, "read_whole", counted)
    return rounds


@contextlib.contextmanager
def watched(path):
    """Gives a follower, and a list that a thread fills with the round and the bits of everything that it reads."""
    seen, stop = [], threading.Event()

    def watch():
        while not stop.wait(0.01):
            with contextlib.suppress(TimeoutError), follower.read(timeout=0.1) as model:
                seen.append((model.round, bits(model)))

    with ph.follow(path) as follower, ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            yield follower, seen
        finally:
            stop.set()
            watching.result()


def train(cluster, workers, rounds, states, then=None):
    """The workers take turns, so that each state is known. Deletions come between rounds, so a round has several.

    It calls `then` after each round. Without that, it notes only the last state.
    """
    adam, model, first = ph.rules.Adam(lr=0.1), {}, sum(worker.steps for worker in workers)

    def note(round):
        model.update({name: cluster[name] for name in NAMES if name not in model and name in cluster})
        if then or round == rounds:
            states.setdefault(round, []).append(bits(model))

    for declare in (
        lambda worker: worker.table("fading", 3, adam, ph.init.Normal(std=1), min_count=2, expire_after=6),
        lambda worker: worker.table("bounded", 2, adam, placement="modulo"),
        # All its ids are even, so one server holds them, and has room for 20 however many servers there are.
        lambda worker: worker.table("bounded").set_limits(max_rows=20 * len(cluster.status().servers)),
        lambda worker: worker.tensor("head", np.zeros((200, 201)), adam),
    ):
        note(first)
        declare(workers[0])
    note(first)
    handles = [(worker.table("fading"), worker.table("bounded"), worker.tensor("head")) for worker in workers]
    for round in range(first, rounds):
        rng, turn = np.random.default_rng(round), round % len(workers)
        cluster["fading"].delete(rng.choice(IDS, 30))
        note(round)
        fading, bounded, head = handles[turn]
        for table, ids in ((fading, rng.choice(IDS, 40) // 2), (bounded, rng.choice(IDS, 12) // 8 * 2)):
            table.push(ids, table.pull(ids) - rng.random((len(ids), table.dim)))
        if round % 3:
            head.push(head.pull() - rng.random((200, 201)))
        workers[turn].step()
        note(round + 1)
        if then:
            then(round + 1)


@contextlib.contextmanager
def crashing(checkpoints, servers=1, workers=1, sync=ph.BSP()):  # noqa: B008
    """Gives a cluster and its workers, and kills its servers at the end."""
    with ph.Cluster(workers, servers, sync, checkpoints=checkpoints) as cluster:
        connected = [cluster.connect() for _ in range(workers)]
        yield cluster, connected
        for server in cluster.status().servers:
            os.kill(server.pid, signal.SIGKILL)
        with contextlib.suppress(ph.CheckpointError):  # The folder may lack the last rounds.
            cluster.close()


@pytest.mark.parametrize(
    ("sync", "workers", "servers"),
    [(ph.BSP(), 1, (2, 1)), pytest.param(ph.ASP(), 2, (1, 2), marks=pytest.mark.slow)],
    ids=["BSP", "ASP"],
)
def test_every_read_is_a_state_of_a_trainer_that_is_killed(tmp_path, loads, shared_cluster, sync, workers, servers):
    states, checkpoints = {}, with_deltas(tmp_path, every=15)
    with watched(tmp_path) as (follower, seen):

        def keep_up(round):
            return round % 5 or at_round(follower, round)

        with crashing(checkpoints, servers[0], workers, sync) as (cluster, connected):
            train(cluster, connected, 23, states, keep_up)
        with crashing(checkpoints, servers[1], workers, sync) as (cluster, connected):
            assert 20 <= cluster.status().round <= 23  # The last checkpoint is of round 15.
            train(cluster, connected, 40, states, keep_up)
        assert at_round(follower, 40) == states[40][-1] == bits(ph.load(tmp_path))
    assert len({round for round, _ in seen}) > 4
    for round, found in seen:
        assert found in states[round], round
    assert len(loads) == 1
    assert states[40][-1]["bounded"][0] == 20
    if workers == 1:
        with shared_cluster.connect() as worker:
            train(shared_cluster, [worker], 40, unbroken := {})
        assert unbroken[40][-1] == states[40][-1]


def step(worker, follower):
    worker.table("rows", 2, ph.rules.Adagrad(lr=1)).push([worker.steps, 100], np.ones((2, 2)))
    worker.tensor("total", 0, ph.rules.Add()).push(1)
    worker.step()
    return at_round(follower, worker.steps)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())["model"]


def finished_deltas(root):
    return [file.parent for file in sorted(root.glob("deltas/*/manifest.json"))]


@pytest.mark.slow
def test_damage_is_named_and_never_applied_and_a_follower_goes_back_with_a_resume(tmp_path, caplog):
    source, copy = tmp_path / "source", tmp_path / "copy"
    with ph.follow(source) as follower, crashing(with_deltas(source)) as (_, (worker,)):
        worker.tensor("total", 0, ph.rules.Add())
        at_round(follower, 0)  # From here on there are only deltas.
        states = [None, *(step(worker, follower) for _ in range(5))]
    first = {manifest(delta)["round"]: delta.name for delta in reversed(finished_deltas(source))}
    later = [delta.name for delta in finished_deltas(source) if delta.name >= first[3]]
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns(*later))
    with ph.follow(copy) as follower:
        assert at_round(follower, 2) == states[2]
        damaged = max((source / "deltas" / first[3]).glob("parts-*/*"))  # It is the last that is read.
        good = damaged.read_bytes()
        damaged.write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
        for name in later:
            (source / "deltas" / name).rename(copy / "deltas" / name)
        damaged = copy / damaged.relative_to(source)
        for bad in (damaged.read_bytes(), good[:-1], None):
            damaged.unlink() if bad is None else damaged.write_bytes(bad)
            with pytest.raises(ph.CheckpointError, match=str(damaged)):
                export(str(copy), "rows", tmp_path / "rows.parquet")
            with pytest.raises(ph.CheckpointError, match=str(damaged)):
                ph.load(copy)
            until(lambda: str(damaged) in caplog.text)
            assert at_round(follower, 2) == states[2]
        damaged.write_bytes(good)
        assert at_round(follower, 5) == states[5]

        copy.rename(tmp_path / "away")
        copy.write_text("not a folder")
        until(lambda: "Not a directory" in caplog.text)
        assert at_round(follower, 5) == states[5]
        for delta in finished_deltas(tmp_path / "away"):
            if delta.name >= first[4]:
                shutil.rmtree(delta)
        with ph.Cluster(1, 2, checkpoints=with_deltas(tmp_path / "away")) as cluster, cluster.connect() as worker:
            assert worker.steps == 3
            worker.tensor("total").push(10)
            worker.step()
            until(lambda: ph.load(tmp_path / "away").round == 4)
            copy.unlink()
            copy.symlink_to(tmp_path / "away")
            assert at_round(follower, 4) == bits(cluster) != states[4]


def by_hand(root, name):
    """A table's rows, by the rules of docs/formats.md."""
    rows, checkpoint = {}, max(root.glob("round-*/manifest.json")).parent
    after = [each for each in finished_deltas(root) if int(each.name) > manifest(checkpoint)["lineage"]["deltas"]]
    for folder in (checkpoint, *after):
        assert json.loads((folder / "manifest.json").read_text())["version"] == 3
        for table in (each for each in manifest(folder)["parameters"] if each["spec"]["name"] == name):
            rows = rows if table.get("partial") else {}
            for file in table["files"]:
                part = safetensors.numpy.load_file(folder / manifest(folder)["parts"] / file["name"])
                rows = {key: row for key, row in rows.items() if key not in part.get("deleted", ())}
                if "ids" in part:
                    rows |= dict(zip(part["ids"].tolist(), part["rows"][:, :2].tolist(), strict=True))
    return rows


def test_changes_between_rounds_reach_followers_and_exports_and_a_deleted_id_leaves_the_files(tmp_path):
    secret, root = 0x5EC2E7_5EC2E7, tmp_path / "checkpoints"

    def holders(folder):
        files = folder.rglob("*.safetensors")
        with contextlib.suppress(FileNotFoundError):  # It is being pruned.
            return [file for file in files if secret.to_bytes(8, "little") in file.read_bytes()]

    def caught_up():
        with follower.read() as model:
            return bits(model) == bits(cluster)

    with ph.follow(root) as follower, ph.Cluster(1, 2, checkpoints=with_deltas(root, every=1)) as cluster:
        with cluster.connect() as worker:
            users = worker.table("users", 2, ph.rules.Adam(), min_count=3)
            users.assign([1, 2], [[1, 1], [2, 2]])
            users.push([secret], [[1, 1]])
            worker.table("rows", 2, ph.rules.Adagrad(lr=1)).assign([secret], [[7, 7]])
            step(worker, follower)
            with follower.read() as model:
                kept = model["users"]
            for change in (
                lambda: users.compute(ph.functions.scale, factor=3),
                lambda: users.set_limits(max_rows=2),
                lambda: worker.tensor("late", [1, 2], ph.rules.Add()),
                lambda: cluster.drop("late"),
                lambda: worker.tensor("late", [3], ph.rules.Add()),
                lambda: users.assign([3], [[4, 4]]),
            ):
                change()
                until(caught_up)
            assert kept.pull(3).tolist() == [4, 4]
            cluster.save(tmp_path / "model")
            assert len(holders(tmp_path / "model")) == 2
            for name in ("users", "rows"):
                cluster[name].delete([secret])
            cluster.save(tmp_path / "model")
            assert holders(tmp_path / "model") == []
            for _ in range(3):
                step(worker, follower)
                until((root / f"round-{worker.steps:09}" / "manifest.json").exists)
            until(lambda: holders(root) == [])
        rows = cluster["rows"]
        for change in (lambda: rows.delete([0, 1, 100]), lambda: rows.assign([1, 2, 7], np.full((3, 2), 5))):
            change()
            until(caught_up)
        rows.delete([7])  # Closing the cluster writes this.
    expected = {1: [5, 5], 2: [5, 5], 3: [-1, -1]}
    export(str(root), "rows", tmp_path / "rows.parquet")
    exported = pq.read_table(tmp_path / "rows.parquet").to_pydict()
    assert sorted(zip(exported["id"], exported["row"], strict=True)) == sorted(expected.items())
    assert contents(ph.load(root)["rows"]) == by_hand(root, "rows") == expected
    for name, message in (("total", "is a tensor"), ("absent", "no parameter 'absent'")):
        with pytest.raises(ValueError, match=message):
            export(str(root), name, tmp_path / "rows.parquet")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoints", "model", "rows.parquet"]
    assert kept.pull(3).tolist() == [4, 4]
    with pytest.raises(ValueError, match="closed"), follower.read():
        pass


def test_a_follower_waits_for_a_first_model_and_follows_plain_saves(shared_cluster, worker, name, tmp_path):
    with ph.follow(tmp_path / "model") as follower:
        with pytest.raises(TimeoutError, match="no checkpoint"), follower.read(timeout=0.01):
            pass
        tensor = worker.tensor(name, 0, ph.rules.Add())
        for value in (1, 2):
            tensor.assign(value)
            shared_cluster.save(tmp_path / "model")

            def has(value=value):
                with follower.read() as model, follower.read() as nested:
                    return model[name].pull() == nested[name].pull() == value

            until(has)
        with follower.read() as model:
            kept = model[name]
        with ThreadPoolExecutor(1) as thread, follower._lock.writing(lambda: False):  # As while a delta is applied.
            assert not wait([pulled := thread.submit(kept.pull)], timeout=0.05).done
        assert pulled.result() == 2
    (tmp_path / "model" / "manifest.json").write_text("{")
    with ph.follow(tmp_path / "model") as follower, pytest.raises(ph.CheckpointError, match="damaged"), follower.read():
        pass


def test_reads_see_the_new_round_whole_at_each_stage_of_a_merge(tmp_path, monkeypatch):
    """Each delta deletes, replaces and adds rows, and the table outgrows its index."""
    ids, random, stages, store = np.arange(3000), np.random.default_rng(0), [], overlay.Overlay._store

    def seen(model):
        rows = model["rows"]
        return len(rows), *(each.tobytes() for each in (rows.contains(ids), rows.pull(ids), rows.pull(ids, "zeros")))

    def store_in_halves(self, rows, exclusively):
        for half in np.array_split(rows, 2):
            with follower.read() as model:
                stages.append((model.round, seen(model)))
            store(self, half, exclusively)

    monkeypatch.setattr(overlay.Overlay, "_store", store_in_halves)
    monkeypatch.setattr(overlay, "_PIECE_ROWS", 7)
    expected, rarely = {}, ph.Checkpoints(tmp_path, delta_seconds=10**6)
    with ph.follow(tmp_path) as follower, ph.Cluster(1, checkpoints=rarely) as cluster, cluster.connect() as worker:
        table = worker.table("rows", 3, ph.rules.Adagrad(), ph.init.Normal())
        for round, reach in enumerate([20, 100, 1000, 1000, 3000], 1):
            table.delete(random.integers(reach, size=reach // 2))
            table.push(pushed := random.integers(reach, size=reach // 2), random.normal(size=(len(pushed), 3)))
            worker.step()
            expected[round] = seen(cluster)
            cluster._driver.call(control.Checkpoint(delta=True), control.Reached)
            at_round(follower, round)
            with follower.read() as model:
                assert contents(model["rows"]) == contents(cluster["rows"])
                assert seen(model) == expected[round]
    assert {round for round, _ in stages} == {2, 3, 4, 5}
    assert all(state == expected[round] for round, state in stages)


def test_on_s3():
    """The S3 server and its clients run in a network namespace of their own, which has no route out."""
    if not (shutil.which("weed") and shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("it needs SeaweedFS's `weed`, `ip` and `unshare`")
    isolated = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("this host allows no network namespace")
    script = Path(__file__).with_name("on_s3.py")
    result = subprocess.run([*isolated, sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

"""Memory and disks that run out, and memory that is given back."""

import contextlib
import os
import resource
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import contents, until
from test_coordinator import Harness

import paramhub as ph
from paramhub._client import trimming
from paramhub._coordinator.saves import CheckpointPolicy
from paramhub._core import memory
from paramhub._core.spec import InitSpec, TableSpec, TensorSpec
from paramhub._protocol import control
from paramhub._server import room
from paramhub._store.snapshot import Snapshot, Tracker
from paramhub._store.table import TableShard


@contextlib.contextmanager
def limited(pid, kind, limit):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


def to_spare(pid, megabytes):
    return limited(pid, resource.RLIMIT_AS, psutil.Process(pid).memory_info().vms + int(megabytes * 2**20))


def test_a_table_that_outgrows_memory_is_named_and_saved_and_the_cluster_goes_on(tmp_path):
    ids, ones = np.arange(20_000), np.ones((20_000, 64), np.float32)
    options = {"replicas": 2, "checkpoints": ph.Checkpoints(tmp_path / "checkpoints")}
    with ph.Cluster(1, 2, **options) as cluster, cluster.connect() as worker:
        table, total = worker.table("big", 64, ph.rules.Adam()), worker.tensor("total", 0, ph.rules.Add())

        def step(number):
            table.push(ids + number * len(ids), ones)
            total.push(1)
            worker.step()

        step(0), step(1)
        servers = cluster.status().servers
        with to_spare(servers[1].pid, 400):
            time.sleep(room._MOST_SECONDS)  # The server's last measurement, from before this limit, has then expired.
            with pytest.raises(ph.OutOfMemory, match=r"server 1 is out of memory for 'big'.*RLIMIT_AS.*max_rows"):
                for number in range(2, 100):
                    step(number)
            assert worker.steps == number > 4
            saved = ph.load(tmp_path / "checkpoints", names=["total"])
            assert (len(table), total.pull(), saved["total"].pull()) == (number * len(ids), number, number)
            with pytest.raises(ph.OutOfMemory, match="'big'"):
                table.assign(-1 - np.arange(100_000), np.zeros((100_000, 64), np.float32))
            with pytest.raises(ph.OutOfMemory, match="'wide'"):
                worker.tensor("wide", np.zeros(20_000_000, np.float32), ph.rules.Adam())
            step(0)  # Stored rows still train.
            cluster.save(tmp_path / "model")
            table.delete(np.arange(2 * len(ids)))  # Each server so frees more rows than the next step gives it.
            step(number)  # New rows take the place of deleted ones.
        assert (cluster.status().servers, total.pull()) == (servers, number + 2)


@pytest.mark.slow
def test_a_new_connection_does_not_take_the_addresses_that_a_server_keeps_for_saving():
    with ph.Cluster(3) as cluster, contextlib.ExitStack() as workers:
        server, mapped = psutil.Process(cluster.status().servers[0].pid), []
        for _ in range(3):
            workers.enter_context(cluster.connect()).table("t", 1, ph.rules.Add()).pull([1])
            mapped.append(server.memory_info().vms)
        assert mapped[2] - mapped[0] < 48 << 20  # A heap for one thread alone would take 64 MiB.


def test_server_groups_keep_the_memory_to_reconcile_and_save(tmp_path):
    def train(worker):
        table, total = worker.table("big", 32, ph.rules.Adagrad()), worker.tensor("total", 0, ph.rules.Add())
        while True:
            table.push(np.arange(50_000) + (2 * worker.steps + worker.rank) * 50_000, np.ones((50_000, 32), np.float32))
            total.push(1)
            worker.step()

    with ph.Cluster(2, 2, ph.Groups(1, server_groups=2, reconcile_every=3)) as cluster:
        first, second = cluster.status().servers
        with to_spare(first.pid, 900), to_spare(second.pid, 900):
            with pytest.raises(ph.OutOfMemory, match="'big'"):
                cluster.run(train)
            cluster.save(tmp_path)
    saved = ph.load(tmp_path)
    assert len(saved["big"]) == 50_000 * saved["total"].pull() > 0


@pytest.mark.parametrize("version", [1, 2])
def test_spare_memory_is_the_least_of_the_hosts_and_each_cgroups(tmp_path, version):
    limit, usage = (
        ("memory.limit_in_bytes", "memory.usage_in_bytes") if version == 1 else ("memory.max", "memory.current")
    )
    prefix = "total_" * (version == 1)
    mount, unlimited = ("sys/fs/cgroup/memory", 2**63 - 4096) if version == 1 else ("sys/fs/cgroup", "max")
    files = {
        "proc/meminfo": "MemTotal: 99 kB\nMemAvailable:   7 kB\nSwapTotal: 8 kB\nSwapFree:  2 kB\n",
        "proc/self/cgroup": "4:memory:/pod/box\n1:cpu:/\n" if version == 1 else "0::/pod/box\n",
        f"{mount}/pod/box/{limit}": unlimited,
        f"{mount}/pod/{limit}": 10_000,
        f"{mount}/pod/{usage}": 9_000,
        f"{mount}/pod/memory.stat": f"shmem 5000\n{prefix}inactive_file 300\n{prefix}active_file 40\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".strip() + "\n")
    assert memory.resident(str(tmp_path)) == (1340, "its cgroup's memory limit")
    (tmp_path / mount / "pod" / limit).write_text("99000\n")
    assert memory.resident(str(tmp_path)) == (9 * 1024, "its host's memory")


@pytest.mark.parametrize("role", ["server", "coordinator"])
def test_a_save_with_hardly_room_for_a_thread_ends(tmp_path, role):
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        worker.tensor("w", np.ones(10), ph.rules.Add())
        status, outcomes = cluster.status(), set()
        for megabytes in [*(8 + np.arange(12) / 256), 13, 16.01, 21, 200]:  # A stack takes 8 MiB.
            with to_spare((status.servers[0] if role == "server" else status.coordinator).pid, megabytes):
                try:
                    outcomes.add(cluster.save(tmp_path))
                except ph.CheckpointError as error:
                    outcomes.add("memory" in str(error) or "thread" in str(error))
        assert (cluster.status().servers, cluster.status().coordinator) == (status.servers, status.coordinator)
    assert outcomes == {True, None}


@pytest.mark.parametrize(("size", "most"), [(10, 6), (2**24, 2)])
def test_one_checkpoint_waits_at_most_if_its_copy_of_the_tensors_is_large(size, most):
    cluster = Harness(policy=CheckpointPolicy("/nowhere", 1, 5, None)).start()
    cluster.call(2, control.Declare(TensorSpec("large", (size,), ph.rules.Add()._spec, "sum"), 2, 0))
    for stage in range(3, 20):  # The disk never answers.
        cluster.commit(2, stage), cluster.commit(3, stage)
    rounds = [save.model.round for save in cluster.state.saves.saves if not save.again]
    assert rounds == [1, *range(19 - most, 18)]


def test_deletions_that_no_delta_has_taken_stay_smaller_than_their_table():
    spec = TableSpec("t", 1, ph.rules.Add()._spec, "sum", InitSpec("normal", 0, 0), 0, "hash")
    shards, ids, partial = {"t": (table := TableShard(spec, 0, 1))}, np.arange(50_000), []
    tracker = Tracker(shards)
    for attempt in range(8):
        table.delete(ids + (attempt - 1) * len(ids))
        table.assign(ids + attempt * len(ids), np.ones(len(ids), np.float32), 0)
        snapshot = Snapshot(shards, tracker.advance(shards, repeat=attempt > 0))
        parts = [part for _, part in iter(snapshot.next_part, None)]
        deleted = [number for part in parts for number in part.get("deleted", [])]
        assert sorted(deleted) == list(range(attempt * len(ids) * snapshot.partial[0]))
        assert sum(len(part.get("ids", ())) for part in parts) == len(ids)
        partial += snapshot.partial
    assert partial == [True] * 3 + [False] * 5


def test_deltas_that_fail_are_reported_once_and_lose_nothing(tmp_path, caplog):
    with (
        ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path, delta_seconds=0.01)) as cluster,
        cluster.connect() as worker,
    ):
        table = worker.table("t", 100, ph.rules.Add(), expire_after=3)
        until(lambda: list(tmp_path.glob("round-*/manifest.json")))
        with limited(cluster.status().servers[0].pid, resource.RLIMIT_FSIZE, 100):
            while "failed" not in caplog.text or worker.steps % 200:
                table.push([worker.steps], np.ones((1, 100)))
                worker.step()
        until(lambda: "was written again" in caplog.text)
        until(lambda: contents(ph.load(tmp_path)["t"]) == contents(table))
    assert caplog.text.count("delta failed") == 1


def test_a_journal_that_cannot_be_written_stops_the_steps_and_loses_none(tmp_path, caplog):
    with ph.Cluster(1, timeout=4, checkpoints=ph.Checkpoints(tmp_path)) as cluster, cluster.connect() as worker:
        total, coordinator = worker.tensor("total", 0, ph.rules.Add()), cluster.status().coordinator
        with limited(coordinator.pid, resource.RLIMIT_FSIZE, 20_000):
            with pytest.raises(ph.Error, match="cannot write its journal in memory: File too large"):
                while True:
                    total.push(1)
                    worker.step()
            assert ph.load(tmp_path)["total"].pull() == total.pull() == worker.steps > 0
        until(lambda: "writes its journal again" in caplog.text)
        assert cluster.status().coordinator == coordinator
        os.kill(coordinator.pid, 9)
        total.push(1)
        worker.step()
        assert total.pull() == worker.steps


def shared_bytes(worker):
    return Path(f"/proc/self/fd/{worker._router.buffers.memory.descriptor}").stat().st_blocks * 512


def test_the_shared_memory_of_a_large_step_and_of_a_dropped_tensor_is_given_back(shared_cluster, worker, monkeypatch):
    monkeypatch.setattr(trimming, "KEPT_BYTES", 2**20)
    table, values = worker.table("t", 64, ph.rules.Add()), np.ones((40_000, 64), np.float32)
    tensor = worker.tensor("w", values, ph.rules.Add())

    def small_steps():
        for _ in range(3):
            table.push([0], values[:1])
            worker.step()
        return shared_bytes(worker)

    before = small_steps()
    table.push(range(40_000), values), tensor.push(values)
    worker.prefetch((table, range(40_000)))
    worker.step()
    assert (tensor.pull() == 2).all()
    assert shared_bytes(worker) > before + 3.5 * values.nbytes
    assert small_steps() < before + 1.5 * values.nbytes
    shared_cluster.drop("w")
    assert small_steps() < before + 0.5 * values.nbytes
    assert table.pull([0, 39_999])[:, 0].tolist() == [10, 1]


def test_a_pull_past_the_total_limit_is_refused_before_anything_is_allocated(worker):
    table, ids = worker.table("t", 1, ph.rules.Add()), np.broadcast_to(np.int32(1), 2**26)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="past the limits"):
            worker.pull((table, ids), (table, range(2**26)), (table, ids))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_worker_keeps_no_memory_of_its_earlier_steps(worker, name):
    table, ids = worker.table(name, 1, ph.rules.Add()), np.arange(20_000)
    held = []
    tracemalloc.start()
    try:
        for _ in range(30):
            table.push(ids, table.pull(ids))
            worker.step()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(held[10:]) - held[9] < 2 * ids.nbytes

"""Rows on the disk: the same bits as in memory, within the limit, and through a disk that fails."""

import collections
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import contents, in_threads, running, until

import paramhub as ph
from paramhub._core import limits
from paramhub._core.spec import TableSpec
from paramhub._store import spill_file
from paramhub._store.applying import RoundPlan
from paramhub._store.pager import Hold, Pager
from paramhub._store.pushes import NOT_LOCATED, Pushes, table_pushes
from paramhub._store.reading import TableReader
from paramhub._store.snapshot import Snapshot, Tracker
from paramhub._store.table import TableShard


def new_table(dim=4, rule=None, **options):
    rule = rule or ph.rules.Adagrad()
    return TableShard(TableSpec("t", dim, rule._spec, "sum", ph.init.Normal()._spec(), 0, **options), 0, 1)


def pull(table, ids, pager=None):
    TableReader([table], [False], pager).read(
        np.array([len(ids)]), ids, out := np.empty(len(ids) * table.spec.dim, np.float32)
    )
    return out


def push(table, ids, grads):
    pushes = table_pushes(np.array([0]), np.array([table.address]), np.array([len(ids)]), ids, grads, NOT_LOCATED)
    RoundPlan([table], [0]).prepare([Pushes(pushes)], [1.0]).apply(0)


def saved(snapshot):
    found = {}
    while part := snapshot.next_part():
        for key in {"ids", "waiting_ids"} & part[1].keys():
            for number, id in enumerate(part[1][key].tolist()):
                assert (key, id) not in found
                found[key, id] = [array[number].tobytes() for array in part[1].values()]
    return found


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 24))])
def test_a_table_that_spills_does_all_that_one_in_memory_does(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(spill_file, "SEGMENT", int(rng.choice([100, 1000, 5000])))
    dim, options = int(rng.choice([3, 8, 21, 1500])), {"dtype": ["float32", "bfloat16", "float16"][seed % 3]}
    options |= [{}, {"min_count": 2}, {"max_rows": 90}, {"expire_after": 9}][seed % 4]
    both = plain, spilling = new_table(dim, **options), new_table(dim, **options)
    (pager := Pager(1, str(tmp_path))).adopt(spilling)
    pager.limit = spilling.nbytes + int(rng.choice([0, 20, 60])) * 8 * dim
    trackers, snapshots, hinted = [Tracker({}), Tracker({})], [], None
    for _ in range(150):
        ids = np.unique(rng.zipf(1.2, rng.integers(1, 60)) % 200)
        values, choice = rng.standard_normal(len(ids) * dim, np.float32), rng.random()
        if choice < 0.25:
            ids = rng.integers(200, size=80)
            assert np.array_equal(pull(spilling, ids, pager), pull(plain, ids))
        elif choice < 0.3:  # A hint's rows arrive after any other changes.
            if hinted:
                hinted[0].paging.admit(*hinted)
            cold = Hold([spilling], np.array([len(ids)]), ids).cold_rows()
            hinted = cold and (cold[0], cold[0].read())
        elif choice < 0.36 and snapshots:
            assert saved(snapshots.pop()) == saved(snapshots.pop())
        elif choice < 0.36:
            snapshots = [
                Snapshot({"t": each}, tracker.advance({"t": each}))
                for each, tracker in zip(both, trackers, strict=True)
            ]
        for table in both if choice >= 0.36 else ():
            if choice < 0.8:
                push(table, ids, values)
            elif choice < 0.87:
                table.assign(ids, values, 0)
            elif choice < 0.94:
                table.delete(ids)
            elif choice < 0.98:
                for _, rows in table.chunks(0 if choice < 0.96 else None, writing_at=0):
                    rows *= 0.9
            else:
                table.clear_state(0)
        pager.settle()
    assert spilling.rows.paging.file.writes > 5
    assert saved(Snapshot({"t": spilling})) == saved(Snapshot({"t": plain}))
    for ours, theirs in zip(spilling.chunk(0), plain.chunk(0), strict=True):
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize(("exponent", "drift"), [(0.8, 0), (1.1, 0), (1.1, 20)])
def test_the_hit_rate_beats_lrus_on_zipf_ids_and_the_file_stays_small(tmp_path, monkeypatch, exponent, drift):
    """With a `drift`, the ids' ranks shift by that many with each batch. Counting uses then costs a little."""
    monkeypatch.setattr(spill_file, "SEGMENT", 8192)
    rng, rows, table = np.random.default_rng(0), 40_000, new_table(8, ph.rules.Add())
    (pager := Pager(folder=str(tmp_path))).adopt(table)
    table.assign(order := rng.permutation(rows), np.zeros(8 * rows, np.float32), 0)
    pager.limit = table.nbytes - 0.75 * 32 * rows + 7 * rows
    pager.settle()
    weights = np.cumsum(np.arange(1, rows + 1.0) ** -exponent)
    recent, misses, slots, order = collections.OrderedDict(), 0, [], rng.permutation(order)
    for batch in range(300):
        if batch == 100:
            table.rows.paging.misses = misses = 0
        ids = np.unique(order[(np.searchsorted(weights, rng.random(1000) * weights[-1]) + drift * batch) % rows])
        pull(table, ids, pager)
        pager.settle()
        push(table, ids, np.ones(8 * len(ids), np.float32))
        slots.append(table.rows.paging.count)
        for id in ids.tolist():
            misses += recent.pop(id, True)
            recent[id] = False
        while len(recent) > np.mean(slots):
            recent.popitem(last=False)
    assert 0 < table.rows.paging.misses <= misses * (1.05 if drift else 0.98)
    assert table.rows.paging.file.nbytes < 2.2 * 36 * rows


def train(worker, steps=12):
    wide = worker.table("wide", 300, ph.rules.Adam(lr=0.1), ph.init.Normal())
    half = worker.table("half", 200, ph.rules.Adagrad(), ph.init.Normal(), dtype="bfloat16", expire_after=9)
    batch = lambda step: np.random.default_rng([worker.rank, step]).integers(4000, size=600)  # noqa: E731
    while worker.steps < steps:
        ids = batch(worker.steps)
        rows = worker.pull((wide, ids), (half, ids))
        worker.prefetch(*((table, batch(worker.steps + 1)) for table in (wide, half)))
        wide.push(ids, np.sin(rows[0]) + 1)
        half.push(ids, rows[0][:, :200] - rows[1])
        worker.step()


def model_of(source):
    return {name: contents(source[name]) for name in ("wide", "half")}


@pytest.fixture(scope="module")
def in_memory():
    with ph.Cluster(2) as cluster:
        in_threads(cluster, 2, train)
        cluster["wide"].compute(ph.functions.scale, 0.5)
        return model_of(cluster)


@pytest.mark.parametrize(("transport", "replicas"), [pytest.param("auto", 1, marks=pytest.mark.slow), ("tcp", 2)])
def test_a_cluster_that_spills_trains_resumes_resizes_and_is_followed_with_the_same_bits(
    in_memory, tmp_path, transport, replicas
):
    options = {"memory_limit": "1.5 MB", "spill_dir": tmp_path / "spill", "transport": transport, "replicas": replicas}
    options["checkpoints"] = ph.Checkpoints(tmp_path / "saves", every=4, delta_seconds=0.05)
    with ph.Cluster(2, replicas, **options) as cluster:
        in_threads(cluster, 2, lambda worker: train(worker, 5))
    with ph.Cluster(2, 2, **options) as cluster, ThreadPoolExecutor(1) as thread:
        resizing = thread.submit(cluster.resize, 3)
        in_threads(cluster, 2, train)
        resizing.result()
        cluster["wide"].compute(ph.functions.scale, 0.5)
        assert model_of(cluster) == in_memory
        cluster["wide"].pull(np.arange(4000))
        wide, half = (cluster.stats().tables[name] for name in ("wide", "half"))
        assert wide.memory + half.memory <= 3 * 1.5e6 < wide.disk
        assert wide.rows == len(in_memory["wide"])
        assert 0 < wide.hit_rate < 0.9
    with ph.follow(tmp_path / "saves") as follower, follower.read() as model:
        assert model_of(model) == in_memory


def spill_files(pid, folder):
    return [link for link in Path(f"/proc/{pid}/fd").iterdir() if os.path.realpath(link).startswith(str(folder))]


def fill(worker, table, start, stop):
    for ids in np.arange(start, stop).reshape(-1, 250):
        table.push(ids, np.repeat(ids[:, None], table.dim, 1))
        worker.step()


def test_a_full_disk_refuses_steps_until_it_has_room_and_loses_nothing(tmp_path):
    with ph.Cluster(1, memory_limit="2MB", spill_dir=tmp_path) as cluster, cluster.connect() as worker:
        table, pid = worker.table("t", 256, ph.rules.Add()), cluster.status().servers[0].pid
        fill(worker, table, 0, 4000)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (4 << 20, resource.RLIM_INFINITY))
        with pytest.raises(ph.OutOfMemory, match=f"cannot write rows to the spill_dir {tmp_path}: File too large"):
            fill(worker, table, 4000, 20_000)
        rows = 250 * worker.steps
        assert len(table) == rows < 8000
        assert np.array_equal(table.pull(np.arange(rows))[:, -1], np.arange(rows))
        assert cluster.stats().tables["t"].memory < 2.6e6
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        fill(worker, table, rows, 10_000)
        assert np.array_equal(table.pull(np.arange(10_000))[:, -1], np.arange(10_000))


@pytest.mark.parametrize("damage", ["cut short", "other contents"])
def test_a_file_that_cannot_be_read_back_is_an_error_and_never_a_wrong_row(tmp_path, damage):
    with ph.Cluster(1, memory_limit="2MB", spill_dir=tmp_path / "spill") as cluster, cluster.connect() as worker:
        fill(worker, table := worker.table("t", 256, ph.rules.Add()), 0, 4000)
        assert len(table) == 4000  # This waits until the last round has spilled its rows.
        (file,) = spill_files(cluster.status().servers[0].pid, tmp_path)
        file.write_bytes(b"" if damage == "cut short" else b"\xff" * file.stat().st_size)
        for use in (lambda: table.pull(np.arange(4000)), lambda: fill(worker, table, 0, 4000)):
            with pytest.raises(ph.OutOfMemory, match=f"cannot read rows back from the spill_dir .*{damage}"):
                use()
        with pytest.raises(ph.CheckpointError, match="cannot read rows back"):
            cluster.save(tmp_path / "model")
        assert table.pull([3999])[0, 0] == 3999


def test_a_dropped_tables_file_and_a_killed_servers_are_gone(tmp_path):
    with ph.Cluster(1, memory_limit="2MB", spill_dir=tmp_path) as cluster:
        with cluster.connect() as worker:
            for name in ("a", "b"):
                fill(worker, worker.table(name, 256, ph.rules.Add()), 0, 4000)
        pid = cluster.status().servers[0].pid
        assert len(spill_files(pid, tmp_path)) == 2
        cluster.drop("a")
        until(lambda: len(spill_files(pid, tmp_path)) == 1)
        psutil.Process(pid).send_signal(signal.SIGKILL)
        until(lambda: not running(pid))
        assert not list(tmp_path.iterdir())


def test_without_a_spill_dir_the_limit_warns_and_then_refuses(tmp_path, caplog):
    with ph.Cluster(1, memory_limit="5MB") as cluster, cluster.connect() as worker:
        table = worker.table("items", 256, ph.rules.Add())
        with pytest.raises(ph.OutOfMemory, match=r"'items'.*memory_limit.*spill_dir"):
            fill(worker, table, 0, 10_000)
        assert 4.5e6 < cluster.stats().tables["items"].memory <= 5e6
        cluster.save(tmp_path)
        with pytest.raises(ph.OutOfMemory, match="memory_limit"):
            cluster.load(tmp_path, names={"items": "copy"})
        cluster.drop("items")
        cluster.load(tmp_path, names={"items": "copy"})
    assert caplog.text.count("the largest are 'items'") == 1


def test_the_index_counts_against_the_limit(tmp_path):
    with ph.Cluster(1, memory_limit="1MB", spill_dir=tmp_path) as cluster, cluster.connect() as worker:
        with pytest.raises(ph.OutOfMemory, match="indexes must stay in memory"):
            fill(worker, table := worker.table("t", 16, ph.rules.Add()), 0, 100_000)
        assert 1e6 / 50 < len(table) < 1e6 / 25


def test_the_settings_are_checked(tmp_path):
    sizes = {"8GB": 8 * 10**9, "1.5 GiB": 3 << 29, "512Mi": 512 << 20, "64m": 64 * 10**6, 8e9: 8 * 10**9}
    assert {text: limits.size("limit", text) for text in sizes} == sizes
    for limit in ("lots", "8", 8, "1,5GB", -1, float("nan"), True):
        with pytest.raises(ValueError, match="memory_limit"):
            ph.Cluster(memory_limit=limit)
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", "s3://bucket/spill", ""):
        with pytest.raises(ValueError, match="spill_dir"):
            ph.Cluster(spill_dir=folder)

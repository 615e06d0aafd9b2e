"""The hash index, merging and eviction, against dictionaries."""

import collections
import os
import queue

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import in_threads

import paramhub as ph
from paramhub._core.cpus import usable_cores
from paramhub._store import cores
from paramhub._store.cores import in_parts
from paramhub._store.index import Index
from paramhub._store.merge import Merge
from paramhub._store.placement import positions_in_shard
from paramhub._store.rows import Rows

EXTREMES = [0, -1, -2, 2**63 - 1, -(2**63)]
any_id = st.sampled_from(EXTREMES) | st.integers(-40, 40) | st.integers(-(2**63), 2**63 - 1)
batches = st.lists(st.lists(any_id, max_size=30, unique=True), max_size=20)


def array(ids):
    return np.array(ids, np.int64)


def bounded(limit):
    rows = Rows(1)
    rows.set_limit(limit, False, 0)
    return rows


@given(batches, st.randoms())
def test_the_index_agrees_with_a_dict(batches, random):
    index, expected, ever = Index(), {}, set(EXTREMES)
    for batch in batches:
        new = [key for key in batch if key not in expected]
        ever.update(new)
        if len(new) <= len(expected) and random.random() < 0.5:
            rows = [expected.pop(key) for key in random.sample(sorted(expected), len(new))]
            index.replace(array(rows), array(new))
        else:
            rows = index.add(array(new)).tolist()
        expected.update(zip(new, rows, strict=True))
        found, missing = index.find(array(list(ever)))
        assert found.tolist() == [expected.get(key, -1) for key in ever]
        assert missing == len(ever) - len(expected)
        assert index.ids.tolist() == sorted(expected, key=expected.get)


def test_an_index_finds_every_id_while_it_grows_and_ids_leave(monkeypatch):
    monkeypatch.setattr("paramhub._store.index._MOVED", 8)  # Otherwise a small index grows at once.
    rng, index, expected, growing = np.random.default_rng(0), Index(), {}, 0
    for _ in range(1500):
        new = rng.integers(-(2**63), 2**63 - 1, rng.integers(1, 16))
        expected.update(zip(new.tolist(), index.add(new).tolist(), strict=True))
        left = rng.choice(list(expected), min(2, len(expected)), replace=False)
        index.remove(array([expected.pop(key) for key in left.tolist()]))
        growing += bool(index._frontier)
        assert index.find(array(list(expected)))[0].tolist() == list(expected.values())
        assert index.find(left)[1] == len(left)
    assert growing > 20


def test_a_large_index_keeps_every_id():
    ids, index = np.random.default_rng(0).permutation(1_000_000) << 20, Index()
    for batch in np.array_split(ids, 200):
        index.add(batch)
    assert np.array_equal(index.find(ids)[0], np.arange(len(ids)))
    assert index.find(ids + 1)[1] == len(ids)


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_the_first_helper_keeps_off_the_callers_core_and_the_caller_stays_free(monkeypatch):
    helpers, allowed, found = cores._Helpers(), os.sched_getaffinity(0), queue.SimpleQueue()

    def take():
        found.put(os.sched_getaffinity(0))
        raise IndexError

    for core in sorted(allowed)[:2]:
        monkeypatch.setattr(cores, "_current_core", lambda core=core: core)
        helpers.offer(take, 1)
        assert (found.get(), os.sched_getaffinity(0)) == (allowed - {core}, allowed)


def test_work_in_parts_covers_all_once_and_passes_an_exception_on():
    def work(start, stop):
        done[start:stop] += 1
        return 1 // (failing - stop)

    done, failing = np.zeros(1001), -1
    assert len(in_parts(work, len(done), 2**20)) == 64
    assert len(in_parts(work, len(done), 2**20, 3)) == 3
    assert len(in_parts(work, len(done), 2**11, "large")) == min(usable_cores(), 7)  # at most one for each grain
    failing = len(done)
    with pytest.raises(ZeroDivisionError):
        in_parts(work, len(done), 2**20)
    assert (done == 4).all()


def test_a_round_that_is_cut_into_parts_updates_each_row_and_value_once(worker, name):
    rng, rule, sizes = np.random.default_rng(0), ph.rules.SGD(lr=1.0), {1: 9001, 7: 1, 16: 12345, 41: 7777}
    tables = [worker.table(f"{name} {dim}", dim, rule, ph.init.Zeros()) for dim in sizes]
    tensors = [worker.tensor(f"{name} of {size}", np.zeros(size), rule) for size in (3, 400_003)]
    reads = [(table, np.arange(sizes[table.dim])) for table in tables]
    grads = [rng.random(values.shape, np.float32) for values in worker.pull(*reads, *tensors)]
    for (table, ids), grad in zip(reads, grads, strict=False):
        table.push(ids, grad)
    for tensor, grad in zip(tensors, grads[len(reads) :], strict=True):
        tensor.push(grad)
    worker.step()
    for values, grad in zip(worker.pull(*reads, *tensors), grads, strict=True):
        assert np.array_equal(values, -grad)


def test_new_rows_that_are_filled_in_parts_get_their_initial_values(worker, name):
    sizes, init = {3: 5001, 8: 2, 16: 20_011}, ph.init.Normal(std=1.0)
    tables = [worker.table(f"{name} {dim}", dim, ph.rules.SGD(lr=1.0), init) for dim in sizes]
    for start in (0, 1):  # The second round finds half of its ids stored.
        reads = [(table, np.arange(sizes[table.dim]) * (2 - start)) for table in tables]
        before = worker.pull(*reads)
        for (table, ids), rows in zip(reads, before, strict=True):
            table.push(ids, np.ones_like(rows))
        worker.step()
        for rows, earlier in zip(worker.pull(*reads), before, strict=True):
            assert np.array_equal(rows, earlier - 1)


def test_a_large_round_of_one_table_sums_its_steps_in_order_of_rank():
    rng = np.random.default_rng(0)
    ids = [rng.permutation(100_000)[:60_000] for _ in range(3)]
    grads = [rng.standard_normal((60_000, 3), np.float32) * np.float32(10.0**rank) for rank in range(3)]

    def push(worker):
        table = worker.table("t", 3, ph.rules.Add(), ph.init.Zeros(), reduce="sum")
        table.push(ids[worker.rank], grads[worker.rank])
        worker.step()
        return table.pull(np.arange(100_000))

    expected = np.zeros((100_000, 3), np.float32)
    for its_ids, its_grads in zip(ids, grads, strict=True):
        expected[its_ids] += its_grads
    with ph.Cluster(3) as cluster:
        assert np.array_equal(in_threads(cluster, 3, push)[0], expected)


def test_a_full_index_survives_long_churn():
    rng, index = np.random.default_rng(0), Index()
    ids = np.arange(50_000) << 32  # alike in all their low bits
    index.add(ids)
    for turn in range(1, 60):
        rows = rng.choice(len(ids), 10_000, replace=False)
        left, ids[rows] = ids[rows], (np.arange(10_000) << 32) + turn
        index.replace(rows, ids[rows])
        assert index.find(left)[1] == len(left)
    assert np.array_equal(index.find(ids)[0], np.arange(len(ids)))


tables = st.lists(st.tuples(st.lists(any_id, max_size=40), st.integers(1, 20), st.booleans()), min_size=1, max_size=4)


@given(tables, st.integers(1, 5))
def test_merging_sums_repeats_and_routes_by_shard(tables, shards):
    given_ids, dims, modulo = zip(*tables, strict=True)
    ids, sizes = array([key for each in given_ids for key in each]), array([len(each) for each in given_ids])
    merge = Merge(ids, sizes, array(dims), np.array(modulo), shards)
    distinct = [list(dict.fromkeys(each)) for each in given_ids]
    assert merge.distinct.tolist() == [key for each in distinct for key in each]
    assert np.array_equal(merge.all_ids(), ids)
    assert merge.describes(ids, sizes)
    assert not len(ids) or not merge.describes(np.append(ids[:-1], ids[-1] ^ 1), sizes)

    routed = [
        (k, distinct[k][at])
        for shard in range(shards)
        for k in range(len(tables))
        for at in positions_in_shard(array(distinct[k]), shard, shards, modulo[k])
    ]
    assert merge.routed.tolist() == [key for _, key in routed]
    rng, sums = np.random.default_rng(0), collections.defaultdict(lambda: np.float32(0))
    grads = [(k, key, rng.standard_normal(dims[k], np.float32)) for k, each in enumerate(given_ids) for key in each]
    for k, key, grad in grads:
        sums[k, key] = sums[k, key] + grad

    def flat(rows):
        return np.concatenate([np.empty(0, np.float32), *rows])

    total, again = np.empty((2, merge.value_edges[-1]), np.float32)
    assert merge.add_up(flat(grad for *_, grad in grads), total)
    assert np.array_equal(total, flat(sums[each] for each in routed))
    assert merge.route(flat(sums.values()), again)
    assert np.array_equal(again, total)
    merge.expand(total, out := np.empty(sizes @ array(dims), np.float32))
    assert np.array_equal(out, flat(sums[k, key] for k, key, _ in grads))


@given(batches, st.randoms())
def test_removed_ids_leave_the_index_and_their_rows_are_used_again(batches, random):
    rows, kept, most = Rows(1), set(), 0
    for batch in batches:
        if random.random() < 0.5:
            rows.delete(array(leaving := batch + random.sample(sorted(kept), len(kept) // 2)))
            kept -= set(leaving)
        else:
            rows.add(array([key for key in batch if key not in kept]), 0)
            kept |= set(batch)
        most, ever = max(most, len(kept)), array([key for each in batches for key in each])
        assert (rows.index.find(ever)[0] >= 0).tolist() == [key in kept for key in ever.tolist()]
        assert len(rows) == len(kept)
        assert rows.index.end <= most


@given(st.integers(0, 12), st.lists(st.lists(st.integers(0, 25), max_size=14, unique=True), max_size=40))
def test_bounded_rows_drop_those_written_longest_ago(limit, batches):
    rows, written = bounded(limit), collections.Counter()
    for stamp, batch in enumerate(batches, 1):
        before = set(rows.index.ids.tolist())
        _, absent = rows.find_to_write(array(batch), stamp)
        rows.add(array(batch)[absent], stamp)
        for key in batch:
            written[key] = stamp
        kept = set(rows.index.ids.tolist())
        assert len(kept) == len(rows) == min(limit, len(before | set(batch)))
        assert all(written[gone] <= written[key] for gone in (before | set(batch)) - kept for key in kept)


def test_the_record_of_writes_stays_bounded_and_right():
    rows = bounded(3)
    rows.add(array([1, 2, 3]), 0)
    for stamp in range(1, 10_000):
        rows.find_to_write(array([1, 3]), stamp)
    rows.add(array([4]), 10_000)
    assert sorted(rows.index.ids) == [1, 3, 4]
    assert len(rows.recency._writes) < 2100

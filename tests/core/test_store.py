"""The hash index, merging and eviction, against dictionaries."""

import collections
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paramhub._store.cores import in_parts
from paramhub._store.index import Index
from paramhub._store.merge import Merge
from paramhub._store.rows import Rows

EXTREMES = [0, -1, -2, 2**63 - 1, -(2**63)]
any_id = st.sampled_from(EXTREMES) | st.integers(-40, 40) | st.integers(-(2**63), 2**63 - 1)
batches = st.lists(st.lists(any_id, max_size=30, unique=True), max_size=20)


def array(ids):
    return np.array(ids, np.int64)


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


def test_an_index_that_grows_on_several_cores_keeps_every_id():
    ids, index = np.random.default_rng(0).permutation(1_000_000) << 20, Index()
    for batch in np.array_split(ids, 200):
        index.add(batch)
    assert np.array_equal(index.find(ids)[0], np.arange(len(ids)))
    assert index.find(ids + 1)[1] == len(ids)


def test_work_in_parts_covers_all_once_and_passes_an_exception_on():
    def work(start, stop):
        done[start:stop] += 1
        return 1 // (failing - stop)

    done, failing = np.zeros(1001), -1
    assert len(in_parts(work, len(done), 2**20)) == min(len(os.sched_getaffinity(0)), 4)
    failing = len(done)
    with pytest.raises(ZeroDivisionError):
        in_parts(work, len(done), 2**20)
    assert (done == 2).all()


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


@given(st.lists(any_id, max_size=80), st.integers(1, 5), st.integers(1, 20), st.booleans())
def test_merging_sums_repeats_and_splits_by_shard(ids, shards, dim, modulo):
    merge = Merge(array(ids), shards, modulo)
    assert sorted(merge.distinct) == sorted(set(ids))
    assert merge.distinct[merge.inverse].tolist() == ids
    assert merge.describes(array(ids))
    assert not ids or not merge.describes(array([*ids[:-1], ids[-1] ^ 1]))
    for shard in range(shards):
        for key in merge.distinct[merge.edges[shard] : merge.edges[shard + 1]].tolist():
            assert Merge(array([key]), shards, modulo).edges.index(1) - 1 == shard
            assert not modulo or key % shards == shard
    grads = np.random.default_rng(0).standard_normal((len(ids), dim), np.float32)
    expected, total = np.zeros((2, len(merge.distinct), dim), np.float32)
    np.add.at(expected, merge.inverse, grads)
    assert merge.add_up(grads.reshape(-1), total.reshape(-1), dim)
    assert np.array_equal(total, expected)


@given(st.integers(0, 12), st.lists(st.lists(st.integers(0, 25), max_size=14, unique=True), max_size=40))
def test_bounded_rows_drop_those_written_longest_ago(limit, batches):
    rows, written = Rows(1, limit), collections.Counter()
    for stamp, batch in enumerate(batches, 1):
        before = set(rows.index.ids.tolist())
        _, absent = rows.find_to_write(array(batch), stamp)
        rows.add(array(batch)[absent], stamp)
        for key in batch:
            written[key] = stamp
        kept = set(rows.index.ids.tolist())
        assert len(kept) == rows.index.count == min(limit, len(before | set(batch)))
        assert all(written[gone] <= written[key] for gone in (before | set(batch)) - kept for key in kept)


def test_the_record_of_writes_stays_bounded_and_right():
    rows = Rows(1, 3)
    rows.add(array([1, 2, 3]), 0)
    for stamp in range(1, 10_000):
        rows.find_to_write(array([1, 3]), stamp)
    rows.add(array([4]), 10_000)
    assert sorted(rows.index.ids) == [1, 3, 4]
    assert len(rows._recency._writes) < 2100


@pytest.mark.parametrize("stored", [5000, 4000])
def test_a_remembered_read_misleads_no_write(stored):
    rows, ids = Rows(1), np.arange(5000)
    rows.add(ids[:stored], 0)
    rows.remember(ids, [rows.index.find(ids)])
    found, absent = rows.find_to_write(ids, 1)
    assert np.array_equal(absent, ids[stored:])
    found[:] = -1  # a writer fills these in
    rows.add(ids[stored:], 1)
    assert np.array_equal(rows.find_to_write(ids, 2)[0], ids)
    swapped = ids[[0, 2, 1, *range(3, 5000)]]
    assert np.array_equal(rows.find_to_write(swapped, 3)[0], swapped)

"""`top_k`, `sample`, and functions that read while rounds go on."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import until

import paramhub as ph
from paramhub._store.index import Index, windows_of


def best(ids, rows, query, k, excluded=()):
    scores = rows @ query
    return [(ids[at], scores[at]) for at in np.lexsort((ids, -scores)) if ids[at] not in excluded][:k]


@pytest.mark.parametrize(("rows", "dim", "queries", "k"), [(5000, 3, 600, 7), (3000, 700, 3, 200), (40, 5, 1, 1)])
def test_top_k_is_numpys_with_ties_and_exclusions(shared_cluster, worker, name, tmp_path, rows, dim, queries, k):
    rng = np.random.default_rng(rows)
    ids, values = rng.permutation(rows) * 3 - 99, rng.integers(-3, 4, (rows, dim)).astype(np.float32)
    table, vectors = worker.table(name, dim, ph.rules.Add()), rng.integers(-3, 4, (queries, dim)).astype(np.float32)
    table.assign(ids, values)
    exclude = [[id for id, _ in best(ids, values, each, q % 5)] for q, each in enumerate(vectors)]
    expected = [best(ids, values, each, k, its) for each, its in zip(vectors, exclude, strict=True)]
    shared_cluster.save(tmp_path)
    for source in (table, ph.load(tmp_path)[name], ph.load(tmp_path, mmap=True)[name]):
        found = source.top_k(torch.tensor(vectors, requires_grad=True), k, exclude=exclude)
        assert [list(zip(*each, strict=True)) for each in zip(*found, strict=True)] == expected


def test_top_k_of_too_few_rows_and_of_bad_queries(worker, name):
    (table := worker.table(name, 2, ph.rules.Add())).assign([5, 2**63 - 1], [[1, 0], [2, 0]])
    ids, scores = table.top_k([[1, 1]], 3)
    assert (ids.tolist(), scores.tolist()) == ([[2**63 - 1, 5, -1]], [[2, 1, -np.inf]])
    assert table.top_k(np.empty((0, 2)), 3)[0].shape == (0, 3)
    for queries, k, exclude, message in [
        ([1, 1], 1, None, r"shape \(n, 2\)"),
        ([[np.nan, 1]], 1, None, "NaN"),
        ([[1, 1]], 0, None, "k must be at least 1"),
        ([[1, 1]], 2**28, None, "past the limit"),
        ([[1, 1]], 1, [5], "one array of ids for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            table.top_k(queries, k, exclude=exclude)


@pytest.mark.parametrize("stored", [1, 5, 300])
def test_a_sample_is_uniform_and_the_same_on_any_servers(shared_cluster, worker, name, tmp_path, stored):
    table = worker.table(name, 1, ph.rules.Add())
    with pytest.raises(ValueError, match="stores no id"):
        table.sample(1)
    table.assign(ids := np.arange(5000) << 33, np.zeros((5000, 1)))
    table.delete(ids[stored:])
    drawn, counts = np.unique(sample := table.sample(60_000, seed=1), return_counts=True)
    assert np.array_equal(drawn, ids[:stored])
    assert np.square(counts - 60_000 / stored).sum() / (60_000 / stored) < stored + 4 * (2 * stored) ** 0.5
    shared_cluster.save(tmp_path)
    assert np.array_equal(ph.load(tmp_path)[name].sample(60_000, seed=1), sample)
    assert stored == 1 or not np.array_equal(table.sample(100), table.sample(100))
    assert table.sample(0).shape == (0,)


def test_the_windows_of_an_index_have_their_ids_while_it_grows(monkeypatch):
    monkeypatch.setattr("paramhub._store.index._MOVED", 8)  # Otherwise a small index grows at once.
    rng, index = np.random.default_rng(0), Index()
    for _ in range(1000):
        index.add(rng.integers(2**62, size=6))
        windows = np.flatnonzero(rng.random(count := rng.choice([1, 7, len(index)])) < 0.5)
        assert sorted(index.ids_in(windows, count)) == sorted(index.ids[np.isin(windows_of(index.ids, count), windows)])


@ph.function()
def held_up(ids, rows, folder):
    Path(folder, "begun").touch()
    while not Path(folder, "go on").exists():
        time.sleep(0.01)
    return [int(ids.sum()), float(rows.sum(dtype=np.float64))]


@pytest.mark.parametrize("options", [{}, {"memory_limit": "11MB"}], ids=["in memory", "spilled"])
def test_a_reading_function_sees_one_round_and_holds_up_none(tmp_path, options):
    rng, ids = np.random.default_rng(0), np.arange(3000)
    with (
        ph.Cluster(1, spill_dir=(options and tmp_path / "spill") or None, **options) as cluster,
        cluster.connect() as worker,
        ThreadPoolExecutor(1) as thread,
    ):
        table = worker.table("t", 1024, ph.rules.Add(), dtype="bfloat16" if options else None)
        tensor = worker.tensor("w", rng.random(2**21 + 5), ph.rules.Add())
        table.assign(ids, rng.random((3000, 1024)))
        for number, name in enumerate(("t", "w")):
            (folder := tmp_path / name).mkdir()
            (folder / "go on").touch()
            expected = cluster[name].compute(held_up, str(folder))
            for file in folder.iterdir():
                file.unlink()
            result = thread.submit(cluster[name].compute, held_up, str(folder))
            until((folder / "begun").exists)
            for step in range(3):
                table.delete(rng.choice(ids, 50))
                table.push(rng.choice(4000 + 1000 * number + step, 400), np.ones((400, 1024)))
                tensor.push(np.ones(tensor.shape))
                worker.step()
            table.pull([0])
            (folder / "go on").touch()
            assert result.result() == expected
            assert len(expected) == 3

"""A round reuses the rows that its steps' pulls found, whatever has happened to the table since."""

import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import paramhub as ph

IDS = 9000


@pytest.mark.parametrize(("sync", "transport"), [(ph.BSP(), "auto"), (ph.ASP(), "tcp")], ids=["summed", "one by one"])
def test_changes_between_a_pull_and_its_round_lose_no_push(sync, transport):
    rng, expected = np.random.default_rng(0), collections.Counter()
    with (
        ph.Cluster(2, sync=sync, transport=transport) as cluster,
        cluster.connect(0) as first,
        cluster.connect(1) as second,
        ThreadPoolExecutor(2) as threads,
    ):
        # Over TCP, rows this wide come in several pieces.
        tables = [worker.table("t", 256, ph.rules.Add(), ph.init.Zeros(), reduce="sum") for worker in (first, second)]
        for step in range(30):
            batches = rng.integers(IDS + 100 * step, size=(2, 2700))
            for table, ids in zip(tables, batches, strict=True):
                assert table.pull(ids)[:, -1].tolist() == [expected[id] for id in ids]
            some = np.unique(rng.choice(batches.ravel(), 50))
            change = rng.choice(["none", "assign", "delete", "other ids"] if step > 10 else ["none", "assign"])
            if change in ("assign", "delete"):
                tables[0].assign(some, np.zeros((len(some), 256))) if change == "assign" else tables[0].delete(some)
                for id in some:
                    expected.pop(id, None)
            elif change == "other ids":
                batches[0] += 1
            for table, ids in zip(tables, batches, strict=True):
                table.push(ids, np.ones((len(ids), 256)))
                expected.update(ids)
            list(threads.map(lambda worker: (worker.step(), worker.barrier()), (first, second)))
        stored = np.concatenate([ids for ids, _ in tables[0].chunks()])
        assert len(stored) == len(set(stored)) >= len(expected)

"""A round reuses the rows that its steps' pulls found, whatever has happened to the table since."""

import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import contents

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


@pytest.mark.parametrize("seed", range(3))
def test_rounds_of_several_tables_store_new_rows_whichever_have_room_or_vacant_rows(worker, name, seed):
    rng, options = np.random.default_rng(seed), [{}, {}, {}, {"max_rows": 10**6}]
    tables = [worker.table(f"{name} {k}", 2, ph.rules.Add(), ph.init.Zeros(), **each) for k, each in enumerate(options)]
    expected = {table.name: collections.Counter() for table in tables}
    for step in range(300):
        for table in tables:
            known, count = list(stored := expected[table.name]), rng.choice([1, 5, 300], p=[0.5, 0.45, 0.05])
            action = rng.choice(["nothing", "new", "known", "delete"] if known else ["new"])
            ids = rng.integers(1000 * step + 1, size=count) if action == "new" else rng.choice(known, count)
            if action == "delete":
                table.delete(ids)
                for id in ids.tolist():
                    stored.pop(id, None)
            elif action != "nothing":
                table.push(ids, np.ones((count, 2)))
                stored.update(ids.tolist())
        worker.step()
    for table in tables:
        assert contents(table) == {id: [count, count] for id, count in expected[table.name].items()}

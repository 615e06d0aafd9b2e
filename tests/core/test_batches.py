"""`worker.batches`: each row of Parquet files is in exactly one applied step, whatever happens."""

import os
import signal
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import in_threads

import paramhub as ph
from paramhub._client import parquet


def write(path, rows, group=37, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"row": np.array(rows, np.int64), **more}), path, row_group_size=group)


@pytest.fixture
def days(tmp_path):
    """600 rows, in files of other sizes and row groups."""
    for day, (start, stop, group) in enumerate([(0, 200, 37), (200, 200, 5), (200, 230, 3), (230, 600, 150)]):
        write(tmp_path / "clicks" / f"day-{day}" / "part-0.parquet", range(start, stop), group)
    for name in ("_SUCCESS", ".part-0.parquet.crc", "README.md"):
        (tmp_path / "clicks" / "day-0" / name).write_text("no rows")
    return tmp_path / "clicks"


def counter(worker):
    return worker.table("count", 1, ph.rules.Add())


def count(table, batch):
    table.push(batch["row"], np.ones((len(batch["row"]), 1)))


def counts(source, rows=600):
    return source["count"].pull(np.arange(rows)).ravel().tolist()


def test_a_batch_has_arrays_and_lists_as_the_file_has_them(worker, name, tmp_path):
    lists = [[1, 2], [], None, [3], [4, 5, 6], [7], [8, 9]]
    columns = {
        "items": pa.array(lists, pa.list_(pa.int32())),
        "city": pa.array([*"abab", None, *"cc"]).dictionary_encode(),
        "gaps": [2**60 + 1, None, 3, 4, 5, 6, 7],
        "price": pa.array([0.5, None, 1, 2, 3, 4, 5], pa.float32()),
    }
    write(tmp_path / "a.parquet", range(7), 3, **columns)
    batches = worker.batches(name, tmp_path / "a.parquet", 5)
    peeked, (first, second) = batches.peek(), batches
    assert peeked is first
    assert batches.peek() is None
    assert [each["row"].tolist() for each in (first, second)] == [[0, 1, 2, 3, 4], [5, 6]]
    assert [each.tolist() for each in (*first["items"], *second["items"])] == [
        [1, 2, 3, 4, 5, 6],
        [0, 2, 2, 2, 3],
        [7, 8, 9],
        [0, 1],
    ]
    assert (first["city"].tolist(), first["gaps"].tolist()) == ([*"abab", None], [2**60 + 1, None, 3, 4, 5])
    np.testing.assert_array_equal(first["price"], np.float32([0.5, np.nan, 1, 2, 3]), strict=True)
    assert first["row"].flags.writeable
    assert list(next(worker.batches("other", str(tmp_path / "*.parquet"), 2, columns=["price", "row"]))) == [
        "price",
        "row",
    ]


def unruly(worker, files, marks, drops):
    """It dies, lags, accumulates, has steps discarded and meets the others, at random."""
    rng, table = np.random.default_rng([worker.rank, worker.steps]), counter(worker)
    for epoch in range(2):
        for batch in (batches := worker.batches(f"epoch {epoch}", files, 16, shuffle=bool(epoch))):
            count(table, batch)
            batches.peek()
            if drops and not worker.steps:  # Both have begun a step before either ends one, so one is late.
                (marks / f"begun by {worker.rank}").touch()
                while len(list(marks.glob("begun by *"))) < 2:
                    time.sleep(0.01)
                worker.step()
            elif worker.steps in (3, 14) and not (mark := marks / f"{worker.rank} {worker.steps}").exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if (chance := rng.random()) < 0.15:
                table.push([0], [[np.nan]])
                with pytest.raises(ValueError, match="discarded"):
                    worker.step()
            elif chance < 0.8 or batches.peek() is None:
                time.sleep(0.02 * (chance < 0.4))
                worker.step()
        worker.barrier(at=epoch)


@pytest.mark.parametrize(
    "sync",
    [
        ph.BSP(),
        pytest.param(ph.BSP(backups=1), marks=pytest.mark.slow),
        ph.ASP(max_lag=0),
        pytest.param(ph.SSP(1), marks=pytest.mark.slow),
        pytest.param(ph.Groups(1), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_row_counts_once_through_kills_and_dropped_or_discarded_steps(days, tmp_path, sync):
    drops = sync in (ph.BSP(backups=1), ph.ASP(max_lag=0))
    with ph.Cluster(2, sync=sync) as cluster:
        cluster.run(unruly, days, tmp_path, drops, restarts=2)
        assert counts(cluster) == [2] * 600
        assert len(list(tmp_path.glob("[01] *"))) >= 2
        assert cluster.stats().counters["steps_dropped"] or not drops


def test_a_job_resumes_on_other_workers_with_other_batches_and_takes_up_new_files(days, tmp_path):
    def train(worker, size, shuffle, most):
        table = counter(worker)
        for _, batch in zip(range(most), worker.batches("all", f"{days}/day-*/", size, shuffle=shuffle), strict=False):
            count(table, batch)
            worker.step()

    for workers, *options in [(2, 16, True, 5), (3, 7, False, 9), (1, 50, True, 1000), (2, 16, False, 1000)]:
        with ph.Cluster(workers, checkpoints=ph.Checkpoints(tmp_path / "saves")) as cluster:
            in_threads(cluster, workers, lambda worker: train(worker, *options))  # noqa: B023
            assert max(counts(cluster)) == 1
        if options[2] == 1000:
            assert counts(ph.load(tmp_path / "saves")) == [1] * 600
            write(days / "day-4" / "part-0.parquet", range(600, 650))
    assert counts(ph.load(tmp_path / "saves"), 650) == [1] * 650


def test_under_bsp_each_rank_gets_the_same_batches_in_every_run_and_each_group_is_decoded_once(days, monkeypatch):
    def train(worker):
        seen = []
        for epoch in range(2):
            for batch in worker.batches(f"epoch {epoch}", days, 16, shuffle=True):
                seen.append(batch["row"].tolist())
                time.sleep(np.random.default_rng().random() / 200)
                worker.step()
        return seen

    decoded, decode = [], parquet.decode
    monkeypatch.setattr(parquet, "decode", lambda file, group, *rest: decoded.append(1) or decode(file, group, *rest))
    with ph.Cluster(3) as cluster:
        first, second = (in_threads(cluster, 3, train) for _ in range(2))
    assert first == second
    assert sorted(row for seen in first for batch in seen for row in batch) == sorted([*range(600)] * 2)
    assert first[0][0] != sorted(first[0][0])
    assert len(decoded) == 4 * (6 + 10 + 3)


def test_barriers_inside_a_loop_and_loops_without_steps_repeat_no_row(days):
    def work(worker):
        table, evaluated = counter(worker), []
        for number, batch in enumerate(worker.batches("train", days, 16)):
            if number in (2, 4):  # The batch is in hand, and counts with the step after the barrier.
                worker.barrier(at=(0, number))
            count(table, batch)
            worker.step()
            if number == 6:
                worker.barrier(at=(0, number))
        for batch in worker.batches("test", days, 16):
            evaluated += batch["row"].tolist()
        return sorted(np.concatenate(worker.all_gather(np.array(evaluated, np.int64), at=1)).tolist())

    with ph.Cluster(2) as cluster:
        assert in_threads(cluster, 2, work) == [list(range(600))] * 2
        assert counts(cluster) == [1] * 600


def test_a_worker_that_is_still_on_earlier_files_of_a_name_ends_that_loop(days):
    with ph.Cluster(2, sync=ph.ASP()) as cluster, cluster.connect() as quick, cluster.connect() as slow:
        tables = {worker: counter(worker) for worker in (quick, slow)}

        def train(worker, batches):
            for batch in batches:
                count(tables[worker], batch)
                worker.step()

        early = slow.batches("all", days / "day-0", 16)
        train(quick, quick.batches("all", days / "day-0", 16))
        quick.batches("all", days / "day-3", 16)
        assert list(early) == []
        train(slow, slow.batches("all", days / "day-3", 16))
        assert counts(cluster) == [1] * 200 + [0] * 30 + [1] * 370


def test_a_bad_file_is_named_and_nothing_is_lost(days, shared_cluster, worker):
    file, other = days / "day-3" / "part-0.parquet", days / "other.parquet"
    whole = file.read_bytes()
    for make, message in [
        (lambda: other.write_bytes(whole[:-20]), "other.parquet: it is cut short"),
        (lambda: other.write_bytes(b""), "other.parquet: it is cut short"),
        (lambda: pq.write_table(pa.table({"id": [1]}), other), "other.parquet has no column 'row'"),
        (lambda: write(other, [1], more=[2]), "other.parquet has the column 'more'"),
        (lambda: pq.write_table(pa.table({"row": ["a"]}), other), "has string in .*other.parquet, but integers in"),
    ]:
        make()
        with pytest.raises(ValueError, match=message):
            worker.batches("all", days, 16)
    write(other, [1], nested=[{"a": 1}])
    with pytest.raises(ValueError, match=r"'nested' of .*other\.parquet.*columns="):
        worker.batches("all", other, 16)
    other.unlink()
    with pytest.raises(FileNotFoundError, match="day-9"):
        worker.batches("all", [days, days / "day-9*"], 16)

    table, batches = counter(worker), worker.batches("all", days, 16)

    def train():
        for batch in batches:
            count(table, batch)
            worker.step()

    file.unlink()
    with pytest.raises(FileNotFoundError, match="day-3"):
        train()
    file.write_bytes(whole[:4] + bytes(60) + whole[64:])
    with pytest.raises(ValueError, match=r"cannot read .*day-3/part-0\.parquet"):
        train()
    file.write_bytes(whole)
    train()
    assert counts(shared_cluster) == [1] * 600
    with pytest.raises(ValueError, match="both tasks and batches"):
        worker.tasks("all", 3)

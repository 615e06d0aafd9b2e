"""A recommender's day: batches from Parquet files, and retrieval while training goes on."""

import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import main, report, rng

import paramhub as ph

sys.path.append(str(Path(__file__).with_name("peers")))
STEPS, GROUP_ROWS = 64, 32_768  # of each turn; of a row group


def train_dlrm(worker, shape_name, folder):
    """Takes turns between the same batches from memory and from the files. Returns each way's seconds a step."""
    import dlrm
    import torch

    from paramhub.torch import DistributedOptimizer, Embedding, EmbeddingBag, EmbeddingCollection

    torch.set_num_threads(1)
    shape = dlrm.SHAPES[shape_name]
    rule = (ph.rules.RowwiseAdagrad if shape.rowwise else ph.rules.Adagrad)(lr=dlrm.LR, eps=dlrm.EPS)
    modules = [(Embedding if size == 1 else EmbeddingBag)(shape.dim, rule) for size in shape.sizes]
    tables = EmbeddingCollection(dict(zip(dlrm.NAMES, modules, strict=True)))
    model = dlrm.Dlrm(dlrm.Collected(tables), shape.dim)
    optimizer = DistributedOptimizer(torch.optim.Adagrad(model.dense_parameters(), dlrm.LR), model, worker)

    def step(batch, following):
        optimizer.zero_grad()
        logits = model(torch.from_numpy(batch["numbers"][0]).view(-1, 13), {name: batch[name] for name in dlrm.NAMES})
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.from_numpy(batch["label"]))
        tables.prefetch({name: following[name] for name in dlrm.NAMES} if following else {})
        loss.backward()
        optimizer.step()

    def from_files(turn):
        for batch in (batches := worker.batches(f"turn {turn}", folder, shape.batch)):
            step(batch, batches.peek())
            if not turn:
                kept.append(batch)

    def from_memory(_):
        for batch, following in zip(kept, [*kept[1:], None], strict=True):
            step(batch, following)

    kept, seconds = [], {from_files: [], from_memory: []}
    for turn in range(8):
        for way, its_seconds in seconds.items():
            worker.barrier()
            start = time.perf_counter()
            way(turn)
            worker.barrier()
            its_seconds.append((time.perf_counter() - start) / len(kept))
    return [np.median(each[1:]) for each in seconds.values()]


def feeding():
    import dlrm

    def column(parts):
        values = np.concatenate(parts)
        return (
            values[:, 0] if values.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), len(values.T))
        )

    for name in "single", "bags":
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(dlrm.WORKERS):
                numbers, ids, labels = zip(*dlrm.batches(dlrm.SHAPES[name], rank, STEPS - dlrm.WARMUP), strict=True)
                columns = dict(zip(dlrm.NAMES, map(column, zip(*ids, strict=True)), strict=True))
                table = pa.table(columns | {"numbers": column(numbers), "label": np.concatenate(labels)})
                pq.write_table(table, f"{folder}/{rank}.parquet", row_group_size=GROUP_ROWS)
            with ph.Cluster(dlrm.WORKERS) as cluster:
                files, memory = cluster.run(train_dlrm, name, folder)[0]
        details = f"{files * 1e3:.1f} ms against {memory * 1e3:.1f}"
        report(f"a DLRM step ({name}) from files / from memory", files / memory, 1 / 0.9, details)


def many_files():
    def read(worker, folder, batch_size):
        start, peak = time.perf_counter(), 0
        batches = worker.batches("all", folder, batch_size)
        planned = time.perf_counter() - start
        for _ in batches:
            worker.step()
            peak = max(peak, psutil.Process().memory_info().rss)
        return planned, peak

    def measured(count, rows):
        with tempfile.TemporaryDirectory() as folder, ph.Cluster(1) as cluster:
            pq.write_table(
                pa.table({f"c{i}": rng.integers(2**40, size=rows) for i in range(26)}), f"{folder}/0.parquet"
            )
            for number in range(1, count):
                Path(folder, f"{number}.parquet").hardlink_to(f"{folder}/0.parquet")
            return cluster.run(read, folder, 4096)[0]

    report("seconds to plan 10,000 files of 26 columns", measured(10_000, 1)[0], 10, "")
    few, many = (measured(count, GROUP_ROWS)[1] for count in (10, 200))
    report("a worker's memory for 200 files / for 10", many / few, 1.1, f"{many / 1e6:.0f} MB against {few / 1e6:.0f}")


def retrieval():
    rows, queries, k = rng.standard_normal((1_000_000, 64), np.float32), rng.standard_normal((1000, 64), np.float32), 10

    def with_numpy():
        ids, scores = [], []
        for start in range(0, len(rows), 16_384):
            block = queries @ rows[start : start + 16_384].T
            ids.append(start + (best := np.argpartition(block, -k, axis=1)[:, -k:]))
            scores.append(np.take_along_axis(block, best, 1))
        return np.take_along_axis(np.hstack(ids), np.argsort(-np.hstack(scores), axis=1)[:, :k], 1)

    def train():
        with cluster.connect() as worker:
            table = worker.table("items")
            while not stop.is_set():
                ids, start = rng.integers(len(rows), size=1024), time.perf_counter()
                table.push(ids, 0 * table.pull(ids))
                worker.step()
                steps.append(time.perf_counter() - start)
                time.sleep(0.005)  # The worker computes.

    def timed(search):
        start = time.perf_counter()
        return search(), time.perf_counter() - start

    expected, theirs = timed(with_numpy)
    stop, steps = threading.Event(), []
    with ph.Cluster(1) as cluster:
        with cluster.connect() as worker:
            worker.table("items", 64, ph.rules.Add()).assign(np.arange(len(rows)), rows)
        (training := threading.Thread(target=train)).start()
        cluster["items"].top_k(queries[:50], k)
        while len(steps) < 10:
            time.sleep(0.01)
        before = len(steps)
        (found, _), ours = timed(lambda: cluster["items"].top_k(queries, k))
        stop.set()
        training.join()
    assert (found == expected).mean() > 0.999  # Scores that differ in their last bit may change places.
    report(
        "top_k of 1,000 queries over 1,000,000 rows / NumPy", ours / theirs, 1.5, f"{ours:.2f} s against {theirs:.2f}"
    )
    longest = max(steps[before:])
    report("the longest step meanwhile / top_k", longest / ours, 0.1, f"{longest * 1e3:.0f} ms")


if __name__ == "__main__":
    main(__doc__, feeding, many_files, retrieval)

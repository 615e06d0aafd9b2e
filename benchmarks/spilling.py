"""Tables on the disk, in 16 bits, and mapped or in 8 bits for serving. Exits 1 on a miss.

It needs about 4 GB of memory, and 6 GB of disk in the current folder. Spilled rows bypass the page cache.
"""

import contextlib
import itertools
import mmap
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from measuring import main, report, rng, side_by_side

import paramhub as ph

DIM, BATCH, LIMIT = 64, 16_384, 200_000_000
ROWS = 10 * LIMIT // (8 * DIM)  # with Adagrad's state
GRADS = rng.random((BATCH, DIM), np.float32)


def memory_of(pid, key="VmRSS"):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{key}:")[1].split()[0])


def fill(table, rows):
    for ids in np.array_split(np.arange(rows), -(-rows // BATCH)):
        table.assign(ids, GRADS[: len(ids)])


@contextlib.contextmanager
def training(rows=ROWS, rule=None, dtype=None, **options):
    """Gives a cluster, its worker, a table, and its server's memory before that table had any rows."""
    with ph.Cluster(1, **options) as cluster, cluster.connect() as worker:
        first = worker.table("first", DIM, rule or ph.rules.Adagrad(), dtype=dtype)
        stepper(worker, first, [np.arange(BATCH)])()
        fill(first, 1)
        cluster.drop("first")
        idle = memory_of(cluster.status().servers[0].pid)
        fill(table := worker.table("t", DIM, rule or ph.rules.Adagrad(), dtype=dtype), rows)
        yield cluster, worker, table, idle


def zipf_batches(count, rows=ROWS):
    """Zipf(1.1) ids, with the popular ones scattered over the table."""
    weights, order = np.cumsum(np.arange(1, rows + 1.0) ** -1.1), np.random.default_rng(0).permutation(rows)
    return [order[np.searchsorted(weights, rng.random(BATCH) * weights[-1])] for _ in range(count)]


def stepper(worker, table, batches, prefetch=False):
    pairs = itertools.pairwise(itertools.cycle(batches))

    def step():
        (ids, following), start = next(pairs), time.perf_counter()
        table.pull(ids)
        if prefetch:
            worker.prefetch((table, following))
        table.push(ids, GRADS)
        worker.step()
        if not prefetch:
            table.pull(ids[:1])  # This returns once the server has applied the step.
        return time.perf_counter() - start

    return step


def capacity():
    """The peaks of a server's resident memory, beyond that of one which has taken a step on a small table."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        saves = ph.Checkpoints(Path(folder, "saves"), every=150, keep=1, delta_seconds=1)
        options, batches = {"memory_limit": LIMIT, "spill_dir": folder, "checkpoints": saves}, zipf_batches(200)
        with training(**options) as (cluster, worker, table, idle):
            pid, step = cluster.status().servers[0].pid, stepper(worker, table, batches, prefetch=True)
            for _ in batches:
                step()
            start, expected = time.perf_counter(), table.pull(batches[0])
            cluster.save(Path(folder, "model"))
            saving, peak, stats = time.perf_counter() - start, memory_of(pid, "VmHWM"), cluster.stats().tables["t"]
        details = (
            f"{(peak - idle) / 1e6:.0f} MB, with {stats.disk / 1e6:,.0f} MB on the disk; a save takes {saving:.1f} s"
        )
        report("memory to fill, train and save ten times the limit / the limit", (peak - idle) / LIMIT, 1.15, details)
        start = time.perf_counter()
        with ph.Cluster(1, **options) as cluster:
            assert np.array_equal(cluster["t"].pull(batches[0]), expected)
            peak, details = memory_of(cluster.status().servers[0].pid, "VmHWM"), f"{time.perf_counter() - start:.1f} s"
        report("memory to resume it / the limit", (peak - idle) / LIMIT, 1.15, details)
        with ph.follow(saves.path) as follower, follower.read() as model:
            assert np.array_equal(model["t"].pull(batches[0]), expected)


def direct_reads_a_second(folder):
    """Of 4 kB each, at random places in 1 GB, from 32 threads."""

    def read(offsets):
        buffer = mmap.mmap(-1, 4096)
        for offset in offsets:
            os.preadv(descriptor, [buffer], offset)

    with (file := Path(folder, "plain")).open("wb") as stream:
        stream.writelines([rng.bytes(1 << 20)] * 1024)
        os.fsync(stream.fileno())
    descriptor, offsets = (
        os.open(file, os.O_RDONLY | os.O_DIRECT),
        (rng.integers(2**18, size=(32, 3000)) << 12).tolist(),
    )
    with ThreadPoolExecutor(32) as threads:
        start = time.perf_counter()
        list(threads.map(read, offsets))
    os.close(descriptor)
    return 32 * 3000 / (time.perf_counter() - start)


def lru_misses(batches, rows, skipped):
    """The misses of a cache of this many rows, after the first batches. It evicts between batches."""
    used, misses = np.full(ROWS, -1), 0
    used[-rows:] = 0
    for number, ids in enumerate(map(np.unique, batches), 1):
        misses += np.count_nonzero(used[ids] < 0) * (number > skipped)
        used[ids], cached = number, np.flatnonzero(used >= 0)
        if (extra := len(cached) - rows) > 0:
            used[cached[np.argpartition(used[cached], extra)[:extra]]] = -1
    return misses


def speed():
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        training() as (_, *plain, _),
        training(memory_limit=LIMIT, spill_dir=folder) as (cluster, *limited, _),
    ):
        hot = rng.choice(ROWS, 100_000, replace=False)
        batches = [rng.choice(hot, BATCH, replace=False) for _ in range(40)]
        steps = stepper(*limited, batches), stepper(*plain, batches)
        side_by_side(*steps, turns=12)
        slow, quick = side_by_side(*steps)
        report("a step whose rows fit the limit / with no limit", slow / quick, 1.15, f"{slow * 1e3:.2f} ms")

        def misses():
            return cluster.stats()._record.disk["server 0"]["t"].misses

        batches = zipf_batches(600)
        steps = stepper(*limited, batches, prefetch=True), stepper(*plain, batches, prefetch=True)
        for _ in range(300):
            steps[0]()
        before, rate = misses(), direct_reads_a_second(folder)
        slow, quick = side_by_side(*steps, turns=6, each=49, average=np.mean)
        missed, stats = misses() - before, cluster.stats().tables["t"]
    disk = missed / 295 / rate
    details = (
        f"{slow * 1e3:.1f} ms; {quick * 1e3:.1f} with no limit, and {disk * 1e3:.1f} at {rate:,.0f} reads a second"
    )
    report("a Zipf step past the limit / the slower of those two", slow / max(quick, disk), 1.3, details)
    cached = int((LIMIT - 32 * ROWS) / (8 * DIM))
    details = f"{missed / 295:,.0f} a step; the table has {stats.memory / 1e6:.0f} MB"
    report(
        f"its misses / those of LRU with {cached:,} rows", missed / lru_misses(batches[:595], cached, 300), 1, details
    )


def half_precision():
    rows, rule = 4_000_000, ph.rules.RowwiseAdagrad()
    with training(rows, rule, "bfloat16") as half, training(rows, rule) as full:
        batches = [rng.choice(rows, BATCH, replace=False) for _ in range(100)]
        times = side_by_side(*(stepper(worker, table, batches) for _, worker, table, _ in (half, full)))
        sizes = [memory_of(cluster.status().servers[0].pid) - idle for cluster, _, _, idle in (half, full)]
    report("a bfloat16 table's memory / a float32 one's", sizes[0] / sizes[1], 0.6, f"{sizes[0] / 1e6:.0f} MB")
    report("its step / a float32 one's", times[0] / times[1], 1.1, f"{times[0] * 1e3:.2f} ms")


def own_memory(small, large, options):
    """What a process grows by, once the libraries and the kernels are in its memory. The page cache is not its own."""
    ph.load(small, **options)["t"].pull(np.arange(BATCH))
    before, table = memory_of("self", "RssAnon"), ph.load(large, **options)["t"]
    table.pull(np.arange(BATCH))
    return memory_of("self", "RssAnon") - before


def serving():
    rows, kinds = 2_000_000, {"mapped": ({"mmap": True}, 0.2), "8-bit": ({"dtype": "int8"}, 0.42)}
    with tempfile.TemporaryDirectory(dir=".") as small, tempfile.TemporaryDirectory(dir=".") as large:
        for count, folder in ((10, small), (rows, large)):
            with training(count, ph.rules.RowwiseAdagrad()) as (cluster, *_):
                cluster.save(folder)

        def timer(table, count):
            def timed():
                ids, start = rng.integers(rows, size=count), time.perf_counter()
                table.pull(ids)
                return time.perf_counter() - start

            return timed

        plain = ph.load(large, state=False)["t"]
        for kind, (options, most) in kinds.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
                used = other.submit(own_memory, small, large, options).result()
            report(f"the memory of the {kind} model / its rows", used / (4 * DIM * rows), most, f"{used / 1e6:.0f} MB")
            (table := ph.load(large, **options)["t"]).pull(np.arange(rows))
            for count in (1, 500, BATCH):
                ours, usual = side_by_side(timer(table, count), timer(plain, count))
                report(f"its warm read of {count:,} / a float32 model's", ours / usual, 2, f"{ours * 1e6:.0f} µs")


if __name__ == "__main__":
    main(__doc__, capacity, speed, half_precision, serving)

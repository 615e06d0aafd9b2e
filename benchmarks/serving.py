"""Saving, deltas and followers with a table of 1 GB in training, each as a ratio to its target. Exits 1 on a miss.

It needs about 4 GB of memory and 3 GB in the temporary folder. `reads` also needs `redis-server` and redis-py.
"""

import contextlib
import itertools
import json
import multiprocessing
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from measuring import main, report, rng, side_by_side

import paramhub as ph

ROWS, DIM, BATCH = 4_000_000, 32, 4096  # With Adagrad's state, that is 1,024 MB.
GRADS = rng.random((BATCH, DIM), np.float32)
DELTA_SECONDS = 0.5


@contextlib.contextmanager
def training(checkpoints=None, rows=ROWS, **options):
    """Gives a cluster, and a function that takes one step with some ids and returns its seconds."""
    with ph.Cluster(workers=1, checkpoints=checkpoints) as cluster, cluster.connect() as worker:
        table = worker.table("items", DIM, ph.rules.Adagrad(), ph.init.Normal(), **options)
        for start in range(0, rows, 100_000):
            ids = np.arange(start, min(start + 100_000, rows))
            table.assign(ids, np.full((len(ids), DIM), 0.5, np.float32))

        def step(ids):
            start = time.perf_counter()
            table.pull(ids)
            table.push(ids, GRADS)
            worker.step()
            table.pull(ids[:64])  # This returns once the server has applied the step.
            return time.perf_counter() - start

        yield cluster, step


def with_deltas(folder):
    return training(ph.Checkpoints(folder, every=10**9, delta_seconds=DELTA_SECONDS))


def server_of(cluster):
    return psutil.Process(cluster.status().servers[0].pid)


def forget_peak(process):
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return process.memory_info().rss


def peak(process):
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


def other_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def saving():
    """Steps go on at full speed, on rows from all over the table."""
    with tempfile.TemporaryDirectory() as folder, training() as (cluster, step), ThreadPoolExecutor(1) as thread:
        usual = np.median([step(rng.integers(ROWS, size=BATCH)) for _ in range(200)])
        before, start, steps = forget_peak(server := server_of(cluster)), time.perf_counter(), []
        save = thread.submit(cluster.save, folder)
        while not save.done():
            steps.append(step(rng.integers(ROWS, size=BATCH)))
        save.result()
        seconds, extra = time.perf_counter() - start, peak(server) - before
    details = f"{max(steps) * 1e3:.0f} ms in {seconds:.2f} s; {len(steps)} steps, usually of {usual * 1e3:.1f} ms"
    report("the longest step during a save / the save", max(steps) / seconds, 0.1, details)
    details = f"the mean is {np.mean(steps) / usual:.2f} times"
    report("the median step during a save / a usual one", np.median(steps) / usual, 2, details)
    report("extra memory during a save / 300 MB", extra / 300e6, 1, f"{extra / 1e6:.0f} MB")


def hot_ids():
    """Ids from 0.5 % of the rows, which are others every half second: 1 % of the rows a second."""
    hot = np.arange(ROWS // 200) * 200 + int(time.monotonic() / DELTA_SECONDS) % 200
    return hot[rng.integers(len(hot), size=BATCH)]


def steps_for(seconds, step, history=None):
    end, times = time.monotonic() + seconds, []
    while time.monotonic() < end:
        times.append(step(ids := hot_ids()))
        if history is not None:
            history.append((time.monotonic(), ids.astype(np.int32)))
    return times


def watch(folder, stop):
    """When a follower first had each round that it saw."""
    seen = {}
    with ph.follow(folder) as follower:
        while True:
            with follower.read() as model:
                seen.setdefault(model.round, time.monotonic())
                if stop.exists() and model.round >= int(stop.read_text()):
                    return seen
            stop.with_name("ready").touch()
            time.sleep(0.005)


def manifests(folder):
    return [json.loads(file.read_text())["model"] for file in sorted(Path(folder).glob("deltas/*/manifest.json"))]


def settle(cluster, step, folder):
    """Waits until the deltas that hold the filling of the table are written."""
    step(hot_ids())
    while not (found := manifests(folder)) or found[-1]["round"] < cluster.status().round:
        time.sleep(0.1)


def delta_cost():
    with tempfile.TemporaryDirectory() as folder, training() as (_, plain), with_deltas(folder) as (cluster, step):
        settle(cluster, step, folder)
        writing, without = [], []
        for _ in range(4):
            writing += steps_for(2, step)
            settle(cluster, step, folder)  # Otherwise the last delta would slow the other cluster.
            without += steps_for(2, plain)
    slow, fast = np.mean(writing), np.mean(without)
    report("the mean step with deltas / without", slow / fast, 1.25, f"{slow * 1e3:.2f} against {fast * 1e3:.2f} ms")


def freshness():
    with tempfile.TemporaryDirectory() as temporary, other_process() as other:
        folder, stop, history = Path(temporary, "checkpoints"), Path(temporary, "stop"), []
        with with_deltas(folder) as (cluster, step):
            settle(cluster, step, folder)
            watching, first = other.submit(watch, folder, stop), cluster.status().round
            while not (stop.with_name("ready").exists() or watching.done()):
                time.sleep(0.1)
            steps_for(15, step, history)
            stop.with_name("draft").write_text(str(first + len(history)))
            stop.with_name("draft").rename(stop)
            seen = watching.result()
            deltas = [model for model in manifests(folder) if model["round"] > first]
            folders = [folder / "deltas" / f"{model['lineage']['deltas']:09}" for model in deltas]
            written = sum(file.stat().st_size for each in folders for file in each.rglob("*") if file.is_file())
    arrivals = np.array(list(seen.values()))[np.searchsorted(list(seen), first + 1 + np.arange(len(history)))]
    median, late = np.percentile(arrivals - [when for when, _ in history], [50, 99])
    details = f"{late:.2f} s; the median is {median:.2f} s, of {len(history):,} steps"
    report("a step's way to a follower, 99th percentile / 1.5 s", late / 1.5, 1, details)
    edges = [0, *(model["round"] - first for model in deltas)]
    spans = [history[start:end] for start, end in itertools.pairwise(edges) if start < end]
    changed = sum(len(np.unique(np.concatenate([ids for _, ids in span]))) for span in spans) * (8 + 2 * 4 * DIM)
    details = f"{written / 1e6:.0f} MB in {len(deltas)} deltas"
    report("the deltas' bytes / changed rows with ids and state", written / changed, 1.2, details)


def read_until(folder, ready, round):
    """The seconds of each small read, until the follower has this round and has had time to merge it."""
    times, end = [], np.inf
    with ph.follow(folder) as follower:
        with follower.read() as model:
            model["items"].pull([0]), model["items"].contains([0])
        ready.touch()
        while time.monotonic() < end:
            ids, start = rng.integers(ROWS, size=500), time.perf_counter()
            with follower.read() as model:
                model["items"].pull(ids)
                if model.round >= round:
                    end = min(end, time.monotonic() + 5)
            times.append(time.perf_counter() - start)
            time.sleep(0.001)
    return times


def large_delta():
    """One delta changes half of the rows and adds as many, so that the index grows too. No trainer runs meanwhile."""
    with tempfile.TemporaryDirectory() as temporary, other_process() as other:
        folder, ready = Path(temporary, "checkpoints"), Path(temporary, "ready")
        rarely = ph.Checkpoints(folder, delta_seconds=10**6)
        with training(rarely):
            pass
        with ph.Cluster(1, checkpoints=rarely) as cluster:
            worker = cluster.connect()
            for ids in np.array_split(np.arange(ROWS // 2, ROWS * 3 // 2), 40):
                worker.table("items").push(ids, np.ones((len(ids), DIM), np.float32))
                worker.step()
        (folder / "deltas").rename(Path(temporary, "deltas"))
        reading = other.submit(read_until, folder, ready, 40)
        while not (ready.exists() or reading.done()):
            time.sleep(0.1)
        Path(temporary, "deltas").rename(folder / "deltas")
        median, late, longest = np.percentile(reading.result(), [50, 99, 100]) * 1e3
    details = f"{longest:.1f} ms; the median is {median:.2f} ms, and the 99th percentile {late:.1f} ms"
    report("a follower's longest read during a delta of 1 GB / 20 ms", longest / 20, 1, details)


def memory_of(follows, small, large):
    """What a process grows by, once the libraries and the kernels are in its memory."""
    me = psutil.Process()
    ph.load(small, state=False)["items"].pull([1])
    before = me.memory_info().rss
    with ph.follow(large).read() if follows else contextlib.nullcontext(ph.load(large, state=False)) as model:
        assert len(model["items"]) == ROWS
        return me.memory_info().rss - before


def memory():
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        with training(rows=10) as (cluster, _):
            cluster.save(small)
        with with_deltas(large) as (cluster, step):
            steps_for(3, step)
            settle(cluster, step, large)
            for follows, what in ((True, "a follower"), (False, "ph.load(state=False)")):
                with other_process() as other:
                    used = other.submit(memory_of, follows, small, large).result()
                report(f"memory of {what} / values and ids", used / ROWS / (8 + 4 * DIM), 1.4, f"{used / 1e6:.0f} MB")


@contextlib.contextmanager
def redis_with(table, ids):
    import redis

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            next(line for line in server.stdout if b"Ready to accept" in line)
            client = redis.Redis("127.0.0.1", port)
            for some in np.array_split(ids, 50):
                client.mset(dict(zip(some.tolist(), map(bytes, table.pull(some)), strict=True)))
            yield client
        finally:
            server.kill()


def reads():
    """Both give an array of rows. Redis holds only the eighth of the rows that is asked for."""
    known = np.arange(0, ROWS, 8)
    with tempfile.TemporaryDirectory() as folder:
        with training() as (cluster, _):
            cluster.save(folder)
        with ph.follow(folder) as follower:

            def from_follower(ids):
                with follower.read() as model:
                    return model["items"].pull(ids)

            def from_redis(ids):
                return np.frombuffer(b"".join(client.mget(ids.tolist())), np.float32).reshape(-1, DIM)

            def timer(read, count):
                def timed():
                    ids, start = known[rng.integers(len(known), size=count)], time.perf_counter()
                    read(ids)
                    return time.perf_counter() - start

                return timed

            with follower.read() as model, redis_with(model["items"], known) as client:
                assert np.array_equal(from_follower(known[:500]), from_redis(known[:500]))
                for count, most in ((500, 0.1), (1, 1)):
                    ours, theirs = side_by_side(timer(from_follower, count), timer(from_redis, count), each=50)
                    details = f"{ours * 1e6:.0f} against {theirs * 1e6:.0f} µs"
                    report(f"a follower's read of {count} / redis-py's MGET", ours / theirs, most, details)


def expiry():
    """Every id is new, and lives for 500 rounds: 2 million rows at a time, of the 25 million that pass."""
    with training(rows=0, expire_after=500) as (cluster, step):
        sizes = []
        for _ in range(3):
            for _ in range(2000):
                step(rng.integers(2**62, size=BATCH))
            sizes.append(server_of(cluster).memory_info().rss)
    details = ", ".join(f"{size / 1e6:.0f}" for size in sizes) + " MB"
    report("memory after 6,000 rounds of new ids / after 2,000", sizes[-1] / sizes[0], 1.05, details)


if __name__ == "__main__":
    main(__doc__, saving, delta_cost, freshness, large_delta, memory, reads, expiry)

"""Memory, large models and many workers. It needs about 14 GB of memory and 5 GB of disk. Exits 1 on a miss."""

import itertools
import logging
import os
import selectors
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from measuring import BATCH, DIM, GRADS, filled, known_ids, main, new_ids, report, side_by_side, stepper

import paramhub as ph
from paramhub._protocol import control
from paramhub._transport.credentials import Credentials
from paramhub._transport.endpoint import Endpoint, answers
from paramhub._transport.membership import Membership

ROW_BYTES = 2 * 4 * DIM  # with Adagrad's state


def resident(pid):
    """Bytes now, and at the peak since the last call."""
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return [int(status[key].split()[0]) * 1024 for key in ("VmRSS", "VmHWM")]


def memory():
    rows = 20_000_000
    with ph.Cluster(1) as large, ph.Cluster(1) as small, large.connect() as first, small.connect() as second:
        tables = filled(first, "t", rows), filled(second, "t", rows // 10)
        steps = stepper(first, tables[0], known_ids(rows)), stepper(second, tables[1], known_ids(rows // 10))
        slow, quick = side_by_side(*steps)
        now, peak = resident(large.status().servers[0].pid)
    report("resident memory / 20 million rows and their state", now / rows / ROW_BYTES, 1.3, f"{now / 1e9:.2f} GB")
    report("its peak while growing / the same", peak / rows / ROW_BYTES, 1.5, f"{peak / 1e9:.2f} GB")
    report("a step at 20 million rows / at 2 million", slow / quick, 1.3, f"{slow * 1e3:.2f} ms")


def growth():
    """Every id is new. A step that stalls would be one in which the index or the rows move."""
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        step = stepper(worker, filled(worker, "t", 0, ph.rules.SGD(lr=0.1)), new_ids)
        times = [step() for _ in range(50_000_000 // BATCH)][3:]  # The first ones load the kernels.
    early = max(times[: len(times) // 10])
    details = f"{max(times) * 1e3:.0f} against {early * 1e3:.0f} ms; the median is {np.median(times) * 1e3:.1f} ms"
    report("the longest step on the way to 50 million rows / to 5 million", max(times) / early, 2, details)


def many_tables():
    """Their sizes are spread evenly, on a logarithmic scale, from 10,000 to a million rows."""
    sizes = np.geomspace(10**4, 10**6, 40).astype(int)
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        stepper(worker, filled(worker, "first", 1), known_ids(BATCH))()
        before = resident(pid := cluster.status().servers[0].pid)[0]
        for number, rows in enumerate(sizes):
            filled(worker, f"t{number}", rows)
        used = resident(pid)[0] - before
    report("memory of forty tables / their rows and state", used / sizes.sum() / ROW_BYTES, 1.3, f"{used / 1e6:.0f} MB")


def endless_stream():
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        table, sizes = filled(worker, "t", 0, min_count=2, max_rows=500_000), []
        for _ in range(2):
            for _ in range(500):
                for ids in (new_ids(), twice := new_ids(), twice):
                    table.push(ids, GRADS)
                    worker.step()
            sizes.append(resident(cluster.status().servers[0].pid)[0])
    report(
        "a bounded table's memory after 32 million ids / after 16",
        sizes[1] / sizes[0],
        1.02,
        f"{sizes[1] / 1e6:.0f} MB",
    )


def drop_from_cache(folder):
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(action, *args):
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


def saving():
    def write(file):
        with file.open("wb") as stream:
            stream.write(payload)
            os.fsync(stream.fileno())

    def load(cold):
        with ph.Cluster(1) as fresh:
            pid = fresh.status().servers[0].pid
            if cold:
                drop_from_cache(folder)
            seconds, (now, peak) = timed(fresh.load, folder / "model"), resident(pid)
            extras.append(peak - now)
        return seconds

    def read(cold):
        if cold:
            drop_from_cache(folder)
        return timed((folder / "plain").read_bytes)

    rows = 10**9 // (ROW_BYTES + 8)
    payload = np.random.default_rng(0).bytes(10**9)
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name)
        with ph.Cluster(1) as cluster, cluster.connect() as worker:
            filled(worker, "t", rows)
            before, _ = resident(pid := cluster.status().servers[0].pid)
            measures = (lambda: timed(cluster.save, folder / "model")), lambda: timed(write, folder / "plain")
            save, plain = side_by_side(*measures, turns=3, each=1)
            extras = [resident(pid)[1] - before]
        report("saving 1 GB / writing and syncing it", save / plain, 2, f"{save:.2f} s against {plain:.2f} s")
        for cold, where in ((True, "disk"), (False, "the page cache")):
            ours, plain = side_by_side(lambda: load(cold), lambda: read(cold), turns=3, each=1)  # noqa: B023
            report(f"loading 1 GB / reading it, from {where}", ours / plain, 2, f"{ours:.2f} s against {plain:.2f} s")
    report("extra memory to save or load / 200 MB", max(extras) / 200e6, 1, f"{max(extras) / 1e6:.0f} MB")


def over_2_gib():
    size, dim = 2**29 + 12_345, 1024
    rows, probe = size // dim + 1, np.array([0, 2**28, 2**29 - 1, 2**29, size - 1])
    for kind in ("tensor", "table"):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            values = np.zeros(size if kind == "tensor" else rows * dim, np.float32)
            with (
                ph.Cluster(1, 1, transport="tcp" if kind == "table" else "auto") as cluster,
                cluster.connect() as worker,
            ):
                tensor = kind == "tensor" and worker.tensor("w", values, ph.rules.SGD(lr=1))
                values[probe] = [1, 2, 3, 4, 5]
                if tensor:
                    tensor.push(values)
                else:
                    worker.table("w", dim, ph.rules.SGD(lr=1)).push(np.arange(rows), values.reshape(rows, dim))
                worker.step()
                cluster.save(folder)
            with ph.Cluster(1, 2) as cluster:
                cluster.load(folder)
                loaded = cluster["w"].pull() if tensor else cluster["w"].pull(np.arange(rows)).reshape(-1)
        report(f"wrong values of a {kind} over 2 GiB, trained and loaded", np.count_nonzero(loaded + values), 0, "")


def many_workers():
    def work(worker):
        table = worker.table("t", DIM, ph.rules.Add())
        for _ in range(50):
            table.push(np.arange(1000), np.ones_like(table.pull(np.arange(1000))))
            worker.step()

    with ph.Cluster(workers=32, servers=4) as cluster:
        seconds = timed(cluster.run, work)
        wrong = np.count_nonzero(cluster["t"].pull(np.arange(1000)) != 32 * 50)
        report("wrong values after 32 workers on 4 servers", wrong, 0, f"{seconds:.1f} s, start-up included")
        processes = [psutil.Process(), *psutil.Process().children()]
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(20)
        used = (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / 20
    report("cores that an idle cluster of 4 servers uses", used, 0.01, "")


def commits():
    logging.getLogger("paramhub").setLevel(logging.ERROR)  # the clients end in the middle of a commit
    for sync in (ph.ASP(), ph.SSP(staleness=2), ph.BSP()):
        turns = [[commit_cost(clients, sync) for clients in (16, 256)] for _ in range(5)]
        (few, _), (many, rate) = np.median(turns, axis=0)
        details = f"{many * 1e6:.0f} µs of the coordinator's time; {rate:,.0f} commits a second"
        report(f"a commit among 256 clients / among 16, {type(sync).__name__}", many / few, 1.25, details)


def commit_cost(clients, sync, count=20_000):
    """Light clients in one thread. They stage nothing, but each round still goes to the server."""
    with ph.Cluster(clients, 1, sync) as cluster, selectors.DefaultSelector() as selector:
        endpoint = Endpoint(cluster.address, Credentials(cluster.token))
        numbers = itertools.count(1)

        def commit(channel, member):
            number = next(numbers)
            channel.send(control.Call((member.number, 0, number), control.Commit(number, 0, 1.0, [])))

        for rank in range(clients):
            member = Membership(endpoint, "worker", rank)
            member.wait_for_servers()
            selector.register((channel := member.calls.dial()).socket, selectors.EVENT_READ, (channel, member))
        coordinator = psutil.Process(cluster.status().coordinator.pid)
        used, start, done = -sum(coordinator.cpu_times()[:2]), time.perf_counter(), 0
        for key in selector.get_map().values():
            commit(*key.data)
        while done < count:
            for key, _ in selector.select():
                done += key.data[0].receive(answers).applied
                commit(*key.data)
        return (used + sum(coordinator.cpu_times()[:2])) / done, done / (time.perf_counter() - start)


if __name__ == "__main__":
    main(__doc__, memory, growth, many_tables, endless_stream, saving, over_2_gib, many_workers, commits)

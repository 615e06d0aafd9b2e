"""Decay, functions over two tensors and secure rounds, each beside the plain way."""

import time

import numpy as np
import psutil
from measuring import DIM, filled, known_ids, main, report, rng, side_by_side, stepper

import paramhub as ph


def timed(call):
    def measure():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return measure


def decay():
    rows, decay = 20_000_000, ph.Decay(l2=1e-5, l1=1e-6)
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        tables = filled(worker, "plain", rows), filled(worker, "decays", rows, decay=decay)
        without, with_decay = side_by_side(*(stepper(worker, table, known_ids(rows)) for table in tables))
    report("a step with decay / without, at 20 million rows", with_decay / without, 1.15, f"{without * 1e3:.2f} ms")


def decay_precision():
    """Row k is pushed in every 10**k-th round."""
    l2, l1, periods = 1e-5, 1e-6, 10 ** np.arange(7)
    eager = rng.normal(size=(len(periods), DIM)).astype(np.float32).astype(np.float64)
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        table = worker.table("t", DIM, ph.rules.Add(), decay=ph.Decay(l2, l1))
        table.assign(np.arange(len(periods)), eager)
        for round in range(100_000):
            ids = np.flatnonzero(round % periods == 0)
            table.push(ids, pushed := 1e-3 * rng.standard_normal((len(ids), DIM), np.float32))
            worker.step()
            eager[ids] += pushed
            eager = np.sign(eager) * np.maximum(0, np.abs(eager) * (1 - l2) - l1)
        errors = np.abs(table.pull(np.arange(len(periods))) - eager).max(1)
    details = "by row: " + " ".join(f"{error:.0e}" for error in errors)
    report("the largest error after 100,000 rounds / 1e-5", errors.max() / 1e-5, 1, details)


def vectors():
    x, y = rng.standard_normal((2, 25_000_000), np.float32)
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        a, b = worker.tensor("a", x, ph.rules.Add()), worker.tensor("b", y, ph.rules.Add())
        for name, ours, numpys in [
            ("dot", lambda: a.compute(ph.functions.dot, other=b), lambda: x @ y),
            ("axpy", lambda: a.compute(ph.functions.axpy, alpha=2.0, other=b), lambda: np.add(x, 2 * y, out=x)),
        ]:
            ours, numpys = side_by_side(timed(ours), timed(numpys), turns=4, each=8)
            report(f"{name} on 100 MB / NumPy's", ours / numpys, 1.3, f"{ours * 1e3:.1f} ms against {numpys * 1e3:.1f}")
        assert not cluster.stats().counters["bytes_pulled"]


def rounds(worker, kinds):
    push = np.random.default_rng(worker.rank).uniform(-1, 1, 1_000_000).astype(np.float32)

    def round_of(secure):
        tensor = worker.tensor(f"secure={secure}", np.zeros_like(push), ph.rules.Replace(), secure=secure)
        return timed(lambda: (tensor.push(push), worker.prefetch(tensor), worker.step(), tensor.pull()))

    return side_by_side(*map(round_of, kinds), turns=5, each=6)


def secure():
    def loopback_bytes(cluster, secure):
        """All that any process sends, with keys and shares."""
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        cluster.run(rounds, [secure])
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before

    with ph.Cluster(8, transport="tcp") as cluster:
        plain, masked = cluster.run(rounds, [False, True])[0]
        details = f"{masked * 1e3:.0f} ms against {plain * 1e3:.0f}"
        report("a secure round of 8 workers and a million values / plain", masked / plain, 4, details)
        report("its bytes / a plain round's", loopback_bytes(cluster, True) / loopback_bytes(cluster, False), 1.1, "")


if __name__ == "__main__":
    main(__doc__, decay, decay_precision, vectors, secure)

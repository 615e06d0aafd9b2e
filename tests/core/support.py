"""Workers as threads, which cost far less than processes, and ways to wait for what other processes do."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psutil


def in_threads(cluster, workers, function):
    """Like `cluster.run`."""

    def work(worker):
        with worker:
            return function(worker)

    with ThreadPoolExecutor(workers) as threads:
        return list(threads.map(work, [cluster.connect(rank) for rank in range(workers)]))


def until(condition):
    """Ends with the test's own time limit at the latest."""
    while not (result := condition()):
        time.sleep(0.01)
    return result


def running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def contents(table):
    return {int(key): row.tolist() for ids, rows in table.chunks() for key, row in zip(ids, rows, strict=True)}

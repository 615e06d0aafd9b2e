"""A sparse step on Ray and on Spark, against the local engine's on the same transport.

Two clusters of one worker and one server are up at once, and their workers take turns, so that a noisy machine affects
both alike. Ray and Spark are the local ones that the engines start.
"""

import os
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from measuring import filled, known_ids, main, report, side_by_side, stepper

import paramhub as ph

ROWS = 1_000_000
STEPS_A_TURN = 10


def step_on_request(worker, path):
    step = stepper(worker, filled(worker, "rows", ROWS), known_ids(ROWS))
    with socket.socket(socket.AF_UNIX) as driver:
        driver.connect(path)
        while driver.recv(1):
            step()  # wakes the processes up
            driver.sendall(f"{sum(step() for _ in range(STEPS_A_TURN)) / STEPS_A_TURN}".encode())


def seconds_a_step(*clusters):
    def measure(line):
        line.sendall(b"!")
        return float(line.recv(64))

    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as door, ThreadPoolExecutor() as pool:
        door.bind(path := f"{folder}/door")
        door.listen()
        door.settimeout(120)
        lines = []
        try:
            for cluster in clusters:
                pool.submit(cluster.run, step_on_request, path)
                lines.append(door.accept()[0])
            return side_by_side(*(lambda line=line: measure(line) for line in lines), turns=100, each=1)
        finally:
            for line in lines:
                line.close()


def compare(engine):
    for transport in ("auto", "tcp"):
        start = time.perf_counter()
        with ph.Cluster(1, 1, engine=engine, transport=transport) as remote:
            remote.run(lambda worker: worker.step())
            started = time.perf_counter() - start
            with ph.Cluster(1, 1, transport=transport) as local:
                ours, theirs = seconds_a_step(local, remote)
        details = f"{theirs * 1e3:.2f} ms and {ours * 1e3:.2f} ms; {started:.1f} s to a first run's end"
        report(f"a sparse step on {engine} / local, transport={transport}", theirs / ours, 1.2, details)


def ray():
    compare("ray")


def spark():
    compare("spark")


if __name__ == "__main__":
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    main(__doc__, ray, spark)

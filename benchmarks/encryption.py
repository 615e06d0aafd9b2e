"""The checks of `multi_host.py` that search the traffic between hosts, and time its encryption."""

import contextlib
import os
import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from hosts import HOSTS, hosts_of, shell, spark_builder, start_on, start_ray

import paramhub as ph

# Each array repeats one float32, so that any eight bytes of it can be searched for.
SECRETS = {"initial": 1234.5677, "pushed": 0.76543212, "pulled": np.float32(1234.5677) + np.float32(0.76543212) * 2}
SECRET_JOB = """
import numpy as np, paramhub as ph

def train(worker, initial, pushed):
    dense = worker.tensor("dense", initial, rule=ph.rules.Add())
    rows = worker.table("rows", dim=100, rule=ph.rules.Add(), init=ph.init.Zeros())
    if worker.rank == 0:
        rows.assign(np.arange(500), initial.reshape(500, 100))
    worker.barrier()
    dense.push(pushed), rows.push(np.arange(500), pushed.reshape(500, 100))
    worker.step()
    return np.concatenate([dense.pull(), rows.pull(np.arange(500)).ravel()])
"""


def secret_job():
    """A job for two workers, its arguments, and what each worker must return."""
    exec(SECRET_JOB, job := {"__name__": "job"})
    initial, pushed, pulled = (np.full(50_000, value, np.float32) for value in SECRETS.values())
    return job["train"], (initial, pushed), np.tile(pulled, 2)


def capture(job):
    """Runs `job(encrypt)`, which returns the token, and searches every packet to or from this host.

    Without encryption the search must find each kind of value, which shows that it can.
    """
    sol_packet, packet_statistics = 263, 6

    def record(tap, packets):
        while not done or packets[-1]:
            try:
                packets.append(tap.recv(1 << 17))
            except TimeoutError:
                packets.append(b"")

    shell("tc qdisc add dev eth0 root tbf rate 8mbit burst 16k latency 10s")  # Bursts would overflow the tap's buffer.
    shell(f"tc -n {HOSTS[1]} qdisc add dev eth0 root tbf rate 8mbit burst 16k latency 10s")
    for encrypt in (True, False):
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap, ThreadPoolExecutor() as threads:
            tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 26)
            tap.bind(("eth0", 3))  # every protocol
            tap.settimeout(0.2)
            done, packets = False, [b""]
            threads.submit(record, tap, packets)
            try:
                token = job(encrypt)
            finally:
                done = True
            threads.shutdown()
            _, dropped = struct.unpack("II", tap.getsockopt(sol_packet, packet_statistics, 8))
        seen = b"".join(packets)
        found = [kind for kind, value in SECRETS.items() if np.full(2, value, np.float32).tobytes() in seen]
        print(f"encrypt={encrypt}: {len(seen):,} bytes, {dropped} packets missed, values found: {found}")
        assert len(seen) > 400_000 and found == ([] if encrypt else list(SECRETS))
        assert not encrypt or (token.encode() not in seen and not dropped)


def capture_by_hand():
    """No value of the model crosses the network in the clear: between workers, servers, replicas and a reader."""
    os.environ["PARAMHUB_TOKEN"] = os.urandom(16).hex()
    train, arguments, expected = secret_job()

    def work(rank):
        with ph.connect(rank=rank) as worker:
            return train(worker, *arguments)

    def job(encrypt):
        options = f"--listen {HOSTS[1]}:7400 --servers 2 --replicas 2 {'' if encrypt else '--no-encrypt'}"
        first = start_on(HOSTS[1], f"exec paramhub serve {options}")
        os.environ["PARAMHUB_ADDRESS"] = first.stdout.readline().strip()
        joined = start_on(HOSTS[0], "exec paramhub serve --join $PARAMHUB_ADDRESS")
        with ThreadPoolExecutor() as threads:
            assert all((result == expected).all() for result in threads.map(work, range(2)))
        with ph.attach() as model:
            assert (model["dense"].pull() == expected[0]).all()
        first.terminate()
        assert (first.wait(), joined.wait()) == (0, 0)
        return os.environ["PARAMHUB_TOKEN"]

    capture(job)


def capture_on(engine):
    """The same on a scheduler, where the job's arguments and its results cross the network too."""
    train, arguments, expected = secret_job()

    def job(encrypt):
        with ph.Cluster(2, 2, engine=engine, replicas=2, timeout=120, encrypt=encrypt) as cluster:
            assert set(hosts_of(cluster.status().servers)) == set(HOSTS[:2])
            assert all((result == expected).all() for result in cluster.run(train, *arguments))
            assert (cluster["dense"].pull() == expected[0]).all()
            return cluster.token

    capture(job)


def capture_ray():
    start_ray(HOSTS[:2], cpus=2)
    capture_on("ray")


def capture_spark():
    builder = spark_builder(f"spark://{HOSTS[0]}:7077", HOSTS[0])
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"}
    deploy = "exec $SPARK_HOME/bin/spark-class org.apache.spark.deploy"
    start_on(HOSTS[0], f"{deploy}.master.Master --host {HOSTS[0]} &> master.log")
    for host in HOSTS[:2]:
        worker = f"{deploy}.worker.Worker --host {host} --cores 2 --work-dir work-{host} spark://{HOSTS[0]}:7077"
        start_on(host, f"SPARK_LOCAL_IP={host} {worker} &> {host}.log")
    with builder.getOrCreate():
        capture_on("spark")


def encryption_cost():
    """The CPU time of steps from one host to a server on another, with and without TLS, taking turns."""
    from measuring import BATCH, filled, known_ids, stepper

    def steps_of(worker):
        table, tensor = filled(worker, "rows", 1_000_000), worker.tensor("dense", gradient, ph.rules.SGD(lr=0.1))

        def small():
            table.push([1], table.pull([1]))
            worker.step()

        def dense():
            tensor.push(gradient)
            worker.step()
            tensor.pull()

        return {"one row": small, f"{BATCH:,} rows": stepper(worker, table, known_ids(1_000_000)), "40 MB": dense}

    def cpu_ms(step, server):
        """The CPU time of a step in the worker, the server and the coordinator together."""
        # Linux numbers the CPU clock of a process in this way. It is finer than the ticks that psutil reads.
        clocks = [~each.pid << 3 | 2 for each in (psutil.Process(), server, *server.children())]
        step()  # wakes the processes up
        before, end, count = sum(map(time.clock_gettime, clocks)), time.monotonic() + 0.5, 0
        while time.monotonic() < end:
            step()
            count += 1
        return 1e3 * (sum(map(time.clock_gettime, clocks)) - before) / count

    os.environ["PARAMHUB_TOKEN"], gradient = "secret", np.ones(10_000_000, np.float32)
    with contextlib.ExitStack() as workers:
        sides = []
        for option in ("--no-encrypt", ""):
            serve = start_on(HOSTS[1], f"exec paramhub serve --listen {HOSTS[1]}:0 --workers 1 {option}")
            worker = workers.enter_context(ph.connect(serve.stdout.readline().strip()))
            sides.append((steps_of(worker), psutil.Process(serve.pid)))
        for name in sides[0][0]:
            turns = np.array([[cpu_ms(steps[name], server) for steps, server in sides] for _ in range(30)])
            plain, secure = np.median(turns, axis=0)
            low, ratio, high = np.quantile(turns[:, 1] / turns[:, 0], [0.25, 0.5, 0.75])
            print(f"{name}: {plain:.2f} ms plain, {secure:.2f} ms with TLS; {ratio:.2f} times ({low:.2f}-{high:.2f})")

"""A worker behind a slow link: how many round trips a step takes, and how long a dense step takes on a thin line.

The worker lives in a network namespace of its own, which takes `unshare`. It reaches the cluster only through a relay
here, which delays and paces each direction of each connection. The round trips are the time that a delay of 40 ms adds
to a step with 26 tables and a tensor, divided by that delay; the relay reads about 3 % high. The dense step pushes and
pulls 10 MB at 100 Mb/s. For streaming, the line is set so that a whole round takes half as long as its local steps.
The exit status is 1 on a miss.
"""

import copy
import fcntl
import itertools
import os
import queue
import secrets
import socket
import statistics
import struct
import subprocess
import sys
import threading
import time

import measuring
import numpy as np
from peers import workload as wl

import paramhub as ph

ROUND_TRIP, THIN_LINE = 0.04, 100e6 / 8  # seconds; bytes a second
TABLES, DENSE = 26, 2_500_000
SIOCSIFFLAGS, LOOPBACK_UP = 0x8914, 0x49
MAX_CONNECTIONS = 32
LAYERS, WIDTH, PERIOD = 8, 256, 32


def hand_over_listeners(channel: int, ports: list[int]) -> None:
    """Listens on the cluster's ports in this process's namespace, and gives the sockets to the relay outside it."""
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", LOOPBACK_UP))
    listeners = [socket.create_server((wl.HOST, port)) for port in ports]
    with socket.socket(fileno=channel) as parent:
        socket.send_fds(parent, [b"-"], [listener.fileno() for listener in listeners])


def work(case: str) -> None:
    rng, times = np.random.default_rng(0), []
    with ph.connect() as worker:
        if case.startswith("dense"):
            tensors = [worker.tensor("w", np.zeros(DENSE), rule=ph.rules.SGD(lr=0.1), bits=int(case[5:]))]
            tables, grad = [], rng.standard_normal(DENSE, np.float32)
        else:
            tensors = [worker.tensor("w", np.zeros(100), rule=ph.rules.SGD(lr=0.1))]
            tables = [worker.table(f"t{i}", dim=4, rule=ph.rules.SGD(lr=0.1)) for i in range(TABLES)]
            grad = np.ones(100, np.float32)
        reads = [[(table, rng.integers(1000, size=32)) for table in tables] for _ in range(10)]
        for now, following in itertools.pairwise(reads):
            start = time.perf_counter()
            if case in ("batched", "prefetched"):
                *rows, _ = worker.pull(*now, *tensors)
            else:
                rows, _ = [table.pull(ids) for table, ids in now], tensors[0].pull()
            if case == "prefetched":
                worker.prefetch(*following, *tensors)
            for (table, ids), each in zip(now, rows, strict=True):
                table.push(ids, each + 1)
            tensors[0].push(grad)
            worker.step()
            times.append(time.perf_counter() - start)
    print(statistics.median(times[3:]))


def local_steps(case: str) -> None:
    """Prints the seconds of a period in plain torch for "local0", and else their share in one with n fragments."""
    import torch

    from paramhub.torch import DistributedOptimizer

    torch.set_num_threads(1)
    model = torch.nn.Sequential(
        *(each for _ in range(LAYERS) for each in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()))
    )
    plain, batch, fragments = copy.deepcopy(model), torch.randn(512, WIDTH), int(case[-1])

    def period(model, optimizer):
        start = time.perf_counter()
        for _ in range(PERIOD):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return time.perf_counter() - start

    with ph.connect() as worker:
        options = {"fragments": fragments, "overlap": PERIOD // fragments} if fragments > 1 else {}
        ours = DistributedOptimizer(torch.optim.Adam(model.parameters()), model, worker, local_steps=PERIOD, **options)
        alone = torch.optim.Adam(plain.parameters())
        period(model, ours), period(plain, alone)
        turns = [
            (period(plain, alone), (period(model, ours), period(model, ours))[1]) for _ in range(3 if fragments else 0)
        ]
    print(statistics.median(a / b for a, b in turns) if fragments else period(plain, alone))


def carry(source: socket.socket, target: socket.socket, delay: float, rate: float) -> None:
    line: queue.Queue[tuple[float, bytes]] = queue.Queue()

    def deliver() -> None:
        with target:
            while True:
                due, data = line.get()
                time.sleep(max(due - time.monotonic(), 0))
                if not data:
                    return
                try:
                    target.sendall(data)
                except OSError:
                    return

    threading.Thread(target=deliver, daemon=True).start()
    free, data = 0.0, b"-"
    while data:
        try:
            data = source.recv(1 << 18)
        except OSError:
            data = b""
        free = max(free, time.monotonic()) + len(data) / rate
        line.put((free + delay, data))


def relay(listener: socket.socket, delay: float, rate: float) -> None:
    for _ in range(MAX_CONNECTIONS):
        near, _ = listener.accept()
        far = socket.create_connection(listener.getsockname())  # the same address, in the cluster's namespace
        for source, target in ((near, far), (far, near)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=carry, args=(source, target, delay, rate), daemon=True).start()


def seconds(case: str, delay: float, rate: float) -> float:
    """The median step of a case."""
    ports = wl.free_port(), wl.free_port()
    env = os.environ | {"PARAMHUB_TOKEN": secrets.token_hex(), "PARAMHUB_ADDRESS": f"{wl.HOST}:{ports[0]}"}
    serve = f"-m paramhub serve --workers 1 --log-level warning --listen {wl.HOST}:{ports[0]} --server-port {ports[1]}"
    ours, theirs = socket.socketpair()
    command = ["unshare", "--map-root-user", "--net", sys.executable, __file__, "--worker", case]
    command += map(str, [theirs.fileno(), *ports])
    with ours, subprocess.Popen([sys.executable, *serve.split()], env=env, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout and server.stdout.readline()
            with theirs:
                worker = subprocess.Popen(
                    command, env=env, text=True, pass_fds=[theirs.fileno()], stdout=subprocess.PIPE
                )
            for fd in socket.recv_fds(ours, 1, len(ports))[1]:
                threading.Thread(target=relay, args=(socket.socket(fileno=fd), delay, rate), daemon=True).start()
            try:
                out, _ = worker.communicate(timeout=200)
            finally:
                worker.kill()
        finally:
            server.terminate()
    if worker.returncode:
        sys.exit(f"{case} failed")
    return float(out)


def round_trips() -> None:
    for case, most in ("separate", 31), ("batched", 3.5), ("prefetched", 2.5):
        trips = (seconds(case, ROUND_TRIP / 2, 1e12) - seconds(case, 0, 1e12)) / ROUND_TRIP
        assert trips > 0.9, "the worker got around the relay"
        measuring.report(f"Round trips a step, with {case} pulls", trips, most, "")


def bits() -> None:
    full = seconds("dense32", 0.001, THIN_LINE)
    for count, speedup in (8, 3.3), (2, 10):
        ratio = seconds(f"dense{count}", 0.001, THIN_LINE) / full
        details = f"{1 / ratio:.1f} times as fast as {full:.2f} s"
        measuring.report(f"A dense step at 100 Mb/s with {count} bits / with 32", ratio, 1 / speedup, details)


def streaming() -> None:
    rate = 2 * 4 * LAYERS * WIDTH**2 / (seconds("local0", 0, 1e12) / 2)
    plain, streamed = (seconds(f"local{fragments}", 0.001, rate) for fragments in (1, 4))
    details = f"computing for {streamed:.0%}; without streaming, for {plain:.0%}"
    measuring.report("Streaming DiLoCo's time / that of its local steps alone", 1 / streamed, 1 / 0.9, details)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        hand_over_listeners(int(sys.argv[3]), [int(port) for port in sys.argv[4:]])
        (local_steps if sys.argv[2].startswith("local") else work)(sys.argv[2])
    else:
        measuring.main(__doc__, round_trips, bits, streaming)

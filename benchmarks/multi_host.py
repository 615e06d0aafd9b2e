"""The checks of deployment that are too slow for the tests. Name some, or run all:

    python benchmarks/multi_host.py [by-hand] [first-serve] [lost-packets] [lost-readers] [ray-node]
                                    [spark-executors] [spark-replicas] [spark-gpus] [own-sessions]
                                    [capture-by-hand] [capture-ray] [capture-spark] [encryption-cost] [packaging]

All but `packaging` run on four hosts, 10.0.0.1 to 10.0.0.4, that are network namespaces with no route out. That takes
`unshare` and iproute2, and every process ends with the check. Scripts and commands come from the docs.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from encryption import capture_by_hand, capture_ray, capture_spark, encryption_cost
from hosts import APART, HOSTS, PROJECT, hosts_of, make_hosts, shell, spark_builder, start_on, start_ray, until
from installing import packaging

import paramhub as ph
from paramhub._protocol import control
from paramhub._transport.endpoint import Endpoint, call_once

PAGE = "".join((PROJECT / "docs" / f"{page}.md").read_text() for page in ("deployment", "ray", "spark", "by-hand"))


def by_hand():
    """The page's two clusters by hand, the second over TLS with each process on a host of its own."""
    for block in re.findall(r"```sh\n(# on .*?)```", PAGE, re.DOTALL):
        servers, launchers = [], []
        for host, script in re.findall(r"# on ([\d.]+).*?\n(.*?)(?:\n\n|\Z)", block, re.DOTALL):
            process = start_on(host, script.replace("paramhub serve", "exec paramhub serve"))
            if "paramhub serve" in script:
                assert process.stdout.readline().startswith(f"{host}:")
            (servers if "paramhub serve" in script else launchers).append(process)
        print(printed := "".join(launcher.communicate()[0] for launcher in launchers))
        assert "worker 0 of 2: 1.000" in printed and "worker 1 of 2: 1.000" in printed
        servers[0].terminate()
        assert [process.wait() for process in servers + launchers] == [0] * len(servers + launchers)
    assert ph.load("saved")["weights"].pull(7)[0] > 0.99


COUNT = """
import pathlib, time, numpy as np, paramhub as ph

def count(worker, stop):
    table, longest = worker.table("counts", dim=1, rule=ph.rules.Add()), 0
    while not pathlib.Path(stop).exists():
        start = time.monotonic()
        table.push(np.arange(100), np.ones((100, 1)))
        worker.step()
        if worker.steps > 5:  # The first ones may compile.
            longest = max(longest, time.monotonic() - start)
        time.sleep(0.01)
    worker.barrier()
    return worker.steps, table.pull(np.arange(100)), longest

if __name__ == "__main__":
    with ph.connect() as worker:
        steps, counts, longest = count(worker, "stop")
    assert (counts == steps).all()
    print(longest)
"""


class ByHand:
    """Servers on the first two hosts, and on the third a worker whose right total is known."""

    def __init__(self, *options):
        os.environ |= {"PARAMHUB_ADDRESS": f"{HOSTS[0]}:7400", "PARAMHUB_TOKEN": "secret"}
        Path("count.py").write_text(COUNT)
        Path("stop").unlink(missing_ok=True)
        self._options = " ".join(options)
        self.first, self.second = self.start_first(), self.join(HOSTS[1])
        self.worker = start_on(HOSTS[2], "exec python count.py 2>&1")
        self.await_steps()

    def start_first(self):
        return self._serve(HOSTS[0], f"--listen {HOSTS[0]}:7400 --workers 1 --servers 2 {self._options}")

    def join(self, host):
        return self._serve(host, f"--join {HOSTS[0]}:7400")

    def status(self):
        return call_once(Endpoint.given(None, None, None, 60), control.GetStatus(), control.Status)

    def await_steps(self):
        first = self.status().round
        until(lambda: self.worker.poll() is not None or self.status().round > first + 10)
        assert self.worker.poll() is None, self.worker.stdout.read()

    def finish(self):
        """Returns the seconds of the longest step, if each step has counted once."""
        self.await_steps()
        Path("stop").touch()
        printed = self.worker.communicate()[0]
        assert self.worker.returncode == 0, printed
        self.first.terminate()
        assert self.first.wait() == 0
        return float(printed)

    def _serve(self, host, options):
        process = start_on(host, f"exec paramhub serve {options}")
        assert process.stdout.readline().startswith(f"{host}:")
        return process


def first_serve():
    """The first `serve` is killed and started again, twice. Its rebuilt server then has to stand in for the other."""
    cluster = ByHand("--replicas 2 --state state --checkpoints saved --checkpoint-every 20")
    for silently in (False, True):
        if silently:  # As when a machine loses power, its peers are told nothing.
            shell("ip link set eth0 down")
        cluster.first.kill()
        cluster.first.wait()
        if silently:
            shell("ss --kill --tcp state all; sleep 3; ip link set eth0 up")
        cluster.first = cluster.start_first()
        until(lambda: cluster.status().copies == 2)
        cluster.await_steps()
    cluster.second.kill()
    until(lambda: cluster.status().copies == 1)
    replacement = cluster.join(HOSTS[3])
    until(lambda: cluster.status().copies == 2)
    print(f"the longest step took {cluster.finish():.1f} s")
    assert replacement.wait() == 0


def lost_packets(timeout=8):
    """The packets between the worker and one server vanish, while both still reach the coordinator."""

    def misdirect(command):
        for host, other in (HOSTS[1:3], HOSTS[2:0:-1]):
            shell(f"ip -n {host} neighbour {command} {other} lladdr 02:00:00:00:00:01 dev eth0")

    cluster = ByHand(f"--replicas 2 --timeout {timeout}")
    misdirect("replace")
    assert cluster.second.wait(3 * timeout) == 1
    print(f"with a replica, the job went on after {(seconds := cluster.finish()):.1f} s; the timeout is {timeout} s")
    assert seconds <= timeout
    misdirect("delete")

    cluster = ByHand(f"--timeout {timeout}")
    misdirect("replace")
    start = time.monotonic()
    said = next(line for line in cluster.worker.stdout if "ClusterLost:" in line)
    print(f"with none, the worker failed after {(seconds := time.monotonic() - start):.1f} s: {said}")
    # Giving up a shard's only holder ends the worker, so it first tries for a whole timeout.
    assert seconds <= 1.5 * timeout and HOSTS[1] in said


READERS = """
import numpy as np, paramhub as ph

idle, busy = ph.attach(), ph.attach()
idle["counts"].pull([1]), busy["counts"].pull([1])
print("reading", flush=True)
while True:
    busy["counts"].pull(np.arange(1_000_000))
"""


def lost_readers(timeout=4):
    """The host of two readers vanishes, one of them idle and one reading. Their threads on the server end."""
    os.environ |= {"PARAMHUB_ADDRESS": f"{HOSTS[0]}:7400", "PARAMHUB_TOKEN": "secret"}
    first = start_on(HOSTS[0], f"exec paramhub serve --listen {HOSTS[0]}:7400 --workers 1 --timeout {timeout}")
    assert first.stdout.readline()
    with ph.connect() as worker:
        worker.table("counts", dim=8, rule=ph.rules.Add())
    Path("readers.py").write_text(READERS)
    assert start_on(HOSTS[1], "exec python readers.py 2> /dev/null").stdout.readline() == "reading\n"

    def links():
        return [each for each in psutil.Process(first.pid).net_connections() if each.raddr[:1] == (HOSTS[1],)]

    assert len(links()) == 2
    threads = psutil.Process(first.pid).num_threads()
    shell(f"tc -n {HOSTS[1]} qdisc add dev eth0 root pfifo limit 0")  # From now on it sends no packet.
    start = time.monotonic()
    until(lambda: not links() and psutil.Process(first.pid).num_threads() <= threads - 2, seconds=5 * timeout)
    print(f"their threads ended after {time.monotonic() - start:.1f} s; the timeout is {timeout} s")


def count_through(fault, cluster):
    """Runs `fault` in the middle of a job whose right total is known."""
    exec(COUNT, job := {"__name__": "job"})
    stop, first = Path("stop").absolute(), cluster.status().round
    with ThreadPoolExecutor() as threads:
        run = threads.submit(cluster.run, job["count"], stop, restarts=1)
        try:
            until(lambda: cluster.status().round > first + 100 and all(each.alive for each in cluster.status().workers))
            fault(cluster.status())
            first = cluster.status().round
            until(lambda: cluster.status().round > first + 100 and all(each.alive for each in cluster.status().workers))
        finally:
            stop.touch()
        steps = sum(each[0] for each in run.result())
    assert (cluster["counts"].pull(np.arange(100)) == steps).all()


def ray_node():
    """Of three nodes, one with a server and a worker vanishes without a word. Its server is rebuilt on another."""
    import ray

    start_ray(HOSTS[:3], cpus=4)

    def await_rebuild(index, pid):
        until(lambda: (now := cluster.status()).servers[index].pid != pid and now.copies == 2)

    def lose_a_node(status):
        lost = max(before := hosts_of(status.servers))  # The driver is on the first host.
        assert len(set(before)) == 2 and lost in hosts_of(status.workers)
        shell(f"ip -n {lost} link set eth0 down")
        start, index = time.monotonic(), before.index(lost)
        for pid in shell(f"ip netns pids {lost}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        await_rebuild(index, status.servers[index].pid)
        after = hosts_of(cluster.status().servers)
        print(f"the servers went from {before} to {after} in {time.monotonic() - start:.0f} s, with a timeout of 10 s")
        assert len(set(after)) == 2
        os.kill(pid := status.servers[1 - index].pid, signal.SIGKILL)  # Now only the rebuilt one has the first steps.
        await_rebuild(1 - index, pid)
        cluster.resize(servers=4)
        assert (grown := hosts_of(cluster.status().servers)) == after * 2, grown

    with ph.Cluster(workers=3, servers=2, replicas=2, engine="ray", timeout=10) as cluster:
        count_through(lose_a_node, cluster)
    assert not ray.is_initialized()


def executor_of(process):
    return next(parent for parent in psutil.Process(process.pid).parents() if parent.name() == "java")


def spark_executors():
    """Executors in JVMs of their own. A DataFrame trains as its arrays do, and a job outlives an executor."""
    builder = spark_builder("local-cluster[4,1,1024]", HOSTS[0])

    def lose_an_executor(status):
        assert len({executor_of(each) for each in status.servers + status.workers}) == 3
        executor_of(status.workers[0]).kill()

    def fit(data):
        def gradients(model, x, y):
            return {"w": x.T @ (x @ model["w"] - y) / len(y)}

        return ph.fit(cluster, {"w": np.zeros(2)}, gradients, data, rule=ph.rules.SGD(lr=0.1)).model["w"]

    with builder.getOrCreate() as spark, ph.Cluster(workers=2, servers=1, engine="spark", timeout=120) as cluster:
        frame = spark.range(50_000, numPartitions=5).selectExpr("array(id % 7 / 8, id % 3 / 4)", "id % 5 / 2")
        ids = np.arange(50_000)
        assert fit(frame).tobytes() == fit((np.stack([ids % 7 / 8, ids % 3 / 4], axis=1), ids % 5 / 2)).tobytes()
        count_through(lose_an_executor, cluster)


def spark_replicas():
    """Each executor has room for all servers, yet replicas stay apart: at first, after a loss and after a resize."""

    def executors():
        return [executor_of(each) for each in cluster.status().servers]

    with spark_builder("local-cluster[2,4,1024]", HOSTS[0]).getOrCreate():
        for _ in range(3):  # Left to itself, Spark would be right every other time.
            with ph.Cluster(workers=1, servers=2, replicas=2, engine="spark", timeout=120) as cluster:
                assert len(set(before := executors())) == 2
                os.kill(pid := cluster.status().servers[0].pid, signal.SIGKILL)
                until(lambda: (now := cluster.status()).servers[0].pid != pid and now.copies == 2)
                assert executors() == before
                cluster.resize(servers=4)
                assert executors() == before * 2


def spark_gpus():
    """Two workers get a made-up GPU each, and the server none. The driver binds `::`, and is called at an IPv6 host."""
    shell("ip address add fd00::1/64 dev eth0 nodad")
    Path("gpus.sh").write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["3", "5"]}'\n""")
    Path("gpus.sh").chmod(0o755)
    os.environ["JAVA_TOOL_OPTIONS"] = "-Djava.net.preferIPv6Addresses=true -XX:TieredStopAtLevel=1"
    os.environ["SPARK_PREFER_IPV6"] = "true"
    settings = {
        "spark.driver.host": "[fd00::1]",
        "spark.driver.bindAddress": "[::]",
        "spark.worker.resource.gpu.discoveryScript": str(Path("gpus.sh").absolute()),
        "spark.worker.resource.gpu.amount": 2,
        "spark.executor.resource.gpu.amount": 2,
        "spark.task.resource.gpu.amount": 1,
    }
    builder = spark_builder("local-cluster[1,3,1024]", "[fd00::1]").config(map=settings)
    with builder.getOrCreate(), ph.Cluster(workers=2, servers=1, engine="spark", timeout=120) as cluster:
        assert cluster.address.startswith("[fd00::1]:")
        shell(f"PARAMHUB_TOKEN={cluster.token} paramhub status {HOSTS[0]}:{cluster.address.rpartition(':')[2]}")
        assert sorted(cluster.run(lambda worker: worker.barrier() or os.environ["CUDA_VISIBLE_DEVICES"])) == ["3", "5"]
        fitted = ph.fit(cluster, {"w": 0.0}, lambda model, x: {"w": x.mean()}, (np.ones(2),), rule=ph.rules.SGD(lr=1))
        assert fitted.model["w"] == -1


def own_sessions():
    """With no session, each engine starts one and leaves no process, even when the driver is killed."""

    def others():
        return [each for each in psutil.process_iter() if each.pid != os.getpid() and each.status() != "zombie"]

    Path("waits.py").write_text("import signal\nprint('running')\nsignal.pause()\n")
    commands = re.search(r"```sh\n(paramhub run.*?)```", PAGE, re.DOTALL)[1]
    for engine in ("local", "ray", "spark"):
        print(printed := shell("rm -rf saved\n" + commands.replace("paramhub run", f"paramhub run --engine {engine}")))
        assert "worker 1 of 2: 1.000" in printed and "round 200" in printed
        assert not psutil.wait_procs(others(), timeout=10)[1]
        driver = start_on(HOSTS[0], f"exec paramhub run --engine {engine} waits.py")
        assert "running\n" in driver.stdout
        driver.kill()
        left = psutil.wait_procs(others(), timeout=30)[1]
        assert all(re.match(r"ray::\w+Agent", each.cmdline()[0]) for each in left), [each.cmdline() for each in left]
        assert not psutil.wait_procs(left, timeout=60)[1]  # Ray's agents try to report its end for a minute


CHECKS = {
    each.__name__.replace("_", "-"): each
    for each in (
        *(by_hand, first_serve, lost_packets, lost_readers, ray_node, spark_executors, spark_replicas, spark_gpus),
        *(own_sessions, capture_by_hand, capture_ray, capture_spark, encryption_cost, packaging),
    )
}


def run_check(name):
    with tempfile.TemporaryDirectory() as folder:
        for script, file in re.findall(r"```python\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
            Path(folder, file).write_text(script)
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": folder,
        }
        command = [sys.executable, Path(__file__).resolve()]
        command = [*command, "--check", name] if name == "packaging" else [*APART, *command, "--hosts", name]
        return subprocess.run(command, cwd=folder, env=environment).returncode == 0


def main(arguments):
    match arguments:
        case ["--hosts", name]:
            make_hosts()
            os.execvp("ip", ["ip", "netns", "exec", HOSTS[0], sys.executable, __file__, "--check", name])
        case ["--check", name]:
            CHECKS[name]()
        case names if set(names) <= set(CHECKS):
            passed = {name: run_check(name) for name in names or CHECKS}
            print(*(f"{name}: {'passed' if ok else 'FAILED'}" for name, ok in passed.items()), sep="\n")
            sys.exit(not all(passed.values()))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])

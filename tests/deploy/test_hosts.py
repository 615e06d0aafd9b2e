"""Hosts and builds of Python that lack something. Each lack holds for every process of the cluster."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import paramhub as ph
from paramhub._core import cpus
from paramhub._engines import gpus
from paramhub._transport.sockets import bind

TRAINING = """
import pathlib, paramhub as ph
with ph.Cluster(1) as cluster, cluster.connect() as worker:
    total = worker.tensor("total", [1, 2], ph.rules.Add())
    total.push([10, 20])
    worker.step()
    assert total.pull().tolist() == [11, 22]
    mapped = pathlib.Path(f"/proc/{cluster.status().servers[0].pid}/maps").read_text()
    print("shared" if "memfd:paramhub" in mapped else "sent")
"""


def run(folder, at_start, redirection=""):
    (folder / "sitecustomize.py").write_text(at_start)
    path = os.pathsep.join([str(folder), *sys.path])
    command = ["sh", "-c", f'exec "$0" -c "$1" {redirection}', sys.executable, TRAINING]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)


def train(folder, at_start, redirection=""):
    result = run(folder, at_start, redirection)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip(), result.stderr


@pytest.mark.slow
def test_a_python_like_condas_shares_memory(tmp_path):
    like_conda = """
import fcntl, os
for module in (fcntl, os):
    for name in dir(module):
        if "SEAL" in name or name.startswith(("MFD_", "memfd_")):
            delattr(module, name)
"""
    assert train(tmp_path, like_conda) == ("shared", "")


@pytest.mark.slow
def test_shared_memory_gives_way_to_tcp_under_a_limit_on_file_size(tmp_path):
    assert train(tmp_path, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, 2**30))") == ("sent", "")


@pytest.mark.slow
def test_with_no_folder_for_compiled_code_it_trains_and_names_the_cure(tmp_path):
    # Permissions do not bind root, so Numba gets one place to try, which cannot be made.
    settings = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": "/dev/null/cache"}
    _, said = train(tmp_path, f"import os; os.environ.update({settings})")
    assert said.count("set NUMBA_CACHE_DIR") == 2  # the server, and the worker


KERNEL = """
from numba.core import event
from paramhub._core import jit
from paramhub._transport import heartbeat
foreseen = jit.awaits_compiling(heartbeat._beat)
with event.install_recorder("numba:compile") as compiled:
    heartbeat.prepare()
print(bool(compiled.buffer), foreseen, jit.awaits_compiling(heartbeat._beat))
"""


def test_compiled_code_is_read_from_a_folder_that_cannot_be_written(tmp_path):
    """As in a container's image. Permissions do not bind root, so the folder is mounted read-only."""
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -o bind,ro "$0" "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this host allows no mount namespace")
    settings = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": str(tmp_path)}
    for prefix, compiles in (([], True), ([], False), (mounted, False)):
        command = [*prefix, sys.executable, "-c", KERNEL]
        ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert (ended.stdout, ended.stderr) == (f"{compiles} {compiles} False\n", "")


WRAPPED = """
import functools, multiprocessing, typing, paramhub as ph

Id = typing.NewType("Id", int)

@functools.lru_cache(maxsize=9)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@functools.singledispatch
def kind(value):
    return "other"

kind.register(int, lambda value: "int")

class Data:
    @functools.cached_property
    def size(self):
        return 3

    @functools.cache
    def double(self):
        return 2 * self.size

def work(worker):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map(fibonacci, [10]), fibonacci.cache_info().maxsize, kind(Id(1)), kind(""), Data().double()

kind(1)
with ph.Cluster(1) as cluster:
    print(cluster.run(work))
"""


def test_a_scripts_functions_reach_the_workers_in_the_standard_librarys_wrappers():
    ended = subprocess.run([sys.executable, "-c", WRAPPED], capture_output=True, text=True)
    assert ended.stdout == "[([55], 9, 'int', 'other', 6)]\n", ended.stderr


@pytest.mark.slow
def test_a_daemon_with_closed_streams_trains(tmp_path):
    assert train(tmp_path, "", "<&- >&-") == ("", "")


def test_a_disabled_compiler_is_named(tmp_path):
    result = run(tmp_path, "import os; os.environ['NUMBA_DISABLE_JIT'] = '1'")
    assert result.stderr.endswith("unset NUMBA_DISABLE_JIT\n")


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("4,5,6,7,0", [["4", "5"], ["6", "7"]]),
        ("GPU-a, GPU-b,", [["GPU-a"], ["GPU-b"], ["GPU-a"]]),
        ("2,-1,3", [["2"], ["2"]]),
    ],
)
def test_gpus_are_split_by_rank_only_on_request(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("PARAMHUB_SPLIT_GPUS", raising=False)
    assert gpus.for_worker(0, 2) is None
    monkeypatch.setenv("PARAMHUB_SPLIT_GPUS", "1")
    assert [gpus.for_worker(rank, len(expected)) for rank in range(len(expected))] == expected


def test_local_workers_are_told_their_gpus_and_their_share_of_the_cores(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PARAMHUB_SPLIT_GPUS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cpus, "_quota_cores", lambda _: (6,))
    with ph.Cluster(workers=2) as cluster:
        told = cluster.run(lambda _: (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]))
        assert told == [("3", "3"), ("1", "3")]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        with pytest.raises(ValueError, match="no GPU is visible"):
            cluster.run(print)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, {2}),
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, {1}),
        ("3:cpu,cpuacct:/docker/a:b", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, {3}),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, set()),
    ],
)
def test_quotas_of_both_versions_of_cgroups_are_read(tmp_path, groups, files, cores):
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(f"{text}\n")
    assert set(cpus._quota_cores(tmp_path)) == cores


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this host has no IPv6")
def test_the_ipv6_wildcard_takes_ipv4_callers():
    with bind("[::]:0") as listener, socket.create_connection(("127.0.0.1", listener.getsockname()[1])):
        connection, (caller, *_) = listener.accept()
        connection.close()
    assert caller == "::ffff:127.0.0.1"

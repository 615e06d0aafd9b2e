"""Ray and Spark each get a pytest of their own, in a network with no route out."""

import importlib.util
import logging
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import paramhub as ph

OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
CONTRACT = "test_bits_restarts_resizing"
each_part = pytest.mark.parametrize(
    "chosen", [CONTRACT, pytest.param(f"not {CONTRACT}", marks=pytest.mark.slow)], ids=["contract", "others"]
)


def run_apart(file, chosen):
    can_isolate = shutil.which("unshare") and not subprocess.run([*OFFLINE, "true"], capture_output=True).returncode
    command = [*(OFFLINE if can_isolate else []), sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    command += ["-k", chosen]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "RAY_"))}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "SPARK_LOCAL_IP": "127.0.0.1"}
    ended = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.timeout(900)
@each_part
def test_on_real_ray(chosen):
    run_apart("under_ray.py", chosen)


@pytest.mark.timeout(900)
@pytest.mark.skipif(not (shutil.which("java") or os.environ.get("JAVA_HOME")), reason="Spark needs Java; none is found")
@each_part
@pytest.mark.slow
def test_on_real_spark(chosen):
    run_apart("under_spark.py", chosen)


@pytest.mark.parametrize("engine", ["ray", "spark"])
def test_a_missing_extra_gives_the_install_line(engine, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{engine}\]"'):
        ph.Cluster(engine=engine)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ph.Cluster(engine="slurm"), "'local' or 'ray' or 'spark', not 'slurm'"),
        (lambda: ph.Ray(cpus=0), "cpus must be at least"),
        (lambda: ph.Ray(gpus=1.5), "gpus must be a whole number"),
    ],
)
def test_a_wrong_engine_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_wrong_ray_address_or_java_is_one_message(monkeypatch, tmp_path):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="needs Java 17"):
        ph.Cluster(engine="spark")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := "{}:{}".format(*closed.getsockname()))
        with pytest.raises(ph.ClusterLost, match=f"RAY_ADDRESS={address}: Connection refused"):
            ph.Cluster(engine="ray")


def test_the_drivers_logging_gets_its_processes_records(caplog):
    caplog.set_level(logging.INFO, "paramhub")
    with ph.Cluster(workers=1) as cluster:
        cluster.run(lambda worker: logging.getLogger("paramhub.test").warning("100%% of %s", worker))
    assert ("paramhub.test", logging.WARNING, "100% of <Worker 0 of 1>") in caplog.record_tuples

"""Some of the checks of `benchmarks/multi_host.py`, whose hosts are network namespaces."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKS = Path(__file__).parents[2] / "benchmarks" / "multi_host.py"
PROBE = "unshare --map-root-user --net --mount --pid --fork --mount-proc sh -c 'ip link add type veth && tc qdisc'"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("how", ["by-hand", *(pytest.param(each, marks=pytest.mark.slow) for each in ("ray", "spark"))])
def test_a_capture_between_hosts_holds_no_value(how):
    check(f"capture-{how}")


@pytest.mark.timeout(900)
def test_spark_keeps_replicas_on_different_executors():
    check("spark-replicas")


def test_a_reader_whose_host_vanishes_holds_no_thread():
    check("lost-readers")


def check(name):
    if subprocess.run(PROBE, shell=True, capture_output=True).returncode:
        pytest.skip("this needs iproute2, and the right to make network namespaces")
    if "spark" in name and not shutil.which("java"):
        pytest.skip("Spark needs Java")
    ended = subprocess.run([sys.executable, CHECKS, name], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr

"""Run by `test_engines`."""

import ast
import os
import runpy

import pytest
import ray
from engine_contract import Contract

import paramhub as ph


@pytest.fixture(scope="module", autouse=True)
def session():
    with ray.init("local", num_cpus=5, num_gpus=2, include_dashboard=False, object_store_memory=2**27):
        yield


@pytest.fixture(autouse=True)
def frees_all_and_leaves_the_session_running():
    yield
    assert ray.is_initialized()
    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}


class TestRay(Contract):
    engine, scheduler = "ray", "ray::paramhub worker"


def test_each_worker_gets_its_cpus_and_gpus():
    with pytest.raises(ValueError, match="need 3 CPUs and 4 GPUs, and Ray has 5 CPUs and 2 GPUs"):
        ph.Cluster(engine=ph.Ray(gpus=2))
    with ph.Cluster(engine=ph.Ray(cpus=1.5, gpus=1)) as cluster:
        groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
        assert sum(bundle["CPU"] for group in groups for bundle in group["bundles"].values()) == 4
        assert sorted(cluster.run(lambda _: os.environ["CUDA_VISIBLE_DEVICES"])) == ["0", "1"]


def test_the_pages_example(examples, capsys):
    runpy.run_path("with_ray.py")
    assert ast.literal_eval(capsys.readouterr().out.splitlines()[-1]) == pytest.approx([1, 1], abs=0.01)

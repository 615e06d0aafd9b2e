"""A worker keeps its core while it waits for a step, and is as free as before afterwards."""

import os
import time

import pytest
from support import in_threads

import paramhub as ph
from paramhub._client import links, stepper
from paramhub._core.cpus import on_this_core

ALL = os.sched_getaffinity(0)


@pytest.mark.parametrize("allowed", [ALL, {max(ALL)}], ids=["all cores", "the user's choice"])
def test_the_cores_are_given_back_even_after_an_exception(allowed):
    os.sched_setaffinity(0, allowed)
    try:
        (core,) = on_this_core(os.sched_getaffinity, 0)
        with pytest.raises(ZeroDivisionError):
            on_this_core(divmod, 1, 0)
        assert core in allowed == os.sched_getaffinity(0)
    finally:
        os.sched_setaffinity(0, ALL)


@pytest.mark.parametrize(("transport", "waits"), [("auto", 3), ("tcp", 0)])
def test_only_workers_beside_a_server_keep_their_cores_and_only_up_to_the_next_pull(transport, waits, monkeypatch):
    def work(worker):
        table = worker.table("t", 1, ph.rules.Add())
        table.pull([1])
        time.sleep(0.01)
        table.push([1], [[1]])
        worker.step()
        table.pull([1])
        table.pull([1])
        assert os.sched_getaffinity(0) == ALL

    kept = []
    for module in (links, stepper):
        monkeypatch.setattr(module, "on_this_core", lambda *args: (kept.append(1), on_this_core(*args))[1])
    with ph.Cluster(2, transport=transport) as cluster:
        in_threads(cluster, 2, work)
    assert len(kept) == 2 * waits

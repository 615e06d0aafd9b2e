"""`fit` with real worker processes: what travels where, failures, and resuming."""

import os
import socket
import time

import numpy as np
import pytest
from fit_support import NumpyAdam, ThreadCluster, assert_close, batches, gradients, loss, regression, start

import paramhub as ph
from paramhub._fit.messages import GetData
from paramhub._transport import rpc
from paramhub._transport.channel import Channel
from paramhub._transport.credentials import Credentials

SGD = ph.rules.SGD(lr=0.1)
DATA = regression(101)


@pytest.fixture(scope="module")
def cluster():
    with ph.Cluster(workers=2) as cluster:
        yield cluster


def test_per_batch_equals_one_process(cluster, capfd):
    model, validated_in, before = start("one"), [], cluster.stats()

    def validate(model):
        validated_in.append(os.getpid())
        return {"loss": loss(model, *DATA)}

    result = ph.fit(
        cluster,
        model,
        gradients,
        DATA,
        rule=ph.rules.Adam(lr=0.05),
        epochs=3,
        batch_size=10,
        partition="round_robin",
        validate=validate,
    )

    alone = NumpyAdam(model, 0.05)
    losses = [loss(alone.train(batches(DATA, 20)).model, *DATA) for _ in range(3)]
    assert_close(result.model, alone.model)
    assert [entry["loss"] for entry in result.history] == pytest.approx(losses, rel=1e-4)
    assert_close(model, start("one"))
    np.testing.assert_array_equal(cluster["one.w"].pull(), result.model["one.w"])
    assert validated_in == [os.getpid()] * 3
    keys = ("driver.split", "driver.broadcast", "driver.validate", "driver.fit")
    assert [cluster.stats()[key].count - before[key].count for key in keys] == [2, 2, 3, 1]
    out, err = capfd.readouterr()
    assert not out
    assert "33/33 batches" in err


def test_a_worker_gets_its_own_part_alone_whatever_the_arrays_hold(cluster):
    def count(model, wide, words):
        assert words.tolist() == [f"row {row:.0f}" for row in wide[:, 0]]
        owner = wide
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        return {"rows": len(wide), "bytes": owner.nbytes}

    wide = np.arange(10.0).repeat(5000).reshape(10, -1)
    words = np.array([f"row {row}" for row in range(10)], object)
    result = ph.fit(cluster, {"rows": 0, "bytes": 0}, count, (wide, words), rule=ph.rules.Add())
    assert result.model == {"rows": 10, "bytes": wide.nbytes}  # summed over both workers


def test_aggregate_runs_on_a_server_and_load_on_the_workers(cluster):
    driver, (server,) = os.getpid(), cluster.status().servers

    def aggregate(model, grads):
        return {"loaded": grads["loaded"], "on_server": float(os.getpid() == server.pid)}

    def load(rank, size):
        return ([[rank, size, os.getpid() != driver]],)

    model = {"on_server": 0, "loaded": np.zeros(3)}
    result = ph.fit(cluster, model, lambda model, x: {"loaded": x[0], "on_server": 0}, load, aggregate=aggregate)
    assert result.model["loaded"].tolist() == [0.5, 2, 1]
    assert result.model["on_server"] == 1


@pytest.mark.slow
def test_a_users_rule_runs_compiled_on_the_workers_too(cluster):
    @ph.rule(slots=1)
    def Accumulate(w, g, slots, t, scale=1.0):
        for i in range(len(w)):
            slots[0, i] += g[i]
            w[i] += scale * slots[0, i]

    result = ph.fit(
        cluster,
        {"own": 0},
        lambda model, x: {"own": 1},
        (np.zeros(8),),
        rule=Accumulate(scale=2),
        batch_size=1,
        local_steps=2,
        average="state",
    )
    assert result.model["own"] == 2 * (1 + 2 + 3 + 4)
    assert cluster.stats()["worker.local_update"].count >= 8


def test_a_wrong_gradient_names_the_array(cluster):
    with pytest.raises(ph.WorkerFailed, match=r"in the result of gradients, 'bad' must have shape \(2,\), not \(3,\)"):
        ph.fit(cluster, {"bad": [1, 2]}, lambda model, x, y: {"bad": np.ones(3)}, DATA, rule=SGD)
    assert cluster["bad"].pull().tolist() == [1, 2]


def test_an_exception_in_validate_reaches_the_caller_and_ends_the_training(cluster):
    def validate(model):
        raise FileNotFoundError("no test set")

    with pytest.raises(FileNotFoundError, match="no test set"):
        ph.fit(cluster, {"v": 0}, lambda model, x, y: {"v": 1}, DATA, rule=ph.rules.Add(), epochs=9, validate=validate)
    assert cluster["v"].pull() == 2


def test_a_worker_that_dies_while_it_loads_ends_the_fit(cluster):
    with pytest.raises(ph.WorkerFailed, match="worker 1 failed"):
        ph.fit(cluster, start("dies"), gradients, lambda rank, size: os._exit(3) if rank else DATA, rule=SGD)


def test_a_warm_up_needs_examples_on_rank_0(cluster):
    with pytest.raises(ValueError, match="warmup=2 runs on rank 0, which has no examples"):
        ph.fit(cluster, start("cold"), gradients, lambda rank, size: regression(rank), rule=SGD, warmup=2)
    assert "cold.w" not in cluster


def test_a_worker_unpickles_only_what_its_driver_signed():
    driver, worker = map(Channel, socket.socketpair())
    rpc.Connection(driver, Credentials("token", b"another key"), None).reply(None)
    with pytest.raises(ph.AuthenticationError, match="altered"):
        rpc.Client(worker, Credentials("token", b"the driver's key")).call(GetData(0))


@pytest.mark.slow
def test_a_broken_fit_resumes_to_the_same_bits(tmp_path):
    def fit(cluster, gradients):
        options = {"epochs": 4, "batch_size": 10, "local_steps": 2, "average": "state", "warmup": 2}
        rule, validate = ph.rules.Adam(lr=0.05), lambda model: {"loss": loss(model, *DATA)}
        return ph.fit(cluster, start("m"), gradients, DATA, rule=rule, validate=validate, **options)

    def breaking(model, x, y, calls=[]):  # noqa: B006
        calls.append(None)
        if len(calls) > 2 + 6 + 6 + 3:  # rank 0, in the second step of its third epoch
            while not list(tmp_path.glob("*/manifest.json")):
                time.sleep(0.01)
            os._exit(1)
        return gradients(model, x, y)

    checkpoints = ph.Checkpoints(tmp_path, every=1 + 3 + 3 + 1)
    with ph.Cluster(checkpoints=checkpoints) as cluster, pytest.raises(ph.WorkerFailed):
        fit(cluster, breaking)
    with ThreadCluster(checkpoints=checkpoints) as cluster:
        resumed = fit(cluster, gradients)
    with ThreadCluster() as cluster:
        unbroken = fit(cluster, gradients)

    assert resumed.history == unbroken.history[2:]
    assert all(np.array_equal(resumed.model[name], unbroken.model[name]) for name in unbroken.model)


@pytest.mark.parametrize(
    ("wrong", "error", "text"),
    [
        ({"cluster": None}, TypeError, "ph.Cluster"),
        ({"model": [np.zeros(3)]}, TypeError, "model must be a dict"),
        ({"model": {}}, ValueError, "no arrays"),
        ({"model": {1: 0.0}}, TypeError, "must be a string, not 1"),
        ({"model": {"w": "zero"}}, TypeError, "the model's array 'w' must be real numbers"),
        ({"model": {"w": [np.nan]}}, ValueError, r"model\['w'\] has NaN"),
        ({"gradients": {}}, TypeError, "gradients must be a function"),
        ({"data": DATA[0]}, TypeError, "tuple of arrays"),
        ({"data": [[1, 2], [3, 4]]}, TypeError, "tuple of arrays"),
        ({"data": (DATA[0], DATA[1][1:])}, ValueError, r"same length.*\(101, 3\), \(100,\)"),
        ({"data": (np.zeros(0),)}, ValueError, "no examples"),
        ({"rule": None}, ValueError, "neither"),
        ({"aggregate": min}, ValueError, "both"),
        ({"rule": ph.rules.SGD}, TypeError, r"call it, as in SGD\(\)"),
        ({"rule": None, "aggregate": "sum"}, TypeError, "aggregate must be a function"),
        ({"epochs": 0}, ValueError, "epochs must be at least 1"),
        ({"batch_size": 0.5}, TypeError, "batch_size must be a whole number"),
        ({"local_steps": 0}, ValueError, "local_steps must be at least 1"),
        ({"local_steps": "batch"}, ValueError, "'epoch'"),
        ({"average": "weights"}, ValueError, "False, True or 'state'"),
        ({"partition": "striped"}, ValueError, "'round_robin'"),
        ({"partition": "overlap", "data": lambda rank, size: DATA}, ValueError, "cannot be repartitioned"),
        ({"balance": "avg"}, ValueError, "'mean'"),
        ({"warmup": -1}, ValueError, "warmup must be at least 0"),
        ({"validate": DATA}, TypeError, "validate must be a function"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_run(cluster, wrong, error, text):
    right = {"cluster": cluster, "model": start("wrong"), "gradients": gradients, "data": DATA, "rule": SGD}
    runs = cluster.stats()["driver.fit"].count
    with pytest.raises(error, match=text):
        ph.fit(**right | wrong)
    assert cluster.stats()["driver.fit"].count == runs


@pytest.mark.slow
def test_averaging_needs_bsp_and_a_second_fit_the_same_kind_of_rule():
    with ThreadCluster(workers=1, sync=ph.ASP()) as cluster:
        with pytest.raises(ValueError, match=r"needs a cluster with sync=ph.BSP\(\), not ASP"):
            ph.fit(cluster, start("m"), gradients, DATA, rule=SGD, average=True)
        trained = ph.fit(cluster, start("m"), gradients, DATA, rule=SGD).model
        with pytest.raises(ValueError, match=r"'m.w' is .* with SGD in this cluster, but this fit needs .* with Adam"):
            ph.fit(cluster, start("m"), gradients, DATA, rule=ph.rules.Adam())
        np.testing.assert_array_equal(cluster["m.w"].pull(), trained["m.w"])

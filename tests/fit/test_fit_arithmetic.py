"""What `fit` computes, against known numbers and against the same sums in NumPy."""

import copy
import itertools
import threading
import time

import numpy as np
import pytest
from fit_support import (
    NumpyAdam,
    ThreadCluster,
    assert_close,
    batches,
    gradients,
    joined,
    loss,
    mean,
    regression,
    start,
)

import paramhub as ph

SGD = ph.rules.SGD(lr=0.1)
ADAM = ph.rules.Adam(lr=0.05)
SITES = [regression(rows, seed=rows) for rows in (10, 23, 60)]


@pytest.fixture(scope="module")
def cluster():
    with ThreadCluster(workers=3, servers=2) as cluster:
        yield cluster


def sites(rank, size):
    return SITES[rank]


def given(*values):
    """Sites whose examples are the gradients that they give."""
    return lambda rank, size: (np.array(values[rank], float),)


def batch_mean(model, x):
    return dict.fromkeys(model, x.mean(axis=0))


def rounds(parts, size):
    """The batches of each round of an epoch; a part that has run out is in none."""
    together = itertools.zip_longest(*(batches(part, size) for part in parts))
    return [[batch for batch in round if batch] for round in together]


@pytest.mark.parametrize("average", [False, True])
def test_gradients_2_and_4_give_their_mean_where_systemds_sums(cluster, average):
    name = f"two{average}"
    result = ph.fit(cluster, {name: 1}, batch_mean, given([2], [4], []), rule=SGD, average=average)
    assert result.model[name] == pytest.approx(0.7)
    assert result.history == []


def test_a_backup_workers_late_gradient_is_dropped():
    began = threading.Event()

    def late_if_100(model, x):
        if x[0] == 100:
            began.set()
            while not cluster.status().round:
                time.sleep(0.005)
        began.wait()
        return batch_mean(model, x)

    with ThreadCluster(workers=3, sync=ph.BSP(backups=1)) as cluster:
        result = ph.fit(cluster, {"w": 1}, late_if_100, given([2], [4], [100]), rule=SGD)
        assert result.model["w"] == pytest.approx(0.7)
        assert cluster.stats().counters["steps_dropped"] == 1


def test_an_epoch_pushes_the_sum_of_gradients_taken_on_a_moving_copy(cluster):
    before = cluster.stats()
    result = ph.fit(
        cluster,
        {"epoch": 1},
        lambda model, x: model,
        given([0, 0], [], []),
        rule=SGD,
        batch_size=1,
        local_steps="epoch",
    )
    assert result.model["epoch"] == pytest.approx(1 - 0.1 * 1.9)
    assert cluster.stats().counters["steps"] - before.counters["steps"] == 1


def test_sites_weigh_by_their_examples(cluster):
    data = given([[1, 0, 0]] * 100, [[0, 1, 0]] * 200, [[0, 0, 1]] * 600)
    result = ph.fit(cluster, {"sites": np.zeros(3)}, batch_mean, data, rule=ph.rules.SGD(lr=1), batch_size=600)
    np.testing.assert_allclose(-3 * result.model["sites"], [1 / 3, 2 / 3, 2], rtol=1e-6)


@pytest.mark.parametrize(("balance", "count"), [("min", 2), ("mean", 6), ("max", 12)])
def test_balanced_sites_run_the_same_number_of_batches(cluster, balance, count):
    data = given([[1, 0, 0]] * 100, [[0, 1, 0]] * 200, [[0, 0, 1]] * 600)
    result = ph.fit(
        cluster, {balance: np.zeros(3)}, batch_mean, data, rule=ph.rules.Add(), batch_size=50, balance=balance
    )
    assert result.model[balance].tolist() == [count] * 3


def test_averaging_takes_the_mean_of_weights_and_of_state(cluster):
    @ph.rule(slots=1, whole=True)
    def Become(w, g, slots, t):
        w[:], slots[0] = g[:2], g[1] / 20 + 0.1

    data = given([[1, 2]], [[3, 6]], np.zeros((0, 2)))
    result = ph.fit(cluster, {"dl4j": np.zeros(2)}, batch_mean, data, rule=Become(), average="state")
    assert result.model["dl4j"].tolist() == [2, 4]
    np.testing.assert_allclose(cluster["dl4j:state"].pull(), [0.3, 0.3, 1])  # of 0.2 and 0.4; then the count


def test_per_batch_with_unequal_sites_equals_one_process_on_the_joined_batches(cluster):
    result = ph.fit(cluster, start("unequal"), gradients, sites, rule=ADAM, epochs=3, batch_size=8)
    assert_close(result.model, NumpyAdam(start("unequal"), 0.05).train(3 * list(map(joined, rounds(SITES, 8)))).model)


@pytest.mark.parametrize("local_steps", [3, "epoch"])
@pytest.mark.parametrize("average", [True, "state"])
def test_averaging_over_unequal_sites_equals_numpy(cluster, average, local_steps):
    model = start(f"average-{average}-{local_steps}")
    result = ph.fit(
        cluster, model, gradients, sites, rule=ADAM, epochs=2, batch_size=4, local_steps=local_steps, average=average
    )

    shared = NumpyAdam(model, 0.05)
    for round in 2 * rounds(SITES, 1000 if local_steps == "epoch" else 4 * local_steps):
        trained = [copy.deepcopy(shared).train(batches(window, 4)) for window in round]
        weights = [len(y) for _, y in round]
        shared.model = mean([each.model for each in trained], weights)
        if average == "state":
            shared.first = mean([each.first for each in trained], weights)
            shared.second = mean([each.second for each in trained], weights)
            shared.t = int(np.rint(np.average([each.t for each in trained], weights=weights)))
    assert_close(result.model, shared.model)


def descend(model, grads):
    return {name: model[name] - 0.1 * grads[name] for name in model}


@pytest.mark.parametrize("how", [{"rule": SGD}, {"aggregate": descend}, {"aggregate": descend, "average": True}])
def test_local_steps_with_plain_sgd_equal_averaged_local_models(cluster, how):
    expected = model = start("-".join(how))
    result = ph.fit(cluster, model, gradients, sites, batch_size=4, local_steps=3, **how)

    for round in rounds(SITES, 12):
        trained = [expected] * len(round)
        for site, window in enumerate(round):
            for batch in batches(window, 4):
                trained[site] = descend(trained[site], gradients(trained[site], *batch))
        expected = mean(trained, [len(y) for _, y in round])
    assert_close(result.model, expected)


@pytest.mark.parametrize("average", [False, "state"])
def test_every_worker_starts_from_the_warmed_model(cluster, average):
    model, seen = start(f"warm-{average}"), {}

    def watched(model, x, y):
        seen.setdefault(threading.get_ident(), []).append(copy.deepcopy(model))
        return gradients(model, x, y)

    ph.fit(cluster, model, watched, sites, rule=ADAM, batch_size=8, warmup=5, average=average)

    warmed = NumpyAdam(model, 0.05).train((3 * batches(SITES[0], 8))[:5]).model
    first, *others = seen.values()
    assert [len(first), *sorted(map(len, others))] == [5 + 2, 3, 8]
    for models in (first[5:], *others):
        assert_close(models[0], warmed)


@pytest.mark.parametrize("average", [False, True])
def test_validation_comes_once_an_epoch_with_that_epochs_model(cluster, average):
    name = f"validated-{average}"
    result = ph.fit(
        cluster,
        {name: 0},
        batch_mean,
        given([1] * 5, [1] * 2, []),
        rule=ph.rules.SGD(lr=1),
        epochs=3,
        batch_size=1,
        local_steps=2,
        average=average,
        validate=lambda model: {"w": float(model[name])},
    )
    assert result.history == [{"w": -5}, {"w": -10}, {"w": -15}]


@pytest.mark.parametrize("average", [False, "state"])
def test_a_second_fit_goes_on_from_the_clusters_model_and_starts_afresh_from_another(cluster, average):
    def fit(model, epochs):
        return ph.fit(cluster, model, gradients, sites, rule=ADAM, epochs=epochs, batch_size=8, average=average).model

    model = start(f"again-{average}")
    at_once, in_two = fit(model, 2), fit(fit(model, 1), 1)
    assert all(np.array_equal(at_once[name], in_two[name]) for name in model)


def test_a_second_fit_uses_its_own_settings_and_its_own_aggregate(cluster):
    def fit(name, **how):
        return ph.fit(cluster, {name: 1}, batch_mean, given([2], [4], []), **how).model[name]

    assert [fit("lr", rule=ph.rules.SGD(lr=lr)) for lr in (0.1, 0.2)] == pytest.approx([0.7, 0.4])
    adding = [fit("agg", aggregate=lambda w, g, k=k: {"agg": w["agg"] + k * g["agg"]}) for k in (1, 2)]
    assert adding == [4, 7]


def test_random_shuffles_what_a_site_has_loaded_and_moves_nothing(cluster):
    seen = []

    def watched(model, x):
        seen.append(x.tolist())
        return batch_mean(model, x)

    ph.fit(cluster, {"shuffled": 0}, watched, given(range(20), range(20, 40), []), rule=SGD, partition="random")
    assert sorted(map(sorted, seen)) == [list(range(20)), list(range(20, 40))] != sorted(seen)


@pytest.mark.parametrize("sync", [ph.SSP(1), ph.ASP(), ph.Groups(2, server_groups=2, reconcile_every=3)], ids=str)
def test_other_sync_modes_lose_no_batch_and_learn(sync):
    data = regression(300)
    with ThreadCluster(workers=3, servers=getattr(sync, "server_groups", 1), sync=sync) as cluster:
        counted = ph.fit(
            cluster,
            {"count": 0},
            batch_mean,
            given([1] * 7, [], [1] * 2),
            rule=ph.rules.Add(),
            epochs=2,
            batch_size=1,
            warmup=3,
            validate=lambda model: {"count": model["count"]},
        )
        learnt = ph.fit(cluster, start("m"), gradients, data, rule=ph.rules.SGD(lr=0.03), epochs=10, batch_size=8)
    assert counted.history == [{"count": 3 + 9}, {"count": 3 + 18}]
    assert loss(learnt.model, *data) < 0.05


def test_losses_epochs_and_batches_are_in_the_statistics():
    def with_loss(model, x, y):
        return loss(model, x, y), gradients(model, x, y)

    def validate(model):
        return {"loss": loss(model, *SITES[2]), "note": "text is no metric"}

    with ThreadCluster(workers=3) as cluster:
        result = ph.fit(cluster, start("a"), with_loss, sites, rule=ADAM, epochs=2, batch_size=20, validate=validate)
        stats = cluster.stats()
    adam, expected = NumpyAdam(start("a"), 0.05), []
    for round in rounds(SITES, 20) * 2:
        expected.append(np.mean([loss(adam.model, *batch) for batch in round]))
        adam.train([joined(round)])
    assert list(stats.metrics) == ["loss", "validation loss"]
    np.testing.assert_allclose(stats.metrics["loss"][1], expected, rtol=1e-5)
    assert stats.metrics["validation loss"][1].tolist() == [each["loss"] for each in result.history]
    assert (stats.counters["epochs"], stats.counters["batches"]) == (3 * 2, (1 + 2 + 3) * 2)


@pytest.mark.parametrize("average", [False, True, "state"])
@pytest.mark.parametrize("bits", [8, 2])
def test_fewer_bits_lose_no_small_steps(cluster, bits, average):
    """Each step moves the values by far less than rounding them to 8 bits does."""
    first, slope = np.random.default_rng(0).normal(size=(2, 512)) * [[100], [0.1]]
    name, data = f"{bits} bits {average}", given(*[np.tile(slope, (40, 1))] * 3)
    before = cluster.stats().counters["bytes_pushed"]
    result = ph.fit(cluster, {name: first}, batch_mean, data, rule=SGD, batch_size=1, average=average, bits=bits)
    change = -40 * 0.1 * slope
    assert np.linalg.norm(result.model[name] - first - change) < 0.05 * np.linalg.norm(change)
    assert cluster.stats().counters["bytes_pushed"] - before < 3 * 40 * 512 * (bits + 1) / 8

"""Lazy decay against the eager formula, for every kind of reader."""

import numpy as np
import pytest
from support import contents, until

import paramhub as ph
from paramhub._checkpoint import folder, parts
from paramhub._store.formats import RowFormat

DECAY, IDS = ph.Decay(l2=0.02, l1=0.003), np.arange(3000)


def eager(values, decay):
    return np.sign(values) * np.maximum(0, np.abs(values) * (1 - decay.l2) - decay.l1)


def train(worker, stop, **options):
    table = worker.table("t", 19, ph.rules.Adagrad(lr=0.5, eps=0), ph.init.Constant(1), decay=DECAY, **options)
    for step in range(worker.steps, stop):
        table.push(*pushes(step))
        worker.step()
    return table


def pushes(step):
    rng = np.random.default_rng(step)
    return rng.choice(IDS, 400, replace=False), rng.normal(size=(400, 19))


def expected(stop, decay_at=lambda step: DECAY):
    values, squares, stored = np.ones((len(IDS), 19)), np.zeros((len(IDS), 19)), np.zeros(len(IDS), bool)
    for step in range(stop):
        ids, grads = pushes(step)
        squares[ids] += grads**2
        values[ids] -= 0.5 * grads / np.sqrt(squares[ids])
        stored[ids] = True
        values[stored] = eager(values[stored], decay_at(step))
    return values, stored


def check(table, values, stored, atol=1e-5):
    np.testing.assert_allclose(table.pull(IDS), values, atol=atol)
    np.testing.assert_array_equal([row for _, row in sorted(contents(table).items())], table.pull(IDS[stored]))
    assert table.compute(ph.functions.sum) == pytest.approx(table.pull(IDS[stored]).sum(dtype=np.float64))


@pytest.mark.parametrize("decay", [ph.Decay(l2=1e-5), ph.Decay(l1=1e-5), ph.Decay(3e-6, 2e-6), ph.Decay(l2=1)], ids=str)
def test_any_number_of_idle_rounds_equals_the_eager_formula(decay):
    format, values = RowFormat(11, "float32", False, decay), np.random.default_rng(0).normal(size=(1, 11))
    packed = format.pack(values.astype(np.float32), first := 2**20 - 7)
    for rounds in range(100_001):
        if rounds in (0, 1, 255, 256, 4097, 65_536, 100_000):
            np.testing.assert_allclose(format.unpack(packed, first + rounds), values, atol=3e-7)
        values = eager(values, decay)


def test_readers_saves_followers_resumes_and_resizes_all_see_the_same_rows(tmp_path):
    saving = ph.Checkpoints(tmp_path / "c", every=5, delta_seconds=0.01)
    with ph.follow(tmp_path / "c") as follower:

        def followed(round):
            with follower.read() as model:
                return model.round == round and [model["t"].pull(IDS)]

        with ph.Cluster(1, 2, replicas=2, checkpoints=saving) as cluster, cluster.connect() as worker:
            for stop in (5, 7, 8):
                table = train(worker, stop)
                np.testing.assert_array_equal(until(lambda: followed(stop))[0], table.pull(IDS))  # noqa: B023
            check(table, *expected(8))
            source = folder.read(folder.absolute(tmp_path / "c"))[0]
            assert {
                int(k): row.tolist() for each in parts.table_rows(source) for k, row in zip(*each, strict=True)
            } == contents(table)
            cluster.resize(3)
            train(worker, 9)
    spilling = {"memory_limit": "400kB", "spill_dir": tmp_path}
    with ph.Cluster(1, checkpoints=saving, **spilling) as cluster, cluster.connect() as worker:
        check(table := train(worker, 14), *expected(14))
        assert cluster.stats().tables["t"].disk
        resumed = table.pull(IDS)
    for options, atol in ({}, 1e-5), ({"mmap": True}, 1e-5), ({"state": False}, 1e-5), ({"dtype": "int8"}, 0.03):
        check(ph.load(tmp_path / "c", **options)["t"], *expected(14), atol)
    with ph.Cluster(1) as cluster, cluster.connect() as worker:
        np.testing.assert_array_equal(train(worker, 14).pull(IDS), resumed)
        cluster.drop("t")
        cluster.load(tmp_path / "c", state=False)
        table = worker.table("t", 19, ph.rules.Adam(lr=0.25), ph.init.Constant(1))
        table.push([0], np.ones((1, 19)))
        worker.step()
        np.testing.assert_allclose(table.pull(IDS), resumed - 0.25 * (IDS == 0)[:, None], atol=1e-6)


def test_a_new_decay_holds_from_its_round_on_and_keeps_the_optimisers_state(worker):
    decays = [DECAY, ph.Decay(l1=0.05), ph.Decay(), ph.Decay(l2=0.1)]
    table = train(worker, 0, expire_after=100)
    for step in range(12):
        table.set_limits(decay=decays[step // 3])
        table.push(*pushes(step))
        worker.step()
    check(table, *expected(12, lambda step: decays[step // 3]))
    with pytest.raises(ValueError, match="change it with set_limits"):
        train(worker, 0)


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 1e-6), ("bfloat16", 0.02)])
def test_written_rows_start_to_decay_when_they_are_written(worker, name, dtype, atol):
    table = worker.table(name, 3, ph.rules.Add(), decay=ph.Decay(l2=0.5), dtype=dtype, max_rows=100)
    for step in range(4):
        table.assign([step], [[8, -8, 0]])
        table.push([9], [[1, 1, 1]])
        worker.step()
        if step == 1:
            table.compute(ph.functions.scale, 2.0)
    np.testing.assert_allclose(table.pull([0, 1, 2, 3, 9])[:, 0], [1, 2, 2, 4, 1.125], atol=atol)


def test_wrong_decays_are_refused(worker):
    with pytest.raises(ValueError, match="l2 must be at most 1"):
        ph.Decay(l2=1.5)
    with pytest.raises(TypeError, match=r"ph\.Decay"):
        worker.table("t", 1, ph.rules.Add(), decay=0.1)

"""Barriers that do something: gathering arrays, and saving or loading the model by name."""

import numpy as np
import pytest
import torch
from support import in_threads

import paramhub as ph


def test_arrays_are_gathered_in_order_of_rank_and_broadcast():
    def work(worker):
        gathered = worker.all_gather(torch.arange(worker.rank * 2.0, requires_grad=True).view(-1, 2))
        told = worker.broadcast("stop" if worker.rank == 2 else None, 2, at=0)
        if worker.rank == 1:
            return None
        return [each.tolist() for each in gathered], told.item(), worker.all_gather(worker.rank, at=1)

    with ph.Cluster(3) as cluster:
        first, _, last = in_threads(cluster, 3, work)
        assert first == last == ([[], [[0, 1]], [[0, 1], [2, 3]]], "stop", [0, 2])
        assert list(cluster) == []


def test_a_rank_that_has_gone_past_is_left_out_and_one_that_comes_too_late_gets_none():
    def first(worker):
        assert worker.all_gather(0, at=1) == [0]
        assert worker.broadcast(None, 1, at=2) is None
        assert worker.all_gather(0, at=3) == [0, 1]
        return worker.all_gather(0, at=4)

    def second(worker):
        assert worker.all_gather(1, at=3) == [0, 1]
        worker._point = ()  # This is how a restarted process comes to earlier points.
        assert worker.all_gather(1, at=2) is None
        return worker.all_gather(1, at=4)

    with ph.Cluster(2) as cluster:
        assert in_threads(cluster, 2, lambda worker: (first, second)[worker.rank](worker)) == [[0, 1]] * 2


def test_mistakes_are_refused_and_the_workers_go_on():
    def work(worker):
        with pytest.raises(ValueError, match=r"different calls.*all_gather and worker\.barrier"):
            worker.barrier(at=0) if worker.rank else worker.all_gather(1, at=0)
        with pytest.raises(ValueError, match=r"checkpoints=ph\.Checkpoints"):
            worker.save("best", at=1)
        with pytest.raises(ValueError, match="past the limit"):
            worker.all_gather(np.zeros(2**22))
        with pytest.raises(TypeError, match="numbers or strings"):
            worker.all_gather({"auc": 1})
        for name in ("../x", "a/b", "..", ".hidden", "x" * 101, "a\n"):
            with pytest.raises(ValueError, match="not a path"):
                worker.save(name)
        return worker.all_gather(worker.rank, at=2)

    with ph.Cluster(2) as cluster:
        assert in_threads(cluster, 2, work) == [[0, 1]] * 2


def steps(worker, count):
    table = worker.table("t", 1, ph.rules.Adagrad(lr=1.0, eps=1e-30))
    dense = worker.tensor("w", [0], ph.rules.Add())
    for _ in range(count):
        table.push([0, worker.steps + 1], [[-1], [-1]])
        dense.push([1])
        worker.prefetch((table, [0]), dense)
        worker.step()
    return table.pull([0]).item(), dense.pull().item(), len(table), worker.steps


def test_a_load_restores_values_and_state_but_not_the_steps_and_is_not_repeated_after_a_resume(tmp_path, caplog):
    def day_one(worker):
        steps(worker, 2)
        assert worker.save("best", at=0)
        table, dense = worker.table("t"), worker.tensor("w")
        steps(worker, 5)
        with pytest.raises(ph.CheckpointError, match="saved/typo is no saved model"):
            worker.load("typo", at=(0, 1))
        assert worker.load("best", at=1)
        assert (dense.pull().item(), len(table)) == (4, 3)
        return steps(worker, 1)

    def resumed(worker):
        return worker.load("best", at=1), steps(worker, 0)[1], worker.load("best", at=2), steps(worker, 0)[1]

    with ph.Cluster(2, 2, checkpoints=ph.Checkpoints(tmp_path)) as cluster:
        assert in_threads(cluster, 2, day_one) == [(pytest.approx(1 + 2**-0.5 + 3**-0.5), 6, 4, 8)] * 2
    assert ph.load(tmp_path / "saved" / "best")["w"].pull() == 4
    with ph.Cluster(2, checkpoints=ph.Checkpoints(tmp_path)) as cluster:
        assert in_threads(cluster, 2, resumed) == [(None, 6, True, 4)] * 2
    assert "worker.load('best') was made before the restart" in caplog.text

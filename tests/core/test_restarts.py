"""What counts as a restart, and what a restarted worker does not do again."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import contents, until

import paramhub as ph
from paramhub._coordinator.set_up import SetUpRecord, SetUpState
from paramhub._coordinator.tasks import TaskSet
from paramhub._core import limits
from paramhub._protocol.control import SetUpCall
from paramhub._protocol.saved import TaskProgress

CONTINUE = """
import paramhub as ph
with ph.connect() as worker:
    table = worker.table("t", 1, ph.rules.SGD(lr=100))
    table.assign([1], [[5]])
    table.push([1], [[1]])
    worker.step()
    print(worker.restarted, worker.steps)
"""


@pytest.mark.parametrize("closed_by", ["with", "finally"])
def test_another_process_continues_a_rank_that_raised(shared_cluster, closed_by):
    def train(worker):
        assert not worker.restarted
        (table := worker.table("t", 1, ph.rules.SGD(lr=1))).assign([1], [[5]])
        table.push([1], [[1]])
        worker.step()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        if closed_by == "with":
            with shared_cluster.connect() as worker:
                train(worker)
        else:
            try:
                train(worker := shared_cluster.connect())
            finally:
                worker.close()
    env = os.environ | {"PARAMHUB_ADDRESS": shared_cluster.address, "PARAMHUB_TOKEN": shared_cluster.token}
    again = subprocess.run([sys.executable, "-c", CONTINUE], env=env, capture_output=True, text=True)
    assert again.stdout == "True 2\n", again.stderr
    assert "the set-up of 't' was made before" in again.stderr
    assert shared_cluster["t"].pull(1) == 3


@pytest.mark.slow
def test_a_script_that_fails_with_its_worker_open_is_continued_and_one_that_succeeds_is_not(shared_cluster):
    script = "import sys, paramhub as ph; w = ph.connect(); print(w.restarted, w.steps); w.step(); "
    env = os.environ | {"PARAMHUB_ADDRESS": shared_cluster.address, "PARAMHUB_TOKEN": shared_cluster.token}
    endings = "sys.exit(1)", "1 / 0", "sys.exit(0)", "w.close()"
    ended = [subprocess.run([sys.executable, "-c", script + each], env=env, capture_output=True) for each in endings]
    assert [each.stdout for each in ended] == [b"False 0\n", b"True 1\n", b"True 2\n", b"False 0\n"]
    assert [each.returncode for each in ended] == [1, 1, 0, 0]


def test_a_resumed_job_skips_the_set_up_that_it_has_made_and_makes_the_rest(tmp_path):
    @ph.function(merge=sum, writes=True)
    def double(ids, rows):
        rows *= 2
        return len(ids)

    def day(gone, drop=False):
        with ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path)) as cluster:
            if drop:
                cluster.drop("w")
            with cluster.connect() as worker:
                table, tensor = worker.table("t", 1, ph.rules.Add()), worker.tensor("w", 0, ph.rules.Add())
                table.assign([1, 2, 3], [[1], [2], [3]])
                tensor.assign(10)
                assert table.compute(double) == table.compute(double) == 3
                table.delete(gone)
                table.push([1, 2, 3], np.ones((3, 1)))
                tensor.push(1)
                worker.step()
                worker.table("log", 1, ph.rules.Add()).assign([0], [[0]])  # After a step, every call is made.
                return worker.restarted, [row for _, (row,) in sorted(contents(table).items())], float(tensor.pull())

    assert day([1]) == (False, [1, 9, 13], 11)
    assert day([2]) == (True, [2, 1, 14], 12)
    assert day([3], drop=True) == (True, [3, 2, 1], 11)
    assert day([2]) == (True, [4, 1, 2], 12)  # The second day's deletion is forgotten, as the third did not repeat it.


def test_a_restarted_rank_skips_an_assignment_that_it_missed_once_the_others_have_trained():
    record, assign, add = SetUpRecord(SetUpState()), SetUpCall("t", "a-0", True), SetUpCall("t", "b-0", False)
    assert record.is_due(assign, 0, 0, False, round=0) and record.is_due(add, 0, 0, False, round=0)
    assert record.is_due(assign, 1, 0, True, round=0)
    assert not record.is_due(assign, 2, 0, True, round=1)
    assert record.is_due(add, 2, 0, True, round=1)


def test_a_set_up_that_is_too_long_to_remember_is_refused_after_a_restart(monkeypatch):
    monkeypatch.setattr(limits, "SET_UP_CALLS", 3)
    record, calls = SetUpRecord(state := SetUpState()), [SetUpCall("t", f"{number}-0", True) for number in range(9)]
    assert all(record.is_due(call, 0, 0, False, 0) for call in calls)
    assert state.count == 4
    assert not any(record.is_due(call, 0, 5, True, 5) for call in calls[:3])
    with pytest.raises(ValueError, match=r"if not worker\.restarted"):
        record.is_due(calls[3], 0, 5, True, 5)


@given(st.integers(0, 150), st.integers(1, 4), st.integers(1, 4), st.randoms(use_true_random=False))
def test_saved_progress_gives_exactly_the_numbers_that_were_not_done(count, before, after, random):
    tasks, done = TaskSet.new(TaskProgress(count, []), before), set()
    for rank in random.choices(range(before), [9, 1, 1, 0][:before], k=random.randint(0, count)):
        number = tasks.deal(rank, from_others=True)
        if random.random() < 0.9:
            tasks.finish([number])
            done.add(number)
    resumed, rest = TaskSet.new(tasks.progress(), after), []
    while (number := resumed.deal(random.randrange(after), from_others=True)) is not None:
        assert not resumed.finished
        resumed.finish([number])
        rest.append(number)
    assert sorted(rest) == sorted(set(range(count)) - done)
    assert resumed.finished


def test_progress_stays_small_while_a_rank_is_absent_and_a_finished_job_says_so(tmp_path, caplog):
    def work(worker, most):
        seen = worker.table("seen", 1, ph.rules.Add())
        for number in (tasks := worker.tasks("epoch 0", count=400)):
            seen.push([number], [[1]])
            tasks.done(number)
            worker.step()
            if worker.steps == most:
                break

    with ph.Cluster(2, checkpoints=ph.Checkpoints(tmp_path)) as cluster:
        cluster.connect(1).close()
        with cluster.connect(0) as worker:
            work(worker, 150)
    saved = json.loads((tmp_path / "round-000000150" / "manifest.json").read_text())["model"]["tasks"]
    assert saved == {"epoch 0": {"count": 400, "done": [], "stripes": [[[0, 150]], []]}}
    for _ in range(2):
        assert "nothing to do" not in caplog.text
        with ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path)) as cluster:
            with cluster.connect() as worker:
                work(worker, None)
            assert (cluster["seen"].pull(range(400)) == 1).all()
    until(lambda: f"nothing to do: it resumed from {tmp_path}" in caplog.text)

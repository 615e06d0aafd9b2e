"""Jobs on real processes, in which servers, workers and the coordinator are replaced."""

import os
import signal
from concurrent import futures

import numpy as np
import pytest
from support import contents, in_threads, until

import paramhub as ph

LIMITS = {"plain": {}, "limited": {"min_count": 2, "expire_after": 6}}
TASKS = 100


def kill(cluster, role, index=None):
    """Returns once the cluster has all its copies again."""

    def process(status):
        return getattr(status, role) if index is None else getattr(status, role)[index]

    os.kill((victim := process(cluster.status())).pid, signal.SIGKILL)
    until(lambda: process(status := cluster.status()) != victim and status.copies == 2)


def learn(worker, goes_on):
    """Every gradient depends on what was pulled, so that one wrong value changes all later bits."""
    adam, normal = ph.rules.Adam(0.01), ph.init.Normal(0.1)
    tables = [worker.table(name, 4, adam, normal, **limits) for name, limits in LIMITS.items()]
    bounded = worker.table("bounded", 4, adam, normal, max_rows=40)
    dense, stop = worker.tensor("dense", np.ones(70_000), adam), worker.tensor("stop", 0, ph.rules.Add())
    while not stop.pull():
        ids = np.random.default_rng([worker.rank, worker.steps]).integers(0, 200, 30)
        *rows, weights = worker.pull(*((table, ids) for table in tables), dense)
        for table, its in zip([*tables, bounded], [*rows, rows[0]], strict=True):
            table.push(ids, np.sin(50 * its + weights[-1]))
        dense.push(np.cos(weights * rows[1].sum()))
        if worker.rank == 0 and not goes_on(worker.steps):
            stop.push(1)
        worker.step()
    return worker.steps


def bits(cluster):
    return cluster["dense"].pull().tobytes(), *(contents(cluster[name]) for name in LIMITS)


@pytest.mark.slow
def test_a_job_in_which_every_process_is_replaced_ends_with_the_bits_of_an_undisturbed_run():
    with futures.ThreadPoolExecutor(1) as thread, ph.Cluster(2, 2, replicas=2, balance_check=None) as cluster:
        faults = [
            *(lambda: kill(cluster, "servers", 0), lambda: kill(cluster, "coordinator")),
            *(lambda: kill(cluster, "servers", 1), lambda: cluster.resize(4)),
            *(lambda: kill(cluster, "coordinator"), lambda: cluster.resize(3)),
        ]
        under_way = []

        def goes_on(steps):
            """Starts the next fault a few steps after the last is mended. Steps go on meanwhile, at a modest pace."""
            if under_way and not under_way[0].done():
                futures.wait(under_way, timeout=0.03)
            elif steps % 8 == 7:
                while under_way:
                    under_way.pop().result()
                if not faults:
                    return False
                under_way.append(thread.submit(faults.pop(0)))
            return True

        steps, _ = in_threads(cluster, 2, lambda worker: learn(worker, goes_on))
        disturbed, bounded = bits(cluster), contents(cluster["bounded"])
        assert len(cluster.status().servers) == 3
        assert len(bounded) == 40
        os.kill(cluster.status().servers[0].pid, signal.SIGKILL)
        assert contents(cluster["bounded"]) == bounded  # Another replica answers now, and has evicted the same rows.
    with ph.Cluster(2, 1, balance_check=None) as cluster:
        assert in_threads(cluster, 2, lambda worker: learn(worker, lambda done: done + 1 < steps)) == [steps] * 2
        assert disturbed == bits(cluster)
    assert 0 < len(disturbed[2]) < len(disturbed[1]) == 200


def do_task(worker):
    """Makes a task part of the current step, and says whether there was one."""
    work = worker.tasks("epoch", TASKS)
    if (number := next(work, None)) is not None:
        worker.table("seen", 1, ph.rules.Add()).push([number], [[1]])
        work.done(number)
    return number is not None


def do_tasks(worker, most):
    for _ in range(most):
        if not do_task(worker):
            break
        worker.step()


def fork_a_worker_that_is_killed(cluster):
    """It dies with two tasks: one in its unfinished step, and one that it has read ahead."""
    if pid := os.fork():
        return pid
    try:
        do_tasks(worker := ph.connect(cluster.address, cluster.token, rank=0), 2)
        do_task(worker)
        next(worker.tasks("epoch", TASKS))
        os.kill(os.getpid(), signal.SIGKILL)
    finally:
        os._exit(1)


def test_each_task_is_done_once_through_deaths_dropped_steps_and_resumes(tmp_path):
    runs = [(ph.BSP(), 3), (ph.SSP(1), 2), (ph.BSP(backups=1), 3), (ph.Groups(2), 4), (ph.ASP(max_lag=0), 3)]
    done = 0
    for sync, size in runs:  # Each resumes from the one before, and only the last one finishes.
        with (
            futures.ThreadPoolExecutor(size) as threads,
            ph.Cluster(size, 1, sync, checkpoints=ph.Checkpoints(tmp_path), balance_check=None) as cluster,
        ):
            victim = fork_a_worker_that_is_killed(cluster)
            workers = [cluster.connect(rank) for rank in range(1, size)]
            list(threads.map(do_tasks, workers, [4] * size))
            assert os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1]) == -signal.SIGKILL
            if sync in (ph.BSP(backups=1), ph.ASP(max_lag=0)):
                late, quick = workers
                do_task(late)
                until(lambda: do_task(quick) and quick.step())  # noqa: B023
                assert not late.step()
            if sync is runs[-1][0]:
                list(threads.map(do_tasks, workers, [100 * TASKS] * size))
            for worker in workers:
                worker.close()
        seen = contents(ph.load(tmp_path)["seen"])
        assert len(seen) > done
        assert list(seen.values()) == [[1]] * (done := len(seen))
    assert sorted(seen) == list(range(TASKS))


@pytest.mark.parametrize("placement", ["hash", pytest.param("modulo", marks=pytest.mark.slow)])
def test_chunks_give_every_row_once_through_resizes_and_a_rebuild(placement):
    ids, found = np.arange(-150, 150), []
    with ph.Cluster(1, 2, replicas=2) as cluster, cluster.connect() as worker:
        table = worker.table("t", 2**15, ph.rules.Add(), placement=placement)  # A chunk has 32 such rows.
        table.assign(ids, np.broadcast_to(ids[:, None], (300, 2**15)))
        for number, (its_ids, rows) in enumerate(table.chunks()):
            assert (rows == its_ids[:, None]).all()
            found += its_ids.tolist()
            its_ids[:] = 0
            if number == 5:
                cluster.resize(3)
            elif number == 6 and placement == "hash":
                os.kill(pid := cluster.status().servers[0].pid, signal.SIGKILL)
                until(lambda: cluster.status().servers[0].pid != pid and cluster.status().copies == 2)
            elif number == 8:
                cluster.resize(2)
    assert number > 8
    assert sorted(found) == ids.tolist()

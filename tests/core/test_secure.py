"""Secure averaging: its results, what the servers and the coordinator see, and faults in each phase."""

import contextlib
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats
from support import in_threads, until

import paramhub as ph
from paramhub._client.masking import Masker
from paramhub._client.stepper import Stepper
from paramhub._core import sharing
from paramhub._protocol import control
from paramhub._store import masks

WORKERS, SIZE, WITHIN = 5, 2 * 16384 + 3, 8 * 2**-20
PUSHES, WEIGHTS = np.random.default_rng(0).uniform(-8, 8, (WORKERS, SIZE)).astype(np.float32), [3, 1, 40, 0.5, 7]
PHASES = [control.Advertise, control.Deal, control.Commit, control.Reveal]


@pytest.fixture(scope="module")
def secure_cluster():
    with ph.Cluster(WORKERS, 3, replicas=2) as cluster:
        yield cluster


@pytest.fixture
def cluster(secure_cluster):
    yield secure_cluster
    for name in list(secure_cluster):
        secure_cluster.drop(name)


@pytest.fixture
def sent(monkeypatch):
    """Each masked push as it leaves its worker, with its streams."""
    seen, original = [], masks.mask

    def mask(values, scale, streams, number, out):
        original(values, scale, streams, number, out)
        seen.append((out.copy(), streams))

    monkeypatch.setattr(masks, "mask", mask)
    return seen


def before(monkeypatch, phase, ranks, fault):
    """Calls `fault(membership)` once for each of these ranks, just before it sends its message of that phase."""
    original, left = Stepper._wait, set(ranks)

    def wait(stepper, command, *others):
        if isinstance(command, phase) and (rank := stepper._member.joined.rank) in left:
            left.remove(rank)
            fault(stepper._member)
        return original(stepper, command, *others)

    monkeypatch.setattr(Stepper, "_wait", wait)


def average(worker, rounds=1):
    tensor, results = worker.tensor("w", np.zeros(SIZE), ph.rules.Replace(), secure=True), []
    for _ in range(rounds):
        tensor.push(PUSHES[worker.rank])
        worker.prefetch(tensor)
        results.append((worker.step(WEIGHTS[worker.rank]), tensor.pull()))
    return results


def average_or_die(worker):
    try:
        return average(worker, 2)
    except ph.ClusterLost:
        worker._leave(failed=True)
        return None


def is_mean(values, ranks):
    mean = np.average(PUSHES[list(ranks)].astype(np.float64), 0, [WEIGHTS[rank] for rank in ranks])
    return np.abs(values - mean).max() <= WITHIN


def assert_private(sent):
    """Pushes are constant here, so a mask that two of them shared would show in their difference."""
    differences = [a - b for (a, _), (b, _) in itertools.combinations(sent, 2)]
    for words in [*(each for each, _ in sent), *differences]:
        assert stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-9
    own_seeds = [streams[0][0] for _, streams in sent]
    pair_seeds = [stream for _, streams in sent for stream in streams[1:]]
    assert len({*own_seeds, *pair_seeds}) == len(own_seeds) + len(pair_seeds)


def test_shares_give_their_secret_only_from_the_threshold_on():
    shares = sharing.split(secret := sharing.new_secret(), [0, 3, 4, 9, 255], 3)
    for holders in itertools.combinations(shares, 3):
        assert sharing.recover({holder: {7: shares[holder]} for holder in holders}) == {7: secret}
    with pytest.raises(OverflowError):
        sharing.recover({holder: {7: shares[holder]} for holder in (0, 9)})


def test_every_kind_of_round_equals_the_plain_one(cluster):
    kinds = {"mean": ph.rules.SGD(lr=1.0), "sum": ph.rules.Add(), "of pushers": ph.rules.Replace()}

    def work(worker):
        pairs = [
            [worker.tensor(f"{name} {secure}", np.zeros(SIZE), rule, secure=secure) for secure in (True, False)]
            for name, rule in kinds.items()
        ]
        for k, pair in enumerate(pairs):
            for tensor in pair if worker.rank not in (k, 4) else ():
                tensor.push(PUSHES[worker.rank] / 4)
        worker.step(WEIGHTS[worker.rank] * (worker.rank != 3))
        return [[tensor.pull() for tensor in pair] for pair in pairs]

    for secure, plain in in_threads(cluster, WORKERS, work)[0]:
        assert plain.any()
        np.testing.assert_allclose(secure, plain, rtol=0, atol=WITHIN)


@pytest.mark.parametrize("phase", PHASES, ids=lambda each: each.__name__)
@pytest.mark.parametrize("victims", [[1], [0, 4]], ids=str)
def test_a_minority_may_die_in_any_phase(cluster, sent, monkeypatch, phase, victims):
    revealed, reveal = [], Masker.reveal

    def noting(masker, included):
        held = dict(masker._held)
        answer = reveal(masker, included)
        revealed.extend((masker.attempt, owner, held[owner].index(each)) for owner, each in answer.shares.items())
        return answer

    monkeypatch.setattr(Masker, "reveal", noting)
    before(monkeypatch, phase, victims, lambda member: member.close("killed"))
    survivors = [rank for rank in range(WORKERS) if rank not in victims]
    for (applied, first), (_, second) in filter(None, in_threads(cluster, WORKERS, average_or_die)):
        assert applied
        assert is_mean(first, range(WORKERS) if phase is control.Reveal else survivors)
        assert is_mean(second, survivors)
    assert_private(sent)
    assert len(set(revealed)) == len({each[:2] for each in revealed})  # No worker has had both its secrets revealed.


@pytest.mark.parametrize("phase", PHASES[1:], ids=lambda each: each.__name__)
def test_without_a_majority_nothing_is_unmasked_and_the_rest_go_on(cluster, sent, monkeypatch, phase):
    before(monkeypatch, phase, [0, 1, 2], lambda member: member.close("killed"))
    for (applied, first), (_, second) in in_threads(cluster, WORKERS, average_or_die)[3:]:
        assert (applied and is_mean(first, [3, 4])) if phase is control.Deal else not (applied or first.any())
        assert is_mean(second, [3, 4])
    assert_private(sent)


@pytest.mark.parametrize("phase", PHASES[1:], ids=lambda each: each.__name__)
def test_a_rank_that_comes_back_during_a_round_joins_the_next(cluster, sent, monkeypatch, phase):
    def come_back(_):
        until(lambda: not cluster.status().workers[1].alive)
        worker = cluster.connect(1)
        returned.append(threads.submit(lambda: (average(worker), worker.close())))

    returned = []
    before(monkeypatch, phase, [1], lambda member: member.close("killed"))
    before(monkeypatch, phase, [0], come_back)
    with ThreadPoolExecutor(1) as threads:
        (_, first), (_, second) = in_threads(cluster, WORKERS, average_or_die)[0]
    assert is_mean(first, range(WORKERS) if phase is control.Reveal else [0, 2, 3, 4])
    assert is_mean(second, range(WORKERS))
    assert is_mean(returned[0].result()[0][0][1], range(WORKERS))
    assert_private(sent)


@pytest.mark.parametrize("phase", PHASES, ids=lambda each: each.__name__)
@pytest.mark.parametrize(
    "fault",
    ["coordinator", pytest.param("server", marks=pytest.mark.slow), pytest.param("resize", marks=pytest.mark.slow)],
)
def test_a_lost_server_or_coordinator_or_a_resize_changes_nothing(cluster, sent, monkeypatch, phase, fault):
    status = cluster.status()
    resizing = threading.Thread(target=cluster.resize, args=(5 - len(status.servers),))
    victim = status.servers[0].pid if fault == "server" else status.coordinator.pid
    before(
        monkeypatch, phase, [2], lambda _: resizing.start() if fault == "resize" else os.kill(victim, signal.SIGKILL)
    )

    def work(worker):
        results = average(worker, 2)
        if fault == "resize":
            resizing.join()
        return results + average(worker)

    for results in in_threads(cluster, WORKERS, work):
        assert all(applied and is_mean(values, range(WORKERS)) for applied, values in results)
    assert len(sent) == 3 * WORKERS
    assert_private(sent)
    until(lambda: cluster.status().copies == 2)


def test_a_push_that_cannot_be_hidden_is_refused_before_it_leaves(cluster, sent):
    def work(worker):
        tensor = worker.tensor("w", [0], ph.rules.Add(), secure=True, secure_range=2)
        if worker.rank == 0:
            for value, cause in (2.5, "secure_range of 2"), (np.nan, "NaN"), (1, "at least two workers"):
                tensor.push([value])
                with pytest.raises(ValueError, match=cause):
                    worker.step()
        worker.barrier()
        return tensor.pull().item()

    assert in_threads(cluster, WORKERS, work) == [0] * WORKERS
    assert not sent


def test_a_tensor_stays_secure_in_a_save_and_other_uses_are_refused(cluster, worker, sent, tmp_path):
    with pytest.raises(ValueError, match="at least two workers"):
        worker.tensor("w", [0], ph.rules.Add(), secure=True)

    def work(worker):
        with pytest.raises(ValueError, match="bits=8"):
            worker.tensor("few", [0], ph.rules.Add(), secure=True, bits=8)
        worker.tensor("plain", [0], ph.rules.Add())
        with pytest.raises(ValueError, match="is not secure"):
            worker.tensor("plain", secure=True)
        worker.tensor("w").push(PUSHES[worker.rank])
        worker.step()

    in_threads(cluster, WORKERS, average)
    cluster.save(tmp_path)
    cluster.drop("w")
    cluster.load(tmp_path)
    in_threads(cluster, WORKERS, work)
    assert len(sent) == 2 * WORKERS


def test_fit_gives_the_plain_model_on_sites_of_unequal_size(cluster):
    def load(rank, size):
        return (np.random.default_rng(rank).normal(rank, size=(20 * rank + 3, 4)),)

    def fit(name, **options):
        def gradients(model, points):
            return {name: model[name] - points.mean(0)}

        options |= {"rule": ph.rules.SGD(lr=0.3), "batch_size": 8}
        return ph.fit(cluster, {name: np.zeros(4)}, gradients, load, **options).model[name]

    with pytest.raises(ValueError, match='balance="scale"'):
        fit("refused", secure=True)
    model = np.zeros(4)  # The mean site has 43 examples, and so six batches.
    sites = [load(rank, WORKERS)[0] for rank in range(WORKERS)]
    for k in range(6):
        cuts = [(site, min(6, len(site))) for site in sites]
        batch = np.concatenate([site[len(site) * (k % n) // n : len(site) * (k % n + 1) // n] for site, n in cuts])
        model -= 0.3 * (model - batch.mean(0))
    np.testing.assert_allclose(fit("w", secure=True, balance="scale"), model, atol=WITHIN)


def test_rounds_wait_while_fewer_than_min_workers_are_left():
    def step(worker):
        worker.tensor("w", 0, ph.rules.Add()).push(1)
        worker.step()
        return worker.tensor("w").pull().item()

    with ph.Cluster(3, sync=ph.BSP(min_workers=2), timeout=4) as cluster, ThreadPoolExecutor(2) as threads:
        first, second, third = map(cluster.connect, range(3))
        third._member.close("killed")
        assert list(threads.map(step, [first, second])) == [2, 2]
        second._member.close("killed")
        until(lambda: not cluster.status().workers[1].alive)
        held = threads.submit(step, first)
        until(lambda: "w" in first._stepper._buffer.names)
        second = cluster.connect(1)
        assert step(second) == held.result() == 4
        second._member.close("killed")
        with pytest.raises(ph.ClusterLost, match="min_workers"):
            step(first)
        assert cluster["w"].pull() == 4


def count_through_kills(worker, steps):
    """A process is killed a moment after its fifth step, at a point that differs from rank to rank."""
    counts = worker.tensor("counts", np.zeros(worker.size), ph.rules.Add(), secure=True)
    first, rng = worker.steps, np.random.default_rng([worker.rank, worker.steps])
    while counts.pull().sum() < steps:
        if worker.steps == first + 5 and first < 12:
            threading.Timer(rng.uniform(0, 0.01), os.kill, (os.getpid(), signal.SIGKILL)).start()
        counts.push(np.eye(worker.size)[worker.rank])
        with contextlib.suppress(ValueError):  # A rank that comes back during the last round is left alone.
            worker.step()
    return worker.steps


@pytest.mark.slow
def test_real_kills_and_restarts_leave_no_mask_in_the_sum():
    with ph.Cluster(3, 2) as cluster:
        steps = cluster.run(count_through_kills, 1500, restarts=4)
        counts, dropped = cluster["counts"].pull(), cluster.stats().counters["steps_dropped"]
    np.testing.assert_allclose(counts, counts.round(), atol=0.01)
    assert counts.round().sum() + dropped == sum(steps)

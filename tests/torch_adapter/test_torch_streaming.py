"""Streaming DiLoCo, secure averaging and decay in the adapter, against plain torch."""

import copy
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding

OUTER = {"lr": 0.7, "momentum": 0.5, "nesterov": True}
BATCHES = torch.randn(2, 40, 8, 4, generator=torch.Generator().manual_seed(0))


def new_models(count=2, middle=nn.Tanh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), middle(), nn.Linear(5, 2))  # Its parameters have 20, 5, 10 and 2 values.
    return [copy.deepcopy(model) for _ in range(count)]


def take_step(model, optimizer, rank, step):
    optimizer.zero_grad()
    model(BATCHES[rank, step]).sub(1).square().mean().backward()
    optimizer.step()


@pytest.fixture
def run(torch_cluster):
    def in_threads(work, models):
        def in_block(worker, model):
            with worker:
                return work(worker, model)

        for name in list(torch_cluster):
            torch_cluster.drop(name)
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(in_block, [torch_cluster.connect(rank) for rank in range(2)], models))

    return in_threads


def wrap(model, worker, **options):
    inner = optim.Adam(model.parameters(), 0.05)
    return DistributedOptimizer(inner, model, worker, local_steps=6, outer=ph.rules.SGD(**OUTER), **options)


def in_plain_torch(fragments, overlap, steps):
    *models, shared = new_models(3)
    inner = [optim.Adam(model.parameters(), 0.05) for model in models]
    own, shared, due = [list(model.parameters()) for model in models], list(shared.parameters()), {}
    outer = optim.SGD(shared, **OUTER)

    def merge(step):
        for values, correction in due.pop(step, ()):
            values.data += correction

    for step in range(1, steps + 1):
        for rank in range(2):
            take_step(models[rank], inner[rank], rank, step - 1)
        merge(step)
        if step % (gap := 6 // len(fragments)) == 0:
            outer.zero_grad()
            for k in (fragment := fragments[(step // gap - 1) % len(fragments)]):
                shared[k].grad = (shared[k] - (own[0][k] + own[1][k]) / 2).detach()
            outer.step()
            due[step + overlap] = [(its[k], (shared[k] - its[k]).detach()) for its in own for k in fragment]
            merge(step)
    return models


@pytest.mark.parametrize(
    ("fragments", "overlap", "secure"),
    [
        ([[0], [2], [1, 3]], 0, False),
        ([[0], [1, 2, 3]], 3, False),
        ([[0, 1, 2, 3]], 2, False),
        ([[0], [1, 2, 3]], 1, True),
    ],
)
def test_streaming_equals_plain_torch_and_repeats_to_the_bit(run, fragments, overlap, secure):
    def work(worker, model):
        optimizer = wrap(model, worker, fragments=len(fragments), overlap=overlap, secure=secure)
        for step in range(19):
            take_step(model, optimizer, worker.rank, step)
        before = copy.deepcopy(model.state_dict())
        optimizer.flush()
        return before, model.state_dict()

    results = run(work, new_models())
    for (before, _), plain in zip(results, in_plain_torch(fragments, overlap, 19), strict=True):
        torch.testing.assert_close(before, plain.state_dict(), atol=2e-5, rtol=0)
    torch.testing.assert_close(results[0][1], results[1][1], atol=0, rtol=0)
    torch.testing.assert_close(run(work, new_models()), results, atol=0, rtol=0)


def test_a_worker_computes_and_logs_while_its_round_waits_for_another(run, torch_cluster):
    has_overlapped = threading.Event()

    def work(worker, model):
        optimizer = wrap(model, worker, overlap=4)
        for step in range(12):
            if step == 9 and worker.rank == 0:
                has_overlapped.set()
            if step == 5 and worker.rank == 1:
                has_overlapped.wait()
            if step == 8:
                worker.log(meanwhile=7.0)
            take_step(model, optimizer, worker.rank, step)
        optimizer.flush()
        return worker.steps

    assert run(work, new_models()) == [3, 3]
    assert torch_cluster.stats().metrics["meanwhile"][1].tolist() == [7]


@pytest.mark.parametrize("saved_at", [6, 7, 8])
def test_a_state_dict_from_any_step_resumes_to_the_same_bits(run, saved_at):
    saved = {}

    def work(worker, model):
        optimizer, first = wrap(model, worker, fragments=2, overlap=2), 0
        if worker.rank in saved:
            model.load_state_dict(saved[worker.rank][0])
            optimizer.load_state_dict(saved[worker.rank][1])
            first = saved_at
        for step in range(first, 16):
            take_step(model, optimizer, worker.rank, step)
            if step + 1 == saved_at:
                saved[worker.rank] = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        optimizer.flush()
        return model.state_dict()

    unbroken = run(work, new_models())
    torch.testing.assert_close(run(work, new_models()), unbroken, atol=0, rtol=0)


def test_a_worker_that_has_sat_rounds_out_sends_the_others_fragment_and_buffers_are_averaged(run, monkeypatch):
    pushed, push = {0: [], 1: []}, ph.Tensor.push

    def noting(tensor, values):
        pushed[tensor._session.stepper._member.joined.rank].append(tensor.name)
        push(tensor, values)

    def work(worker, model):
        optimizer = wrap(model, worker, fragments=3, overlap=1)
        for step in range(2 if worker.rank == 0 else 0):
            take_step(model, optimizer, worker.rank, step)
        worker.barrier(0)
        pushed[worker.rank].clear()
        for step in range(9):
            take_step(model, optimizer, worker.rank, step)
        optimizer.flush()
        return model.state_dict()

    monkeypatch.setattr(ph.Tensor, "push", noting)
    first, second = run(work, new_models(middle=lambda: nn.BatchNorm1d(5)))
    assert pushed[0] == pushed[1]
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first["1.num_batches_tracked"] == 10


def test_secure_steps_with_clipping_equal_plain_ones(run):
    def work(worker, model, secure):
        optimizer = DistributedOptimizer(optim.SGD(model.parameters(), 0.1, 0.9), model, worker, secure=secure)
        for step in range(5):
            optimizer.clip_grad_norm_(0.5)
            take_step(model, optimizer, worker.rank, step)
        return model.state_dict()

    secure, plain = (run(lambda *both: work(*both, each), new_models()) for each in (True, False))  # noqa: B023
    torch.testing.assert_close(secure, plain, atol=2e-6, rtol=0)


def test_what_would_leak_or_stall_is_refused(run):
    def work(worker, model):
        for other, options, cause in [
            (Embedding(2), {"secure": True}, "cannot be masked"),
            (nn.BatchNorm1d(2), {"secure": True}, "GroupNorm"),
            (Embedding(2), {"overlap": 1}, "waits for the servers"),
            (model, {"fragments": 7}, "at most 6"),
            (model, {"fragments": 2, "overlap": 4}, "at most 3"),
        ]:
            with pytest.raises(ValueError, match=cause):
                wrap(other, worker, **options)
        model.register_buffer("seen", torch.zeros(1))
        optimizer = wrap(model, worker, secure=True, overlap=1)
        take_step(model, optimizer, worker.rank, 0)
        model.seen += 1
        with pytest.raises(RuntimeError, match="unmasked"):
            take_step(model, optimizer, worker.rank, 1)
        model.seen -= 1
        worker.tasks("epoch", 3)
        with pytest.raises(ValueError, match="exactly once"):
            take_step(model, optimizer, worker.rank, 1)

    run(work, new_models())


def test_an_embedding_decays_through_state_dicts_and_new_optimisers(run):
    def work(worker, model):
        for _ in range(2):
            optimizer = DistributedOptimizer(optim.SGD(model.parameters(), 0.0, 0.9), model, worker)
            for step in range(3):
                optimizer.zero_grad()
                model(torch.tensor([0])).sum().backward()
                optimizer.step()
                if step == 1:
                    optimizer.load_state_dict(optimizer.state_dict())
        return copy.deepcopy(model)(torch.tensor([0, 1])).flatten().tolist()

    models = [Embedding.from_pretrained(torch.tensor([[64.0], [128.0]]), decay=ph.Decay(l2=0.5)) for _ in range(2)]
    assert run(work, models) == [[1, 2]] * 2


@pytest.mark.parametrize("options", [{"bits": 8}, {"secure": True}], ids=["rounded", "secure"])
def test_streaming_keeps_its_bits_through_a_killed_server_and_a_resize_and_can_be_followed(run, options, tmp_path):
    def wide_models():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 400), nn.Tanh(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 2))
        return [model, copy.deepcopy(model)]

    def work(worker, model, faults=None):
        optimizer = wrap(model, worker, fragments=2, overlap=2, **options)
        for step in range(24):
            take_step(model, optimizer, worker.rank, step)
            if faults and step in faults and not worker.rank:  # A round is on its way.
                faults[step]()
        optimizer.flush()
        return model.state_dict()

    def disturbed(worker, model):
        with worker:
            return work(worker, model, {5: lambda: os.kill(victim, signal.SIGKILL), 14: lambda: cluster.resize(3)})

    calm, checkpoints = run(work, wide_models()), ph.Checkpoints(tmp_path, every=2)
    with ph.Cluster(2, 2, replicas=2, transport="tcp", checkpoints=checkpoints) as cluster:
        victim = cluster.status().servers[0].pid
        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(disturbed, [cluster.connect(rank) for rank in range(2)], wide_models()))
        torch.testing.assert_close(results, calm, atol=0, rtol=0)
        final, last = cluster["2.weight"].pull(), cluster.status().round
        with ph.follow(tmp_path) as follower:
            cluster.close()
            while follower.status().round < last:
                time.sleep(0.01)
            with follower.read() as model:
                assert (model["2.weight"].pull() == final).all()

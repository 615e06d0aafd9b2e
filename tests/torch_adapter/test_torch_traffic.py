"""What travels between a model and the servers: fewer bits, prefetched rows, and rows that expire."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch_support import batches, shares, train

import paramhub as ph
from paramhub._client import uploader
from paramhub._client.reader import ServerReader
from paramhub._transport.link import Link
from paramhub.torch import DistributedOptimizer, Embedding, EmbeddingBag, EmbeddingCollection


def moved(cluster):
    counters = cluster.stats().counters
    return np.array([counters["bytes_pushed"], counters["bytes_pulled"]])


@pytest.mark.parametrize("options", [{}, {"local_steps": 2}], ids=["on servers", "local steps"])
def test_fewer_bits_move_fewer_bytes_and_end_near_plain_torch(job, options):
    start, data = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 1, bias=False)), batches(4) * 12
    start[0].bias.requires_grad_(False)

    def run(bits):
        def work(worker):
            model = copy.deepcopy(start)
            named = nn.ModuleDict({str(bits): model})
            optimizer = job.wrap(optim.SGD(model.parameters(), 0.005), named, worker, bits=bits, **options)
            return train(model, optimizer, shares(data, worker.rank), weighted=True).state_dict()

        before, (first, second) = moved(job.cluster), job.run(work)
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert first["0.bias"].equal(start[0].bias)  # It is frozen, and so it is not rounded.
        return moved(job.cluster) - before, job[f"{bits}.2.weight"].pull()

    full, exact = run(32)
    distance = np.linalg.norm(exact - start[2].weight.detach().numpy())
    for bits, tolerance in (16, 0.05), (8, 0.05), (2, 0.15):
        sent, weights = run(bits)
        assert (sent / full < (bits + 2) / 32).all()
        assert 0 < np.linalg.norm(weights - exact) < tolerance * distance


def test_a_group_that_is_added_later_gets_the_bits(job):
    model = nn.ParameterDict({"early": torch.ones(1), "late": torch.tensor([1.001])})

    def work(worker):
        optimizer = job.wrap(optim.SGD([model["early"]], 1.0), model, worker, bits=16)
        optimizer.add_param_group({"params": model["late"]})
        (-2 * model["late"]).backward()
        optimizer.step()

    job.alone(work)
    assert (model["late"].item(), job["late"].pull().item()) == (3, pytest.approx(3.001))


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_a_modules_rows_are_rounded_on_the_wire_and_expire(job, kind):
    module = kind(1, ph.rules.SGD(lr=1.0), ph.init.Constant(1.001), bits=16, expire_after=2)

    def work(worker):
        optimizer = job.wrap(optim.SGD(module.parameters()), nn.ModuleDict({"rows": module}), worker)
        for id in range(4):
            optimizer.zero_grad()
            row = module(torch.tensor([[id]]))
            assert row == 1
            (-2 * row).sum().backward()
            optimizer.step()

    job.alone(work)
    assert job["rows"].contains(range(4)).tolist() == [False, False, True, True]
    assert job["rows"].pull(3) == pytest.approx(3.001)
    with pytest.raises(ValueError, match="bits of a table must be one of 32, 16, 8"):
        kind(1, ph.rules.SGD(), bits=2)


def counting(job, name, steps, hint, **options):
    """Each step adds 1 to a row of each of two tables. Returns what each step saw of them."""
    tables = EmbeddingCollection({key: Embedding(1, ph.rules.SGD(lr=1.0), ph.init.Zeros()) for key in "ab"})
    model, inputs = (
        nn.ModuleDict({name: nn.ModuleList([tables, nn.Linear(1, 1)])}),
        dict.fromkeys("ab", torch.tensor(7)),
    )

    def work(worker):
        optimizer, seen = job.wrap(optim.SGD(model.parameters()), model, worker, **options), []
        for _ in range(steps):
            optimizer.zero_grad()
            a, b = tables(inputs).values()
            (-a - b + model[name][1].bias).backward()
            hint(tables, inputs)
            optimizer.step()
            seen.append((a + b).item() / 2)
        return seen

    return job.alone(work)


def one_by_one(tables, inputs, **options):
    for key, ids in inputs.items():
        tables[key].prefetch(ids, **options)


@pytest.mark.parametrize("prefetch", [EmbeddingCollection.prefetch, one_by_one])
def test_after_a_prefetch_a_step_sends_no_read_of_its_own(job, monkeypatch, prefetch):
    def reads(name, steps, hint):
        pulls.clear()
        assert counting(job, name, steps, hint) == list(range(steps))
        return len(pulls)

    pulls, pull = [], ServerReader.fetch
    monkeypatch.setattr(ServerReader, "fetch", lambda *args, **kwargs: pulls.append(1) or pull(*args, **kwargs))
    assert reads("long", 6, prefetch) == reads("short", 2, prefetch)
    assert reads("no hint", 6, lambda *_: None) == reads("hint", 6, prefetch) + 5


@pytest.mark.parametrize("prefetch", [EmbeddingCollection.prefetch, one_by_one])
def test_stale_rows_miss_exactly_one_round(job, prefetch):
    assert counting(job, "stale", 5, lambda *given: prefetch(*given, stale=True)) == [0, 0, 1, 2, 3]


def test_hints_between_two_rounds_of_local_steps_fetch_nothing(job):
    def run(name, hint):
        before = moved(job.cluster)
        assert counting(job, name, 8, hint, local_steps=4) == [0] * 4 + [4] * 4
        return (moved(job.cluster) - before)[1]

    # Of the two rounds' hints, the first saves the four pulls after it, and the second is never used.
    assert run("hint", EmbeddingCollection.prefetch) == run("no hint", lambda *_: None) - 4 * 8 + 2 * 8


def test_a_model_whose_rows_are_in_this_process_ignores_hints():
    table, ids = Embedding.from_pretrained(torch.eye(2), [4, 9]), torch.tensor([9])
    table.prefetch(ids)
    assert table(ids).tolist() == [[0, 1]]


@pytest.fixture(scope="module")
def remote_cluster():
    with ph.Cluster(workers=1, servers=2, transport="tcp") as cluster:
        yield cluster


@pytest.mark.parametrize("habit", ["plain", "accumulating", "clipping", "through data", "dropping", "reset"])
def test_gradients_leave_during_the_backward_pass_and_later_changes_still_count(remote_cluster, monkeypatch, habit):
    uploads, upload = [], Link.upload
    monkeypatch.setattr(Link, "upload", lambda *args: (upload(*args), uploads.append(args[-1].nbytes)))
    monkeypatch.setattr(uploader, "_LEAST_LEAD", -np.inf)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 700), nn.Tanh(), nn.Linear(700, 700), nn.Tanh(), nn.Linear(700, 700))
    model, data, early = copy.deepcopy(plain), torch.randn(6, 2, 8, 4), []

    def fit(model, optimizer, after_backward):
        for first, second in data:
            optimizer.zero_grad()
            if habit in ("accumulating", "reset"):
                model(first).square().mean().backward()
            if habit == "reset":
                optimizer.zero_grad()
            uploads.clear()
            model(second).square().mean().backward()
            after_backward()
            if habit == "clipping":
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            elif habit == "through data":
                model[2].weight.grad.data[-1, -1] = 1
            elif habit == "dropping":
                model[4].weight.grad = None
            optimizer.step()

    with remote_cluster.connect() as worker:
        named = nn.ModuleDict({habit: model})
        optimizer = DistributedOptimizer(optim.SGD(model.parameters(), 0.1), named, worker)
        fit(model, optimizer, lambda: (worker._router.uploader.finish(), early.append(sum(uploads))))
    fit(plain, optim.SGD(plain.parameters(), 0.1), lambda: None)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
    is_wasted = habit in ("clipping", "through data", "dropping")
    assert [each == 2 * 4 * 700**2 for each in early] == [False, False, True, not is_wasted, True, not is_wasted]


@pytest.mark.slow
def test_compiled_autograd_needs_no_break_for_gradients_that_leave_early(remote_cluster):
    model, inputs = nn.Linear(200, 200), torch.randn(3, 8, 200)
    plain = copy.deepcopy(model)
    with remote_cluster.connect() as worker:
        named = nn.ModuleDict({"compiled": model})
        optimizers = DistributedOptimizer(optim.SGD(model.parameters()), named, worker), optim.SGD(plain.parameters())
        for batch in inputs:
            for each, optimizer in zip((model, plain), optimizers, strict=True):
                optimizer.zero_grad()
                loss = each(batch).square().sum()
                with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
                    loss.backward()
                optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())

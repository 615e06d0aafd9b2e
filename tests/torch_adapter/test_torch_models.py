"""What real models and loops do: tie, freeze, normalise, accumulate, clip, overflow."""

import copy

import pytest
import torch
from torch import nn, optim
from torch_support import assert_same, backward, batches, mlp, scrambled, shares, train

import paramhub.torch
from paramhub._transport.link import Link


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.unused, self.frozen = (nn.Linear(4, 4) for _ in range(4))
        self.outside = nn.Linear(4, 1)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.transposed = nn.Parameter(torch.randn(4, 4).t())
        self.register_buffer("expanded", torch.arange(3).expand(2, 3))
        self.scalar, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.empty(0, 3))

    def forward(self, x):
        return self.outside(self.frozen(self.tied(self.first(x).tanh())) @ self.transposed) * self.scalar

    def optimizer(self):
        held = [each for name, each in self.named_parameters() if not name.startswith("outside")]
        return optim.AdamW(held, lr=0.02, weight_decay=0.5)


def test_tied_frozen_unused_and_strided_parameters(job):
    start, data = Odd(), batches()

    def work(worker):
        model = scrambled(start, worker.rank)
        return train(model, job.wrap(model.optimizer(), model, worker), shares(data, worker.rank), weighted=True)

    models = job.run(work)
    train(start, start.optimizer(), data)
    for model in models:
        assert_same(model, start)
        assert model.tied.weight is model.first.weight
        assert not model.transposed.is_contiguous()
    assert f"{job.prefix}.tied.weight" not in job.cluster


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.bfloat16, 0.02), (torch.float16, 0.003)]
)
@pytest.mark.parametrize("options", [{}, {"local_steps": 2}])
def test_other_dtypes_are_staged_through_float32(job, dtype, tolerance, options):
    start, data = mlp().to(dtype), [(x.to(dtype), y.to(dtype)) for x, y in batches()]
    model = copy.deepcopy(start)
    job.alone(lambda worker: train(model, job.wrap(optim.SGD(model.parameters(), 0.1), model, worker, **options), data))
    assert_same(model, train(start, optim.SGD(start.parameters(), 0.1), data), rtol=0, atol=tolerance)


def test_buffers_are_averaged_and_agree(job, tmp_path):
    start, data = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), batches(3)
    start.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    start.register_buffer("primes", torch.tensor([2**40 + 15]))
    start.register_buffer("constant", torch.randn(100))
    start.register_buffer("cache", torch.zeros(2), persistent=False)
    start.register_buffer("replaced", torch.zeros(()))

    def work(worker):
        model = copy.deepcopy(start)
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        train(model, optimizer, shares(data[:2], worker.rank), weighted=True)
        model.replaced = torch.tensor(8.0 * worker.rank)
        return train(model, optimizer, shares(data[2:], worker.rank), weighted=True)

    first, second = job.run(work)
    assert_same(first, second, rtol=0, atol=0)
    mean, variance = torch.zeros(4), torch.ones(4)
    for x, _ in data:
        mean, variance = mean.lerp(x.mean(0), 0.1), variance.lerp((5 * x[:5].var(0) + 3 * x[5:].var(0)) / 8, 0.1)
    torch.testing.assert_close((first[0].running_mean, first[0].running_var), (mean, variance))
    assert (first[0].num_batches_tracked, first.replaced) == (3, 3)
    assert all(torch.equal(first.get_buffer(name), start.get_buffer(name)) for name in ("mask", "primes", "constant"))
    assert f"{job.prefix}.cache" not in job.cluster
    job.cluster.save(tmp_path)
    paramhub.torch.load(job.named(start), tmp_path)
    assert_same(start, first, rtol=0, atol=0)


def test_accumulation_and_clipping_are_per_worker(job):
    start, data = mlp(), batches(2)

    def clipped(model, rank):
        for batch in shares(data, rank):
            backward(model, *batch)
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        return model

    def work(worker):
        model = copy.deepcopy(start)
        optimizer = job.wrap(optim.SGD(model.parameters(), 1.0), model, worker)
        assert optimizer.step(lambda: clipped(model, worker.rank)) is model
        return model

    model = job.run(work)[0]
    apart = [clipped(copy.deepcopy(start), rank).parameters() for rank in range(2)]
    for new, first, second in zip(model.parameters(), *apart, strict=True):
        torch.testing.assert_close(new, first - (first.grad + second.grad) / 2)


@pytest.mark.parametrize("options", [{}, {"local_steps": 1}])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_step_that_is_not_finite_on_one_worker_is_left_out(job, scaled, options):
    start, data = mlp(), batches(3)

    def work(worker):
        model = copy.deepcopy(start)
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker, **options)
        scaler, errors = torch.amp.GradScaler("cpu", init_scale=1024, enabled=scaled), []
        for step, (x, y) in enumerate(shares(data, worker.rank)):
            optimizer.zero_grad()
            spoiler = torch.inf if (worker.rank, step) == (1, 1) else 1
            scaler.scale(nn.functional.mse_loss(model(x), y) * spoiler).backward()
            try:
                scaler.step(optimizer, weight=len(y))
            except ValueError as error:
                errors.append(str(error))
            scaler.update()
        return model, worker.steps, scaler.get_scale(), errors

    results = job.run(work)
    train(start, optim.SGD(start.parameters(), 0.1), [data[0], shares(data, 0)[1], data[2]])
    for rank, (model, steps, scale, errors) in enumerate(results):
        assert_same(model, start)
        assert (steps, scale) == (3, (1024, 512)[rank] if scaled else 1)
        assert ["NaN or infinity" in error for error in errors] == [True] * (rank and not scaled)


def test_unequal_batch_counts_finish_and_flush_gives_the_last_values(job):
    start, data = mlp(), batches(4)

    def work(worker):
        model = copy.deepcopy(start)
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        train(model, optimizer, data[: 4 * worker.rank])
        worker.barrier()
        optimizer.flush()
        return model

    idle = job.run(work)[0]
    assert_same(idle, train(start, optim.SGD(start.parameters(), 0.1), data))


def test_hundreds_of_tensors_cost_two_messages_to_each_server(job, monkeypatch):
    model, sent, send = nn.ParameterList(torch.zeros(1 + k % 9) for k in range(300)), [], Link.send

    def work(worker):
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.5), model, worker)
        torch.cat([*model]).sum().backward()
        optimizer.param_groups[0]["lr"] = 2.0
        monkeypatch.setattr(Link, "send", lambda link, *args: (sent.append(link), send(link, *args))[1])
        optimizer.step()
        monkeypatch.undo()

    job.alone(work)
    assert len(sent) == 4
    assert torch.cat([*model]).unique().tolist() == [-2]


def test_a_graph_from_before_the_step_is_refused_as_in_torch(job):
    model, ((x, y),) = mlp(), batches(1)

    def work(worker):
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        stale = model(x).sum()
        train(model, optimizer, [(x, y)])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()

    job.alone(work)

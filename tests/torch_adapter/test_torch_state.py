"""State dicts, new optimisers and new models, beside plain torch."""

import collections
import copy
import pickle
import time
import warnings

import pytest
import torch
import torch.nn.utils.prune
from tiny_net import ALL, DATA, HASHED, net, same_scores, through_a_file
from torch import nn, optim
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch_support import assert_same, batches, cpu_only, mlp, shares, train

import paramhub as ph
from paramhub.torch import Embedding, _rows, convert, load


def under(name, model):
    return nn.ModuleDict({name: model})


KINDS = [
    lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9, dampening=0.5),
    lambda parameters: optim.Adam(parameters, 0.1, amsgrad=True),
    lambda parameters: optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.5),
    lambda parameters: optim.RMSprop(parameters, centered=True),
    optim.Adadelta,
    optim.Adamax,
]


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimisers_state_goes_to_plain_torch_and_back(job, kind):
    twin = net()
    plain = kind(twin.parameters())

    def work(worker):
        model = convert(net())
        optimizer = job.wrap(kind(model.parameters()), model, worker)
        train(model, optimizer, DATA[:2]), train(twin, plain, DATA[:2])
        state = through_a_file(optimizer.state_dict())["state"]
        del state[0]["id_bytes"]
        torch.testing.assert_close(state, plain.state_dict()["state"], check_device=False)
        train(twin, plain, DATA[2:4])
        model.load_state_dict(twin.state_dict())
        optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
        same_scores(train(model, optimizer, DATA[4:]), train(twin, plain, DATA[4:]))

    job.alone(work)


@pytest.mark.parametrize("kind", [optim.Adam, optim.NAdam, optim.Rprop])
def test_state_from_before_the_wrapping_is_used_and_can_be_edited(job, kind):
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 1))  # The first has more than one block.
        train(model, inner := kind(model.parameters(), 1e-4), batches(2))
        train(model, optimizer := wrap(inner, model), batches(2))
        for each in optimizer.state[model[0].weight].values():
            each.mul_(0.5 if each.ndim else 1)
        del optimizer.state[model[0].bias]
        train(model, optimizer, batches(2))
        optimizer.state = collections.defaultdict(dict)
        return train(model, optimizer, batches(1))

    got = job.alone(lambda worker: run(lambda inner, model: job.wrap(inner, model, worker)))
    assert_same(got, run(lambda inner, _: inner))


@pytest.mark.parametrize("order", ["after wrapping", "before wrapping", "the model before"])
@pytest.mark.parametrize("options", [{}, {"local_steps": 2, "outer": ph.rules.SGD(lr=0.7, momentum=0.5)}])
def test_the_two_state_dicts_are_enough_to_resume(job, order, options):
    """The checkpoint lies between two rounds of local steps, and the tables have limits."""
    data = [(HASHED[torch.randint(4, (8,))] + step % 2, y) for step, (_, y) in enumerate(batches(8))]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            start, limits = ph.init.Constant(0.5), {"min_count": 2, "max_rows": 6}
            self.plain, self.ruled = (
                Embedding(3, init=start),
                Embedding(3, ph.rules.RowwiseAdagrad(0.1), start, **limits),
            )
            self.head = nn.Linear(3, 1)

        def forward(self, ids):
            return self.head(self.plain(ids) * self.ruled(ids))

    def work(worker):
        model, mine = Net(), shares(data, worker.rank)
        optimizer = job.wrap(optim.Adam(model.parameters(), 0.1), under("unbroken", model), worker, **options)
        train(model, optimizer, mine[:3])
        weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
        train(model, optimizer, mine[3:])
        inner = optim.Adam((resumed := Net()).parameters())
        if order != "after wrapping":
            resumed.load_state_dict(weights)
        if order == "before wrapping":
            inner.load_state_dict(state)
            if options:  # torch's own method drops what the local steps need.
                with pytest.raises(ValueError, match="Wrap the optimiser first"):
                    job.wrap(inner, under("resumed", resumed), worker, **options)
                return
        optimizer = job.wrap(inner, under("resumed", resumed), worker, **options)
        if order == "after wrapping":
            resumed.load_state_dict(weights)
        if order != "before wrapping":
            optimizer.load_state_dict(state)
        assert_same(train(resumed, optimizer, mine[3:]), model)

    job.run(work)


def test_a_model_that_was_loaded_before_wrapping_wins_if_its_optimisers_state_follows(job):
    def work(worker, saved=None):
        model = convert(net(seed=bool(saved)))
        if saved:
            model.load_state_dict(saved[0])
        optimizer = job.wrap(optim.Adam(model.parameters(), 0.1), model, worker)
        if saved:
            optimizer.load_state_dict(saved[1])
        else:
            saved = copy.deepcopy((train(model, optimizer, DATA[:2]).state_dict(), optimizer.state_dict()))
        return train(model, optimizer, DATA[2:]), saved

    unbroken, saved = job.alone(work)
    assert_same(job.alone(lambda worker: work(worker, saved))[0], unbroken)


def states(model, optimizer):
    return dict(zip(["model_state_dict", "optim_state_dict"], get_state_dict(model, optimizer), strict=True))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@cpu_only
def test_distributed_checkpoint_loads_another_number_of_rows_only_as_one_file(job, tmp_path):
    def work(worker):
        model, resumed = (under("a", nn.Sequential(Embedding(3), nn.Linear(3, 1))) for _ in range(2))
        optimizer = job.wrap(optim.Adam(model.parameters(), 0.1), model, worker)
        train(model["a"], optimizer, DATA[:3])
        checkpoint.save(states(model, optimizer), checkpoint_id=tmp_path)
        train(model["a"], optimizer, DATA[3:])
        expected = copy.deepcopy(model["a"])
        optimizer = job.wrap(optim.Adam(resumed.parameters()), resumed, worker, reset=True)
        with pytest.raises(checkpoint.CheckpointException, match="Size mismatch"):
            checkpoint.load(states(resumed, optimizer), checkpoint_id=tmp_path)
        dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
        set_state_dict(resumed, optimizer, **torch.load(tmp_path / "whole.pt"))
        same_scores(train(resumed["a"], optimizer, DATA[3:]), expected)

    job.alone(work)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@cpu_only
def test_distributed_checkpoint_saves_and_resumes(job, tmp_path):
    def work(worker):
        model, resumed = under("a", convert(net())), under("a", convert(net(1)))
        optimizer = job.wrap(optim.Adam(model.parameters(), 0.1), model, worker)
        train(model["a"], optimizer, DATA[:3])
        checkpoint.save(states(model, optimizer), checkpoint_id=tmp_path)
        train(model["a"], optimizer, DATA[3:])
        optimizer, steps = job.wrap(optim.Adam(resumed.parameters()), resumed, worker, reset=True), worker.steps
        checkpoint.load(state := states(resumed, optimizer), checkpoint_id=tmp_path)
        set_state_dict(resumed, optimizer, **state)
        assert worker.steps == steps
        same_scores(train(resumed["a"], optimizer, DATA[3:]), model["a"])

    job.alone(work)


def test_a_state_dict_replaces_the_rows_and_needs_no_cluster(job):
    def work(worker):
        model = nn.Sequential(Embedding(2))
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        model[0].table.assign(HASHED.tolist(), torch.arange(8).view(4, 2).tolist())
        state, scores = through_a_file(model.state_dict()), model(torch.cat([HASHED, ALL]))
        assert (state["0.ids"].tolist(), state["0.weight"][:, 0].tolist()) == (sorted(HASHED.tolist()), [2, 6, 4, 0])
        model.load_state_dict({"0.weight": torch.ones(3, 2)})
        assert len(job["0"]) == 4
        optimizer.flush()
        assert job["0"].contains([0, 1, 2, 3, -5]).tolist() == [True, True, True, False, False]
        for bad, text in ({}, "Missing key.*0.weight"), ({"0.weight": torch.ones(3, 5)}, "dim 2, but .* shape"):
            with pytest.raises(RuntimeError, match=text):
                model.load_state_dict(bad)
        return state, scores

    state, scores = job.alone(work)
    (alone := nn.Sequential(Embedding(2))).load_state_dict(state)
    assert alone(torch.cat([HASHED, ALL])).equal(scores)


def test_a_table_that_is_too_large_to_copy_must_not_be_persistent(job, monkeypatch):
    monkeypatch.setattr(_rows, "MOST_COPIED", 31)

    def work(worker):
        model = nn.ModuleList([Embedding(2, persistent=False), Embedding(2)])
        optimizer = job.wrap(optim.Adam(model.parameters()), model, worker)
        live = copy.deepcopy(model)[0]
        sum(each(ALL).sum() for each in model).backward()
        optimizer.step()
        assert (model[0].state_dict(), optimizer.state[model[0].weight]) == ({}, {})
        assert live(ALL).equal(model[0](ALL))
        for too_much in model.state_dict, optimizer.state_dict, lambda: copy.deepcopy(model):
            with pytest.raises(RuntimeError, match=r"table '.*\.1' has .* persistent=False.*save"):
                too_much()

    job.alone(work)


@pytest.mark.parametrize("second", [optim.Adam, optim.SGD])
def test_a_new_optimiser_starts_afresh_once_all_workers_have_made_it(job, second):
    def all_work(worker):
        model = convert(net())
        first = job.wrap(optim.Adam(model.parameters(), 0.1), model, worker)
        train(model, first, DATA[: 2 + worker.rank])
        later = job.wrap(second(model.parameters(), 0.1), model, worker)
        later.step(weight=0)  # Rank 0 gets here first, and takes the values after rank 1's last step.
        train(model, later, DATA[3:])
        with pytest.raises(RuntimeError, match=r"another optimiser has trained .* load this one's state dict"):
            first.step()
        return model

    twin = net()
    train(twin, optim.Adam(twin.parameters(), 0.1), DATA[:3])
    same_scores(job.run(all_work)[0], train(twin, second(twin.parameters(), 0.1), DATA[3:]))


def test_two_optimisers_without_state_may_take_turns(job):
    def run(model, wrap):
        optimizers = [wrap(optim.SGD(model.parameters(), lr)) for lr in (0.1, 0.01)]
        for number, batch in enumerate(DATA):
            train(model, optimizers[number % 2], [batch])
        return model

    model = convert(net())
    job.alone(lambda worker: run(model, lambda inner: job.wrap(inner, model, worker)))
    same_scores(model, run(net(), lambda inner: inner))


def test_each_fold_starts_afresh_and_keeps_its_model(job):
    def work(worker):
        models, scores = [], []
        for fold, dim in enumerate([3, 3, 5]):
            model = nn.Sequential(Embedding(dim, init=ph.init.Constant(1)), nn.BatchNorm1d(dim), nn.Linear(dim, 1))
            nn.init.constant_(model[2].weight, fold + worker.rank)
            inner = optim.Adam(model.parameters(), 0.1)
            if fold:
                with pytest.raises(ValueError, match=r"names '.*\.0', .* reset=True .* nn\.ModuleDict"):
                    job.wrap(inner, model, worker)
            optimizer = job.wrap(inner, model, worker, reset=True)
            assert (len(model[0].table), model[1].num_batches_tracked, model[2].weight[0, 0]) == (0, 0, fold)
            train(model, optimizer, DATA[:2])
            assert optimizer.state[model[2].weight]["step"] == 2
            time.sleep(0.1 * worker.rank)  # Rank 0 must not take the rows away from a worker that still evaluates.
            models.append(model), scores.append(model.eval()(ALL))
        torch.testing.assert_close([each(ALL) for each in models], scores)
        same = nn.Sequential(Embedding(5, init=ph.init.Constant(1)), nn.BatchNorm1d(5), nn.Linear(5, 1))
        job.wrap(optim.Adam(same.parameters()), same, worker, reset=False)
        same_scores(same.eval(), model)
        return scores

    torch.testing.assert_close(*job.run(work))


def test_rows_that_one_worker_loads_wait_for_another_that_still_reads(job):
    def work(worker):
        model = convert(net())
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        best = copy.deepcopy(model.state_dict())
        train(model, optimizer, DATA[:1])
        time.sleep(0.2 * worker.rank)
        scores = model(ALL)
        model.load_state_dict(best)
        return scores, train(model, optimizer, DATA[:1])(ALL)

    first, second = job.run(work)
    torch.testing.assert_close([*first, *second], [first[0]] * 4)


def test_workers_that_write_different_values_are_refused(job):
    def work(worker):
        model = mlp()
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        train(model, optimizer, batches(1))
        model[0].weight.data[worker.rank] = 0  # as a forward pass would that renormalises the rows that it uses
        with pytest.raises(RuntimeError, match=r"different values into '.*0\.weight'.*flush"):
            optimizer.step()
        optimizer.flush()
        optimizer.step(weight=0)
        return model[0].weight.any(1).tolist()[:2]

    assert job.run(work) == [[False, True]] * 2


def test_buffers_of_any_values_and_shapes_are_saved(job, tmp_path):
    def new_model():
        model = nn.Sequential(
            torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1), torch.ao.quantization.MinMaxObserver(), mlp()
        )
        model.register_buffer("tokens", torch.tensor(2**24 - 3))
        return model

    def run(model, optimizer):
        for batch in batches(3):
            model.tokens += 2
            train(model, optimizer, [batch])
        nn.utils.prune.l1_unstructured(model[2][0], "weight", 0.5)
        return train(model, optimizer, batches(1))

    def work(worker):
        model = copy.deepcopy(start)
        return run(model, job.wrap(optim.SGD(model.parameters(), 0.1), model, worker))

    start, loaded = new_model(), new_model()
    model = job.run(work)[1]
    job.cluster.save(tmp_path)
    nn.utils.prune.identity(loaded[2][0], "weight")
    load(job.named(loaded), tmp_path)
    run(start, optim.SGD(start.parameters(), 0.1))
    assert start.tokens == 2**24 + 3
    assert_same(model, start), assert_same(loaded, start)


@pytest.mark.parametrize("move", [nn.Module.cpu, nn.Module.half, nn.Module.double])
def test_a_move_is_no_write(job, move):
    def work(worker):
        model = convert(net())
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        train(model, optimizer, DATA[: 1 + 2 * worker.rank])
        worker.barrier()
        if not worker.rank:
            move(model)
            optimizer.flush()

    job.run(work)
    twin = net()
    train(twin, optim.SGD(twin.parameters(), 0.1), DATA[:3])
    torch.testing.assert_close(torch.from_numpy(job["1.weight"].pull()), twin[1].weight.detach().cpu())


def test_a_write_keeps_the_exact_values_that_it_leaves_alone(job):
    def work(worker):
        model = nn.ParameterList([torch.tensor([1.001, 5])])
        optimizer = job.wrap(optim.SGD(model.parameters()), model, worker, bits=16)
        model[0].data.clamp_(max=2)
        optimizer.step()
        return model[0].tolist()

    assert job.alone(work) == [1, 2]
    assert job["0"].pull().tolist() == pytest.approx([1.001, 2])


def test_a_large_embedding_gets_a_warning_that_names_convert(job):
    def work(worker):
        model = nn.Sequential(nn.Embedding(2**16, 8))
        with pytest.warns(RuntimeWarning, match=r"'.*\.0' have 524,288 values.*convert"):
            job.wrap(optim.SGD(model.parameters()), model, worker)
        with warnings.catch_warnings(action="error"):
            job.wrap(optim.SGD(convert(model).parameters()), under("converted", model), worker)

    job.alone(work)


DILOCO = {"local_steps": 3, "outer": ph.rules.SGD(lr=0.7, momentum=0.9)}


@pytest.mark.parametrize("ranks", [[0, 1], [1]])
@pytest.mark.parametrize("rule", [None, ph.rules.Adagrad(lr=0.1)])
@pytest.mark.parametrize("steps", [1, 4])
def test_the_best_epoch_is_restored_between_two_rounds_of_local_steps(job, ranks, rule, steps):
    def work(worker):
        model, mine = convert(net(), rule), shares(DATA, worker.rank)
        optimizer = job.wrap(optim.Adam(model.parameters(), 0.1), model, worker, **DILOCO)
        best = copy.deepcopy(train(model, optimizer, mine[:3]))
        through_a_pickle = pickle.loads(pickle.dumps(train(model, optimizer, mine[:steps])))
        through_a_pickle.load_state_dict(best.state_dict())
        if worker.rank in ranks:
            model.load_state_dict(best.state_dict())
        optimizer.flush()
        worker.barrier()
        optimizer.flush()
        same_scores(model, best)

    job.run(work)


def test_evaluating_other_weights_keeps_every_workers_local_steps(job):
    def run(worker, name, swap):
        model, mine = convert(copy.deepcopy(start)), shares(DATA, worker.rank)
        optimizer = job.wrap(optim.Adam(model.parameters(), 0.1), under(name, model), worker, **DILOCO)
        last = copy.deepcopy(train(model, optimizer, mine[:4]).state_dict())
        if swap:
            model.load_state_dict(start.state_dict()), model.load_state_dict(last)
        return train(model, optimizer, mine[4:])

    start = net()
    job.run(lambda worker: same_scores(run(worker, "a", worker.rank), run(worker, "b", False)))


def test_putting_rows_back_does_not_undo_another_workers_steps(job):
    def work(worker):
        model = convert(copy.deepcopy(start))
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        last = copy.deepcopy(train(model, optimizer, DATA[:1]).state_dict()) if worker.rank else None
        worker.barrier(1)
        if not last:
            optimizer.flush()
            train(model, optimizer, DATA[1:3])
        worker.barrier(2)
        if last:
            model.load_state_dict(start.state_dict()), model.load_state_dict(last)
        optimizer.flush()
        return model

    start = net()
    model = job.run(work)[1]
    same_scores(model, train(start, optim.SGD(start.parameters(), 0.1), DATA[:3]))

"""A converted model computes and trains what it did before."""

import copy

import pytest
import torch
from torch import nn, optim

import paramhub as ph
from paramhub.torch import Embedding, EmbeddingBag, convert, freeze, load

FEATURES = ["user", "item", "history"]


@pytest.fixture
def torchrec():
    return pytest.importorskip("torchrec", reason="its CPU build exists only for x86-64")


def jagged(torchrec, seed, size=4, weighted=False):
    """A batch with bags of 0 to 3 ids."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (size * len(FEATURES),), generator=generator)
    ids = torch.randint(10, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(ids), generator=generator) if weighted else None
    return torchrec.KeyedJaggedTensor(FEATURES, ids, weights, lengths)


def configs(kind, **options):
    features = {"users": FEATURES[:1], "films": FEATURES[1:]}
    return [kind(10, 4, name, feature_names=its, **options) for name, its in features.items()]


def train_both(job, start, loss_of, kind, rule=None):
    """Two workers train a converted copy on a batch each, and plain torch trains `start` on the mean of both."""

    def train(model, optimizer, ranks):
        for step in range(4):
            optimizer.zero_grad()
            (sum(loss_of(model, 2 * step + rank) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
        return model

    def work(worker):
        model = convert(copy.deepcopy(start), rule)
        return train(model, job.wrap(kind(model.parameters()), model, worker), [worker.rank])

    model = job.run(work)[1]
    train(start, kind(start.parameters()), [0, 1])
    state = {key: each for key, each in model.state_dict().items() if not key.endswith(".ids")}
    torch.testing.assert_close(state, dict(start.state_dict()), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(loss_of(model, 99), loss_of(start, 99))
    return model


def adagrad(parameters):
    """It leaves unused rows alone in torch too."""
    return optim.Adagrad(parameters, 0.1, eps=1e-3)


def test_a_trained_model_loads_into_its_original_class(job, tmp_path, monkeypatch):
    def new_model(rows=10):
        model = nn.Sequential(nn.Embedding(rows, 4, padding_idx=0), nn.Linear(4, rows), nn.Linear(rows, 2))
        model[1].weight = model[0].weight
        return model

    train_both(
        job, start := new_model(), lambda model, seed: model(torch.tensor([0, seed % 10])).square().mean(), adagrad
    )
    job.cluster.save(tmp_path)
    monkeypatch.setattr("paramhub.torch._loading._PIECE", 12)
    load(job.named(plain := new_model()), tmp_path)
    assert type(plain[0]) is nn.Embedding
    torch.testing.assert_close(plain.state_dict(), start.state_dict(), rtol=1e-4, atol=1e-5)

    before = (longer := nn.Sequential(nn.Embedding(11, 4)))[0].weight.clone()
    with pytest.raises(ValueError, match=r"has 11 rows, but the table .* does not store them all; call .*convert"):
        load(job.named(longer), tmp_path)
    assert torch.equal(longer[0].weight, before)


@pytest.mark.parametrize("rule", [None, ph.rules.Adagrad(lr=0.1, eps=1e-3)], ids=["its group", "a rule"])
def test_torchrecs_dlrm(job, torchrec, rule, tmp_path):
    from torchrec.models.dlrm import DLRM

    def new_model():
        return DLRM(torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig)), 3, [4], [5, 1])

    def loss_of(model, seed):
        numbers = torch.randn(4, 3, generator=torch.Generator().manual_seed(seed))
        return (model(numbers, jagged(torchrec, seed)) - numbers[:, :1]).square().mean()

    model = train_both(job, start := new_model(), loss_of, adagrad, rule)
    assert type(model.sparse_arch.embedding_bag_collection.embedding_bags["films"]) is EmbeddingBag
    job.cluster.save(tmp_path)
    load(job.named(served := convert(new_model())), tmp_path)
    torch.testing.assert_close([loss_of(served, 99), loss_of(freeze(served), 99)], [loss_of(start, 99)] * 2)


@pytest.mark.parametrize(("pooling", "weighted"), [("MEAN", False), ("SUM", True)])
def test_torchrecs_bags_keep_their_pooling_and_weights(job, torchrec, pooling, weighted):
    def loss_of(model, seed):
        pooled = model(jagged(torchrec, seed, weighted=weighted))
        assert (type(pooled), pooled.keys()) == (torchrec.KeyedTensor, FEATURES)
        return (pooled["user"] * pooled["item"] - pooled["history"] - 1).square().mean()

    tables = configs(torchrec.EmbeddingBagConfig, pooling=torchrec.PoolingType[pooling])
    train_both(job, torchrec.EmbeddingBagCollection(tables, weighted), loss_of, adagrad)


def test_torchrecs_collection_of_sequences(job, torchrec):
    def loss_of(model, seed):
        found = model(features := jagged(torchrec, seed))
        assert all(found[key].lengths().equal(features[key].lengths()) for key in FEATURES)
        return sum((found[key].values() - number).square().sum() for number, key in enumerate(FEATURES))

    train_both(job, torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig)), loss_of, adagrad)


class NextItem(nn.Module):
    """Its output layer is the items' table."""

    def __init__(self):
        super().__init__()
        self.items, self.places = nn.Embedding(12, 4, padding_idx=0), nn.Embedding(5, 4)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.scores = nn.Linear(4, 12, bias=False)
        self.scores.weight = self.items.weight

    def forward(self, ids):
        return self.scores(self.encoder(self.items(ids) + self.places(torch.arange(ids.shape[1]))))


def test_a_sequence_model_with_a_tied_table(job):
    def loss_of(model, seed):
        ids = torch.randint(12, (3, 6), generator=torch.Generator().manual_seed(seed))
        return nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0)

    model = train_both(job, start := NextItem(), loss_of, lambda each: optim.AdamW(each, 0.01, eps=1e-3))
    assert model.scores.weight is model.items.weight
    assert type(job["items"]) is ph.Table
    torch.testing.assert_close(loss_of(freeze(model), 7), loss_of(start.eval(), 7))


def test_hooks_frozen_weights_and_small_tables_are_kept():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    plain = nn.ModuleList([nn.Embedding(9, 2), nn.Embedding(3, 2), Scaled(9, 2), nn.EmbeddingBag(9, 2, mode="max")])
    plain[0].requires_grad_(False).register_forward_hook(lambda module, ids, rows: rows + 1)
    model, ids = convert(copy.deepcopy(plain), min_rows=4), torch.tensor([[2, 0], [1, 1]])
    assert [type(each) for each in model] == [Embedding, nn.Embedding, Scaled, EmbeddingBag]
    assert [each.requires_grad for each in model.parameters()] == [False, True, True, True]
    torch.testing.assert_close([each(ids) for each in model], [each(ids) for each in plain])


def test_an_embedding_on_the_meta_device_becomes_a_table_with_no_rows(job):
    def work(worker):
        model = convert(nn.Sequential(nn.Embedding(10**12, 2, device="meta")), init=ph.init.Constant(1))
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.25), model, worker)
        model(torch.tensor([10**11])).sum().backward()
        optimizer.step()
        with pytest.raises(RuntimeError, match=r"all 1,000,000,000,000 rows .* Call the module"):
            model[0].weight.sum()
        return len(model[0].table), model(torch.tensor([10**11, 5])).tolist()

    assert job.alone(work) == (1, [[0.75, 0.75], [1, 1]])


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}])
def test_what_a_table_cannot_do_is_refused_and_changes_nothing(option):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Embedding(3, 2, **option))
    with pytest.raises(ValueError, match=f"'1' has {min(option)}.*min_rows"):
        convert(model)
    assert type(model[0]) is nn.Embedding

"""The examples for Hugging Face's Trainer and Lightning equal plain torch, through a resume too."""

import copy
import importlib
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate
from torch_support import assert_same

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding, convert

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch):
    """Imports an example. Its `run(*arguments)` is like its command."""

    def import_example(name):
        def run(*arguments):
            monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
            module.main()

        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
        module = importlib.import_module(name)
        return module, run

    return import_example


def tiny_language_model():
    import transformers  # Each framework takes seconds to import, so only the tests that need it do.

    torch.manual_seed(0)
    sizes = {"vocab_size": 10, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=1, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def trainer_step(model, optimizer, samples):
    """What the Trainer does with its default settings."""
    optimizer.zero_grad()
    model(**default_collate(samples)).loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def test_trainer_with_diloco_and_a_resume(example, tmp_path):
    model = tiny_language_model()
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(digit): digit for digit in range(10)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "tiny")
    model.save_pretrained(tmp_path / "tiny")
    tokens = torch.randint(10, (200,))
    (tmp_path / "text").write_text(" ".join(map(str, tokens.tolist())))
    module, run = example("hf_trainer")
    options = "--model", tmp_path / "tiny", "--context", 8, "--local-steps", 2, "--save-rounds", 1, "--lr", 0.01
    for steps in 4, 8:
        run(tmp_path / "text", tmp_path / "runs", "--steps", steps, *options)

    sites = [copy.deepcopy(model) for _ in range(2)]
    inners = [optim.AdamW(site.parameters(), 0.01) for site in sites]
    streams = [iter(module.RandomWindows(part, 8, rank)) for rank, part in enumerate(tokens[:180].chunk(2))]
    outer = optim.SGD(model.parameters(), 0.7, momentum=0.5, nesterov=True)
    for _ in range(4):
        for site, inner, stream in zip(sites, inners, streams, strict=True):
            site.load_state_dict(model.state_dict())
            for _ in range(2):
                trainer_step(site, inner, list(itertools.islice(stream, 2)))
        for shared, first, second in zip(model.parameters(), *(site.parameters() for site in sites), strict=True):
            shared.grad = (shared - (first + second) / 2).detach()
        outer.step()
    assert_same(type(model).from_pretrained(tmp_path / "runs" / "model"), model)


class Clicks(nn.Module):
    """One table has a rule, and the optimiser's group trains the other."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        start = ph.init.Constant(0.5)
        self.user, self.item = Embedding(2, ph.rules.Adam(lr=0.1), start), Embedding(2, init=start)
        self.head = nn.Linear(2, 1)

    def forward(self, ids):
        return {"loss": (self.head(self.user(ids * 2**40) * self.item(ids % 3)) - ids[:, None]).square().mean()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"local_steps": 2}], ids=["on servers", "local steps"])
@pytest.mark.parametrize("kind", [Clicks, lambda: convert(tiny_language_model())], ids=["hashed", "converted and tied"])
def test_trainer_resumes_from_its_own_checkpoint_alone(job, tmp_path, kind, options):
    import transformers

    def fit(worker, name, checkpoint):
        model = kind()
        optimizer = job.wrap(optim.AdamW(model.parameters(), 0.05), nn.ModuleDict({name: model}), worker, **options)
        settings = transformers.TrainingArguments(
            tmp_path / name, 2, max_steps=6, warmup_steps=2, save_steps=3, report_to="none", use_cpu=True
        )
        tokens = torch.randint(10, (12, 8), generator=torch.Generator().manual_seed(0))
        data = [{"ids": each[0]} if kind is Clicks else {"input_ids": each, "labels": each} for each in tokens]
        transformers.Trainer(model, settings, train_dataset=data, optimizers=(optimizer, None)).train(checkpoint)
        return model

    unbroken = job.alone(lambda worker: fit(worker, "unbroken", None))
    assert_same(job.alone(lambda worker: fit(worker, "resumed", str(tmp_path / "unbroken/checkpoint-3"))), unbroken)


@pytest.fixture
def lightning_job(job, tmp_path):
    """Makes a trainer and a model, with names of their own on the servers."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, wrap):
            super().__init__()
            self.net, self.lr, self.wrap = Clicks(), 0.05, wrap

        def training_step(self, ids):
            return self.net(ids)["loss"]

        def configure_optimizers(self):
            optimizer = self.wrap(optim.Adam(self.parameters(), self.lr), self)
            return [optimizer], [optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        def train_dataloader(self):
            return DataLoader(torch.arange(5).repeat(2), 4)

    def new(worker, name, epochs):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=tmp_path / name, **quiet)
        return trainer, Model(lambda inner, model: job.wrap(inner, nn.ModuleDict({name: model}), worker))

    return new


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_from_its_own_checkpoint_alone(job, lightning_job):
    def fit(worker, name, epochs, checkpoint=None):
        trainer, model = lightning_job(worker, name, epochs)
        trainer.fit(model, ckpt_path=checkpoint)
        return model, trainer.checkpoint_callback.best_model_path

    unbroken, checkpoint = job.alone(lambda worker: (fit(worker, "unbroken", 3)[0], fit(worker, "first", 1)[1]))
    assert_same(job.alone(lambda worker: fit(worker, "resumed", 3, checkpoint)[0]), unbroken)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_search_for_a_learning_rate_leaves_no_trace(job, lightning_job):
    from lightning.pytorch.tuner import Tuner

    def fit(worker, search):
        trainer, model = lightning_job(worker, f"search {search}", 2)
        if search:
            assert len(Tuner(trainer).lr_find(model, num_training=15, update_attr=False).results["loss"]) > 5
        trainer.fit(model)
        return model

    assert_same(*job.alone(lambda worker: (fit(worker, True), fit(worker, False))))


def test_lightning_with_tables_and_a_resume(example, tmp_path):
    module, run = example("lightning_ratings")
    ratings = np.random.default_rng(0).integers(1, 6, (1500, 3))
    np.savetxt(tmp_path / "ratings.csv", ratings, "%d", ",", header="user,item,rating")
    for epochs in 1, 3:
        run(tmp_path / "ratings.csv", tmp_path / "runs", "--epochs", epochs)

    saved, (columns, _) = ph.load(tmp_path / "runs" / "servers"), module.read(tmp_path / "ratings.csv")
    with ph.Cluster(1) as cluster, cluster.connect() as worker:  # Initial rows depend on the seed and the name alone.
        DistributedOptimizer(optim.SGD((model := module.Ratings(columns[2].mean().item())).parameters()), model, worker)
        rows = {key: torch.from_numpy(each.table.pull(range(6))).requires_grad_() for key, each in model.tables.items()}
    model.tables.forward = lambda ids: {key: rows[key][each] for key, each in ids.items()}
    parameters, data = [model.mean, *rows.values()], TensorDataset(*columns)
    optimizers = optim.Adam(parameters[:1], 1e-3), optim.Adagrad(parameters[1:], 0.05)
    samplers = [DistributedSampler(data, 2, rank) for rank in range(2)]
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        for both in zip(*(DataLoader(data, module.BATCH, sampler=sampler) for sampler in samplers), strict=True):
            clipped = []
            for batch in both:
                grads = torch.autograd.grad(model.training_step(batch), parameters)
                for each, grad in zip(parameters, grads, strict=True):
                    each.grad = grad
                nn.utils.clip_grad_norm_(parameters, 1.0)
                clipped.append([each.grad for each in parameters])
            for each, first, second in zip(parameters, *clipped, strict=True):
                each.grad = (first + second) / 2
            for optimizer in optimizers:
                optimizer.step()
    got = [saved["mean"].pull(), *(saved[f"tables.{key}"].pull(range(6)) for key in rows)]
    torch.testing.assert_close([*map(torch.from_numpy, got)], [each.detach() for each in parameters], rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_with_mixed_precision_and_clipping(job, precision):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, rows, wrap):
            super().__init__()
            torch.manual_seed(0)
            self.rows, self.head, self.wrap = rows, nn.Linear(2, 1), wrap

        def training_step(self, ids):
            return (self.head(self.rows(ids)).float() - 3).square().mean()

        def configure_optimizers(self):
            return self.wrap(optim.SGD(self.parameters(), 0.1), self)

    def fit(model):
        # On a CPU, Lightning would turn "16-mixed" into "bf16-mixed", which has no scaler. This one overflows first.
        scaler = torch.amp.GradScaler("cpu", init_scale=2**14) if precision == "16-mixed" else None
        plugin = lightning.pytorch.plugins.MixedPrecision(precision, "cpu", scaler)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, plugins=plugin, gradient_clip_val=0.5, barebones=True
        )
        trainer.fit(model, DataLoader(torch.arange(3).repeat(5), 3))
        return model.head(model.rows(torch.arange(3)))

    ours = Embedding(2, ph.rules.SGD(lr=0.1), ph.init.Constant(1))
    got = job.alone(lambda worker: fit(Model(ours, lambda optimizer, model: job.wrap(optimizer, model, worker))))
    theirs = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False)
    torch.testing.assert_close(got, fit(Model(theirs, lambda optimizer, _: optimizer)))
    assert (theirs.weight != 1).all()

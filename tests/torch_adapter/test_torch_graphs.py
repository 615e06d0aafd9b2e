"""Tables under `torch.compile`, and `freeze` for all that needs a whole graph."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn, optim

import paramhub as ph
from paramhub.torch import Embedding, EmbeddingBag, EmbeddingCollection, freeze, load

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")]
KNOWN = torch.cat([torch.tensor([2**63 - 1, -(2**63), 2**53 + 1]), torch.arange(-300, 300, 2)])  # three levels of tree
UNKNOWN = torch.tensor([2**63 - 2, 1 - 2**63, 2**53, 1, -301, 301])


class Doubled(Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"rule": ph.rules.SGD(lr=0.1), "init": ph.init.Normal(std=1), "missing": "zeros"}
        item = Embedding(2, padding_id=0, **options)
        bags = {mode: EmbeddingBag.sharing(item, mode=mode) for mode in ("sum", "mean", "max")}
        self.tables = EmbeddingCollection({"item": item, "matrix": EmbeddingBag(2, **options), **bags})
        self.extra, self.head = Doubled(2, **options), nn.Linear(12, 1)

    def forward(self, ids, offsets):
        first = ids[:, 0].abs()
        flat, weights = ids.flatten(), (ids.flatten() % 3).float()
        inputs = {"item": ids[:, 1], "matrix": ids, "sum": (flat, offsets, weights)}
        rows = self.tables(inputs | {"mean": (flat, offsets), "max": (flat, offsets)})
        joined = torch.cat(list(rows.values()), 1).tanh()
        return self.head(torch.cat([joined, self.extra(first)], 1))


def example(size, ids=KNOWN):
    """The first bag is empty, and the second has only padding."""
    picked = ids[torch.randperm(size * 3) % len(ids)].view(size, 3)
    picked[0, :2] = 0
    return picked, torch.tensor([0, 0, *range(2, 2 * size - 2, 2)])


def test_a_compiled_model_gives_the_eager_result_with_one_break_for_each_look_up(job):
    start, data, graphs = Ranker(), [example(size) for size in (4, 4, 7)], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def run(worker, name, compile):
        model = copy.deepcopy(start)
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), nn.ModuleDict({name: model}), worker)
        for module in model.modules():
            if hasattr(module, "table"):
                module.table.assign(KNOWN, torch.arange(len(KNOWN) * 2).view(-1, 2).sin())
        model, step, counts = compile(model.eval()), compile(optimizer.step), []
        for batch in data[:2]:
            optimizer.zero_grad()
            model(*batch).square().mean().backward()
            step()
            counts.append(len(graphs))
        with torch.no_grad():
            return counts, model(*data[2]), model(UNKNOWN.view(2, 3), torch.tensor([0, 4]))

    _, *expected = job.alone(lambda worker: run(worker, "eager", lambda each: each))
    counts, *got = job.alone(lambda worker: run(worker, "compiled", lambda each: torch.compile(each, backend=backend)))
    torch.testing.assert_close(got, expected)
    assert counts == [4, 4]  # before, between and after the two look-ups, and the product in `Doubled`


@pytest.fixture
def trained(job, tmp_path):
    model = Ranker()

    def work(worker):
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1), model, worker)
        model(*example(len(KNOWN))).square().mean().backward()
        optimizer.step()

    job.alone(work)
    job.cluster.save(tmp_path / "model")
    load(job.named(model), tmp_path / "model")
    return model.eval()


def test_graphs_refuse_tables_and_take_a_frozen_copy(trained):
    sample, other = example(5), example(120, torch.cat([KNOWN, UNKNOWN]))
    sizes = ({0: torch.export.Dim.DYNAMIC},) * 2
    frozen, expected = freeze(trained), trained(*other)
    for make in (
        lambda model: torch.jit.trace(model, sample),
        lambda model: torch.export.export(model, sample, dynamic_shapes=sizes).module(),
        lambda model: torch.compile(model, fullgraph=True, backend="eager"),
    ):
        with pytest.raises(RuntimeError, match="freeze"):
            make(trained)(*other)
        torch.testing.assert_close(make(frozen)(*other), expected)
    with pytest.raises(RuntimeError, match="freeze"):
        torch.jit.script(trained.tables["item"])
    assert frozen.tables["item"].rows is frozen.tables["max"].rows
    assert not frozen.tables["item"](UNKNOWN).any()


def test_a_frozen_model_runs_in_onnx_runtime_without_torch(trained, tmp_path):
    sizes, (ids, offsets) = ({0: torch.export.Dim.DYNAMIC},) * 2, example(60, torch.cat([KNOWN, UNKNOWN]))
    torch.onnx.export(freeze(trained), example(5), tmp_path / "model.onnx", dynamic_shapes=sizes, verbose=False)
    np.savez(tmp_path / "inputs.npz", ids=ids, offsets=offsets)
    script = """import sys; sys.modules.update(torch=None, paramhub=None)
import numpy as np, onnxruntime
np.save("scores.npy", onnxruntime.InferenceSession("model.onnx").run(None, dict(np.load("inputs.npz")))[0])"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "scores.npy")), trained(ids, offsets))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_a_model_is_frozen_in_fewer_bits_and_still_exports(trained, tmp_path, dtype):
    import onnxruntime

    frozen, inputs = freeze(trained, dtype=dtype), example(60, torch.cat([KNOWN, UNKNOWN]))
    rows = trained.tables["item"](KNOWN).detach()
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    expected = (rows / scales).round() * scales if dtype is torch.int8 else rows.bfloat16().float()
    assert frozen.tables["item"].rows.weight.dtype is dtype
    assert torch.equal(frozen.tables["item"](KNOWN), expected)
    sizes = ({0: torch.export.Dim.DYNAMIC},) * 2
    torch.onnx.export(frozen, example(5), tmp_path / "model.onnx", dynamic_shapes=sizes, verbose=False)
    feed = {"ids": inputs[0].numpy(), "offsets": inputs[1].numpy()}
    scores = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)[0]
    torch.testing.assert_close(torch.from_numpy(scores), frozen(*inputs))
    torch.testing.assert_close(frozen(*inputs), trained(*inputs), atol=0.05, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_table_scores_alike_in_every_copy_of_its_model(job, tmp_path, dtype):
    def new():
        model = nn.Sequential(EmbeddingBag(5, dtype=dtype), nn.Linear(5, 1))
        model.register_buffer("large", torch.tensor([2**40 + 12345]))
        return model

    def work(worker):
        optimizer = job.wrap(optim.Adam((model := new()).parameters(), 0.1), model, worker)
        model(ids[:10]).sum().backward()
        optimizer.step()
        states = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        model(ids).sum().backward()
        optimizer.step()
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
        optimizer.flush()
        return model(ids), states[0]["0.weight"], freeze(model), copy.deepcopy(model)

    ids, loaded, small = torch.arange(40).view(20, 2), new(), new()
    scores, rows, *copies = job.alone(work)
    assert torch.equal(rows, rows.to(getattr(torch, dtype)).float())
    job.cluster.save(tmp_path)
    load(job.named(loaded), ph.load(tmp_path, mmap=True))
    for each in (*copies, loaded):
        torch.testing.assert_close(each(ids), scores, atol=1e-7, rtol=0)
    small.large.zero_()
    load(job.named(small), ph.load(tmp_path, dtype="int8"))
    assert small.large.item() == 2**40 + 12345
    with pytest.raises(TypeError, match=r"\.to\(dtype\)"):
        Embedding(4, dtype=torch.bfloat16)

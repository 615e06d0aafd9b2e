"""Every rule, on real servers, against `torch.optim` or its formula."""

import contextlib
import textwrap

import numpy as np
import pytest

import paramhub as ph
from paramhub._store.bounds import stays_in_its_row

LIKE_TORCH = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {"alpha": 0.8, "centered": True, "eps": 0.01}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.5, "weight_decay": 0.1, "eps": 0.01}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3, "eps": 0.01, "maximize": True}),
    ("Adamax", {}),
    ("Adamax", {"lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0.1}),
]
SHAPE = (2000, 19)  # over two blocks, and no multiple of a vector's length


def train(worker, name, rule, start, grads):
    """The same steps on a table and on a tensor."""
    table, tensor = worker.table(name, start.shape[1], rule), worker.tensor(f"{name} dense", start, rule)
    table.assign(ids := np.arange(len(start)), start)
    for grad in grads:
        table.push(ids, grad)
        tensor.push(grad)
        worker.step()
    return table.pull(ids), tensor.pull()


def draws(count):
    return np.random.default_rng(0).standard_normal((count, *SHAPE), np.float32)


@pytest.mark.parametrize(("kind", "settings"), LIKE_TORCH)
def test_rules_match_torch(worker, name, kind, settings):
    import torch

    start, *grads = draws(8)
    expected = torch.nn.Parameter(torch.tensor(start))
    optimizer = getattr(torch.optim, kind)([expected], **settings)
    for grad in grads:
        expected.grad = torch.tensor(grad)
        optimizer.step()
    assert np.abs(expected.detach().numpy() - start).max() > 1e-3
    for result in train(worker, name, getattr(ph.rules, kind)(**settings), start, grads):
        np.testing.assert_allclose(result, expected.detach().numpy(), rtol=1e-5, atol=1e-5)


def test_rowwise_adagrad(worker, name):
    start, *grads = draws(5)
    expected, squares = start.astype(float), 0
    for grad in grads:
        squares += (grad**2).mean(axis=1, keepdims=True)
        expected -= 0.1 * grad / (np.sqrt(squares) + 1e-10)
    rows, _ = train(worker, name, ph.rules.RowwiseAdagrad(lr=0.1), start, grads)
    np.testing.assert_allclose(rows, expected, atol=1e-5)
    assert worker.table(name).compute(ph.functions.nnz, slot=0) == SHAPE[0]


def test_ftrl(worker, name):
    start, *grads = draws(5)
    w, z, n = start.astype(float), 0, 0
    for grad in grads:
        z, n = z + grad - (np.sqrt(n + grad**2.0) - np.sqrt(n)) / 0.5 * w, n + grad**2.0
        w = -np.sign(z) * np.maximum(np.abs(z) - 1.5, 0) / (0.2 + (1 + np.sqrt(n)) / 0.5)
    assert 0.1 < (w == 0).mean() < 0.9
    for result in train(worker, name, ph.rules.FTRL(0.5, 1, 1.5, 0.2), start, grads):
        np.testing.assert_allclose(result, w, atol=1e-5)


@pytest.mark.parametrize(
    ("rule", "start", "grads", "expected"),
    [
        (ph.rules.SGD(0.1, 0.9), 1, [2], 0.8),
        (ph.rules.SGD(0.1, 0.9), 1, [2, 2], 0.42),
        (ph.rules.SGD(0.1, 0.9, True), 1, [2], 0.62),
        (ph.rules.RMSprop(lr=0.1, alpha=0.75), 1, [2], 0.8),
        (ph.rules.Adam(lr=0.1, betas=(0.3, 0.7)), 1, [2], 0.9),
        (ph.rules.Adam(lr=0.1), 1, [1e-4], 0.90001),  # Angel's 0.929289 has eps under the root
        (ph.rules.FTRL(0.5, 1, 1, 0), 0, [3], -0.25),
        (ph.rules.FTRL(0.5, 1, 1, 0), 0, [3, 4], -0.583333),
        (ph.rules.Add(), 1, [2, 4], 7),
        (ph.rules.Replace(), 1, [2, 4], 4),
    ],
)
def test_the_reference_systems_cases(worker, name, rule, start, grads, expected):
    for result in train(worker, name, rule, np.full((1, 1), start), np.reshape(grads, (-1, 1, 1))):
        assert result.item() == pytest.approx(expected, abs=1e-6)


def test_a_users_rule_with_a_closure_and_a_helper(worker, name):
    def clipped(value, limit):
        return min(max(value, -limit), limit)

    def make(factor):
        @ph.rule(slots=1)
        def Clipped(w, g, slots, t, lr=0.01, *, limit=1.0):
            for i in range(len(w)):
                slots[0, i] = factor * slots[0, i] + g[i]
                w[i] -= lr / t * clipped(slots[0, i], limit)

        return Clipped

    start, *grads = draws(4)
    for factor in (0.9, 0.5):  # one name and one bytecode, but two rules
        expected, momentum = start.copy(), 0
        for t, grad in enumerate(grads, 1):
            momentum = factor * momentum + grad
            expected -= 0.1 / t * np.clip(momentum, -2, 2)
        for result in train(worker, f"{name} {factor}", make(factor)(0.1, limit=2), start, grads):
            np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_whole_rule_sees_the_tensor_and_may_fail(worker, name):
    @ph.rule(slots=1, whole=True)
    def Normalised(w, g, slots, t, lr=1.0):
        assert w.shape == g.shape == slots[0].shape == SHAPE
        slots[0] += g
        w -= lr * slots[0] / np.linalg.norm(slots[0]) * (1 / int(g[0, 0] != 7))

    start, grad = draws(2)
    tensor = worker.tensor(name, start, Normalised(lr=3))
    tensor.push(np.full(SHAPE, 7))
    with pytest.raises(ZeroDivisionError, match=r"(?s)Normalised.*line \d+"):
        worker.step()
    tensor.push(grad)
    worker.step()
    np.testing.assert_allclose(tensor.pull(), start - 3 * grad / np.linalg.norm(grad), atol=1e-6)
    with pytest.raises(ValueError, match="for tensors"):
        worker.table(f"{name} table", 2, Normalised())


def test_faulty_rules_are_refused_when_declared(worker, shared_cluster, name):
    @ph.rule()
    def NoSlot(w, g, slots, t):
        slots[0, 0] = 1

    @ph.rule()
    def NotCompilable(w, g, slots, t):
        w[0] = len(open(__file__).read())  # noqa: SIM115, PTH123

    with pytest.raises(IndexError, match="NoSlot with slots=0"):
        worker.table(name, 100, NoSlot())
    with pytest.raises(ph.Error, match="compiling the rule NotCompilable"):
        worker.table(name, 2, NotCompilable())
    assert name not in shared_cluster


def test_a_rule_that_leaves_w_as_it_is_is_refused(worker, name):
    def Returns(w, g, slots, t):
        return w - g

    def Rebinds(w, g, slots, t):
        w = w - g

    for function in (Returns, Rebinds):
        with pytest.raises(TypeError, match="in place"):
            worker.table(name, 2, ph.rule()(function)())
        worker.tensor(function.__name__, [0], ph.rule(whole=True)(function)()).push([1])
        with pytest.raises(TypeError, match="in place"):
            worker.step()


def test_a_wrong_index_spoils_no_other_row_and_the_table_still_grows(worker, name):
    def limited(value, *, limit=3.0):
        return np.clip(value, -limit, limit)

    @ph.rule(slots=1)
    def Strays(w, g, slots, t):
        if t == 2:
            slots[1, 0] = 99
        w[0] += limited(g[0])

    table = worker.table(name, 1, Strays())
    for ids in ([1, 2], [1]):
        table.push(ids, np.full((len(ids), 1), 5))
        worker.step()
    with pytest.raises(IndexError, match="Strays"):
        table.pull([1, 2])
    table.push(np.arange(3, 5000), np.ones((4997, 1)))
    worker.step()
    assert table.pull([1, 2, 4999]).ravel().tolist() == [3, 3, 1]


@pytest.mark.parametrize(
    ("body", "safe"),
    [
        ("for i in range(len(w)): slots[1, i] += g[i]; w[i] -= np.sign(slots[0, i])", True),
        ("a, b = betas\nfor i in range(len(g)): w[i] += a\nfor i in range(len(w)): w[i] *= betas[1]", True),
        ("w -= 0.1 * g", True),
        ("w[0] = 1", False),
        ("t = g[99]", False),
        ("for i in range(len(w)): slots[2, i] = 1", False),
        ("for i in range(len(w)): slots[t, i] = 1", False),
        ("for i in range(len(w)): slots[i, 0] = 1", False),
        ("for i in range(len(w)): slots[i] = 1", False),
        ("for i in range(len(w)): w[i + 1] = 1", False),
        ("for i in range(len(w) + 1): w[i] = 1", False),
        ("for i in range(len(slots)): w[i] = 1", False),
        ("for i in range(len(w), 99): w[i] = 1", False),
        ("for i in range(len(w)):\n  w[i] = 1\n  i += t\n  w[i] = 1", False),
        ("i = 99\nfor i in range(len(w)): pass\nw[i] = 1", False),
        ("g = g.ravel()\nfor i in range(len(w)): w[i] = g[i]", False),
        ("other = np.zeros(1)\nfor i in range(len(w)): other[i] = 1", False),
        ("range = np.ones\nfor i in range(len(w)): w[i] = 1", False),
        ("def inner(x): x[99] = 1\ninner(w)", False),
    ],
)
def test_only_a_rule_whose_indices_are_surely_right_goes_unchecked(body, safe):
    names = {"np": np}
    exec(f"def rule(w, g, slots, t, betas):\n{textwrap.indent(body, '  ')}", names)
    assert stays_in_its_row(names["rule"], slots=2) == safe


def test_a_broken_redefinition_is_refused_and_a_fixed_one_takes_over(worker, name):
    def version(factor):
        @ph.rule()
        def Scaled(w, g, slots, t):
            w[0] += factor * g[0]

        return Scaled()

    for factor in (2.0, "a typo", 30.0):
        with pytest.raises(ph.Error, match="compiling") if factor == "a typo" else contextlib.nullcontext():
            tensor = worker.tensor(name, [0], version(factor))
        tensor.push([1])
        worker.step()
    assert tensor.pull() == 34


@pytest.mark.slow
def test_rules_of_one_factory_keep_apart_on_replicas_and_in_a_resume(tmp_path):
    def scaled(factor):
        @ph.rule()
        def Scaled(w, g, slots, t):
            for i in range(len(w)):
                g[i] *= factor  # replicas on one host read the same gradient
                w[i] += g[i]

        return Scaled()

    for steps in (1, 2):
        rules = {"a": scaled(2), "b": scaled(100)}
        with ph.Cluster(1, 2, replicas=2, checkpoints=ph.Checkpoints(tmp_path)) as cluster, cluster.connect() as worker:
            tensors = [worker.tensor(name, np.zeros(40_000), rule) for name, rule in rules.items()]
            for tensor in tensors:
                tensor.push(np.ones(40_000))
            worker.step()
            assert [set(tensor.pull()) for tensor in tensors] == [{2 * steps}, {100 * steps}]


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: ph.rules.SGD(lr=-1), ValueError, "lr"),
        (lambda: ph.rules.SGD(lr=float("nan")), ValueError, "lr"),
        (lambda: ph.rules.SGD(lr=float("inf")), ValueError, "lr"),
        (lambda: ph.rules.SGD(lr="0.1"), TypeError, "lr"),
        (lambda: ph.rules.SGD(rate=1), TypeError, "takes lr, momentum"),
        (lambda: ph.rules.SGD(nesterov=True), ValueError, "momentum"),
        (lambda: ph.rules.Adam(betas=(0.9, 1)), ValueError, "betas"),
        (lambda: ph.rules.Adam(betas=0.9), TypeError, "betas"),
        (lambda: ph.rule(lambda w, g, slots, t: None), TypeError, "brackets"),
        (lambda: ph.rule()(lambda w, g: None), TypeError, "slots, t"),
        (lambda: ph.init.Normal(std=-1), ValueError, "std"),
        (lambda: ph.init.Uniform(1, 0), ValueError, "high"),
    ],
)
def test_wrong_settings(make, error, text):
    with pytest.raises(error, match=text):
        make()

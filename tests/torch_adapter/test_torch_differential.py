"""Random programs run on a converted model and on its plain torch twin, and the two must stay equal."""

import contextlib
import copy
import io
import random

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import paramhub as ph
from paramhub.torch import DistributedOptimizer, convert

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|was restarted)")
ROWS = 9
OPTIMISERS = [
    lambda groups: optim.SGD(groups, 0.1),
    lambda groups: optim.SGD(groups, 0.05, momentum=0.8, nesterov=True, weight_decay=0.1),
    lambda groups: optim.Adam(groups, 0.03, eps=1e-3, amsgrad=True),
    lambda groups: optim.AdamW(groups, 0.03, eps=1e-3, weight_decay=0.3),
    lambda groups: optim.Adagrad(groups, 0.1, lr_decay=0.1, initial_accumulator_value=0.2),
    lambda groups: optim.RMSprop(groups, 0.01, eps=1e-2, centered=True),
]
SCHEDULES = [
    None,
    lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 4, 1)),
    lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
]


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.item, self.tags = nn.Embedding(ROWS, 3, padding_idx=0), nn.EmbeddingBag(ROWS, 3, mode="mean")
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 1)
        generator = torch.Generator().manual_seed(seed)
        for each in self.parameters():
            each.data = torch.randn(each.shape, generator=generator)

    def forward(self, ids):
        return self.head(self.norm(self.item(ids[:, 0]) + self.item(ids[:, 1]) * self.tags(ids[:, 2:])).tanh())


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class Plain:
    """A program's variables. Its public methods are the statements that a program is made of."""

    def __init__(self, kind, schedule):
        self.kept, self.saved, self.kind, self.schedule = [], None, kind, schedule
        self.new_model(0)

    def new_model(self, seed):
        self.model, self.saved = self._build(seed), None
        self._wrap(reset=True)

    def new_optimizer(self, seed):
        self.kind, self.schedule, self.saved = seed % len(OPTIMISERS), seed // 7 % len(SCHEDULES), None
        self._wrap()

    def step(self, seed):
        draw, used = random.Random(seed), {self.model.item: set(), self.model.tags: set()}
        self.optimizer.zero_grad()
        for _ in range(draw.choice([1, 1, 3])):
            ids = torch.tensor([[1 + draw.randrange(ROWS - 1), *draw.choices(range(ROWS), k=3)] for _ in range(4)])
            loss = (self.model(ids).squeeze(1) - ids[:, 0] / ROWS).square().mean()
            if draw.random() < 0.2:
                torch.autograd.grad(loss, [p for p in self.model.parameters() if p.requires_grad], retain_graph=True)
            loss.backward()
            used[self.model.item] |= set(ids[:, :2].flatten().tolist()) - {0}
            used[self.model.tags] |= set(ids[:, 2:].flatten().tolist())
        if (clipping := draw.randrange(6)) == 0:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
        elif clipping == 1:
            nn.utils.clip_grad_value_(self.model.parameters(), 0.05)
        elif clipping == 2:
            self._clip(0.3)
        self._update(used)
        if self.scheduler:
            self.scheduler.step()

    def save(self, _):
        states = self.model.state_dict(), self.optimizer.state_dict(), self.scheduler and self.scheduler.state_dict()
        self.saved = through_a_file(states)

    def load_weights(self, _):
        if self.saved:
            self.model.load_state_dict(self.saved[0])

    def roll_back(self, seed):
        if self.saved:
            weights, state, schedule = copy.deepcopy(self.saved)
            self.model.load_state_dict(weights)
            (self.inner if seed % 2 else self.optimizer).load_state_dict(state)
            if schedule:
                self.scheduler.load_state_dict(schedule)

    def keep_a_copy(self, _):
        self.kept.append(copy.deepcopy(self.model))

    def write(self, seed):
        with torch.no_grad():
            [self.model.item.weight, self.model.tags.weight.data[2:5], self.model.head.weight][seed % 3].mul_(0.5)

    def freeze_or_thaw(self, seed):
        module = [self.model.item, self.model.tags, self.model.norm][seed % 3]
        module.requires_grad_(not module.weight.requires_grad)

    def set_the_rate(self, seed):
        if not self.scheduler:
            self.optimizer.param_groups[seed % 2]["lr"] *= 0.5

    def forget_the_state(self, _):
        if not isinstance(self.inner, optim.Adagrad):  # Its own step needs the state that its constructor made.
            self.optimizer.state.clear()

    def resume_elsewhere(self, seed):
        """As a new process on new servers would, from its own checkpoint."""
        self.save(seed)
        self._move_on()
        self.model = self._build(seed)
        self._wrap()
        self.roll_back(seed)

    def restart(self, seed):
        """As a restarted process would: its checkpoint has only the schedule, and the servers have the rest."""

    def _build(self, seed):
        model = Net(seed)
        for old, new in zip(getattr(self, "model", model).parameters(), model.parameters(), strict=True):
            new.requires_grad_(old.requires_grad)
        return model

    def _wrap(self, reset=None):
        tables = {"params": [self.model.item.weight, self.model.tags.weight], "lr": 0.07}
        self.inner = OPTIMISERS[self.kind](
            [tables, {"params": [*self.model.norm.parameters(), *self.model.head.parameters()]}]
        )
        self.optimizer = self._distribute(reset)
        self.scheduler = SCHEDULES[self.schedule] and SCHEDULES[self.schedule](self.optimizer)

    def _distribute(self, reset):
        return self.inner

    def _move_on(self):
        pass

    def _clip(self, max_norm):
        nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def _update(self, used):
        """A step changes only the rows that it used, and only their state."""
        before = {each: (each.weight.detach().clone(), copy.deepcopy(self.inner.state[each.weight])) for each in used}
        self.inner.step()
        for module, (weight, state) in before.items():
            idle = sorted(set(range(ROWS)) - used[module])
            module.weight.data[idle] = weight[idle]
            for key, values in self.inner.state[module.weight].items():
                if key != "step":
                    values[idle] = state[key][idle] if key in state else 0


class Distributed(Plain):
    def __init__(self, connect, name, options, *arguments):
        self.connect, self.name, self.options, self.worker = connect, name, options, connect(False)
        super().__init__(*arguments)

    def restart(self, seed):
        if self.options or not self.worker.steps:  # A restart loses the state of local steps.
            return
        schedule, rates = self.scheduler and self.scheduler.state_dict(), [g["lr"] for g in self.inner.param_groups]
        self.worker.close()
        self.worker, self.model = self.connect(True), self._build(seed)
        self._wrap()
        if self.saved:
            self.model.load_state_dict(self.saved[0])  # It must not roll the servers back.
        if schedule:
            self.scheduler.load_state_dict(schedule)
            for group, rate in zip(self.inner.param_groups, rates, strict=True):
                group["lr"] = rate

    def _build(self, seed):
        return convert(super()._build(seed))

    def _distribute(self, reset):
        named = nn.ModuleDict({self.name: self.model})
        return DistributedOptimizer(self.inner, named, self.worker, reset=reset, **self.options)

    def _move_on(self):
        self.name += "'"

    def _clip(self, max_norm):
        self.optimizer.clip_grad_norm_(max_norm)

    def _update(self, used):
        self.optimizer.step()


STATEMENTS = {
    "step": 12,
    "save": 3,
    "roll_back": 2,
    "load_weights": 1,
    "keep_a_copy": 1,
    "write": 1,
    "new_optimizer": 1,
}
STATEMENTS |= {"freeze_or_thaw": 1, "set_the_rate": 1, "forget_the_state": 0.5, "new_model": 0.5, "resume_elsewhere": 1}


def run(seed, connect, name, options, program=None):
    draw = random.Random(seed)
    start = draw.randrange(len(OPTIMISERS)), draw.randrange(len(SCHEDULES))
    plain, ours = Plain(*start), Distributed(connect, name, options, *start)
    program = program or draw.choices(list(STATEMENTS), list(STATEMENTS.values()), k=25)
    probe = torch.arange(ROWS * 4).view(4, ROWS).T % ROWS
    for number, statement in enumerate([*program, "step"]):
        argument = draw.randrange(10**6)
        for each in plain, ours:
            getattr(each, statement)(argument)
        if statement == "restart":
            continue
        for got, expected in zip([ours.model, *ours.kept], [plain.model, *plain.kept], strict=True):
            with torch.no_grad():
                scores = got.eval()(probe), expected.eval()(probe)
            got.train(), expected.train()
            assert torch.allclose(*scores, rtol=2e-3, atol=2e-4), program[: number + 1]
    ours.model.zero_grad()
    state = ours.model.state_dict()
    assert state.pop("item.ids").tolist() == state.pop("tags.ids").tolist() == list(range(ROWS))
    torch.testing.assert_close(state, plain.model.state_dict(), rtol=2e-3, atol=2e-4)
    return ours


def seeds(start, stop):
    """`make test` takes the first half."""
    return [pytest.param(seed, marks=[pytest.mark.slow] * (2 * seed >= start + stop)) for seed in range(start, stop)]


@pytest.mark.parametrize("options", [{}, {"local_steps": 3}], ids=["on servers", "local steps"])
@pytest.mark.parametrize("seed", seeds(0, 12))
def test_a_random_program_on_one_worker(job, seed, options):
    job.alone(lambda worker: run(seed, lambda _: worker, job.prefix, options))


@pytest.mark.parametrize("options", [{}, {"local_steps": 3}], ids=["on servers", "local steps"])
@pytest.mark.parametrize("seed", seeds(100, 104))
def test_a_random_program_on_two_workers_with_the_same_batches(job, seed, options):
    job.run(lambda worker: run(seed, lambda _: worker, job.prefix, options))


@pytest.mark.parametrize("seed", range(200, 203))
def test_a_random_program_that_is_restarted(tmp_path, seed):
    with contextlib.ExitStack() as stack:

        def connect(again):
            stack.close()
            cluster = stack.enter_context(ph.Cluster(1, checkpoints=ph.Checkpoints(tmp_path)))
            worker = stack.enter_context(cluster.connect())
            assert worker.restarted == again
            return worker

        statements = ["step"] * 3 + ["save", "roll_back", "write", "keep_a_copy", "new_optimizer", "set_the_rate"]
        draw = random.Random(seed)
        program = [*draw.choices(statements, k=8), "save", "step", "restart", "step", *draw.choices(statements, k=8)]
        run(seed, connect, "net", {}, program)

"""What each worker runs: epochs of steps, with the model kept from the epoch that did best on the held-out rows.

All state is in the cluster or follows from `worker.steps`, so a resumed run goes on exactly where it was.
"""

import time
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import paramhub as ph
from paramhub._data.spill import Spill
from paramhub._models.features import Features, TableFeatures
from paramhub._models.parameters import Parameters
from paramhub._models.plan import Plan, best_epoch
from paramhub._models.progress import Meter, note
from paramhub._models.quality import Scored
from paramhub._models.scaling import LibsvmFeatures, Scaling
from paramhub._models.start import Start
from paramhub._rule import Rule


class Inputs(NamedTuple):
    """What a worker needs beside the plan. `features` is None for libsvm data, which has `scaling` instead."""

    features: TableFeatures | None
    scaling: Scaling
    start: Start | None
    mean_weight: float


class Work(NamedTuple):
    examples: int
    seconds: float
    epochs: int
    kept_epoch: int  # 0 if no epoch did better than the start


def train(worker: ph.Worker, plan: Plan, inputs: Inputs) -> Work:
    if not plan.blocks[0].path.exists():
        raise ph.Error(
            f"worker {worker.rank} cannot see {plan.blocks[0].path}, the shuffled copy of the data. "
            "Set TMPDIR to a folder that all machines share"
        )
    return _Trainer(worker, plan, inputs).run()


def learning_prefix(plan: Plan) -> str:
    """How the names of the tables that take the steps begin. The plain names are those of the model that is kept."""
    return "" if plan.held_out is None else "latest_"


class _Trainer:
    def __init__(self, worker: ph.Worker, plan: Plan, inputs: Inputs) -> None:
        self._worker, self._plan, self._inputs = worker, plan, inputs
        weights, factors = (
            ph.rules.Adagrad(lr=rule.lr, initial_accumulator_value=rule.damping)
            for rule in (plan.weights, plan.factors)
        )
        self._latest = self._best = self._tables(learning_prefix(plan), weights, factors)
        if plan.held_out is not None:
            self._best = self._tables("", ph.rules.Add(), ph.rules.Add())
        scaling = worker.table("scaling", 2, ph.rules.Add()) if len(inputs.scaling[0]) else None
        self._features: Features = inputs.features or LibsvmFeatures(scaling)
        if worker.rank == 0 and not worker.steps:
            if scaling is not None:
                scaling.assign(*inputs.scaling)
            if inputs.start is not None:
                for tables, (ids, values) in zip((self._best, self._latest), inputs.start[::-1], strict=True):
                    tables.weights.assign(ids, values[:, None])
        self._examples = 0

    def _tables(self, prefix: str, of_weights: Rule, of_factors: Rule) -> Parameters:
        weights = self._worker.table(f"{prefix}weights", 1, of_weights, ph.init.Zeros(), reduce="sum")
        if not self._plan.factor_count:
            return Parameters(weights, None)
        count, first = self._plan.factor_count, ph.init.Normal(std=self._plan.factors.lr / 4)
        return Parameters(weights, self._worker.table(f"{prefix}factors", count, of_factors, first, reduce="sum"))

    def run(self) -> Work:
        plan, worker = self._plan, self._worker
        worker.barrier()
        if worker.rank == 0 and worker.steps:
            note(f"Resuming from the checkpoint after step {worker.steps:,}")
        started = time.perf_counter()
        if plan.held_out is None:
            for epoch in range(plan.epochs):
                self._train_epoch(epoch)
            epochs = kept = plan.epochs
        else:
            epochs, kept = self._train_until_stalled(plan.held_out)
        return Work(self._examples, time.perf_counter() - started, epochs, kept)

    def _train_until_stalled(self, held_out: Spill) -> tuple[int, int]:
        """Returns the number of epochs, and the one that was kept."""
        plan, worker, target, start = self._plan, self._worker, self._plan.target, self._inputs.start
        history = worker.table("held_out_loss", 2, ph.rules.Add())  # by epoch: its loss, and the epoch kept so far
        at_start, measure = None, "logloss {:.4f}" if target.task == "binary" else "rmse {:.4g}"
        if start is not None and worker.rank == 0:
            linear = start.trained
            at_start = Scored.of(held_out, lambda rows: target.predictions(linear.scores(self._features.encode(rows))))
            note(f"Linear start: held-out {measure.format(at_start.loss(target))}")
        while True:
            losses, kept = history.pull(np.arange(epoch := len(history))).T.tolist()
            kept_epoch = int(kept[-1]) if kept else 0
            if epoch >= plan.epochs or plan.has_stalled(losses):
                return epoch, kept_epoch
            self._train_epoch(epoch)
            worker.barrier()
            if worker.rank == 0:
                scored = Scored.of(held_out, lambda rows: self._latest.predict(self._features.encode(rows), target))
                loss = float(np.float32(scored.loss(target)))  # as the table will hold it
                is_best = best_epoch([*losses, loss]) == epoch
                if is_best and (kept_epoch or at_start is None or scored.beats(at_start, target)):
                    self._latest.copy_to(self._best)
                    kept_epoch = epoch + 1
                history.assign([epoch], [[loss, kept_epoch]])
                note(f"Epoch {epoch + 1}: held-out {measure.format(loss)}")
            worker.barrier()

    def _train_epoch(self, epoch: int) -> None:
        plan, worker = self._plan, self._worker
        order = np.random.default_rng([plan.seed, epoch]).permutation(len(plan.blocks))
        step, penalties = epoch * plan.steps_an_epoch, (float(plan.weights.penalty), float(plan.factors.penalty))
        with Meter(f"Epoch {epoch + 1}", plan.steps_an_epoch, silent=worker.rank > 0) as meter:
            for number in order[worker.rank :: worker.size].tolist():
                done = max(worker.steps - step, 0)  # more than 0 after a resume
                step += plan.steps_a_block
                if done >= plan.steps_a_block:
                    continue
                rows = np.random.default_rng([plan.seed, epoch, number + 1]).permutation(plan.blocks[number].rows)
                block = self._features.encode(plan.blocks[number].load(), rows)
                cuts = np.arange(done, plan.steps_a_block + 1) * block.rows // plan.steps_a_block
                for first, last in pairwise(cuts.tolist()):
                    batch = block.between(first, last)
                    self._latest.push_gradients(batch, plan.target, penalties, self._inputs.mean_weight)
                    worker.step(weight=last - first)
                    self._examples += last - first
                    meter.show(worker.steps % plan.steps_an_epoch)

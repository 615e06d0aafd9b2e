"""What each worker runs: epochs of steps, with the model kept from the epoch that did best on the held-out rows.

All state is in the cluster or follows from `worker.steps`, so a resumed run goes on exactly where it was.
"""

import time
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import paramhub as ph
from paramhub._data.spill import Spill
from paramhub._models import quality
from paramhub._models.parameters import Parameters
from paramhub._models.plan import FACTORS, Plan, best_epoch
from paramhub._models.progress import Meter, note
from paramhub._models.scaling import scaled


class Work(NamedTuple):
    examples: int
    seconds: float
    epochs: int
    kept_epoch: int


def train(worker: ph.Worker, plan: Plan, scaling: tuple[NDArray[np.int64], NDArray[np.float32]]) -> Work:
    if not plan.blocks[0].path.exists():
        raise ph.Error(
            f"worker {worker.rank} cannot see {plan.blocks[0].path}, the shuffled copy of the data. "
            "Set TMPDIR to a folder that all machines share"
        )
    return _Trainer(worker, plan, scaling).run()


class _Trainer:
    def __init__(self, worker: ph.Worker, plan: Plan, scaling: tuple[NDArray[np.int64], NDArray[np.float32]]) -> None:
        self._worker, self._plan = worker, plan
        self._latest = self._learning_tables("" if plan.held_out is None else "latest_")
        self._scaling = self._plain_table("scaling", 2) if len(scaling[0]) else None
        if self._scaling is not None and worker.rank == 0:
            self._scaling.assign(*scaling)
        self._examples = 0

    def _learning_tables(self, prefix: str) -> Parameters:
        plan = self._plan
        of_weights, of_factors = (
            ph.rules.Adagrad(lr=rule.lr, initial_accumulator_value=rule.damping)
            for rule in (plan.weights, plan.factors)
        )
        weights = self._worker.table(f"{prefix}weights", 1, of_weights, ph.init.Zeros(), reduce="sum")
        if plan.model == "linear":
            return Parameters(weights, None)
        start = ph.init.Normal(std=plan.factors.lr / 4)
        return Parameters(weights, self._worker.table(f"{prefix}factors", FACTORS, of_factors, start, reduce="sum"))

    def _plain_table(self, name: str, dim: int) -> ph.Table:
        return self._worker.table(name, dim, ph.rules.Add(), ph.init.Zeros())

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
            losses = self._train_until_stalled(plan.held_out)
            epochs, kept = len(losses), best_epoch(losses) + 1
        return Work(self._examples, time.perf_counter() - started, epochs, kept)

    def _train_until_stalled(self, held_out: Spill) -> list[float]:
        plan, worker = self._plan, self._worker
        factors = self._plain_table("factors", FACTORS) if plan.model == "fm" else None
        best = Parameters(self._plain_table("weights", 1), factors)
        history = self._plain_table("held_out_loss", 1)
        while True:
            losses: list[float] = history.pull(np.arange(len(history)))[:, 0].tolist()
            epoch = len(losses)
            if epoch >= plan.epochs or plan.has_stalled(losses):
                return losses
            self._train_epoch(epoch)
            worker.barrier()
            if worker.rank == 0:
                loss = float(np.float32(self._loss(held_out)))  # as the table will hold it
                if best_epoch([*losses, loss]) == epoch:
                    self._latest.copy_to(best)
                history.assign([epoch], [[loss]])
                shown = f"logloss {loss:.4f}" if plan.target.task == "binary" else f"rmse {loss:.4g}"
                note(f"Epoch {epoch + 1}: held-out {shown}")
            worker.barrier()

    def _train_epoch(self, epoch: int) -> None:
        plan, worker = self._plan, self._worker
        order = np.random.default_rng([plan.seed, epoch]).permutation(len(plan.blocks))
        step = epoch * plan.steps_an_epoch
        with Meter(f"Epoch {epoch + 1}", plan.steps_an_epoch, silent=worker.rank > 0) as meter:
            for number in order[worker.rank :: worker.size].tolist():
                done = max(worker.steps - step, 0)  # more than 0 after a resume
                step += plan.steps_a_block
                if done >= plan.steps_a_block:
                    continue
                block = scaled(plan.blocks[number].load(), self._scaling)
                rows = np.random.default_rng([plan.seed, epoch, number + 1]).permutation(block.rows)
                cuts = np.arange(done, plan.steps_a_block + 1) * block.rows // plan.steps_a_block
                for first, last in pairwise(cuts.tolist()):
                    self._latest.push_gradients(block.take(rows[first:last]), plan.target, plan.penalty)
                    worker.step(weight=last - first)
                    self._examples += last - first
                    meter.show(worker.steps % plan.steps_an_epoch)

    def _loss(self, held_out: Spill) -> float:
        target = self._plan.target
        truth, predictions = quality.predict_all(
            held_out, target, lambda batch: self._latest.predict(scaled(batch, self._scaling), target)
        )
        return (quality.logloss if target.task == "binary" else quality.rmse)(truth, predictions)

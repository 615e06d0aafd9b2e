"""The settings of a training run, worked out from the size of the data. They were chosen on many data sets at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from paramhub._data.spill import Spill
from paramhub._models.target import Target

if TYPE_CHECKING:  # workers import this module, and have no use for the readers
    from paramhub._models.dataset import Dataset

Model = Literal["linear", "fm"]

FACTORS = 16
_STEPS_AN_EPOCH = 200
_SMALLEST_STEP, _LARGEST_STEP = 16, 32_768  # rows, over all workers
_MOST_HELD_OUT = 200_000
_LEAST_GAIN = 1e-4  # of the loss: less is no progress


@dataclass(frozen=True)
class Adagrad:
    lr: float
    damping: float  # the accumulator's start: it keeps the steps of rare features small


@dataclass(frozen=True)
class Plan:
    """All that a worker needs. Every worker takes `steps_a_block` steps over each of its `blocks`, in every epoch."""

    model: Model
    target: Target
    seed: int
    blocks: list[Spill]
    held_out: Spill | None
    steps_a_block: int
    steps_an_epoch: int
    epochs: int
    weights: Adagrad
    factors: Adagrad
    penalty: float

    @classmethod
    def make(cls, data: "Dataset", model: Model, epochs: int | None, workers: int, seed: int) -> "Plan":
        rows = data.spill.rows
        training, held_out = data.spill.split(10 if rows < 20_000 else max(20, rows // _MOST_HELD_OUT))
        stops_early = epochs != 1 and held_out.rows > 0
        training = training if stops_early else data.spill
        blocks = training.blocks(multiple_of=workers)
        blocks_a_worker = len(blocks) // workers
        step_rows = min(max(rows / _STEPS_AN_EPOCH, _SMALLEST_STEP), _LARGEST_STEP)
        steps_a_block = math.ceil(training.rows / step_rows / blocks_a_worker)
        steps_an_epoch = steps_a_block * blocks_a_worker

        # Every feature of a row moves its score, and every pair of them: wide rows need smaller steps.
        width = max(data.features_per_row, 1)
        binary = data.target.task == "binary"
        lr, damping, factor_damping, penalty = (0.45, 1.0, 0.2, 0.003) if binary else (0.25, 8.0, 0.8, 0.06)
        return cls(
            model,
            data.target,
            seed,
            blocks,
            held_out if stops_early else None,
            steps_a_block,
            steps_an_epoch,
            epochs=epochs or min(max(30, 2000 // steps_an_epoch), 100),
            weights=Adagrad(lr / math.sqrt(width), damping),
            factors=Adagrad(0.14 / width**0.75, factor_damping),
            penalty=penalty / math.sqrt(width) * (10_000 / rows) ** 0.2,
        )

    def has_stalled(self, losses: Sequence[float]) -> bool:
        """Whether to stop. Short epochs get more patience: factors start near 0, and take some steps to matter."""
        patience = max(3, min(_STEPS_AN_EPOCH // self.steps_an_epoch, 15))
        return len(losses) - 1 - best_epoch(losses) >= patience


def best_epoch(losses: Sequence[float]) -> int:
    """The index of the last loss that was a real gain on the best before it."""
    best = 0
    for epoch, loss in enumerate(losses):
        if loss < losses[best] * (1 - _LEAST_GAIN):
            best = epoch
    return best

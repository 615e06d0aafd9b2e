"""One round's work on any number of tensors: cutting each into blocks for its rule."""

from collections.abc import Sequence

import numpy as np

from paramhub._core.jit import brief_kernel, kernel
from paramhub._store.arrays import Ids
from paramhub._store.descriptor import MEAN, SUM, Records, tensor_at
from paramhub._store.intrinsics import empty, zeros
from paramhub._store.jobs import JOB, TERM
from paramhub._store.pushes import Pushes, by_handle, of_round

_NO_IDS = np.empty(0, np.int64)


class TensorRound:
    """Has the jobs of each tensor. Its arguments and methods are those of `TableRound`."""

    JOBS_EACH = 2  # The second is a tensor's last, shorter block.

    def __init__(self, descriptors: Ids, handles: Ids, steps: Sequence[Pushes], weights: np.ndarray) -> None:
        self._descriptors, pushes = descriptors, of_round([step.tensors for step in steps])
        self._jobs, self._costs, self._terms = _plan(descriptors, pushes, *by_handle(pushes, handles), weights)

    def store_new(self, make_room: object, narrow: object = None) -> None:
        """A tensor's blocks are always there."""

    def jobs(self, now: int | None = None) -> tuple[Records, Ids, int]:
        return self._jobs, self._costs, 0 if now is None else _count(self._descriptors, self._jobs, self._costs, now)

    def rows_of(self, k: int) -> tuple[Ids, Ids, int] | None:
        return (_NO_IDS, _NO_IDS, 0) if self._costs[k + 1] > self._costs[k] else None


@kernel
def _plan(
    descriptors: Ids, pushes: Records, order: Ids, spans: Ids, weights: np.ndarray
) -> tuple[Records, Ids, Records]:
    """Returns the jobs, the running total of their costs, and their terms."""
    jobs, costs, used = zeros(2 * len(descriptors), JOB), zeros(len(descriptors) + 1, np.int64), 0
    for k in range(len(descriptors) if len(weights) else 0):
        tensor = tensor_at(descriptors[k])
        used += (spans[2 * k + 1] - spans[2 * k]) * (tensor.size // tensor.width + 1)
    terms, used = empty(used, TERM), 0
    for k in range(len(descriptors)):
        tensor, first, steps = tensor_at(descriptors[k]), spans[2 * k], spans[2 * k + 1] - spans[2 * k]
        costs[k + 1] = costs[k] + tensor.size * steps
        if not steps:
            continue
        width, blocks, pushers = tensor.width, tensor.size // tensor.width, 0.0
        # A block's first term has the block's number, and its next one comes after all blocks.
        for step in range(steps if len(weights) else 0):
            push = pushes[order[first + step]]
            pushers += weights[push.step]
            for block in range(blocks + 1):
                term = terms[used + step * (blocks + 1) + block]
                term.grad_at = push.grads_at + 4 * block * width
                term.weight = 1 if tensor.reduce == SUM else weights[push.step]
                term.next = ((step + 1) * (blocks + 1) + block) * (step + 1 < steps)
        for is_last in range(2):
            job, start = jobs[2 * k + is_last], blocks * is_last
            job.width = tensor.size - blocks * width if is_last else width
            job.count, job.cost = job.width > 0 if is_last else blocks, job.width * steps
            job.values_at, job.state_at, job.rows_at = tensor.values_at, tensor.state_at, tensor.blocks_at + 8 * start
            job.stride, job.state_stride = width, tensor.state_stride
            job.grads_at, job.factor = pushes[order[first]].grads_at + 4 * start * width, 1
            if len(weights):
                job.heads_at, job.terms_at = job.rows_at, np.int64(terms.ctypes.data) + used * terms.itemsize
                job.divisor = 1.0 if tensor.reduce == SUM else weights[-1] if tensor.reduce == MEAN else pushers
        used += steps * (blocks + 1)
    return jobs, costs, terms


@brief_kernel
def _count(descriptors: Ids, jobs: Records, costs: Ids, now: int) -> int:
    """Counts the round, and returns how many tensors are hooked."""
    hooked = 0
    for k in range(len(descriptors)):
        tensor = tensor_at(descriptors[k])
        tensor.t += 1  # Every shard counts the round, even an empty one, so that all have the same `t`.
        tensor.version = now if costs[k + 1] > costs[k] else tensor.version
        jobs[2 * k].t, jobs[2 * k + 1].t, jobs[2 * k].hooked = tensor.t, tensor.t, tensor.hooked
        hooked += tensor.hooked
    return hooked

"""The worker's side of a fit: set-up, warm-up and epochs."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from paramhub._client.adapter import WorkerAdapter
from paramhub._client.worker import Worker
from paramhub._core.errors import ClusterLost
from paramhub._fit import examples
from paramhub._fit.examples import Examples
from paramhub._fit.job import FitTensors, Job
from paramhub._fit.learner import Learner
from paramhub._fit.messages import BatchesDone, EpochEnded, GetData, Ready, Start, WorkerData
from paramhub._store.arrays import Floats
from paramhub._transport import rpc

_SECONDS_BETWEEN_REPORTS = 0.2


def train(worker: Worker, job: Job) -> None:
    try:
        with WorkerAdapter(worker).outside_compute():
            training = _Training(worker, job)
        training.run()
    except rpc.Disconnected as error:
        WorkerAdapter(worker).check()
        raise ClusterLost(f"worker {worker.rank} lost its connection to fit's driver: {error}") from None


class _Training:
    def __init__(self, worker: Worker, job: Job) -> None:
        self._worker, self._job = worker, job
        self._driver = job.driver.connect(WorkerAdapter(worker).watch)
        self._to_skip = worker.steps
        self._unreported, self._reported_at = 0, time.monotonic()
        data: WorkerData = self._driver.call(GetData(worker.rank))
        self._part = data.part or _load(worker, job)
        start: Start = self._driver.call(Ready(worker.rank, examples.count(self._part), worker.steps))
        self._schedule = start.schedule
        if data.initial is not None:
            _declare(worker, job.parameters, data.initial, start.stale)
        worker.barrier((-1, 0))
        updates_locally = bool(job.parameters.average) or self._schedule.local_steps != 1
        self._learner = Learner(worker, job.parameters, job.gradients, updates_locally)

    def run(self) -> None:
        worker, schedule, config = self._worker, self._schedule, WorkerAdapter(self._worker).config
        in_lockstep = config.group_size >= config.workers and config.max_lag is None
        self._run_steps(schedule.warmup_steps(worker.rank, bool(self._job.parameters.average)))
        worker.barrier((-1, 1))
        for epoch in range(schedule.epochs):
            steps = worker.steps
            self._run_steps(schedule.steps(worker.rank, epoch))
            if worker.steps > steps:  # This leaves out the epochs before a resume, and those of an empty part.
                WorkerAdapter(worker).count("epochs", 1)
            if in_lockstep or self._job.validates:  # Otherwise a worker with a short part starts its next epoch early.
                worker.barrier((epoch, 0))
            if self._job.validates:
                if worker.rank == 0:
                    with WorkerAdapter(worker).outside_compute():
                        metrics: dict[str, float] = self._driver.call(EpochEnded())
                    with contextlib.suppress(ValueError):  # Past the limit on metrics, `history` still has them all.
                        worker.log(**{f"validation {name}": value for name, value in metrics.items()})
                worker.barrier((epoch, 1))
        self._report()

    def _run_steps(self, steps: Iterator[range]) -> None:
        for batches in steps:
            if self._to_skip:
                self._to_skip -= 1
            else:
                self._learner.step([self._batch(number) for number in batches])
            self._unreported += len(batches)
            if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
                self._report()

    def _batch(self, number: int) -> Examples:
        rows = self._schedule.rows(self._worker.rank, number)
        return tuple(array[rows] for array in self._part)

    def _report(self) -> None:
        self._driver.send(BatchesDone(self._unreported))
        self._unreported, self._reported_at = 0, time.monotonic()


def _load(worker: Worker, job: Job) -> Examples:
    assert job.load
    part = examples.checked(job.load(worker.rank, worker.size), "the result of load(rank, size)")
    return examples.shuffled(part, WorkerAdapter(worker).config.seed, worker.rank) if job.shuffle else part


def _declare(worker: Worker, parameters: FitTensors, initial: list[Floats], stale: list[str]) -> None:
    states = [np.zeros(size, np.float32) for size in parameters.state_sizes.values()]
    secure: dict[str, Any] = {"secure": bool(parameters.secure_range), "secure_range": parameters.secure_range}
    for (name, shape), flat in zip(parameters.shapes.items(), initial + states, strict=True):
        bits = parameters.bits if name in parameters.layout.tensors else 32
        tensor = worker.tensor(name, values := flat.reshape(shape), parameters.server_rule(name), bits=bits, **secure)
        if name in stale:  # `assign` would keep the optimiser's state and its count of rounds.
            WorkerAdapter(worker).recreate(tensor, values)

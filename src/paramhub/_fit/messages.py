"""What a fit's workers and its driver send each other: data, progress and the ends of epochs."""

from typing import NamedTuple

import msgspec

from paramhub._fit.examples import Examples
from paramhub._fit.schedule import Schedule
from paramhub._store.arrays import Floats


class GetData(msgspec.Struct, tag=True):
    """The reply is a `WorkerData`."""

    rank: int


class Ready(msgspec.Struct, tag=True):
    """The reply is a `Start`, once all workers are ready. `steps` counts those committed before a resume."""

    rank: int
    examples: int
    steps: int


class BatchesDone(msgspec.Struct, tag=True):
    """This many more batches have run. There is no reply."""

    batches: int


class EpochEnded(msgspec.Struct, tag=True):
    """The reply has the numbers among what `validate` returned."""


Message = GetData | Ready | BatchesDone | EpochEnded


class WorkerData(NamedTuple):
    part: Examples | None
    initial: list[Floats] | None  # Only rank 0 gets the initial model.


class Start(NamedTuple):
    schedule: Schedule
    stale: list[str]  # The existing tensors that do not hold the initial model.

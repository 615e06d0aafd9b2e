"""What a fit's workers and its driver send each other: data, progress and the ends of epochs."""

from typing import NamedTuple

import msgspec

from paramhub._fit.examples import Examples
from paramhub._fit.schedule import Schedule
from paramhub._store.arrays import Floats


class Hello(msgspec.Struct, tag=True):
    """Answered with a `Delivery`."""

    rank: int


class Ready(msgspec.Struct, tag=True):
    """Answered with a `Start`, once all are ready. `steps` were committed before a resume."""

    rank: int
    examples: int
    steps: int


class Done(msgspec.Struct, tag=True):
    """More batches have run. It gets no answer."""

    batches: int


class EpochEnded(msgspec.Struct, tag=True):
    """Answered with None, once the model is validated."""


Message = Hello | Ready | Done | EpochEnded


class Delivery(NamedTuple):
    part: Examples | None
    initial: list[Floats] | None  # for rank 0


class Start(NamedTuple):
    schedule: Schedule
    stale: list[str]  # tensors that hold something else than the initial model

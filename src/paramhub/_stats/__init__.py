"""Where the time went: each process has a `Recorder`, their `Record`s add up, and `Stats` shows the sum."""

from paramhub._stats.record import Record
from paramhub._stats.recorder import Recorder
from paramhub._stats.stats import Stats

__all__ = ["Record", "Recorder", "Stats"]

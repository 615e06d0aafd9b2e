"""The values that workers log under one name, in bounded memory."""

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

MOST_POINTS = 1000


class Series(Struct, array_like=True):
    """A point is the mean over `width` logged rounds. When there are too many, neighbours merge and `width` doubles."""

    rounds: list[float] = []  # the sums of each point's rounds and values, and how many there are
    values: list[float] = []
    counts: list[int] = []
    width: int = 1
    last_round: int = 0  # more workers may still log in the latest round, so it is kept apart
    last_total: float = 0.0
    last_count: int = 0

    def add(self, round: int, value: float) -> None:
        if self.last_count and round != self.last_round:
            self._close_round()
        self.last_round, self.last_total, self.last_count = round, self.last_total + value, self.last_count + 1

    def copy(self) -> "Series":
        return structs.replace(self, rounds=[*self.rounds], values=[*self.values], counts=[*self.counts])

    @property
    def latest(self) -> float:
        return self.last_total / self.last_count

    def points(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        rounds = np.append(np.divide(self.rounds, self.counts), self.last_round).round().astype(np.int64)
        return rounds, np.append(np.divide(self.values, self.counts), self.latest)

    def _close_round(self) -> None:
        if len(self.counts) == MOST_POINTS - 1 and self.counts[-1] >= self.width:
            self.rounds, self.values, self.counts = (
                [sum(each[at : at + 2]) for at in range(0, len(each), 2)]  # type: ignore[misc]
                for each in (self.rounds, self.values, self.counts)
            )
            self.width *= 2
        if self.counts and self.counts[-1] < self.width:
            self.rounds[-1] += self.last_round
            self.values[-1] += self.latest
            self.counts[-1] += 1
        else:
            self.rounds.append(self.last_round)
            self.values.append(self.latest)
            self.counts.append(1)
        self.last_total, self.last_count = 0.0, 0

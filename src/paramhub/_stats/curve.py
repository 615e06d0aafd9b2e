"""The values that workers log under one name, in bounded memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

MOST_POINTS = 1000


class Point(NamedTuple):
    """The means over one logged round or more. `time` is in seconds since the epoch."""

    round: int
    value: float
    time: float


class Curve(Struct, array_like=True):
    """A point is the mean over `width` logged rounds. When there are too many, neighbours merge and `width` doubles.

    The latest round is a point by itself, because more workers may still log in it.
    """

    sums: list[tuple[int, float, float, float]] = []  # How many rounds a point has, and the sums of their `Point`s.
    width: int = 1
    round: int = 0
    time: float = 0.0
    total: float = 0.0
    count: int = 0

    def add(self, round: int, value: float, time: float) -> None:
        """Adds a logged value. `round` must be no earlier than in the last call."""
        if round != self.round:
            if self.count:
                self._close_round()
            self.round = round
        self.time = time
        self.total += value
        self.count += 1

    @property
    def latest(self) -> float:
        return self.total / self.count

    def points(self) -> list[Point]:
        earlier = [Point(round(rounds / n), values / n, times / n) for n, rounds, values, times in self.sums]
        return [*earlier, Point(self.round, self.latest, self.time)]

    def arrays(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        rounds, values, _ = zip(*self.points(), strict=True)
        return np.array(rounds, np.int64), np.array(values, np.float64)

    def copy(self) -> Curve:
        return Curve(self.sums.copy(), self.width, self.round, self.time, self.total, self.count)

    def __add__(self, other: Curve) -> Curve:
        """The points of both, as if one worker had logged each."""
        merged = Curve()
        for point in sorted(self.points() + other.points(), key=lambda point: point.round):
            merged.add(*point)
        return merged

    def _close_round(self) -> None:
        sums = self.sums
        if len(sums) == MOST_POINTS - 1 and sums[-1][0] == self.width:
            # The number of points is odd, so the last has no partner and stays half full.
            pairs = zip(sums[0::2], sums[1::2], strict=False)
            sums[:-1] = [(a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]) for a, b in pairs]
            self.width *= 2
        n, rounds, values, times = sums.pop() if sums and sums[-1][0] < self.width else (0, 0.0, 0.0, 0.0)
        sums.append((n + 1, rounds + self.round, values + self.total / self.count, times + self.time))
        self.total, self.count = 0.0, 0

"""Which task the labels ask for, and where the first one is that does not belong to it."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from paramhub._data.batch import Where

Task = Literal["binary", "regression"]

# So few odd labels among 0s and 1s are more likely mistakes than amounts.
_STRAY_SHARE = 0.01
_FEWEST_TO_ADD_UP = 10


class LabelCensus:
    """Counts the labels of one file. Each file may write its negative class as 0 or as -1, but not both ways."""

    def __init__(self) -> None:
        self.rows = 0
        self._counts = {"1": 0, "0": 0, "-1": 0, "other": 0}
        self._first: dict[str, tuple[float, Where, int]] = {}
        self._last: tuple[float, Where, int] | None = None
        self._sum = self._largest = 0.0  # of the labels before the last

    def add(self, labels: NDArray[np.float64], where: Where) -> None:
        if not len(labels):
            return
        earlier = np.append(labels[:-1], self._last[0] if self._last else 0)
        self._sum, self._largest = self._sum + earlier.sum(), max(self._largest, np.abs(earlier).max())
        self._last = float(labels[-1]), where, len(labels) - 1
        self.rows += len(labels)
        kinds = {"1": labels == 1, "0": labels == 0, "-1": labels == -1}
        kinds["other"] = ~(kinds["1"] | kinds["0"] | kinds["-1"])
        for kind, found in kinds.items():
            self._counts[kind] += int(np.count_nonzero(found))
            if self._counts[kind] and kind not in self._first:
                row = int(found.argmax())
                self._first[kind] = float(labels[row]), where, row

    @property
    def positives(self) -> int:
        return self._counts["1"]

    @property
    def strays(self) -> int:
        """How many labels are of neither class."""
        return self.rows - self.positives - self._counts[self._negative]

    @property
    def _negative(self) -> str:
        return max(("0", "-1"), key=self._counts.__getitem__)

    def check_no_total(self) -> None:
        """A spreadsheet's last row of totals would pass for an example, and spoil a regression."""
        if self._last and self.rows > _FEWEST_TO_ADD_UP:
            label, where, row = self._last
            if abs(label) > 2 * self._largest and math.isclose(label, self._sum, rel_tol=1e-4):
                raise ValueError(
                    f"{where(row)}: the label {label:.10g} is the sum of all above it; delete this row of totals"
                )

    def check_binary(self) -> None:
        for kind, (label, where, row) in self._first.items():
            if kind not in ("1", self._negative):
                raise ValueError(
                    f"{where(row)}: the label {label:.10g} is neither {self._negative} nor 1. Binary labels are "
                    "0/1, -1/+1, true/false or yes/no; if these are amounts, train with --task regression"
                )


def infer_task(files: Sequence[LabelCensus]) -> Task:
    rows, strays = sum(file.rows for file in files), sum(file.strays for file in files)
    return "binary" if strays <= max(_STRAY_SHARE * rows, 1 if rows >= 5 else 0) else "regression"

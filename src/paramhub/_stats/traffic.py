"""Counts a worker's pulls and pushes by table. A step only appends to a list, which is summed up now and then."""

import threading
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from paramhub._stats.record import Traffic

_FOLD_AT = 2048
_BYTES_PER_DRAIN = 30_000


class Tables(Protocol):
    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def dims(self) -> NDArray[np.int64]: ...

    @property
    def bits(self) -> tuple[int, ...]:
        """Those of each table's values on the wire. It is empty if all have 32."""


class TrafficCounter:
    """One thread at a time may count, while any other drains."""

    def __init__(self) -> None:
        self._transfers: list[tuple[Tables, bytes, float | None]] = []
        self._totals: dict[str, NDArray[np.float64]] = {}
        self._lock = threading.Lock()

    def count(self, tables: Tables, rows: NDArray[np.int64], seconds: float | None = None) -> None:
        """Counts a pull that took some `seconds`, or else a push."""
        # The array may be a view of a large one. Even a small one that stayed would cut up the heap of the next steps.
        self._transfers.append((tables, rows.tobytes(), seconds))
        if len(self._transfers) >= _FOLD_AT:
            with self._lock:
                self._fold()

    def drain(self) -> dict[str, Traffic]:
        """Returns what is new. If thousands of tables have news, those that do not fit come with the next drain."""
        with self._lock:
            self._fold()
            drained, room = {}, _BYTES_PER_DRAIN
            for name in list(self._totals):
                if (room := room - len(name.encode()) - 40) < 0:
                    break
                pulls, seconds, pulled, pushed = self._totals.pop(name).tolist()
                drained[name] = Traffic(pulls, seconds, round(pulled), round(pushed))
            return drained

    def _fold(self) -> None:
        taken, alike = self._transfers[:], dict[tuple[Tables, bool], list[tuple[bytes, float]]]()
        del self._transfers[: len(taken)]
        for tables, rows, seconds in taken:
            alike.setdefault((tables, seconds is None), []).append((rows, seconds or 0.0))
        for (tables, is_push), transfers in alike.items():
            counts = np.frombuffer(b"".join(each for each, _ in transfers), np.int64).reshape(len(transfers), -1)
            times = sum(each for _, each in transfers)
            nbytes = counts.sum(0) * (tables.dims * np.array(tables.bits or 32) / 8 + 8 * is_push)
            shares, sums = nbytes / max(nbytes.sum(), 1), np.zeros((len(nbytes), 4))
            if is_push:
                sums[:, 3] = nbytes
            else:  # Tables that are pulled together share the call and its time, by their bytes.
                sums[:, 0], sums[:, 1], sums[:, 2] = len(transfers) * shares, times * shares, nbytes
            for name, its in zip(tables.names, sums, strict=True):
                self._totals[name] = self._totals.get(name, 0) + its

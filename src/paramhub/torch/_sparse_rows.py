"""A table's gradient: a matrix with a row for every id, of which only the rows of a few ids are held."""

from typing import NamedTuple

import numpy as np
import torch

from paramhub._client.batch import Sums
from paramhub._store.arrays import Floats, Ids
from paramhub._store.merge import sum_repeats
from paramhub.torch._host import from_host, to_host

NO_IDS = np.empty(0, np.int64)


class Share(NamedTuple):
    """The part of a look-up's sums that belongs to its read of this number."""

    sums: Sums
    number: int

    def ids(self) -> Ids:
        return self.sums.ids(self.number)

    def rows(self) -> Floats:
        return self.sums.rows(self.number)


class SparseRows:
    """The `rows` of some distinct `ids`. All other rows equal `rest`, which has the shape `(1, dim)`.

    Most steps never look at a gradient. So one that comes from a look-up stays a `share` until someone does.
    """

    __slots__ = ("_ids", "_rest", "_rows", "_used", "like", "share", "vocabulary")

    def __init__(self, like: torch.Tensor, vocabulary: int | None, share: Share | None = None) -> None:
        self.like, self.vocabulary, self.share = like, vocabulary, share
        self._ids = NO_IDS
        self._rows: torch.Tensor | None = None
        self._rest: torch.Tensor | None = None
        self._used: Ids | None = None  # the ids that it had before `dense` gave it all

    @property
    def ids(self) -> Ids:
        return self.share.ids() if self.share else self._ids

    @property
    def rows(self) -> torch.Tensor:
        if self._rows is None:
            flat = self.share.rows() if self.share else np.empty(0, np.float32)
            self._rows = from_host(flat.reshape(-1, self.like.shape[1]), self.like)
        return self._rows

    @property
    def rest(self) -> torch.Tensor:
        if self._rest is None:
            self._rest = self.like.new_zeros(1, self.like.shape[1])
        return self._rest

    def set(self, ids: Ids, rows: torch.Tensor, rest: torch.Tensor | None = None) -> "SparseRows":
        self.share, self._ids, self._rows, self._rest, self._used = None, ids, rows, rest, None
        self.like = rows.new_empty(0, rows.shape[1])
        return self

    def with_rows(self, ids: Ids, rows: torch.Tensor, rest: torch.Tensor | None = None) -> "SparseRows":
        """Another matrix for the same table."""
        other = SparseRows(self.like, self.vocabulary).set(ids, rows, rest)
        other._used = self._used if np.array_equal(ids, self.ids) else None
        return other

    def rows_of(self, ids: Ids) -> torch.Tensor:
        """The rows of `ids`, which are either its own or sorted ones that include them."""
        if np.array_equal(ids, self.ids):
            return self.rows
        positions = torch.from_numpy(np.searchsorted(ids, self.ids)).to(self.like.device)
        return self.rest.expand(len(ids), -1).index_copy(0, positions, self.rows)

    def dense(self) -> torch.Tensor | None:
        """The whole matrix, which it holds from now on, so that writes into it count. None if there can be none."""
        ids, size = self.ids, self.vocabulary
        if size is None or (len(ids) and not (ids.min() >= 0 and ids.max() < size)):
            return None
        if not np.array_equal(ids, every := np.arange(size)):
            self.set(every, self.rows_of(every))._used = ids
        return self.rows

    def used(self) -> tuple[Ids, Floats]:
        """The ids that a step updates, and their rows. Merely reading the whole matrix adds none."""
        if self._rest is not None and self._rest.any():
            self.dense()
        if self.share and self._rows is None:
            return self.ids, self.share.rows().reshape(-1, self.like.shape[1])
        ids, rows = self.ids, to_host(self.rows)
        if self._used is None:
            return ids, rows
        kept = np.asarray(rows.any(1))
        kept[self._used] = True
        return ids[kept], rows[kept]

    def sums(self) -> Sums | None:
        """The look-up's sums, if this gradient still lies in them. Clipping changes it there, in place."""
        if not self.share:
            return None
        if self._rows is None:
            return self.share.sums
        in_place = self._rows.is_cpu and self._rows.data_ptr() == self.share.rows().ctypes.data
        return self.share.sums if in_place and not (self._rest is not None and self._rest.any()) else None


def add_up(parts: list[SparseRows]) -> SparseRows:
    """The sum of some gradients of one table, in their order."""
    if len(parts) == 1:
        return parts[0]
    ids, rows = map(np.concatenate, zip(*(each.used() for each in parts), strict=True))
    like = parts[-1].like
    distinct, sums = sum_repeats(ids, rows.reshape(-1), like.shape[1])
    return SparseRows(like, parts[-1].vocabulary).set(distinct, from_host(sums.reshape(-1, like.shape[1]), like))

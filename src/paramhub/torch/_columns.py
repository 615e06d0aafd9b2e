"""Modules that are called one by one on the columns of one batch, as in `table(batch[:, k])`, share one request.

The calls of the last batch say where the next ids will lie, so the first call pulls for those that follow. Each of
them checks its own ids against the guess, so a wrong guess changes no result.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from paramhub._client.table import Table
from paramhub._errors import Error
from paramhub._store.arrays import Floats, Ids
from paramhub.torch._connection import Gradients, TableConnection, batch_of
from paramhub.torch._reads import Read

_MOST_COLUMNS = 4096


class Column(NamedTuple):
    """One call: what it reads, and where its ids lie in their storage, counted from those of the first call."""

    table: Table
    zeros: bool
    padding_id: int | None
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Found(NamedTuple):
    rows: Floats
    gradients: Gradients
    number: int


class _Guess(NamedTuple):
    column: Column
    ids: Ids
    found: Found
    is_current: Callable[[], bool]


class _Calls(threading.local):
    """The calls in a row whose ids have one storage. It keeps no tensor and no module alive."""

    def __init__(self) -> None:
        self.storage: object = None
        self.start = 0
        self.columns: list[Column] = []
        self.guesses: list[_Guess] = []  # The next one is last.


_calls = _Calls()


def find(
    connection: TableConnection, zeros: bool, padding_id: int | None, input: torch.Tensor, read: Read
) -> Found | None:
    """The rows for a call, if they came with an earlier call or now come with the later ones."""
    calls, table = _calls, connection.table
    if table is None or type(input) is not torch.Tensor or input._base is None:
        return None
    offset, storage = int(input.storage_offset()), (input.untyped_storage().data_ptr(), input.dtype)
    shape = input.shape, input.stride()
    # A table that comes again begins the next batch, as a new batch may well reuse the last one's memory.
    if storage != calls.storage or calls.columns[0].table is table:
        first, expected = Column(table, zeros, padding_id, 0, *shape), connection.columns
        calls.storage, calls.start, calls.guesses = storage, offset, []
        calls.columns = connection.columns = [first]
        if len(expected) > 1 and expected[0] == first:
            calls.guesses = _pull_all(connection, expected, input)[::-1]
    elif len(calls.columns) < _MOST_COLUMNS:
        calls.columns.append(Column(table, zeros, padding_id, offset - calls.start, *shape))
    if calls.guesses:
        column, ids, found, is_current = calls.guesses.pop()
        if column.table is table and column.zeros == zeros and is_current() and np.array_equal(ids, read.ids):
            return found
    return None


def _pull_all(first: TableConnection, columns: list[Column], input: torch.Tensor) -> list[_Guess]:
    try:
        start = int(input.storage_offset())
        views = [input.as_strided(each.shape, each.strides, start + each.offset) for each in columns]
    except RuntimeError:  # This storage is smaller than the last one.
        return []
    reads = [Read(view, each.table.dim, each.padding_id) for view, each in zip(views, columns, strict=True)]
    ids, sizes = np.concatenate([read.ids for read in reads]), [len(read.ids) for read in reads]
    try:
        batch = batch_of(first, [each.table for each in columns], [each.zeros for each in columns])
        if not (pulled := batch.pull_early(ids, sizes)):
            return []
    except (KeyError, TypeError, ValueError) as error:
        if isinstance(error, Error):  # A rule's exception is raised only once, so it must not be lost here.
            raise
        return []  # A table was dropped, or the ids are too many for one call. Each call will speak for itself.
    (lookup, rows, is_current), guesses, at_id, at_value = pulled, [], 0, 0
    gradients = Gradients(lookup)
    for number, (column, size, read) in enumerate(zip(columns, sizes, reads, strict=True)):
        found = Found(rows[at_value : at_value + size * read.dim], gradients, number)
        guesses.append(_Guess(column, ids[at_id : at_id + size], found, is_current))
        at_id, at_value = at_id + size, at_value + size * read.dim
    return guesses

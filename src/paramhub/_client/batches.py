"""`Batches`: the rows of Parquet files, dealt by row group as tasks, each row in exactly one applied step."""

import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import xxhash

from paramhub._checkpoint.storage import shown
from paramhub._client import parquet
from paramhub._client.parquet import Column, ParquetFile
from paramhub._protocol.control import Dealt, OpenFiles, Piece

Batch = dict[str, Column]


class Request(NamedTuple):
    """The arguments of `worker.batches`."""

    patterns: list[str]
    batch_size: int
    columns: list[str] | None
    shuffle: bool


@dataclass
class _Group:
    """A row group that this worker holds. The steps so far have the rows before `applied`, and this one to `taken`."""

    number: int
    piece: Piece
    rows: int  # 0 until its file is known
    applied: int
    taken: int
    decoded: Future[Batch] | None = None


class Batches:
    """What `worker.batches` returns: an iterator over this worker's batches."""

    def __init__(self, name: str, take: Callable[[], None], declare: Callable[[OpenFiles], bool]) -> None:
        """`declare` returns whether any of the files has rows that are not done."""
        self._name, self._take, self._declare = name, take, declare
        self._decoder = _decoder_thread()
        self._files: dict[int, ParquetFile] = {}
        self._groups: list[_Group] = []
        self._released: dict[int, Future[Batch] | None] = {}  # at the last barrier; they are likely to come back
        self._next: tuple[Batch, list[tuple[_Group, int]]] | None = None  # with the rows that it has of each group
        self._finished = self._none_free = False

    def peek(self) -> Batch | None:
        """Looks at the next batch without taking it, as `prefetch` needs.

        Returns:
            That batch, or None at the end.
        """
        if not self._next:
            self._ask_for_groups()
            spans, wanted = [], self._request.batch_size
            for group in self._groups:
                if count := min(group.rows - group.taken, wanted):
                    spans.append((group, count))
                    wanted -= count
            if not spans:
                return None
            self._next = _joined([(self._columns_of(group), group.taken, count) for group, count in spans]), spans
        return self._next[0]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self.peek() is None or not self._next:
            raise StopIteration
        (batch, spans), self._next = self._next, None
        for group, count in spans:
            group.taken += count
            group.decoded = group.decoded if group.taken < group.rows else None
        return batch

    def __repr__(self) -> str:
        return f"<batches {self._name!r}>"

    def _open(self, request: Request) -> None:
        self._request, self._none_free, self._next, self._released = request, False, None, {}
        for group in self._groups:
            group.decoded = None
        self._plan()

    def _plan(self) -> None:
        files, self._columns = parquet.plan(self._request.patterns, self._request.columns)
        self._files |= {file.key: file for file in files}
        opening = OpenFiles(self._name, [(file.key, file.groups) for file in files], self._request.shuffle)
        self._finished = not self._declare(opening)
        if self._finished and not self._groups:
            self._files = {}

    def _done(self) -> list[int]:
        return [group.number for group in self._groups if group.taken == group.rows > 0]

    def _advanced(self) -> dict[int, int]:
        return {group.number: group.taken for group in self._groups if group.applied < group.taken < group.rows}

    def _end_step(self, applied: bool) -> bool:
        """The coordinator has taken back the groups that the step finished. Returns whether others are left."""
        self._groups = [group for group in self._groups if not group.taken == group.rows > 0]
        for group in self._groups:
            group.applied = group.taken = group.taken if applied else group.applied
        if not applied:
            self._next, self._none_free = None, False
        return bool(self._groups)

    def _receive(self, dealt: Dealt) -> None:
        self._finished, self._none_free = dealt.finished, not dealt.numbers
        if dealt.finished:
            self._files, self._released = {}, {}
        for number, piece in zip(dealt.numbers, dealt.pieces, strict=True):
            self._groups.append(group := _Group(number, piece, 0, piece.start, piece.start))
            group.decoded = self._released.pop(number, None)
            if piece.file in self._files:
                self._start_decoding(group)

    def _release(self) -> None:
        """Gives back the groups that the current step has no rows of."""
        self._released = {group.number: group.decoded for group in self._groups if group.applied == group.taken}
        self._groups = [group for group in self._groups if group.applied < group.taken]
        self._next, self._none_free = None, False

    def _ask_for_groups(self) -> None:
        """Gets the rows of the next batch and, from halfway through a group, the next group to decode meanwhile."""
        size = self._request.batch_size
        while True:
            for group in self._groups:
                if not group.rows:
                    self._look_again(group)
            left = sum(group.rows - group.taken for group in self._groups)
            ahead = max(2 * size, self._groups[-1].rows // 2) if self._groups and not self._none_free else size
            if self._finished or left >= ahead:
                return
            self._take()
            if self._none_free:
                return

    def _look_again(self, group: _Group) -> None:
        """Another worker may have found a newer file, or have gone on to other files under this name."""
        if group.piece.file not in self._files and not self._finished:
            self._plan()
        if group.piece.file in self._files:
            self._start_decoding(group)
        elif not self._finished:  # Otherwise the group waits for this worker's next loop.
            raise ValueError(
                f"the batches {self._name!r} have a file that has changed, or that this worker does not find in "
                f"{list(map(shown, self._request.patterns))!r:.200}; give every worker the same files and paths"
            )

    def _start_decoding(self, group: _Group) -> Future[Batch]:
        file, number = self._files[group.piece.file], group.piece.group
        group.rows = file.groups[number]
        if not group.decoded:
            identity = f"{self._name} {file.path.partition('?')[0].rpartition('/')[2]} {number}"
            seed = xxhash.xxh3_64_intdigest(identity.encode(errors="replace")) if group.piece.shuffled else None
            group.decoded = self._decoder.submit(parquet.decode, file, number, self._columns, seed)
        return group.decoded

    def _columns_of(self, group: _Group) -> Batch:
        decoded = group.decoded or self._start_decoding(group)
        if decoded.exception():
            for each in self._groups:  # The next attempt reads the files again.
                each.decoded = None
        return decoded.result()


@functools.cache
def _decoder_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "paramhub batches")


os.register_at_fork(after_in_child=_decoder_thread.cache_clear)


def _joined(spans: list[tuple[Batch, int, int]]) -> Batch:
    """Copies a run of rows from each of some groups."""
    batch: Batch = {}
    for name, first in spans[0][0].items():
        if not isinstance(first, tuple):
            batch[name] = np.concatenate([columns[name][start : start + count] for columns, start, count in spans])
            continue
        edges = [columns[name][1][start : start + count + 1] for columns, start, count in spans]
        values = [columns[name][0][its[0] : its[-1]] for (columns, _, _), its in zip(spans, edges, strict=True)]
        bases = itertools.accumulate(map(len, values), initial=0)
        offsets = [its[:-1] + (base - its[0]) for its, base in zip(edges, bases, strict=False)]
        batch[name] = np.concatenate(values), np.concatenate(offsets)
    return batch

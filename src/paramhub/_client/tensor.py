"""`Tensor`: a dense array, cut into blocks over the servers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from paramhub._client import inputs
from paramhub._client.inputs import FLOAT32
from paramhub._client.parameter import Parameter
from paramhub._client.session import Session, Staging
from paramhub._messages import queries
from paramhub._spec import TensorSpec
from paramhub._store import moves
from paramhub._store.arrays import Floats
from paramhub._store.placement import tensor_range
from paramhub._wire.link import Ask
from paramhub._wire.memory import NO_IDS, Buffer, Region

_PIECE = 1 << 20  # values in one reply: the server fetches the next while this process copies the last
_HEADER_BYTES = 1 << 15  # of one request, so that a socket holds it without a reader
_UNKNOWN = -1


class Tensor(Parameter[TensorSpec]):
    """A float32 array of any shape. Get one from `worker.tensor`, `cluster[name]` or `ph.load`."""

    def __init__(self, session: Session, spec: TensorSpec) -> None:
        super().__init__(session, spec)
        self._ranges = [tensor_range(spec, shard, session.shards) for shard in range(session.shards)]
        self._pieces = [
            (shard, start, min(start + _PIECE, stop))
            for shard, (first, stop) in enumerate(self._ranges)
            for start in range(first, stop, _PIECE)
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that it was declared with."""
        return self._spec.shape

    def pull(self, out: Floats | None = None) -> Floats:
        """The values, in a new array or in `out`. None move if this worker has pulled the latest version before."""
        if out is None:
            out = np.empty(self.shape, FLOAT32)
        elif not isinstance(out, np.ndarray) or out.dtype != FLOAT32:
            raise TypeError(f"out must be a NumPy array of float32, not {getattr(out, 'dtype', type(out).__name__)}")
        elif out.shape != self.shape or not out.flags.writeable:
            raise ValueError(f"out must be writeable and have shape {self.shape}; it has shape {out.shape}")
        if out.flags.c_contiguous:
            pull_together([self], [np.asarray(out).reshape(-1)])
        else:
            out[...] = self.pull()
        return out

    def push(self, grad: ArrayLike) -> None:
        """Adds a gradient to this step. Several pushes are summed before the rule runs."""
        values = inputs.floats(grad, self.shape, f"the gradient for {self.name!r}")
        self._session.push(lambda pushes: pushes.add_values(self._spec, self._ranges, values))

    def assign(self, values: ArrayLike) -> None:
        """Sets the values, between two rounds, and keeps the optimiser's state."""
        self._session.perform(self._staging(queries.Assign(self.name), values))

    def _staging(self, action: queries.Assign | queries.Create, values: ArrayLike) -> Staging:
        flat = inputs.floats(values, self.shape, f"the values of {self.name!r}")
        if not moves.all_finite(flat):
            raise ValueError(f"the values of {self.name!r} have NaN or infinity")

        def staging(region: Region) -> list[Ask]:
            staged = region.take(len(flat), FLOAT32)
            staged.array[:] = flat
            return [Ask(shard, action, (NO_IDS, staged.part(*span))) for shard, span in enumerate(self._ranges)]

        return staging


class _Piece(NamedTuple):
    name: str
    start: int
    into: Buffer
    out: Floats
    versions: list[int]
    number: int


def pull_together(tensors: Sequence[Tensor], outs: Sequence[Floats]) -> None:
    """Pulls tensors of one session into flat arrays, with one message to each server for every few megabytes."""
    if tensors:
        tensors[0]._session.pull(_pull, tensors[0]._session, tensors, outs)


def _pull(session: Session, tensors: Sequence[Tensor], outs: Sequence[Floats]) -> int:
    by_shard: list[list[_Piece]] = [[] for _ in range(session.shards)]
    for tensor, out in zip(tensors, outs, strict=True):
        name = tensor._spec.name
        if not (known := session.copies.get(name)):
            copy = session.copies_region.take(len(out), FLOAT32) if session.keeps_copies else Buffer(out)
            known = copy, [_UNKNOWN] * len(tensor._pieces)
            if session.keeps_copies:
                session.copies[name] = known
        for number, (shard, start, stop) in enumerate(tensor._pieces):
            by_shard[shard].append(_Piece(name, start, known[0].part(start, stop), out[start:stop], known[1], number))
    turns = itertools.zip_longest(*map(_batches, by_shard))
    batches = [(shard, batch) for turn in turns for shard, batch in enumerate(turn) if batch]
    moved = 0

    def take(number: int, reply: queries.Reply) -> None:
        nonlocal moved
        for piece, version in zip(batches[number][1], reply.numbers, strict=True):
            moved += piece.out.nbytes * (version != piece.versions[piece.number])
            piece.versions[piece.number] = version
            if session.keeps_copies:
                piece.out[:] = piece.into.array

    session.ask([_ask(shard, batch) for shard, batch in batches], take)
    return moved


def _batches(pieces: list[_Piece]) -> list[list[_Piece]]:
    batches: list[list[_Piece]] = []
    values = header = 0
    for piece in pieces:
        values, header = values + len(piece.out), header + (cost := 4 * len(piece.name) + 40)
        if not batches or values > _PIECE or header > _HEADER_BYTES:
            batches.append([])
            values, header = len(piece.out), cost
        batches[-1].append(piece)
    return batches


def _ask(shard: int, batch: list[_Piece]) -> Ask:
    wanted = [(piece.name, piece.start, piece.versions[piece.number]) for piece in batch]
    return Ask(shard, queries.PullPieces(wanted), (), [piece.into for piece in batch])

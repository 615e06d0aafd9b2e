"""One shard of every parameter, with what is staged for it. A plain object: the caller does the locking and the I/O."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from paramhub._checkpoint.parts import AnyShard, new_shard
from paramhub._errors import Failure
from paramhub._messages import control, queries
from paramhub._messages.queries import Reply
from paramhub._server.compute import compute
from paramhub._stats import Recorder
from paramhub._store.arrays import Bytes, Floats, Ids
from paramhub._store.shard import Push
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

_Kind = TypeVar("_Kind", TableShard, TensorShard)
Arrays = list[np.ndarray]


class _Staged(NamedTuple):
    """A step's pushes by name, or what performs another action at a position."""

    pushes: dict[str, tuple[Ids, Floats]]
    perform: Callable[[int], Bytes | None] | None = None


def typed(arrays: list[Bytes]) -> list[tuple[Ids, Floats]]:
    """Pairs of ids and values, from their bytes."""
    pairs = zip(arrays[::2], arrays[1::2], strict=True)
    return [(ids.view(np.int64), values.view(np.float32)) for ids, values in pairs]


class Holdings:
    def __init__(self, shard: int, shards: int, recorder: Recorder) -> None:
        self.shard, self.shards = shard, shards
        self.parameters: dict[str, AnyShard] = {}
        self.before_update: Callable[[AnyShard, Ids], None] | None = None
        self.notices: dict[int, tuple[int, Failure]] = {}  # by member
        self._recorder = recorder
        self._staged: dict[control.StageKey, _Staged] = {}
        self._results: dict[int, Bytes] = {}
        self._gone: set[int] = set()

    def answer(
        self, member: int, query: queries.Query, inputs: list[Bytes], outputs: list[Bytes]
    ) -> tuple[Reply, Arrays]:
        """Fills the outputs, and returns the reply with its extra arrays. It changes no parameter."""
        match query:
            case queries.PullRows():
                (ids,), (rows,) = inputs, outputs
                self._find(query.name, TableShard).pull(ids.view(np.int64), rows.view(np.float32), query.zeros)
            case queries.Stage():
                if member not in self._gone:  # or else the coordinator refuses the commit, and says why
                    self._staged[member, query.number] = self._check(query.action, inputs)
            case queries.PullPieces():
                return self._pull_pieces(query, outputs), []
            case queries.CountRows():
                return Reply([len(self._find(query.name, TableShard))]), []
            case queries.ReadChunk():
                table = self._find(query.name, TableShard)
                return Reply(), [*table.chunk(query.start, slice(0, table.spec.dim))]
            case queries.Compute():
                (arguments,) = inputs
                return Reply(), [compute(self.get(query.name), query, arguments)]
            case queries.Prepare():
                self.get(query.name).try_change(query.change)
            case queries.Collect():
                return Reply(), [self._results.pop(member)] if member in self._results else []
            case queries.Exchange():
                raise ValueError("this server holds no master copy")
        return Reply(), []

    def get(self, name: str) -> AnyShard:
        if name not in self.parameters:
            raise KeyError(f"there is no parameter {name!r}")
        return self.parameters[name]

    def apply_round(self, round: control.Round, now: int) -> None:
        weights = [weight for _, weight in round.steps]
        pushes: dict[str, list[Push]] = {name: [] for name in round.names}
        for key, weight in round.steps:
            for name, (ids, grads) in self._staged.pop(key, _NOTHING).pushes.items():
                pushes.setdefault(name, []).append(Push(weight, ids, grads))
        merging, start = 0.0, time.perf_counter()
        for name, its_pushes in pushes.items():
            shard = self.parameters[name]
            shard.t += 1  # on every shard, whether or not it got a row
            if not its_pushes:
                continue
            try:
                merging -= time.perf_counter()
                try:
                    ids, grads = shard.aggregate(its_pushes, weights)
                finally:
                    merging += time.perf_counter()
                if self.before_update:
                    self.before_update(shard, ids)
                shard.update(ids, grads, now)
            except MemoryError:
                raise  # to go on would lose part of a step in silence
            except Exception as error:
                self.notices |= dict.fromkeys((member for (member, _), _ in round.steps), (now, Failure.of(error)))
        self._recorder.span("server.aggregate", start, start + merging)
        self._recorder.span("server.update", start + merging, time.perf_counter())

    def perform(self, key: control.StageKey, now: int) -> None:
        perform, member = self._staged.pop(key, _NOTHING).perform, key[0]
        try:
            if perform and (results := perform(now)) is not None:
                self._results[member] = results
        except MemoryError:
            raise
        except Exception as error:
            self.notices[member] = now, Failure.of(error)

    def discard(self, key: control.StageKey) -> None:
        self._staged.pop(key, None)

    def forget(self, entry: control.Forget) -> None:
        member = entry.member
        self._gone.add(member)
        self._staged = {
            key: held for key, held in self._staged.items() if key[0] != member or key[1] in entry.committed
        }
        self._results.pop(member, None)
        self.notices.pop(member, None)

    def install(self, shards: list[AnyShard], now: int) -> None:
        for shard in shards:
            if isinstance(shard, TensorShard):
                shard.version = now
            self.parameters[shard.spec.name] = shard

    def _find(self, name: str, kind: type[_Kind]) -> _Kind:
        shard = self.get(name)
        if not isinstance(shard, kind):
            raise TypeError(f"{name!r} is {shard.spec}")
        return shard

    def _pull_pieces(self, query: queries.PullPieces, outputs: list[Bytes]) -> Reply:
        reply = Reply()
        for number, ((name, start, known), out) in enumerate(zip(query.pieces, outputs, strict=True)):
            tensor = self._find(name, TensorShard)
            reply.numbers.append(tensor.version)
            if tensor.version == known:
                reply.skipped.append(number)
            else:
                out[:] = tensor.values[start - tensor.start :][: len(out) // 4].view(np.uint8)
        return reply

    def _check(self, action: queries.Action, inputs: list[Bytes]) -> _Staged:
        """Raises now whatever could go wrong later, while refusing still changes nothing."""
        match action:
            case queries.Step():
                pushes = dict(zip(action.names, typed(inputs), strict=True))
                for name, (ids, grads) in pushes.items():
                    shard = self.get(name)
                    shard.check(ids, grads)
                    shard.prepare()
                return _Staged(pushes)
            case queries.Assign():
                ((ids, values),) = typed(inputs)
                self.get(action.name).check(ids, values)
                return _Staged({}, lambda now: self.get(action.name).assign(ids, values, now))
            case queries.Compute():
                (arguments,) = inputs
                compute(self.get(action.name), action, arguments)
                return _Staged({}, lambda now: compute(self.get(action.name), action, arguments, now))
            case queries.Create():
                ((ids, values),) = typed(inputs)
                created = new_shard(action.spec, self.shard, self.shards)
                created.check(ids, values)
                created.prepare()
                if isinstance(created, TensorShard):
                    created.assign(ids, values, 0)
                return _Staged({}, lambda now: self.install([created], now))


_NOTHING = _Staged({})

"""Copies new replicas from the present ones while rounds go on. A `ReplicaCopier` takes passes from a `CopySource`.

A copier's passes never go back in the log, even from one source to the next. So it sees each parameter's changes of
layout in their order, and the sources that it asks later send that parameter whole.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from paramhub._core.spec import Spec, TableSpec
from paramhub._protocol import entries, queries
from paramhub._protocol.queries import CopiedParameter, CopyPiece, Reply
from paramhub._server.parameters import ParameterStore
from paramhub._server.reads import Arrays
from paramhub._server.replica import Replica
from paramhub._store.arrays import Bytes
from paramhub._store.pager import Pager
from paramhub._store.placement import positions_in_shard
from paramhub._store.shards import new_shard
from paramhub._store.snapshot import Snapshot, Tracker
from paramhub._store.table import TableShard

_CAUGHT_UP = 8 << 20  # bytes of changes that are copied while the cluster pauses, for no longer than a step or two
_MOST_CYCLES = 8

# Asks a server about a partition, once the log there has reached a position.
Fetch = Callable[[int, int, queries.ReadCopy, int], tuple[Reply, list[Bytes]]]


class CopySource:
    def __init__(self, parameters: ParameterStore, query: queries.ReadCopy) -> None:
        self._parameters, self._share = parameters, (query.shard, query.shards)
        self._tracker, self._position = Tracker({}), 0
        self.snapshot: Snapshot | None = None

    def next_piece(self, position: int) -> tuple[Reply, Arrays]:
        if not self.snapshot:
            shards, self._position = self._parameters.by_name, position
            self.snapshot = snapshot = Snapshot(shards, self._tracker.advance(shards), self._share)
            described = [
                CopiedParameter(*each, *((len(shard), shard.last_stamp) if isinstance(shard, TableShard) else (0, 0)))
                for shard, each in zip(
                    shards.values(),
                    zip(snapshot.specs, snapshot.rounds, snapshot.partial, snapshot.partial_write, strict=True),
                    strict=True,
                )
            ]
            return Reply(CopyPiece(position, described)), []
        if not (found := self.snapshot.next_part()):
            self.snapshot = None
            return Reply(CopyPiece(self._position)), []
        number, part = found
        arrays = [(key, array.dtype.name, list(array.shape)) for key, array in part.items()]
        return Reply(CopyPiece(self._position, None, number, arrays)), [array.reshape(-1) for array in part.values()]  # type: ignore[arg-type]

    def close(self) -> None:
        self._tracker.close()
        if self.snapshot:
            self.snapshot.cancel()


class ReplicaCopier:
    """Builds this server's new replicas. Until the `Switch`, nothing else touches them but the spilling of rows."""

    def __init__(self, position: int, start: entries.StartCopy, index: int, pager: Pager) -> None:
        source, target = start.source, start.target
        self.position, self._source_shards, self._need = position, source.shards, position
        self.alone: Callable[[Callable[[], Any]], Any] = lambda write: write()  # calls it while no rows are spilled
        self.catch_up = 0  # the position of the `CatchUp`, once the log has reached it
        resized = source.shards != target.shards
        new = [each for each in target.held_by(index) if resized or index not in source.replica_servers[each]]
        self.replicas = {partition: Replica(partition, target.shards, pager) for partition in new}
        self._sources = [
            (replica, partition, index if index in replicas else replicas[shard % len(replicas)])
            for shard, replica in self.replicas.items()
            for partition, replicas in enumerate(source.replica_servers)
            if resized or partition == shard
        ]
        # What each source has last said of a parameter, by the new shard and the name.
        self._from_sources: dict[tuple[int, str], dict[int, CopiedParameter]] = {}

    def copy_most(self, fetch: Fetch) -> None:
        """Copies until the changes are few, or have stopped becoming fewer."""
        before = self.cycle(fetch)
        for _ in range(_MOST_CYCLES):
            if before <= _CAUGHT_UP or (copied := self.cycle(fetch)) > 0.8 * before:
                return
            before = copied

    def cycle(self, fetch: Fetch, need: int = 0) -> int:
        """One pass over each source, at `need` or later. Returns the bytes copied."""
        self._need, copied = max(self._need, need), 0
        for replica, partition, server in self._sources:
            parameters = replica.parameters
            query, names = (
                queries.ReadCopy(self.position, parameters.shard, parameters.shards),
                list[tuple[str, bool]](),
            )
            while True:
                reply, extras = fetch(server, partition, query, self._need)
                piece = reply.body_as(CopyPiece)
                self._need = max(self._need, piece.position)
                if piece.parameters is not None:
                    names = self.alone(functools.partial(self._begin_pass, parameters, partition, piece.parameters))
                elif piece.arrays:
                    arrays = zip(piece.arrays, extras, strict=True)
                    part = {key: data.view(kind).reshape(shape) for (key, kind, shape), data in arrays}
                    name, partial = names[piece.number]
                    self.alone(functools.partial(parameters.get(name).restore, part, fresh=not partial))
                    copied += sum(map(len, extras))
                else:
                    break
        return copied

    def _begin_pass(
        self, parameters: ParameterStore, partition: int, described: list[CopiedParameter]
    ) -> list[tuple[str, bool]]:
        for name in parameters.by_name.keys() - {each.spec.name for each in described}:
            parameters.drop(name)
        for each in described:
            spec, shard = each.spec, parameters.by_name.get(each.spec.name)
            sources = self._from_sources.setdefault((parameters.shard, spec.name), {})
            if shard is None or _layout(shard.spec) != _layout(spec):
                parameters.install(shard := new_shard(spec, parameters.shard, parameters.shards))
                sources.clear()
                # Compiling the rule would hold up the first step here. If it fails, that step says why.
                with contextlib.suppress(Exception):
                    shard.prepare()
                if isinstance(shard, TableShard):
                    shard.require(shard.rows.index.growth(rows := each.rows * self._source_shards // parameters.shards))
                    shard.expect(rows)
            elif isinstance(shard, TableShard) and not each.only_changes and partition in sources:
                for store in shard.stores.values():
                    ids = store.index.ids[np.flatnonzero(store.index.occupied(0, store.index.end))]
                    modulo = shard.spec.placement == "modulo"
                    store.delete(ids[positions_in_shard(ids, partition, self._source_shards, modulo)])
            sources[partition] = each
            shard.t, shard.partial_write = each.rounds, max(source.partial_write for source in sources.values())
            if isinstance(shard, TableShard):
                # The rows do not tell the last stamp, as a load or a deletion may have taken it back.
                shard.last_stamp = max(source.last_stamp for source in sources.values())
            if shard.spec != spec:
                shard.respecify(spec)  # type: ignore[arg-type]
        return [(each.spec.name, each.only_changes) for each in described]


def _layout(spec: Spec) -> tuple[object, ...]:
    """What a shard cannot change once it is made."""
    own = (*spec.layout, spec.dtype, spec.decay, spec.init, spec.seed) if isinstance(spec, TableSpec) else spec.layout
    return *own, spec.reduce, spec.rule.slots, spec.rule.slot_width, spec.rule.whole, spec.rule.replaces

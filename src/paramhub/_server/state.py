"""All that a server holds, as a state machine: the log's entries change it, and requests are answered from it.

The caller waits until an entry or a request is ready. It lets nothing else in beside an entry or an `EXCLUSIVE` query.
While a round is `unfinished`, it calls `finish_round`, and lets nothing in but a `Read`.
"""

import math
import time
from collections.abc import Callable, Iterator

import numpy as np

from paramhub._checkpoint import parts
from paramhub._core.errors import CheckpointError, Error, Failure, OutOfMemory
from paramhub._core.settings import MemorySettings
from paramhub._core.spec import Change
from paramhub._protocol import control, entries, queries
from paramhub._protocol.entries import Done
from paramhub._protocol.queries import Attach, Reply, Request
from paramhub._protocol.shard_map import ShardMap
from paramhub._server import reads, snapshots
from paramhub._server.compute import takes_whole_shard
from paramhub._server.copying import CopySource, ReplicaCopier
from paramhub._server.groups import QueryMaster, ServerGroup
from paramhub._server.parameters import ParameterStore
from paramhub._server.prepared import unpack_step
from paramhub._server.reads import Arrays
from paramhub._server.replica import Replica
from paramhub._server.room import Room
from paramhub._server.staging import StagedStep, stage
from paramhub._stats import Recorder
from paramhub._store.applying import PreparedRound
from paramhub._store.arrays import Bytes, Ids
from paramhub._store.pager import Pager
from paramhub._store.paging import ColdRows
from paramhub._store.scan import Scan
from paramhub._store.shards import AnyShard
from paramhub._store.snapshot import Snapshot
from paramhub._store.table import TableShard
from paramhub._store.tensor import TensorShard

EXCLUSIVE = (queries.Exchange, queries.ReadCopy)
_ROUTINE = (entries.Round, entries.Configure, entries.Measure, entries.Discard, entries.Snapshot, entries.Confirm)
_GONE = 2**63  # as a member's last settled number: nothing that it stages will ever count


class ServerState:
    def __init__(
        self,
        joined: control.Joined,
        recorder: Recorder,
        accept_code: Callable[[entries.Publish], bool],
        query_master: QueryMaster,
        on_host: Callable[[], int] = lambda: 1,
        memory: MemorySettings | None = None,
    ) -> None:
        """`accept_code` says whether the code is new, and signed by the driver. `Room` explains `on_host`.

        `memory` is for a server whose settings differ from the cluster's.
        """
        self.index, self.position, self.map = joined.rank, joined.position, joined.map
        self.recorder, self._accept_code = recorder, accept_code
        self._prepared: dict[int, PreparedRound | None] | None = None  # the next round, by partition
        map, memory = joined.map, memory or joined.config.memory
        memory.make_spill_dir()
        self.pager = pager = Pager(memory.limit or math.inf, memory.spill_dir)
        self.read_ahead: dict[int, list[ColdRows]] = {}  # by member, until the caller takes them to read
        self.replicas = (
            {each: Replica(each % map.shards, map.shards, pager) for each in map.held_by(self.index)} if map else {}
        )
        self._group = ServerGroup(map, self.replicas, query_master) if map and len(map.group_ends) > 1 else None
        self.room = Room(self.index, on_host, self._group, pager)
        self.taken: dict[int, snapshots.Taken] = {}  # by position, until they are written
        self.scans: list[Scan] = []
        self.unfinished = False  # whether the last round has left a `Remainder`
        self.copier: ReplicaCopier | None = None
        self._copy_started_at = 0  # the position of the `StartCopy` that is under way
        # By member, partition and the member's new shard:
        self._copy_sources: dict[tuple[int, int, int], CopySource] = {}
        self._configured: list[dict[str, Change]] = []  # since the `CatchUp`, which a copier may have missed
        self._loaded: dict[int, dict[int, list[AnyShard]]] = {}  # by the position of their `Load`, and by partition
        # By member:
        self._rewrites: dict[int, int] = {}  # the number of its last stage that may write all rows of a table
        self._settled: dict[int, int] = {}  # the number of its last stage that the log has dealt with
        self._deferred: dict[int, tuple[int, Failure]] = {}  # what a rule raised in its round, with the position
        self._results: dict[int, tuple[int, dict[int, Bytes]]] = {}  # of its last writing function, by partition
        # For `prepared.serve`: the position, or -1 while a round is unfinished, and the generation. That grows with
        # each entry that may have replaced a parameter or a replica, and with each rule's exception.
        self.gate = np.array([self.position, 0])
        self._arrivals: list[tuple[Attach, int, Ids, object]] = []  # from `take_step`

    @property
    def generation(self) -> int:
        return int(self.gate[1])

    @property
    def has_snapshots(self) -> bool:
        return bool(self.taken or self._copy_sources or self.scans)

    def set_aside(self) -> int:
        """The bytes of old rows that snapshots hold."""
        return sum(snapshot.set_aside for snapshot in self.snapshots())

    def give_up_snapshots(self, everything: bool) -> None:
        """Cancels the optional ones, or all."""
        for taken in self.taken.values():
            if taken.optional:
                taken.cancel("the snapshot was given up for a later one")
        for snapshot in self.snapshots() if everything else ():
            snapshot.cancel(CheckpointError("the snapshot was given up, as its writing had stalled the rounds"))

    def snapshots(self) -> Iterator[Snapshot | Scan]:
        """Those that rounds may have to wait for. A scan is among them only if its copies could pass a memory limit."""
        yield from list(self.scans) if self.pager.limit < math.inf else ()
        for taken in self.taken.values():
            yield from taken.by_shard.values()
        yield from (source.snapshot for source in self._copy_sources.values() if source.snapshot)

    def can_answer(self, attach: Attach, request: Request) -> bool:
        if type(request.query) is queries.Read:
            return self.can_read(attach, request.need, request.query.after)
        return self.position >= request.need and not self.unfinished

    def can_read(self, attach: Attach, need: int, after: int) -> bool:
        return self.position >= need and (
            not after or self._settled.get(attach.member, 0) >= after or not self.map or self.map.epoch != attach.epoch
        )

    def parameters_to_prepare(self, attach: Attach, request: Request) -> ParameterStore | None:
        """None if the epoch has ended, if replies must tell of a rule's exception, or for a stage that came too late.

        `answer` accepts such a stage without checking it.
        """
        replica, query = self._replica_for(attach), request.query
        is_late = type(query) is queries.Stage and query.number <= self._settled.get(attach.member, 0)
        return replica.parameters if replica and attach.member not in self._deferred and not is_late else None

    def take_step(self, attach: Attach, number: int, nbytes: int, step: Ids, owner: object) -> bool:
        """Takes what `prepared.serve` has made of a step, unless memory may be short. It needs no lock."""
        if fits := self.room.admit_quickly((attach.member, number, attach.partition), nbytes):
            self._arrivals.append((attach, nbytes, step, owner))
        return fits

    def answer(
        self,
        attach: Attach,
        request: Request,
        inputs: list[Bytes],
        outputs: list[Bytes],
        begin_scan: Callable[[ParameterStore], None] | None = None,
        readers: int = 1,
    ) -> tuple[Reply, Arrays]:
        """Fills the outputs as `reads.read` does, and returns the reply with its extra arrays.

        With `begin_scan`, a query that goes through a whole parameter only calls that, and the caller does the rest.
        """
        query, member, extras = request.query, attach.member, list[Bytes]()
        replica = self._replica_for(attach)
        try:
            if type(query) is queries.Collect:
                number, results = self._results.get(member, (0, {}))
                found = results.get(attach.partition) if number == query.number else None
                reply, extras = Reply(), [] if found is None else [found]
            elif not replica:
                reply = Reply(outdated=True)
            elif type(query) is queries.Read:
                start, size = time.perf_counter(), sum(map(len, outputs))
                arguments = request, query, inputs, outputs, self.position, member, readers
                reply, extras = reads.read(replica.parameters, *arguments)
                skipped = sum(len(outputs[number]) for number in reply.skipped) if reply.skipped else 0
                self.recorder.count("bytes_out", size - skipped + sum(map(len, extras)))
                self.recorder.span("server.pull", start, time.perf_counter())
            elif type(query) is queries.Stage:
                # A late copy of a stage must not stay for ever. If the member is gone, its commit will say so.
                if query.number > self._settled.get(member, 0):
                    self._stage(attach, replica, query, inputs)
                reply = Reply()
            elif begin_scan and not takes_whole_shard(replica.parameters, query):
                begin_scan(replica.parameters)
                reply = Reply()
            elif type(query) is queries.ReadAhead:
                reply, self.read_ahead[member] = Reply(), reads.cold_rows(replica.parameters, query, inputs)
            elif isinstance(query, queries.ReadCopy):
                reply, extras = self._read_copy(attach, replica, query)
            elif isinstance(query, queries.Exchange) and self._group:
                reply, extras = self._group.answer(query, inputs, self.position + 1)
            else:
                reply, extras = reads.answer(replica.parameters, query, inputs)
        except Exception as error:
            reply, extras = Reply(failure=Failure.of(error)), []
        if self._deferred and (deferred := self._deferred.get(member)) and deferred[0] > request.seen:
            reply.deferred = deferred
        return reply, extras

    def can_apply(self, entry: entries.Entry) -> bool:
        return type(entry) is not entries.Reconcile or not self._group or self._group.is_ready(entry, self.position + 1)

    def rewrites_a_table(self, entry: entries.Entry) -> bool:
        return type(entry) is entries.Perform and self._rewrites.get(entry.key[0]) == entry.key[1]

    def prepare(self, round: entries.Round) -> dict[int, PreparedRound | None]:
        """Does the part of the next entry's work that changes nothing, so requests may be answered meanwhile."""
        self._stage_arrivals()
        prepared = {}
        for partition, replica in self._replicas_for(round).items():
            start, prepared[partition] = time.perf_counter(), replica.prepare_round(round, self.position + 1)
            if prepared[partition]:
                self.recorder.span("server.aggregate", start, time.perf_counter())
        self._prepared = prepared
        return prepared

    def apply(self, entry: entries.Entry) -> Done | None:
        """After an exception, the server must stop. Snapshots and copies get their `Done` later, from the caller."""
        now, done, deferred = self.position + 1, None, self._deferred
        self._stage_arrivals()
        if self.pager.has_work:
            self.pager.settle()
        if type(entry) is entries.Round:
            self._apply_round(entry, now)
        elif isinstance(entry, entries.Acknowledged):
            done = self._apply_and_acknowledge(entry, now)
        else:
            self._apply_order(entry, now)
        self.position = now
        self.pager.settle()
        self._open_gate(type(entry) in _ROUTINE and self._deferred is deferred)
        return done

    def finish_round(self) -> None:
        """After an exception, the server must stop."""
        start = time.perf_counter()
        for replica in self.replicas.values():
            replica.finish_round()
        self.unfinished = False
        self._open_gate()
        self.recorder.span("server.update", start, time.perf_counter())

    def note_sizes(self, live: ShardMap | None) -> None:
        """Only a shard's first replica in the `live` map counts its rows, so that replicas do not count twice."""
        map = live if live and self.map and live.epoch == self.map.epoch else self.map
        sizes: dict[str, list[int]] = {}
        for partition, replica in self.replicas.items():
            leads = map and partition in map.master and map.replica_servers[partition][:1] == [self.index]
            for name, shard in replica.parameters.by_name.items():
                size = sizes.setdefault(name, [0] * 6)
                size[0] += shard.nbytes
                if isinstance(shard, TableShard):
                    if leads:
                        size[1:3] = size[1] + len(shard), size[2] + shard.evictions
                    shard.evictions = 0  # The coordinator keeps the total, which so outlives this copy.
                    if self.pager.folder:
                        size[3:] = [a + b for a, b in zip(size[3:], shard.disk_use(), strict=True)]
        for name, size in sizes.items():
            self.recorder.hold(name, *size)

    def _replica_for(self, attach: Attach) -> Replica | None:
        return self.replicas.get(attach.partition) if self.map and self.map.epoch == attach.epoch else None

    def _stage_arrivals(self) -> None:
        """Runs before each entry, so the steps that have come since the last are staged as `answer` would have."""
        while self._arrivals:
            attach, nbytes, step, owner = self._arrivals.pop()
            number, pushes = unpack_step(step)
            if (replica := self._replica_for(attach)) and number > self._settled.get(attach.member, 0):
                replica.staged[attach.member, number] = StagedStep(pushes, [step, owner], {})
                self.recorder.count("bytes_in", nbytes)

    def _open_gate(self, same_parameters: bool = True) -> None:
        self.gate[0] = -1 if self.unfinished else self.position
        if not same_parameters:
            self.gate[1] += 1

    def _stage(self, attach: Attach, replica: Replica, query: queries.Stage, inputs: list[Bytes]) -> None:
        claim, action, nbytes = (attach.member, query.number, attach.partition), query.action, sum(map(len, inputs))
        self.recorder.count("bytes_in", nbytes)
        if type(action) is not queries.Step and isinstance(action, queries.Compute | queries.Restore | queries.Create):
            self._rewrites[attach.member] = query.number
        if type(action) is queries.Create or not self.room.admit_quickly(claim, nbytes):
            held = {partition: each.parameters for partition, each in self.replicas.items()}
            self.room.admit(claim, action, inputs, held, self._settled)
        try:
            replica.staged[attach.member, query.number] = stage(replica.parameters, action, inputs, attach.member)
        except MemoryError as error:
            raise (error if isinstance(error, Error) else self.room.explain(action, error)) from None

    def _replicas_for(self, round: entries.Round) -> dict[int, Replica]:
        if not (self._group and self.map):
            return self.replicas
        return {each: replica for each, replica in self.replicas.items() if each in self.map.of_rank(round.rank)}

    def _apply_round(self, round: entries.Round, now: int) -> None:
        by_partition, self._prepared = self._prepared or self.prepare(round), None
        for partition, prepared in by_partition.items():
            start = time.perf_counter()
            if failure := self.replicas[partition].apply_round(round, prepared, now):
                self._deferred = self._deferred | {member: (now, failure) for (member, _), _, _ in round.steps}
            if self.replicas[partition].unfinished:
                self.unfinished = True
            elif prepared:
                self.recorder.span("server.update", start, time.perf_counter())
        for (member, number), _, _ in round.steps:
            if number > self._settled.get(member, 0):
                self._settled[member] = number

    def _apply_order(self, entry: entries.Entry, now: int) -> None:
        match entry:
            case entries.Configure():
                for replica in self.replicas.values():
                    replica.configure(entry.changes)
                if self.copier and self.copier.catch_up:
                    self._configured.append(entry.changes)
            case entries.Discard():
                self._settle(*entry.key)
                for replica in self.replicas.values():
                    replica.staged.pop(entry.key, None)
            case entries.Forget():
                self._forget(entry)
            case entries.Reconcile() if self._group:
                self._group.reconcile(entry, now)
            case entries.Publish() if self._accept_code(entry):
                for replica in self.replicas.values():  # The values that a rule uses may have changed.
                    users = (
                        name for name, shard in replica.parameters.by_name.items() if shard.spec.rule.code == entry.key
                    )
                    replica.configure(dict.fromkeys(users, Change({})))
            case entries.Switch():
                self._switch(entry.map, now)

    def _apply_and_acknowledge(self, entry: entries.Acknowledged, now: int) -> Done | None:
        match entry:
            case entries.Perform():
                return self._perform(entry, now)
            case entries.Measure():
                replicas = self._replicas_for(entry.round).items()
                return Done(now, squares={at: each.measure(entry.round, now) for at, each in replicas})
            case entries.Alter():
                for replica in self.replicas.values():
                    replica.alter(entry.spec, now)
            case entries.Drop():
                for replica in self.replicas.values():
                    replica.parameters.drop(entry.name)
                self.recorder.hold(entry.name, 0)
            case entries.Snapshot():
                if (taken := snapshots.take(entry, self.index, self.replicas)).by_shard:
                    self.taken[now] = taken
                    return None
            case entries.Load():
                try:
                    self.room.measure()
                    self._loaded[now] = {
                        partition: parts.read(entry.source, each.parameters.shard, each.parameters.shards, self.pager)
                        for partition, each in self.replicas.items()
                    }
                except MemoryError as error:
                    text = f"server {self.index} is out of memory for the saved model: {error}"
                    return Done(now, Failure.of(OutOfMemory(f"{text}; use more servers, or a spill_dir")))
                except Exception as error:
                    return Done(now, Failure.of(error))
            case entries.Install():
                self._install(entry, now)
            case entries.StartCopy():
                self.room.measure()
                self._copy_started_at, copier = now, ReplicaCopier(now, entry, self.index, self.pager)
                if copier.replicas:
                    self.copier = copier
                    return None
            case entries.CatchUp() if self.copier:
                self.copier.catch_up = now
                return None
        return Done(now)

    def _perform(self, entry: entries.Perform, now: int) -> Done:
        self._settle(*entry.key)
        outcomes = {partition: replica.perform(entry.key, now) for partition, replica in self.replicas.items()}
        if results := {partition: result for partition, (_, result) in outcomes.items() if result is not None}:
            self._results[entry.key[0]] = entry.key[1], results
        return Done(now, outcomes={partition: failure for partition, (failure, _) in outcomes.items()})

    def _install(self, entry: entries.Install, now: int) -> None:
        for partition, shards in self._loaded.pop(entry.load, {}).items():
            for shard in shards if entry.wanted else ():
                if isinstance(shard, TensorShard):
                    shard.set_version(now)
                self.replicas[partition].parameters.install(shard)
            if entry.track:
                self.replicas[partition].track_changes(True)

    def _settle(self, member: int, number: int) -> None:
        self._settled[member] = max(number, self._settled.get(member, 0))

    def _forget(self, entry: entries.Forget) -> None:
        self._settled[entry.member] = _GONE
        self._results.pop(entry.member, None)
        self._rewrites.pop(entry.member, None)
        self._deferred.pop(entry.member, None)
        for replica in self.replicas.values():
            replica.parameters.reads.pop(entry.member, None)
            for key in [key for key in replica.staged if key[0] == entry.member and key[1] not in entry.committed]:
                del replica.staged[key]

    def _read_copy(self, attach: Attach, replica: Replica, query: queries.ReadCopy) -> tuple[Reply, Arrays]:
        if query.started_at != self._copy_started_at:
            return Reply(outdated=True), []
        key = attach.member, attach.partition, query.shard
        if key not in self._copy_sources:
            self._copy_sources[key] = CopySource(replica.parameters, query)
        return self._copy_sources[key].next_piece(self.position)

    def _switch(self, map: ShardMap | None, now: int) -> None:
        while self._copy_sources:
            self._copy_sources.popitem()[1].close()
        copied, configured = self.copier.replicas if self.copier else {}, self._configured
        self.copier, self._copy_started_at, self._configured = None, 0, []
        if not map:
            return
        for replica in copied.values():
            for changes in configured:
                replica.configure(changes)
            for shard in replica.parameters.by_name.values():
                if isinstance(shard, TensorShard):
                    shard.set_version(now, republish=False)
        self.map, self.replicas = (
            map,
            {each: copied.get(each) or self.replicas[each] for each in map.held_by(self.index)},
        )
        for replica in self.replicas.values():
            replica.staged.clear()
            replica.track_changes(False)

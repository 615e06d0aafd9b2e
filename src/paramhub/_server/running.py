"""A server's state under its lock, and the work beside the rounds: writing snapshots and copying replicas."""

import contextlib
import hmac
import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from paramhub._checkpoint import parts
from paramhub._core import code, memory
from paramhub._core.errors import ClusterLost, Failure
from paramhub._core.settings import MemorySettings
from paramhub._core.spec import TableSpec
from paramhub._protocol import control, entries, queries
from paramhub._protocol.queries import Attach, Reply, Request
from paramhub._protocol.shard_map import ShardMap
from paramhub._server import reads, snapshots
from paramhub._server.copying import ReplicaCopier
from paramhub._server.lock import ReadWriteLock
from paramhub._server.outbox import Rings
from paramhub._server.parameters import ParameterStore
from paramhub._server.read_ahead import ReadAhead
from paramhub._server.reads import Arrays
from paramhub._server.state import EXCLUSIVE, ServerState
from paramhub._store.arrays import Bytes, Floats
from paramhub._store.reading import Piece
from paramhub._store.rehearsal import rehearse_serving
from paramhub._store.scan import Scan
from paramhub._store.table import TableShard
from paramhub._transport.link import Link, Response, ShardRequest
from paramhub._transport.membership import Membership
from paramhub._transport.sockets import split_address

_T = TypeVar("_T")
_log = logging.getLogger("paramhub.server")
_MOST_SET_ASIDE = 128 << 20  # bytes of old rows that snapshots may hold before the rounds wait for them
_PASS_SECONDS = 0.02  # between two passes of a copier that waits for the others


class RunningState:
    def __init__(self, member: Membership, report: Callable[[entries.Done], None], settings: MemorySettings) -> None:
        self._member, self._report, self.lock = member, report, ReadWriteLock()
        self.state = ServerState(
            member.joined, member.recorder, self._accept_code, self._query_master, self._on_host, settings
        )
        self.rings = Rings()
        self.busy: dict[int, object] = {}  # by thread: the entry, function or snapshot that it is at
        # The threads that are at a read or wait for one. Prefetches count apart, as they may wait for a later round.
        self._readers: tuple[set[int], set[int]] = set(), set()
        self._code: dict[str, entries.Publish] = {}
        self._writing: set[int] = set()
        self._read_ahead = ReadAhead(self.state.pager, self._alone)
        self._taking = threading.Lock()
        self._rehearsed: set[bool] = set()
        self._link_to_master: Link | None = None

    def answer(
        self, attach: Attach, request: Request, inputs: list[Bytes], outputs: list[Bytes]
    ) -> tuple[Reply, Arrays]:
        if isinstance(request.query, reads.Scanning):
            return self._answer_on_snapshot(attach, request, request.query, inputs)
        state, lock, exclusive = self.state, self.lock, isinstance(request.query, EXCLUSIVE)
        if state.pager.failure:  # The disk may have room again.
            self._alone(state.pager.settle)
        elif state.pager.folder and type(request.query) is queries.Read and request.query.after:
            self._read_ahead.wait(attach.member)
        readers = self._readers[bool(request.query.after)] if type(request.query) is queries.Read else set()
        readers.add(thread := threading.get_ident())
        (lock.acquire_write if exclusive else lock.acquire_read)(state.can_answer, attach, request)
        self.busy[thread] = request.query
        try:
            response = state.answer(attach, request, inputs, outputs, readers=len(readers))
        finally:
            readers.remove(thread)
            del self.busy[thread]
            lock.release_write() if exclusive else lock.release_read()
        if type(request.query) is queries.Stage and type(action := request.query.action) is queries.Create:
            self._rehearse({isinstance(action.spec, TableSpec)})
        if state.read_ahead and (cold := state.read_ahead.pop(attach.member, None)):
            self._read_ahead.start(attach.member, cold)
        elif state.pager.has_work:
            self._alone(state.pager.settle)
        return response

    def fill(self, piece: Piece, out: Floats) -> None:
        self.lock.acquire_read(bool, True)
        try:
            piece.fill(out)
        finally:
            self.lock.release_read()

    def apply(self, entry: entries.Entry) -> None:
        state = self.state
        if type(entry) is entries.Round:
            state.prepare(entry)
        elif state.pager.folder and state.rewrites_a_table(entry):  # A snapshot would copy all of it into memory.
            self._wait_for_snapshots(lambda: not all(each.has_failed for each in state.snapshots()))
        self.lock.acquire_write(state.can_apply, entry)
        self.busy[thread := threading.get_ident()] = entry
        done = state.apply(entry)  # After an exception the lock stays taken, so nobody reads half an entry.
        del self.busy[thread]
        self.lock.release_write()
        if state.unfinished:
            self.busy[thread] = entry
            state.finish_round()
            del self.busy[thread]
            self.lock.notify()
        if done:
            self._report(done)
            stores = [replica.parameters for replica in state.replicas.values()] if len(self._rehearsed) < 2 else []
            self._rehearse({isinstance(shard, TableShard) for each in stores[:1] for shard in each.by_name.values()})
        elif type(entry) is entries.StartCopy and state.copier:
            if state.pager.folder:
                state.copier.alone = self._alone
            self._start(self._copy_replicas, state.copier, entry.source, position=state.position)
        if state.has_snapshots:
            most = state.pager.share(1 / 32, 8 << 20, _MOST_SET_ASIDE)
            self._wait_for_snapshots(lambda: state.set_aside() > most)

    def note_sizes(self) -> None:
        """Only the thread that applies may call it."""
        self.state.note_sizes(self._member.view.map)

    def write(self, event: control.Write) -> None:
        """The event may come twice, and before its entry."""
        if event.snapshot not in self._writing:
            self._writing.add(event.snapshot)
            if not self._start(self._write, event, position=event.snapshot):
                self._write(control.Write(event.snapshot, ""))  # With no folder, it only frees the snapshot.

    def _rehearse(self, kinds: set[bool]) -> None:
        """Compiles the kernels for tables (True) or tensors once there are any, while the workers compile theirs."""
        for for_tables in kinds - self._rehearsed:
            self._rehearsed.add(for_tables)
            with contextlib.suppress(RuntimeError):  # Without a thread, the first step compiles them.
                memory.require_for_thread()
                threading.Thread(
                    target=rehearse_serving, args=(for_tables,), name="paramhub compiler", daemon=True
                ).start()

    def _start(self, work: Callable[..., None], *args: object, position: int) -> bool:
        try:
            memory.require_for_thread()
            threading.Thread(target=work, args=args, name="paramhub snapshot", daemon=True).start()
        except RuntimeError as error:
            self._report(entries.Done(position, Failure("CheckpointError", f"a server can start no thread: {error}")))
            return False
        return True

    def _alone(self, work: Callable[[], _T], position: int = 0) -> _T:
        self.lock.acquire_write(lambda: self.state.position >= position and not self.state.unfinished)
        try:
            return work()
        finally:
            self.lock.release_write()

    def _between_rounds(self, work: Callable[[], _T], ready: Callable[[], bool] = lambda: True) -> _T:
        """Reads go on meanwhile, but no other such work does."""
        self.lock.acquire_read(lambda: not self.state.unfinished and ready())
        try:
            with self._taking:
                return work()
        finally:
            self.lock.release_read()

    def _answer_on_snapshot(
        self, attach: Attach, request: Request, query: reads.Scanning, inputs: list[Bytes]
    ) -> tuple[Reply, Arrays]:
        state, begun = self.state, list[tuple[ParameterStore, Scan]]()

        def begin(parameters: ParameterStore) -> None:
            begun.append((parameters, reads.start_scan(parameters, query)))
            state.scans.append(begun[0][1])

        reply, extras = self._between_rounds(
            lambda: state.answer(attach, request, inputs, [], begin), lambda: state.can_answer(attach, request)
        )
        if not begun:
            return reply, extras
        ((parameters, scan),), chunks = begun, iter(lambda: self._between_rounds(begun[0][1].next_chunk), None)
        self.busy[thread := threading.get_ident()] = query
        try:
            extras = reads.go_through(parameters, scan, chunks, query, inputs)
        except Exception as error:
            reply.failure = Failure.of(error)
        finally:
            del self.busy[thread]
            state.scans.remove(scan)
            self._between_rounds(scan.cancel)
        return reply, extras

    def _write(self, event: control.Write) -> None:
        position, all_taken = event.snapshot, self.state.taken
        try:
            if taken := self._alone(lambda: all_taken.get(position), position):
                self.busy[threading.get_ident()] = event
                guard = snapshots.Pace(self._between_rounds, lambda: self.state.position)
                file_bytes = self.state.pager.share(1 / 100, 1 << 20, parts.FILE_BYTES)
                done = snapshots.write(position, taken, event.folder, guard, file_bytes)
                self._alone(lambda: all_taken.pop(position).cancel("the save has ended"))
                self._report(done)
        except ConnectionError:
            pass  # The server has stopped.
        finally:
            self.busy.pop(threading.get_ident(), None)
            self._writing.discard(position)

    def _wait_for_snapshots(self, must_wait: Callable[[], bool]) -> None:
        """Rounds that outrun a disk would copy the whole model. They wait a little, but never for a stalled one."""
        state, given, since = self.state, -1, 0.0
        while self._member.view.lost is None and self._alone(must_wait):
            progress = self._alone(lambda: sum(snapshot.given for snapshot in state.snapshots()))
            if progress != given:
                given, since = progress, time.monotonic()
            stalled = time.monotonic() - since > min(self._member.config.timeout / 2, 10)
            self._alone(lambda: state.give_up_snapshots(everything=stalled))  # noqa: B023
            time.sleep(0.002)

    def _copy_replicas(self, copier: ReplicaCopier, source: ShardMap) -> None:
        links: dict[tuple[int, int], Link] = {}

        def fetch(server: int, partition: int, query: queries.ReadCopy, need: int) -> Response:
            if (server, partition) not in links:
                attach = Attach(self._member.number, source.epoch, partition)
                links[server, partition] = Link(self._member, source.servers[server], attach, None)
            links[server, partition].send(request := ShardRequest(partition, query), need)
            return links[server, partition].receive(request)

        def attempt(copy: Callable[[], object]) -> Failure | None:
            try:
                copy()
            except Exception as error:
                return Failure("Error", f"server {self.state.index} could not copy a shard: {error or repr(error)}")
            return None

        failure = attempt(lambda: copier.copy_most(fetch))
        self._report(entries.Done(copier.position, failure))
        while self.state.copier is copier and self._member.view.lost is None:
            if position := copier.catch_up:
                self._report(entries.Done(position, failure or attempt(lambda: copier.cycle(fetch, position))))
                return
            failure = failure or attempt(lambda: copier.cycle(fetch))
            time.sleep(0 if copier.catch_up else _PASS_SECONDS)

    def _on_host(self) -> int:
        servers = self._member.view.map.servers if self._member.view.map else {}
        hosts = {index: split_address(address.tcp)[0] for index, address in servers.items()}
        return max(list(hosts.values()).count(hosts.get(self.state.index, "")), 1)

    def _accept_code(self, entry: entries.Publish) -> bool:
        credentials, signed = (
            self._member.endpoint.credentials,
            (entry.key.encode(), entry.pickled, entry.problem.encode()),
        )
        if self._code.get(entry.key) == entry:  # All code is published again for each new server.
            return False
        if not (credentials.driver_key and hmac.compare_digest(credentials.sign(*signed), entry.signature)):
            return False
        self._code[entry.key] = entry
        code.receive(entry.key, entry.problem or entry.pickled)
        return True

    def _query_master(self, partition: int, request: ShardRequest, need: int) -> Response:
        member = self._member
        map = member.wait_for_servers()
        try:
            if not self._link_to_master:
                address = map.servers[map.replica_servers[partition][0]]
                self._link_to_master = Link(member, address, Attach(member.number, map.epoch, partition), None)
            self._link_to_master.send(request, need)
            return self._link_to_master.receive(request)
        except OSError as error:
            # The coordinator names the server that failed first.
            member.view.wait_for(lambda: False, member.config.timeout)
            raise ClusterLost(f"cannot reach the master of shard {request.shard}: {error}") from None

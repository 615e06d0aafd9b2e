"""Sends a client's requests to the servers of their shards, and sends them again after a fault or a resize."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Protocol, TypeVar

from msgspec import structs

from paramhub._client.buffers import Buffers
from paramhub._client.links import Again, Links, Sent, first_failure
from paramhub._client.position import LogPosition
from paramhub._core.errors import CheckpointError, ClusterLost, Error, JournalFull, OutOfMemory
from paramhub._protocol import control, queries
from paramhub._store.arrays import Bytes
from paramhub._transport.endpoint import Outdated
from paramhub._transport.link import Response, ShardRequest
from paramhub._transport.membership import Membership

_T = TypeVar("_T")

# Makes the requests for a number of shards. It is called for each attempt, as a resize may change that number.
RequestBuilder = Callable[[int], list[ShardRequest]]


class BackgroundRead(Protocol):
    """A read whose replies are left on the links until those are next needed."""

    stale: bool  # A stale read is sent again after a fault, since its values must not depend on one.

    def requests(self, shards: int) -> list[ShardRequest]: ...

    def finish(self, responses: list[Response]) -> None: ...


class Router:
    """Has the only loop that sends a request to a server again. Callers hold `lock` during a user's call."""

    def __init__(self, member: Membership) -> None:
        self.member, self.lock, self.position = member, threading.RLock(), LogPosition(member)
        self.is_worker = member.role == "worker"
        self.buffers = Buffers(share=True)
        self.in_flight: tuple[BackgroundRead, Sent] | None = None
        self._links = Links(member, self.buffers.memory.descriptor, lambda: self.buffers.abandon_replies())
        self.uploader = self._links.uploader
        self._stage_numbers, self._drops = itertools.count(1), self.position.drops
        self._adopt_map()

    @property
    def shares_memory(self) -> bool:
        return self._links.shares_memory

    @property
    def has_remote_servers(self) -> bool:
        return self._links.has_remote_servers

    def catch_up(self) -> None:
        """Makes the next request see the latest round. A worker needs to see only its own last step."""
        if not self.is_worker:
            self.position.call(control.Begin())

    def open(self, command: control.Open | control.Declare) -> control.Opened:
        with self.lock:
            opened = self.member.call(command, control.Opened)
            self.position.advance(opened.position)
            return opened

    def read(self, build: RequestBuilder, state: bool = False) -> list[Response]:
        """Sends each request to the first replica of its shard. With `state`, that has the optimiser's state."""
        return self._retry(lambda: self._exchange(self._route(build, state)))

    def stage(
        self,
        build: RequestBuilder,
        commit: Callable[[int, int], _T],
        all_groups: bool = False,
        meanwhile: Callable[[], None] | None = None,
    ) -> _T:
        """Stages a step or an action on every replica, and then calls `commit` with the stage's number and epoch.

        A step goes to this worker's server group, and an action to `all_groups`. After an error, nothing stays staged.
        `meanwhile` is called while the servers check it.
        """
        number, links, by_epoch = next(self._stage_numbers), self._links, dict[int, list[ShardRequest]]()

        def attempt() -> _T:
            if (epoch := links.map.epoch) not in by_epoch:
                by_epoch[epoch] = [
                    structs.replace(request, query=queries.Stage(number, request.query))  # type: ignore[arg-type]
                    for request in build(self.shards)
                ]
            if requests := by_epoch[epoch]:
                sent = links.to_all(requests, links.map.partitions if all_groups else self._with_values)
                links.exchange(sent, self.position.needed, meanwhile)
            return commit(number, epoch)

        try:
            return self._retry(attempt)
        except ClusterLost:
            raise
        except Exception as error:
            self.member.call(control.Abandon(number), control.Reached)
            if isinstance(error, OutOfMemory | JournalFull):
                self._save_last_state(error)
            raise

    def broadcast(self, query: queries.Query, all_groups: bool = False) -> None:
        """Sends a query to every replica, which first applies all that this client did. Raises what failed there."""

        def attempt() -> None:
            partitions = self._links.map.partitions if all_groups else self._with_values
            self._exchange(self._links.to_all([ShardRequest(at, query) for at in range(self.shards)], partitions))

        self._retry(attempt)

    def collect(self, stage: int) -> list[Bytes]:
        """Returns each shard's results of a writing function. Only the servers of the stage's epoch have them."""
        links, requests = self._links, [ShardRequest(shard, queries.Collect(stage)) for shard in range(self.shards)]

        def attempt() -> dict[int, Bytes]:
            routed = links.to_all(requests, self._with_state)
            sent = [(route, each) for route, each in routed if self.member.view.is_live(links.map.servers[route[1]])]
            responses = zip(sent, self._exchange(sent), strict=True)
            return {request.shard: extras[0] for (_, request), (_, extras) in responses if extras}

        if len(found := self._retry(attempt, keep_map=True)) < len(requests):
            raise Error("the function has written its changes, but a server with its results has left the cluster")
        return [found[shard] for shard in range(len(requests))]

    def send_now(self, read: BackgroundRead) -> None:
        """Returns once servers have the read's requests."""
        self._retry(lambda: self._send(read, self._route(read.requests)))

    def send_once(self, read: BackgroundRead) -> None:
        """Makes one attempt to send a hinted read, during a commit. If that fails, the pull will make the read."""
        with contextlib.suppress(Again, MemoryError):
            self._send(read, self._route(read.requests))

    def settle(self) -> None:
        """Takes the replies to a background read off the links. If it has failed, a pull will meet the same error."""
        while self.in_flight:
            self.member.view.check()
            (read, sent), self.in_flight = self.in_flight, None
            try:
                responses = self._links.receive(sent)
            except Again:
                if read.stale:
                    self.send_now(read)
                continue
            if first_failure(responses):
                self.buffers.abandon_replies()
            else:
                read.finish(responses)

    def row_order(self, shard: int) -> object:
        """The first replicas number their rows alike. One that was copied later has an order of its own."""
        map = self._links.map
        return map.epoch, map.epoch and map.servers[map.replica_servers[self._with_values[shard % map.shards]][0]]

    def close(self) -> None:
        """Frees the shared memory, once the membership has ended. Servers keep what they still need of it."""
        with self.lock:
            self._links.close()
            self.buffers, self.in_flight = Buffers(share=False), None

    def _retry(self, attempt: Callable[[], _T], keep_map: bool = False) -> _T:
        """Repeats an attempt while links break or the shard map changes. `Links` raises once that is hopeless."""
        while True:
            if not keep_map:
                self._refresh()
            try:
                return attempt()
            except Again:
                pass
            except Outdated:
                self._links.await_new_epoch()

    def _refresh(self) -> None:
        self.member.view.check()  # This comes first, as a forked process must not free its parent's memory.
        if self.in_flight:
            self.settle()
        if self._drops != self.position.drops:
            self._drops = self.position.drops
            self.buffers.drop_copies()
        if self._links.map is not self.member.view.map and self._links.refresh():
            self._adopt_map()
            self.buffers.abandon_replies()

    def _adopt_map(self) -> None:
        map = self._links.map
        self.shards = map.shards
        self.position.advance(map.position)
        own = self._links.own = map.of_rank(self.member.joined.rank)
        self._with_values, self._with_state = (own, own) if self.is_worker else (map.master, map.with_state)

    def _route(self, build: RequestBuilder, state: bool = False) -> Sent:
        return self._links.to_first(build(self.shards), self._with_state if state else self._with_values)

    def _exchange(self, sent: Sent) -> list[Response]:
        return self._links.exchange(sent, self.position.needed)

    def _send(self, read: BackgroundRead, sent: Sent) -> None:
        self._links.send(sent, self.position.needed)
        self.in_flight = read, sent

    def _save_last_state(self, error: Error) -> None:
        """The error is likely to end the job, perhaps with no chance to close the cluster."""
        try:
            self.member.call(control.Checkpoint(delta=True), control.Reached)
        except CheckpointError as failure:
            error.add_note(f"A last checkpoint could not be written: {failure}")

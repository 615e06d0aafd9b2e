"""A client's links to the servers: it sends to all before it waits for any, and turns to a replica when one is lost."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from paramhub._client.uploader import Targets, Uploader
from paramhub._core.errors import ClusterLost, Error, Failure
from paramhub._protocol import control
from paramhub._protocol.queries import Attach
from paramhub._protocol.shard_map import ServerAddress
from paramhub._transport.link import Link, Response, ShardRequest, silence_limit
from paramhub._transport.membership import Membership

Route = tuple[int, int]  # a partition and a server
Sent = list[tuple[Route, ShardRequest]]
Dial = Callable[..., Link]  # with the arguments of `Link`


class Again(Exception):
    """A link broke, or the shard map has changed. The request must be sent again."""


class _Probe(NamedTuple):
    """Which of the other servers answered, while one did not."""

    servers: dict[int, ServerAddress]  # all that the map then had
    silent: dict[int, ServerAddress]
    reached: int


class Links:
    """The router's connections, each with one request at a time.

    `on_break` is called when a request may have been left unanswered.
    """

    def __init__(self, member: Membership, memory: int | None, on_break: Callable[[], None], dial: Dial = Link) -> None:
        self.map = member.wait_for_servers()
        self._member, self._memory, self._on_break, self._dial = member, memory, on_break, dial
        self._links: dict[Route, Link] = {}
        self.shares_memory = False  # whether any server so far was on this host
        self.has_remote_servers = False  # and whether any was not
        self._failing_since: dict[int, float] = {}
        self._probes: dict[int, _Probe] = {}  # by failing server
        self.own = range(0)  # the partitions that get this client's steps
        self.uploader = Uploader(self._upload_targets)
        self._seen = 0  # the position of the last deferred error that was raised

    def refresh(self) -> bool:
        """Takes the latest map, and says whether it has another epoch."""
        earlier = self.map
        self.map = self._member.view.map or earlier
        if self.map.epoch != earlier.epoch:
            self.close()
            return True
        return False

    def to_first(self, requests: list[ShardRequest], partitions: range) -> Sent:
        """Routes each request to the first replica of its shard."""
        replicas = self.map.replica_servers
        return [((partitions[request.shard], replicas[partitions[request.shard]][0]), request) for request in requests]

    def to_all(self, requests: list[ShardRequest], partitions: Iterable[int]) -> Sent:
        """Routes `requests`, one for each shard, to every replica of these partitions."""
        map = self.map
        return [
            ((each, server), requests[each % map.shards]) for each in partitions for server in map.replica_servers[each]
        ]

    def exchange(self, sent: Sent, need: int, meanwhile: Callable[[], None] | None = None) -> list[Response]:
        """Raises what failed on a server, be it this request or a rule in an earlier round."""
        self.send(sent, need, meanwhile)
        responses, failure = self.receive(sent), None
        for reply, _ in responses:
            if reply.deferred and reply.deferred[0] > self._seen:  # Every replica gives the same one.
                self._seen, failure = reply.deferred
        if failure := failure or first_failure(responses):
            raise failure.exception()
        return responses

    def send(self, sent: Sent, need: int, meanwhile: Callable[[], None] | None = None) -> None:
        """`meanwhile` is called once all requests are on their way."""
        links = self._links
        try:
            self.uploader.pause()
            for route, request in sent:
                (links.get(route) or self._open(route)).send(request, need, self._seen)
            if meanwhile:
                meanwhile()
        except OSError as error:
            self._fail(route[1], error)
        except BaseException:
            self._break()
            raise

    def receive(self, sent: Sent) -> list[Response]:
        links, responses, outdated = self._links, [], False
        try:
            for route, request in sent:
                responses.append(response := links[route].receive(request))
                outdated |= response[0].outdated
        except OSError as error:
            self._fail(route[1], error)
        except BaseException:
            self._break()
            raise
        self.uploader.resume()
        if self._failing_since:
            for (_, server), _ in sent:
                self._forgive(server)
        if outdated:
            self.await_new_epoch()
            raise Again
        return responses

    def await_new_epoch(self) -> None:
        member = self._member
        member.view.wait_for(lambda: member.view.map and member.view.map.epoch > self.map.epoch)

    def close(self) -> None:
        links, self._links = self._links, {}
        self.uploader.abort()
        for link in links.values():
            link.close()

    def _upload_targets(self) -> Targets:
        found = ((self._links.get((each, at)) for at in self.map.replica_servers[each]) for each in self.own)
        return [[link for link in links if link and not link.shares] for links in found]

    def _open(self, route: Route) -> Link:
        partition, server = route
        attach = Attach(self._member.number, self.map.epoch, partition)
        link = self._links[route] = self._dial(self._member, self.map.servers[server], attach, self._memory)
        self.shares_memory |= link.shares
        self.has_remote_servers |= not link.shares
        return link

    def _break(self) -> None:
        self.close()
        self._on_break()

    def _fail(self, server: int, error: OSError) -> None:
        """Only the coordinator may call a server lost. Skipping one that it counts on would let replicas drift."""
        self._break()
        member, address, timeout = self._member, self.map.servers[server], self._member.config.timeout
        silent = silence_limit(timeout) if isinstance(error, TimeoutError) else 0
        # The clock is read before the wait, so that a freeze of this process is not held against the server.
        now = time.monotonic()
        failing_for = now - self._failing_since.setdefault(server, now - silent) + member.config.tick
        # A replica can take over, so a server that has one is given up sooner than one that ends this process's work.
        time_limit = (1.0 if [server] in self.map.replica_servers else 0.6) * timeout
        if member.view.wait_for(lambda: not member.view.is_live(address), member.config.tick):
            self._forgive(server)
        elif not (probe := self._probes.get(server)) or probe.servers != (member.view.map or self.map).servers:
            if failing_for > time_limit / 2:  # The server then gets another chance, as this host's outage may end.
                self._probes[server] = self._probe_others(server)
        elif failing_for > time_limit:
            report = control.Unreachable({server: address} | probe.silent, probe.reached, str(error))
            try:
                member.call(report, control.Reached)
            except ClusterLost as lost:
                member.close(str(lost))
                raise
            member.view.wait_for(lambda: not member.view.is_live(address))
            self._forgive(server)
        raise Again from None

    def _forgive(self, server: int) -> None:
        self._failing_since.pop(server, None)
        self._probes.pop(server, None)

    def _probe_others(self, but: int) -> _Probe:
        """Tries all the other servers at once, as each attempt may take long."""
        member, map = self._member, self._member.view.map or self.map
        silent = {index: address for index, address in map.servers.items() if index != but}
        left, ended, others = set(silent), threading.Condition(), len(silent)

        def probe(index: int) -> None:
            try:
                with contextlib.suppress(OSError, Error):
                    self._dial(member, silent[index], Attach(member.number, map.epoch, 0), self._memory).close()
                    del silent[index]
            finally:
                with ended:
                    left.remove(index)
                    ended.notify_all()

        for index in sorted(left):
            threading.Thread(target=probe, args=(index,), name="paramhub probe", daemon=True).start()
        with ended:
            ended.wait_for(lambda: not left)
        return _Probe(map.servers, silent, others - len(silent))


def first_failure(responses: list[Response]) -> Failure | None:
    for reply, _ in responses:
        if reply.failure:
            return reply.failure
    return None

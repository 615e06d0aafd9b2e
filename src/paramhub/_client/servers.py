"""A client's links to the servers: it sends to all before it waits for any, and turns to a replica when one is lost."""

import collections
import functools
import time
from collections.abc import Callable, Iterable

from paramhub._errors import ClusterLost, Failure
from paramhub._messages.queries import Attach, Reply
from paramhub._store.arrays import Bytes
from paramhub._wire.link import Ask, Link
from paramhub._wire.membership import Membership
from paramhub._wire.memory import Memory

Answer = tuple[Reply, list[Bytes]]
OnReply = Callable[[int, Reply], None]  # with the number of the ask
_Route = tuple[int, int, int]  # copy, shard, server
_IN_FLIGHT = 2  # asks on one link. Only small ones are ever queued, so neither side blocks the other's sending.


class Again(Exception):
    """A link broke. Ask again, with other memory for the outputs: a frozen server may yet wake and write to these."""


class Servers:
    def __init__(self, member: Membership, memory: Memory, on_break: Callable[[], None]) -> None:
        self._member, self._config, self._memory, self._on_break = member, member.config, memory, on_break
        self._routes = functools.cache(self._live_routes)  # until a link breaks
        self._links: dict[_Route, Link] = {}
        self._failing_since: dict[int, float] = {}
        self._noticed = 0

    def read(self, asks: list[Ask], copy: int, need: int, on_reply: OnReply | None = None) -> list[Answer]:
        """Each shard's first live holder answers."""
        return self._exchange([(self._routes(copy, ask.shard)[0], ask) for ask in asks], need, on_reply)

    def tell_all(self, asks: list[Ask], copies: Iterable[int], need: int) -> list[Answer]:
        """Every live holder gets its shard's ask, which must have no outputs. One answer for each shard comes back."""
        while True:
            routed = [(route, ask) for copy in copies for ask in asks for route in self._routes(copy, ask.shard)]
            try:
                answers = self._exchange(routed, need, None)
            except Again:
                continue
            first: dict[int, Answer] = {}
            for (_, ask), answer in zip(routed, answers, strict=True):
                first.setdefault(ask.shard, answer)
            return list(first.values())

    def close(self) -> None:
        links, self._links = self._links, {}
        for link in links.values():
            link.close()

    def _live_routes(self, copy: int, shard: int) -> list[_Route]:
        addresses = self._member.servers  # the coordinator never announces a loss that leaves a shard with no holder
        return [(copy, shard, server) for server in self._config.holders(copy, shard) if addresses[server]]

    def _dial(self, route: _Route) -> Link:
        (copy, shard, server), member = route, self._member
        if not (address := member.servers[server]):
            raise ConnectionError("it is lost")
        attach, watch = Attach(member.joined.member, copy, shard), functools.partial(member.watch, server=server)
        link = Link(address, attach, member.endpoint.credentials, self._config.timeout, self._memory.descriptor, watch)
        self._links[route] = link
        return link

    def _exchange(self, routed: list[tuple[_Route, Ask]], need: int, on_reply: OnReply | None) -> list[Answer]:
        answers: list[Answer] = []
        unsent, links = collections.deque(routed), self._links
        try:
            for number, (awaited, awaited_ask) in enumerate(routed):
                while unsent and (link := links.get(route := unsent[0][0]) or self._dial(route)).owed < _IN_FLIGHT:
                    link.send(unsent.popleft()[1], need)
                answers.append(answer := links[route := awaited].receive(awaited_ask))
                if on_reply and not answer[0].failure:
                    on_reply(number, answer[0])
        except BaseException as error:
            self.close()
            self._on_break()
            if isinstance(error, OSError):
                self._await_verdict(route[2], error)
                self._routes.cache_clear()
                raise Again from None
            raise
        if self._failing_since:
            self._failing_since.clear()
        for reply, _ in answers:
            if reply.failure or reply.notice:
                self._raise_first(answers)
        return answers

    def _raise_first(self, answers: list[Answer]) -> None:
        failure: Failure | None = None
        for reply, _ in answers:
            if reply.notice and reply.notice[0] > self._noticed:  # every holder gives the same notice
                self._noticed, failure = reply.notice
        if failure := failure or next((reply.failure for reply, _ in answers if reply.failure), None):
            raise failure.exception()

    def _await_verdict(self, server: int, error: OSError) -> None:
        """Only the coordinator may call a server lost. Skipping one that it counts on would let replicas drift."""
        member, since = self._member, self._failing_since.setdefault(server, time.monotonic())
        if member.wait_for(lambda: member.servers[server] is None, self._config.tick):
            return
        if time.monotonic() - since > self._config.timeout + self._config.tick and (address := member.servers[server]):
            member.close(f"cannot reach server {server} at {address.tcp}, though the coordinator can: {error}")
            raise ClusterLost(member.lost)

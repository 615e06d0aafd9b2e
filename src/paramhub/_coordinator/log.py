"""The servers, and the one order in which they apply every change."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from paramhub._coordinator.loop import Peer
from paramhub._coordinator.members import Member, Members
from paramhub._errors import ClusterLost, Failure
from paramhub._messages import control
from paramhub._settings import ClusterConfig, Groups
from paramhub._wire.channel import frame

_log = logging.getLogger("paramhub.coordinator")
Answers = dict[int, control.Done]  # by server; one that was lost meanwhile has none


@dataclass
class _Server:
    process: control.Process = field(default_factory=lambda: control.Process(None, None, alive=False))
    address: control.ServerAddress | None = None
    member: Member | None = None
    follower: Peer | None = None
    backlog: list[bytes] = field(default_factory=list)  # the entries from before it followed
    lost: bool = False


class Log:
    """Entries are sent and not kept: a server that misses one is lost for good."""

    def __init__(self, config: ClusterConfig, members: Members) -> None:
        self.position = 0
        self.round = 0
        self.lost: str | None = None  # why the cluster cannot go on
        self.ready = False
        self._config, self._members = config, members
        self._servers = [_Server() for _ in range(config.servers)]
        self._questions: dict[int, tuple[Answers, Callable[[Answers], None]]] = {}
        self._unreconciled = [0] * config.copies  # each copy's rounds since it met the master
        self._level = True

    def append(self, entry: control.Entry) -> int:
        data = frame(entry)
        for server in self._servers:
            if server.follower:
                server.follower.send_frame(data)
            elif not server.lost:
                server.backlog.append(data)
        self.position += 1
        return self.position

    def append_round(self, round: control.Round) -> None:
        self.round += 1
        if round.names:
            self.append(round)
        if isinstance(self._config.sync, Groups) and self._config.copies > 1:
            self._level = False
            self._unreconciled[round.copy] += 1
            if self._unreconciled[round.copy] >= self._config.sync.reconcile_every:
                self._reconcile(round.copy)

    def level_copies(self) -> None:
        """Makes every server group's values the master's: first all give their changes, then all take the sum."""
        if not self._level:
            self._level = True
            for copy in [*range(self._config.copies), *range(self._config.copies - 1)]:
                self._reconcile(copy)

    def ask(self, entry: control.Save | control.Load | control.Confirm, then: Callable[[Answers], None]) -> int:
        position = self.append(entry)
        self._questions[position] = {}, then
        self._settle(position)
        return position

    def failure(self, answers: Answers) -> Failure | None:
        if self.lost:
            return Failure.of(ClusterLost(self.lost))
        return next((done.failure for done in answers.values() if done.failure), None)

    def first_holders(self) -> list[int]:
        holders = (self._config.holders(0, shard) for shard in range(self._config.shards))
        return [next(index for index in each if not self._servers[index].lost) for each in holders]

    def processes(self) -> list[control.Process]:
        return [server.process for server in self._servers]

    def addresses(self) -> control.Servers:
        return control.Servers([server.address for server in self._servers])

    def absent(self) -> list[int]:
        return [index for index, server in enumerate(self._servers) if not (server.member or server.lost)]

    def join(self, peer: Peer, hello: control.JoinServer) -> control.Joined:
        free = [index for index in self.absent() if hello.index in (None, index)]
        if not free:
            raise ValueError(f"the cluster has all its {self._config.servers} servers; a lost one cannot be replaced")
        server = self._servers[index := free[0]]
        server.member = self._members.add(f"server {index}", index, peer, lambda _, cause, __: self.lose(index, cause))
        server.process, server.address = hello.process, hello.address
        return control.Joined(server.member.number, self._config, index)

    def follow(self, peer: Peer, member: Member) -> None:
        server = next((each for each in self._servers if each.member is member and not each.follower), None)
        if not server:
            raise ValueError("only a server follows the log, and only once")
        server.follower = peer
        peer.on_message = lambda _, message: self._answered(member.rank, message)
        peer.on_close = lambda: self._members.bury(member, "its connection was closed")
        peer.send_frame(b"".join(server.backlog))
        server.backlog.clear()
        self._announce()

    def lose(self, index: int, cause: str) -> None:
        server = self._servers[index]
        if server.lost:
            return
        host, pid = server.process.host, server.process.pid
        server.lost, server.address, server.process = True, None, control.Process(host, pid, alive=False)
        if server.member:
            self._members.bury(server.member, cause)
        if server.follower:
            server.follower.close()
        server.follower, server.backlog = None, []
        what = f"server {index}{f' (pid {pid} on {host})' if pid else ''} is lost: {cause}"
        for copy, shard in self._config.held_by(index):
            if all(self._servers[holder].lost for holder in self._config.holders(copy, shard)):
                self.lose_cluster(f"{what}. It held the last copy of shard {shard}")
        if not self.lost:
            _log.warning("%s. Its replicas take over", what)
            self._announce()
        for position in list(self._questions):
            self._settle(position)

    def lose_cluster(self, cause: str) -> None:
        if not self.lost:
            self.lost = cause
            self._members.broadcast(control.Lost(cause))

    def _announce(self) -> None:
        self.ready = all(server.follower or server.lost for server in self._servers)
        if self.ready:
            self._members.broadcast(self.addresses())

    def _reconcile(self, copy: int) -> None:
        self._unreconciled[copy] = 0
        self.append(control.Reconcile(copy))

    def _answered(self, index: int, message: control.ToCoordinator) -> None:
        if isinstance(message, control.Done) and message.position in self._questions:
            self._questions[message.position][0][index] = message
            self._settle(message.position)

    def _settle(self, position: int) -> None:
        if position not in self._questions:
            return
        answers, then = self._questions[position]
        if self.lost or all(server.lost or index in answers for index, server in enumerate(self._servers)):
            del self._questions[position]
            then(answers)

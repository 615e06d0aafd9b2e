"""The processes that have joined: their signs of life and their statistics."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from paramhub import _limits
from paramhub._coordinator.loop import Peer
from paramhub._errors import ClusterLost
from paramhub._messages import control
from paramhub._settings import ClusterConfig
from paramhub._stats import Record


def startup_ticks(config: ClusterConfig) -> int:
    return round(max(config.timeout, _limits.STARTUP_SECONDS) / config.tick)


@dataclass(eq=False)
class Member:
    number: int
    name: str  # "driver", "worker 3" or "server 0"
    rank: int
    events: Peer
    on_death: Callable[["Member", str, bool], None]  # with the cause, and whether the process may linger
    heartbeat: Peer | None = None
    silent: int = 0
    owed: set[int] = field(default_factory=set)  # the pings that it has yet to answer


class Members:
    def __init__(self, config: ClusterConfig) -> None:
        self.alive: dict[int, Member] = {}
        self._config = config
        self._numbers = itertools.count(1)
        self._declared_dead: dict[int, str] = {}  # what each is told if it wakes
        self._records: dict[str, Record] = {}
        self._collections: dict[int, tuple[set[Member], Callable[[], None]]] = {}

    def add(self, name: str, rank: int, events: Peer, on_death: Callable[[Member, str, bool], None]) -> Member:
        member = Member(next(self._numbers), name, rank, events, on_death)
        self.alive[member.number] = member
        events.on_message = lambda _, message: self._recorded(member, message)
        events.on_close = lambda: self.bury(member, "its connection was closed")
        return member

    def living(self, number: int) -> Member:
        if number not in self.alive:
            raise ClusterLost(self._declared_dead.get(number, "this process has left the cluster"))
        return self.alive[number]

    def bury(self, member: Member, cause: str, lingers: bool = False) -> None:
        """Declares a member dead. If it wakes, it reads why, and can change nothing."""
        if member.number in self.alive:
            verdict = self._declared_dead[member.number] = f"{member.name} was declared dead: {cause}"
            member.events.send(control.Lost(verdict))
            self.remove(member)
            member.events.close()
            member.on_death(member, cause, lingers)

    def remove(self, member: Member) -> None:
        self.alive.pop(member.number, None)
        if member.heartbeat:
            member.heartbeat.close()
        for serial in list(member.owed):
            self._answered(member, serial)

    @property
    def drivers(self) -> list[Member]:
        """One, until the cluster closes."""
        return [member for member in self.alive.values() if member.events.privileged]

    def broadcast(self, event: control.Event) -> None:
        for member in self.alive.values():
            member.events.send(event)

    def tick(self) -> None:
        for member in list(self.alive.values()):
            if member.events.idle:
                member.events.send(control.Ping(0))
            if member.events.privileged:
                continue  # the driver's death ends this process
            member.silent = 0 if member.heartbeat and member.heartbeat.has_beaten() else member.silent + 1
            if member.silent > self._config.patience:
                self.bury(member, f"it was silent for {self._config.timeout:g} s", lingers=True)

    def collect(self, members: Iterable[Member], then: Callable[[], None]) -> None:
        """Calls `then` once each has sent its latest statistics, or is gone."""
        serial, asked = next(self._numbers), set(members)
        if not asked:
            then()
            return
        self._collections[serial] = asked, then
        for member in asked:
            member.owed.add(serial)
            member.events.send(control.Ping(serial))

    def record(self) -> Record:
        return functools.reduce(operator.add, self._records.values(), Record())

    def _recorded(self, member: Member, message: control.ToCoordinator) -> None:
        if isinstance(message, control.Recorded):
            self._records[member.name] = self._records.get(member.name, Record()) + message.record
            self._answered(member, message.serial)

    def _answered(self, member: Member, serial: int) -> None:
        if serial in member.owed:
            member.owed.remove(serial)
            asked, then = self._collections[serial]
            asked.remove(member)
            if not asked:
                del self._collections[serial]
                then()

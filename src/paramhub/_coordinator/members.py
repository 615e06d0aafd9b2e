"""The processes that have joined, and the answers to their calls."""

from collections.abc import Iterable

from msgspec import Struct

from paramhub._coordinator.events import AfterPoll, Events, Polled
from paramhub._coordinator.outbox import Outbox
from paramhub._core.errors import ClusterLost, Failure
from paramhub._protocol import control
from paramhub._protocol.control import Answer, CallId

_REMEMBERED = 2**13  # members that have gone


class Member(Struct):
    number: int
    role: control.Role
    joined: control.Joined
    # By call stream: the latest call's number, and its answer once it has one.
    calls: dict[int, tuple[int, Answer | None]] = {}
    prefetches: bool = False
    results_stage: int = 0  # the stage of its last writing function whose results it wants
    collected: int = 0  # the last stage whose results it has fetched
    verdict: str = ""  # why it is gone

    @property
    def rank(self) -> int:
        return self.joined.rank

    @property
    def name(self) -> str:
        return f"{self.role} {self.rank}" if self.role in ("worker", "server") else self.role


class Poll(Struct):
    """A ping that some members must answer before a call is answered."""

    ping: control.Ping | control.Invalidate
    waiting: set[int]
    call: CallId
    then: AfterPoll


class MembersState(Struct):
    alive: dict[int, Member] = {}
    gone: dict[int, Member] = {}
    polls: dict[int, Poll] = {}
    last_poll: int = 0
    leases: dict[int, int] = {}  # the ticks for which a dead worker may still use what it prefetched; see `Renew`
    riders: list[tuple[CallId, CallId]] = []  # Each first call gets the answer of the second.
    lost: str | None = None  # why the cluster cannot go on


class Members:
    def __init__(self, state: MembersState, outbox: Outbox, events: Events) -> None:
        self._state, self._outbox, self._events, self.alive = state, outbox, events, state.alive

    @property
    def lost(self) -> str | None:
        return self._state.lost

    def lose_cluster(self, cause: str) -> None:
        if not self._state.lost:
            self._state.lost = cause
            self.broadcast(control.Lost(cause))

    def add(self, join: control.Join, joined: control.Joined) -> Member:
        member = self.alive[join.member] = Member(join.member, join.role, joined)
        return member

    def find(self, number: int) -> Member | None:
        return self.alive.get(number) or self._state.gone.get(number)

    def living(self, number: int) -> Member:
        if self._state.lost:
            raise ClusterLost(self._state.lost)
        if number not in self.alive:
            gone = self._state.gone.get(number)
            raise ClusterLost(gone.verdict if gone else "the coordinator does not know this process")
        return self.alive[number]

    def is_new(self, call: CallId) -> bool:
        """Notes a call. One that came before is answered as it was, or will be when it has its answer."""
        if not (member := self.find(call[0])):
            return True
        number, answer = member.calls.get(call[1], (-1, None))
        if call[2] > number:
            member.calls[call[1]] = call[2], None
        elif call[2] == number and answer:
            self._outbox.answers.append((call, answer))
        return call[2] > number

    def answer(self, call: CallId, answer: Answer) -> None:
        if (member := self.find(call[0])) and member.calls[call[1]][0] == call[2]:
            member.calls[call[1]] = call[2], answer
        self._outbox.answers.append((call, answer))
        if riders := self._state.riders:
            self._state.riders = [each for each in riders if each[1] != call]
            for rider in (rider for rider, leader in riders if leader == call):
                self.answer(rider, answer)

    def share_answer(self, leader: CallId, riders: Iterable[CallId]) -> None:
        self._state.riders += [(rider, leader) for rider in riders]

    def fail(self, call: CallId, error: Exception) -> None:
        self.answer(call, Failure.of(error))

    def send(self, member: int, event: control.Event) -> None:
        self._outbox.events.append((member, event))

    def broadcast(self, event: control.Event, role: control.Role | None = None) -> None:
        self._outbox.events += [(number, event) for number, each in self.alive.items() if role in (None, each.role)]

    def expel(self, number: int, cause: str, verdict: str = "") -> Member | None:
        """Declares a member dead, and returns it unless it was dead already. If it wakes, it can change nothing."""
        if not (member := self.alive.get(number)):
            return None
        member.verdict = verdict or f"{member.name} was declared dead: {cause}"
        self.send(number, control.Lost(member.verdict))
        self._outbox.expelled.append(number)
        self._state.gone[number] = self.alive.pop(number)
        if len(self._state.gone) > _REMEMBERED:
            del self._state.gone[next(iter(self._state.gone))]
        if member.prefetches:
            self._state.leases[number] = 2  # The first tick may come at once.
        for serial, poll in list(self._state.polls.items()):
            if not (member.prefetches and isinstance(poll.ping, control.Invalidate)):
                self.answered(number, serial)
        return member

    def tick(self) -> None:
        for number, ticks in list(self._state.leases.items()):
            self._state.leases[number] = ticks - 1
            if ticks == 1:
                del self._state.leases[number]
                for serial in list(self._state.polls):
                    self.answered(number, serial)

    def poll(self, members: Iterable[Member], call: CallId, then: AfterPoll, invalid_before: int = 0) -> None:
        """Pings members, or with `invalid_before` invalidates their prefetches. `Polled` follows their answers."""
        if not (waiting := {member.number for member in members}.union(self._state.leases if invalid_before else ())):
            self._events.append(Polled(call, then))
            return
        serial = self._state.last_poll = self._state.last_poll + 1
        ping = control.Invalidate(serial, invalid_before) if invalid_before else control.Ping(serial)
        self._state.polls[serial] = Poll(ping, waiting, call, then)
        self._outbox.events += [(number, ping) for number in sorted(waiting)]

    def answered(self, member: int, serial: int) -> None:
        if poll := self._state.polls.get(serial):
            poll.waiting.discard(member)
            if not poll.waiting:
                del self._state.polls[serial]
                self._events.append(Polled(poll.call, poll.then))

    def repeat_pings(self, member: int) -> None:
        self._outbox.events += [(member, poll.ping) for poll in self._state.polls.values() if member in poll.waiting]

"""One run: which process has each rank, and what becomes of the steps that they commit."""

import collections
import enum
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from paramhub._coordinator.catalog import Catalog
from paramhub._coordinator.log import Log
from paramhub._coordinator.loop import Peer
from paramhub._coordinator.members import Member, Members, startup_ticks
from paramhub._coordinator.rounds import Outcome, Rounds
from paramhub._coordinator.saves import Saves, Then
from paramhub._errors import ClusterLost, Failure
from paramhub._messages import control
from paramhub._settings import ClusterConfig
from paramhub._spec import Change
from paramhub._stats.record import CounterName, Record

_log = logging.getLogger("paramhub.coordinator")
_tickets = itertools.count(1)


class Tally:
    """The rounds and steps of all runs. They are counted here, so that a killed worker takes none with it."""

    def __init__(self) -> None:
        self.rounds = 0
        self.steps: collections.Counter[int] = collections.Counter()
        self.dropped: collections.Counter[int] = collections.Counter()

    def record(self) -> Record:
        counters: dict[str, dict[CounterName, int]] = {"driver": {"rounds": self.rounds}} if self.rounds else {}
        for rank, steps in self.steps.items():
            counters[f"worker {rank}"] = {"steps": steps, "steps_dropped": self.dropped[rank]}
        return Record(counters=counters)


@dataclass(frozen=True)
class Parts:
    """What outlives a run."""

    config: ClusterConfig
    members: Members
    log: Log
    catalog: Catalog
    saves: Saves
    tally: Tally


class _State(enum.Enum):
    EXPECTED = enum.auto()  # has not joined yet
    PRESENT = enum.auto()
    RETURNED = enum.auto()
    GONE = enum.auto()


@dataclass
class _Seat:
    rank: int
    resumed: bool
    state: _State = _State.EXPECTED
    member: Member | None = None
    process: control.Process = field(default_factory=lambda: control.Process(None, None, alive=False))
    waiting: Peer | None = None  # for the answer to a commit, a barrier or a name
    changes: dict[str, Change] = field(default_factory=dict)  # that it brought to the barrier
    unsettled: int = 0
    waited: int = 0  # ticks since it was expected
    launches: int = 0
    ticket: int = 0
    cause: str = ""
    failed: bool = False  # for good
    lingered: bool = False  # then the driver killed it, and its exit code says nothing


@dataclass(frozen=True, slots=True)
class _Step:
    seat: _Seat
    member: Member
    commit: control.Commit


class Run:
    """With `restarts`, the driver launches the workers. Without, they connect by themselves."""

    def __init__(self, parts: Parts, restarts: int | None, resumed: bool) -> None:
        self.launched = restarts is not None
        self._parts, self._config, self._log, self._restarts = parts, parts.config, parts.log, restarts or 0
        self._seats = [_Seat(rank, resumed) for rank in range(parts.config.workers)]
        self._rounds: Rounds[_Step] = Rounds(parts.config)
        self._awaited: dict[int, str] = {}  # the name that a rank waits for
        self._halted = False  # a rank has failed for good: no round may close without it, and reach a checkpoint
        self._parked: list[_Step] = []
        parts.catalog.begin_run()
        parts.catalog.on_added = self._name_added

    @property
    def occupied(self) -> bool:
        return any(seat.member for seat in self._seats)

    @property
    def over(self) -> bool:
        return all(seat.state is _State.RETURNED for seat in self._seats)

    def processes(self) -> list[control.Process]:
        return [control.Process(seat.process.host, seat.process.pid, bool(seat.member)) for seat in self._seats]

    def has(self, member: Member) -> bool:
        return member.rank < len(self._seats) and self._seats[member.rank].member is member

    def launch(self, rank: int) -> control.Ticket:
        seat = self._seats[rank]
        if seat.member:
            self._parts.members.bury(seat.member, "its connection was closed")
        elif seat.ticket:
            self._depart(seat, "")
        if seat.failed:
            return control.Ticket(0, seat.cause if seat.lingered else "")
        if seat.launches:
            _log.warning("worker %d died (%s), and is started again", rank, seat.cause or "before it joined")
        seat.state, seat.waited, seat.launches, seat.ticket = _State.EXPECTED, 0, seat.launches + 1, next(_tickets)
        return control.Ticket(seat.ticket)

    def join(self, peer: Peer, hello: control.JoinWorker) -> control.Joined:
        seat = self._free_seat(hello)
        seat.member = self._parts.members.add(f"worker {seat.rank}", seat.rank, peer, self._died)
        seat.state, seat.process = _State.PRESENT, hello.process
        self._rounds.enter(seat.rank)
        steps = self._parts.saves.steps[seat.rank] + seat.unsettled
        return control.Joined(seat.member.number, self._config, seat.rank, steps, self._log.position, seat.resumed)

    def begin(self, member: Member) -> None:
        self._rounds.begin(member.rank)

    def commit(self, member: Member, peer: Peer, commit: control.Commit) -> None:
        step = _Step(self._wait(member, peer), member, commit)
        step.seat.unsettled += 1
        if self._halted:
            self._parked.append(step)
        else:
            self._carry_out(self._rounds.commit(member.rank, step))

    def barrier(self, member: Member, peer: Peer, changes: dict[str, Change]) -> None:
        self._wait(member, peer).changes = changes
        if not self._halted:
            self._carry_out(self._rounds.barrier(member.rank))

    def await_name(self, member: Member, peer: Peer, name: str) -> None:
        self._wait(member, peer)
        self._awaited[member.rank] = name
        self._fail_hopeless_waits()

    def leave(self, member: Member, leave: control.Leave, then: Then) -> None:
        seat = self._seats[member.rank]
        if leave.failed:
            seat.failed = self.launched  # an exception is never retried
            self._depart(seat, "it raised an exception")
        else:
            self._parts.catalog.configure(leave.changes)
            self._vacate(seat, _State.RETURNED)
        last = not (self.launched or leave.failed or self.occupied)

        def finish() -> None:
            self._parts.members.remove(member)
            if last:
                self._log.level_copies()
                self._parts.saves.checkpoint(then)
            else:
                then(None)

        member.on_death = lambda *_: None
        self._parts.members.collect([member], finish)

    def end(self, failed: bool) -> None:
        self._halted |= failed
        for seat in self._seats:
            if seat.member:
                self._parts.members.bury(seat.member, "the run has ended")
            self._vacate(seat, _State.RETURNED)
        for step in self._rounds.unsettled() + self._parked:
            self._discard(step)
        self._log.level_copies()

    def tick(self) -> None:
        patience = startup_ticks(self._config) if self.launched else self._config.patience + 1
        for seat in self._seats:
            seat.waited += self._log.ready
            if seat.state is _State.EXPECTED and seat.waited > patience:
                self._depart(seat, f"it did not join within {(patience + 1) * self._config.tick:.0f} s", lingers=True)

    def _free_seat(self, hello: control.JoinWorker) -> _Seat:
        if self.launched and not hello.ticket:
            raise ValueError("cannot connect while cluster.run() has the ranks")
        if hello.rank is not None and hello.rank >= self._config.workers:
            raise ValueError(f"rank must be below the cluster's workers={self._config.workers}, not {hello.rank}")
        for seat in self._seats if hello.rank is None else [self._seats[hello.rank]]:
            if hello.ticket != seat.ticket:
                raise ClusterLost(f"worker {seat.rank} was declared dead before it joined")
            if not seat.member:
                return seat
        taken = f"all {self._config.workers} ranks are" if hello.rank is None else f"rank {hello.rank} is"
        raise ValueError(f"{taken} taken")

    def _wait(self, member: Member, peer: Peer) -> _Seat:
        seat = self._seats[member.rank]
        if seat.waiting:
            raise ValueError("this worker is waiting already, in another thread")
        seat.waiting = peer
        peer.on_close = lambda: self._parts.members.bury(member, "its connection was closed")
        return seat

    def _answer(self, seat: _Seat, answer: control.Answer) -> None:
        peer, seat.waiting = seat.waiting, None
        if peer:
            peer.on_close = None
            # Workers that leave a lost cluster close rounds, which no server will apply.
            peer.send(Failure.of(ClusterLost(self._log.lost)) if self._log.lost else answer)

    def _died(self, member: Member, cause: str, lingers: bool) -> None:
        if not (self.launched or self._log.lost) and self._parts.members.drivers:
            _log.warning("%s is gone: %s", member.name, cause)
        self._depart(self._seats[member.rank], cause, lingers)

    def _depart(self, seat: _Seat, cause: str, lingers: bool = False) -> None:
        """A rank's process died, or never came."""
        if lingers and seat.ticket:
            for driver in self._parts.members.drivers:
                driver.events.send(control.Evicted(seat.ticket))
        seat.resumed |= seat.process.pid is not None
        seat.cause, seat.lingered, seat.ticket = cause, lingers, 0
        seat.failed |= self.launched and seat.launches > self._restarts
        self._halted |= seat.failed
        self._vacate(seat, _State.GONE)

    def _vacate(self, seat: _Seat, state: _State) -> None:
        member, seat.member, seat.waiting, seat.state = seat.member, None, None, state
        self._awaited.pop(seat.rank, None)
        if member:
            steps = self._rounds.unsettled() if seat.unsettled else []
            self._log.append(
                control.Forget(member.number, [each.commit.stage for each in steps if each.member is member])
            )
        if not self._halted:
            self._carry_out(self._rounds.leave(seat.rank))

    def _carry_out(self, outcome: Outcome[_Step]) -> None:
        for steps in outcome.rounds:
            self._apply(steps)
        for step in outcome.dropped:
            self._discard(step)
            self._settle(step, applied=False)
        if outcome.rounds:
            self._parts.saves.after_rounds(len(outcome.rounds))
        if outcome.past_barrier:
            self._parts.catalog.configure(_merged([self._seats[rank].changes for rank in outcome.past_barrier]))
            self._parts.catalog.pass_barrier()
            self._log.level_copies()
        for applied, steps in ((True, outcome.released), (False, outcome.dropped)):
            for step in steps:
                if step.seat.member is step.member:
                    self._answer(step.seat, control.Reached(self._log.position, applied))
        for rank in outcome.past_barrier:
            self._answer(self._seats[rank], control.Reached(self._log.position))
        self._fail_hopeless_waits()

    def _apply(self, steps: list[_Step]) -> None:
        for step in steps:
            self._settle(step, applied=True)
        self._parts.catalog.configure(_merged([step.commit.changes for step in steps]))
        counted = [step for step in steps if step.commit.weight]
        weighted = [((step.member.number, step.commit.stage), step.commit.weight) for step in counted]
        names = list(dict.fromkeys(name for step in counted for name in step.commit.names))
        self._log.append_round(control.Round(self._config.copy_of(steps[0].seat.rank), weighted, names))
        self._parts.tally.rounds += 1

    def _settle(self, step: _Step, applied: bool) -> None:
        step.seat.unsettled -= 1
        self._parts.saves.steps[step.seat.rank] += 1
        self._parts.tally.steps[step.seat.rank] += 1
        self._parts.tally.dropped[step.seat.rank] += not applied

    def _discard(self, step: _Step) -> None:
        self._log.append(control.Discard((step.member.number, step.commit.stage)))

    def _name_added(self, name: str) -> None:
        self._answer_waits(name.__eq__, lambda _: control.Opened(self._log.position, self._parts.catalog.specs[name]))

    def _fail_hopeless_waits(self) -> None:
        if self._awaited and not self._halted and not any(map(self._may_declare, self._seats)):
            text = "there is no parameter {!r}, and no worker is left that could create it"
            self._answer_waits(lambda _: True, lambda name: Failure.of(KeyError(text.format(name))))

    def _may_declare(self, seat: _Seat) -> bool:
        coming = seat.state is _State.EXPECTED or (self.launched and seat.state is _State.GONE)
        return coming or (seat.state is _State.PRESENT and not seat.waiting)

    def _answer_waits(self, chosen: Callable[[str], bool], answer: Callable[[str], control.Answer]) -> None:
        for rank, name in list(self._awaited.items()):
            if chosen(name):
                del self._awaited[rank]
                self._answer(self._seats[rank], answer(name))


def _merged(by_rank: list[dict[str, Change]]) -> dict[str, Change]:
    """The lowest rank wins."""
    merged: dict[str, Change] = {}
    for changes in reversed(by_rank):
        for name, change in changes.items():
            merged[name] = merged[name].then(change) if name in merged else change
    return merged

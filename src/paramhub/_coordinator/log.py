"""The log: the one order in which servers apply every change, and the entries that wait for their answers."""

from typing import Literal

from msgspec import Struct

from paramhub._coordinator.outbox import Outbox
from paramhub._core.errors import Failure
from paramhub._protocol import control, entries
from paramhub._transport.channel import frame

Purpose = Literal["change", "clip", "stats", "save", "load", "resume", "migration"]
_WRITES = (
    *(entries.Round, entries.Configure, entries.Reconcile),
    *(entries.Perform, entries.Alter, entries.Drop, entries.Install),
)


class PendingEntry(Struct):
    """An entry that every server acknowledges with `Done`. Its purpose says which part gets the answers."""

    position: int
    purpose: Purpose
    waiting: set[int]
    call: control.CallId | None = None
    answer: control.Answer | None = None  # for the call, unless a server fails
    answers: dict[int, entries.Done] = {}  # by server; one that was lost meanwhile has none

    @property
    def failure(self) -> Failure | None:
        return next((done.failure for done in self.answers.values() if done.failure), None)


class LogState(Struct):
    position: int = 0
    written: int = 0  # the position of the last entry that changed a parameter
    round: int = 0
    round_time: float | None = None  # the wall-clock time of the last round
    drops: int = 0  # of parameters
    kept: list[bytes] = []  # the last entries, until every server has applied them
    applied: dict[int, int] = {}  # by server, for each one that is live or yet to join
    pending: dict[int, PendingEntry] = {}


class Log:
    def __init__(self, state: LogState, outbox: Outbox) -> None:
        self.state, self._outbox = state, outbox

    def reached(self, applied: bool = True, gathered: list[bytes] | None = None) -> control.Reached:
        state = self.state
        return control.Reached(state.position, state.written, applied, drops=state.drops, gathered=gathered or [])

    def append(self, entry: entries.Entry) -> int:
        state = self.state
        state.kept.append(data := frame(entry))
        self._outbox.entries.append(data)
        state.position += 1
        if isinstance(entry, _WRITES):
            state.written = state.position
        return state.position

    def append_pending(
        self,
        entry: entries.Acknowledged,
        purpose: Purpose,
        call: control.CallId | None = None,
        answer: control.Answer | None = None,
    ) -> int:
        """Appends an entry, which `take_settled` returns once every server has answered it or is lost."""
        position = self.append(entry)
        self.state.pending[position] = PendingEntry(position, purpose, set(self.state.applied), call, answer)
        return position

    def after(self, position: int) -> list[bytes]:
        missing = self.state.position - position
        if not 0 <= missing <= len(self.state.kept):
            raise ValueError(f"the log at {self.state.position} cannot go on from {position}")
        return self.state.kept[len(self.state.kept) - missing :]

    def add_server(self, index: int) -> int:
        """Returns the position after which the server is to follow."""
        return self.state.applied.setdefault(index, self.state.position)

    def remove_server(self, index: int) -> None:
        self.state.applied.pop(index, None)
        for pending in self.state.pending.values():
            pending.waiting.discard(index)

    def acknowledge(self, index: int, position: int) -> None:
        state = self.state
        state.applied[index] = min(max(position, state.applied[index]), state.position)
        del state.kept[: len(state.kept) - (state.position - min(state.applied.values()))]

    def answered(self, index: int, done: entries.Done) -> None:
        if (pending := self.state.pending.get(done.position)) and index in pending.waiting:
            pending.waiting.remove(index)
            pending.answers[index] = done

    def take_settled(self, all_lost: bool) -> list[PendingEntry]:
        """Removes and returns the pending entries that wait for nobody."""
        pending = self.state.pending
        return [pending.pop(position) for position, each in list(pending.items()) if all_lost or not each.waiting]

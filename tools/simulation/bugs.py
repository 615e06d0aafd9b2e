"""Bugs to plant on purpose, which show that the simulation can fail. None of them shows in a run without faults."""

from unittest import mock

from paramhub._coordinator.dealing import Dealer
from paramhub._coordinator.members import Members
from paramhub._server.filling import Filler


def repeated_call():
    """The coordinator forgets its answers, so a call that is sent again takes effect again."""
    answer = Members.answer

    def answer_and_forget(self, call, reply):
        answer(self, call, reply)
        if member := self.find(call[0]):
            member.calls.pop(call[1], None)

    return mock.patch.object(Members, "answer", answer_and_forget)


def no_catch_up():
    """A new replica skips its last pass, and so misses the rounds since the one before."""
    cycle = Filler.cycle
    return mock.patch.object(Filler, "cycle", lambda self, fetch, need=0: 0 if need else cycle(self, fetch))


def lost_tasks():
    """The tasks that a worker holds when it dies count as done."""

    def release(self, rank):
        self._run.takers.pop(rank, None)
        for tasks in self._run.tasks.values():
            tasks.finish(tasks.held.pop(rank, ()))

    return mock.patch.object(Dealer, "release", release)


BUGS = {bug.__name__: bug for bug in (repeated_call, no_catch_up, lost_tasks)}

"""Bugs to plant on purpose, which show that the simulation can fail."""

from unittest import mock

from msgspec import structs

from paramhub._client import links, prefetch
from paramhub._coordinator.barriers import Barriers
from paramhub._coordinator.members import Members
from paramhub._coordinator.secure import SecureRounds
from paramhub._coordinator.set_up import SetUpRecord
from paramhub._coordinator.task_scheduler import TaskScheduler
from paramhub._server.copying import ReplicaCopier
from paramhub._store.tensor import TensorShard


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
    cycle = ReplicaCopier.cycle
    return mock.patch.object(ReplicaCopier, "cycle", lambda self, fetch, need=0: 0 if need else cycle(self, fetch))


def lost_tasks():
    """The tasks that a worker holds when it dies count as done."""

    def release(self, rank, kept):
        self._run.takers.pop(rank, None)
        for tasks in self._run.tasks.values():
            tasks.finish(tasks.held.pop(rank, ()))

    return mock.patch.object(TaskScheduler, "release", release)


def forgotten_set_up():
    """A job that resumes does not know its earlier set-up, and makes it again."""
    return mock.patch.object(SetUpRecord, "restore", lambda self, calls: None)


def kept_points():
    """A restarted rank counts as having reached the furthest barrier of its earlier processes."""
    arrive = Barriers.arrive

    def arrive_further(self, rank, point, joins):
        return arrive(self, rank, point and max(point, self._state.reached.get(rank, ())), joins=joins)

    return mock.patch.object(Barriers, "arrive", arrive_further)


def no_lease():
    """A worker trusts what it has prefetched for ever, so a frozen one wakes to read old rows."""
    return mock.patch.object(prefetch, "uptime", lambda: 0.0)


def no_probe():
    """A worker that cannot reach a server does not try the others, so its own fault costs that server."""

    def assume_reached(self, but):
        servers = self._member.view.map.servers
        return links._Probe(servers, {}, len(servers) - 1)

    return mock.patch.object(links.Links, "_probe_others", assume_reached)


def masks_left():
    """The masks that the others share with a worker that has died stay in a secure round's sum."""
    unmasking = SecureRounds._unmasking

    def only_own_masks(self, cohort, included):
        found = unmasking(self, cohort, included)
        return [structs.replace(each, streams=each.streams[: len(included)]) for each in found]

    return mock.patch.object(SecureRounds, "_unmasking", only_own_masks)


def early_piece():
    """A piece of a reply leaves before the round has reached it."""
    return mock.patch.object(TensorShard, "finish_round", lambda self, start, stop: None)


_ALL = repeated_call, no_catch_up, lost_tasks, forgotten_set_up, kept_points, no_lease, no_probe
_ALL += masks_left, early_piece
BUGS = {bug.__name__: bug for bug in _ALL}

"""`Tasks`: numbers that the coordinator deals to the workers, each to be done in exactly one applied step."""

import collections
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Self

from paramhub._core import limits
from paramhub._protocol.control import Dealt, OpenFiles

if TYPE_CHECKING:
    from paramhub._client.batches import Batches, Request


class Tasks:
    """An iterator over the numbers that `worker.tasks` deals to this worker.

    When no number is free, the loop ends for a worker that still holds one. Any other worker waits, without holding up
    the rounds, until all numbers are done or one comes back.
    """

    def __init__(self, name: str, count: int, take: Callable[[str, int], None], done: dict[str, list[int]]) -> None:
        self._name, self._count, self._take, self._done = name, count, take, done
        self._dealt: collections.deque[int] = collections.deque()  # which the loop has yet to give out
        self._held: set[int] = set()
        self._finished = False

    def done(self, number: int) -> None:
        """Marks a number as done in the current step. It is dealt again unless that step is applied.

        Args:
            number: One that this worker holds.
        """
        number = limits.whole("number", number)
        if number not in self._held:
            raise ValueError(
                f"this worker does not hold {number} of the tasks {self._name!r}: it was not dealt here, is done "
                "already, or went back at a barrier"
            )
        self._held.remove(number)
        self._done.setdefault(self._name, []).append(number)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        if not (self._dealt or self._finished):
            self._take(self._name, self._count)
        if not self._dealt:
            raise StopIteration
        self._held.add(number := self._dealt.popleft())
        return number

    def __repr__(self) -> str:
        return f"<tasks {self._name!r} of {self._count:,}>"


class TaskLoops:
    """All of one worker's `Tasks` and `Batches`."""

    def __init__(self, take: Callable[[str, int | None], None]) -> None:
        self._take = take
        self._loops: dict[str, Tasks] = {}
        self._batches: dict[str, Batches] = {}
        self._holding: dict[str, Batches] = {}  # those of them that hold a row group
        self._done: dict[str, list[int]] = {}  # in the current step

    def open(self, name: str, count: int) -> Tasks:
        self._require_unlike(name, self._batches)
        loop = self._loops.setdefault(name, Tasks(name, count, self._take, self._done))
        if loop._count != count:
            raise ValueError(f"the tasks {name!r} have count={loop._count} in this run, not {count}")
        return loop

    def open_batches(self, name: str, request: "Request", declare: Callable[[OpenFiles], bool]) -> "Batches":
        from paramhub._client.batches import Batches  # It imports Arrow.

        self._require_unlike(name, self._loops)
        loop = self._batches.setdefault(name, Batches(name, lambda: self._take(name, None), declare))
        loop._open(request)
        return loop

    @property
    def is_in_use(self) -> bool:
        return bool(self._loops or self._batches)

    @property
    def has_done_tasks(self) -> bool:
        return bool(self._done)

    def done(self) -> dict[str, list[int]]:
        if not self._holding:
            return self._done.copy()
        return self._done | {name: its for name, loop in self._holding.items() if (its := loop._done())}

    def advanced(self) -> dict[str, dict[int, int]]:
        return {name: its for name, loop in self._holding.items() if (its := loop._advanced())} if self._holding else {}

    def end_step(self, applied: bool) -> None:
        self._done.clear()
        if self._holding:
            self._holding = {name: loop for name, loop in self._holding.items() if loop._end_step(applied)}

    def receive(self, dealt: dict[str, Dealt]) -> None:
        for name, its in dealt.items():
            if loop := self._batches.get(name):
                self._holding[name] = loop
                loop._receive(its)
            else:
                self._loops[name]._dealt += its.numbers
                self._loops[name]._finished = its.finished

    def kept(self) -> dict[str, list[int]]:
        """The row groups that the current step has rows of."""
        return {name: its for name, loop in self._holding.items() if (its := [*loop._done(), *loop._advanced()])}

    def release(self) -> None:
        """The coordinator takes all numbers back at a barrier, but for those that are `kept`."""
        self._done.clear()
        for loop in self._loops.values():
            loop._dealt, loop._held = collections.deque(), set()
        for batches in self._batches.values():
            batches._release()

    @staticmethod
    def _require_unlike(name: str, others: Container[str]) -> None:
        if name in others:
            raise ValueError(f"{name!r} is the name of both tasks and batches; give each its own")

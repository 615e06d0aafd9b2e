"""The numbers of one `worker.tasks` loop: each is free, held by a rank, part of a committed step, or done.

Numbers lie in stripes, `number % stripes`. With one stripe for each rank, a rank can take its own in any order of
events, which keeps a run repeatable.
"""

import heapq
from collections.abc import Iterable

from msgspec import Struct

from paramhub._messages.saved import TaskProgress


class TaskSet(Struct):
    count: int
    next_in_stripe: list[int]  # the lowest number that has not been dealt yet
    floor: int = 0  # all numbers below it are done
    done: set[int] = set()  # from the floor on
    held: dict[int, set[int]] = {}  # by rank
    returned: list[int] = []  # a heap

    @classmethod
    def new(cls, progress: TaskProgress, stripes: int) -> "TaskSet":
        tasks = cls(progress.count, [])
        for start, stop in progress.done:
            if start == tasks.floor:
                tasks.floor = stop
            else:
                tasks.done.update(range(start, stop))
        tasks.next_in_stripe = [tasks.floor + (stripe - tasks.floor) % stripes for stripe in range(stripes)]
        return tasks

    @property
    def finished(self) -> bool:
        return self.floor >= self.count

    @property
    def any_free(self) -> bool:
        return bool(self.returned) or min(map(self._peek, range(len(self.next_in_stripe)))) < self.count

    def progress(self) -> TaskProgress:
        ranges = [(0, self.floor)] if self.floor else []
        for number in sorted(self.done):
            start = ranges.pop()[0] if ranges and ranges[-1][1] == number else number
            ranges.append((start, number + 1))
        return TaskProgress(self.count, ranges)

    def deal(self, rank: int, from_others: bool) -> int | None:
        """A free number for a rank, if there is one in its own stripe or, with `from_others`, anywhere."""
        stripes = len(self.next_in_stripe)
        stripe = rank % stripes
        if from_others and self.returned:
            number = heapq.heappop(self.returned)
        else:
            if from_others and self._peek(stripe) >= self.count:
                stripe = min(range(stripes), key=self._peek)
            if (number := self._peek(stripe)) >= self.count:
                return None
            self.next_in_stripe[stripe] += stripes
        self.held.setdefault(rank, set()).add(number)
        return number

    def holds(self, rank: int, numbers: list[int]) -> bool:
        return len(set(numbers)) == len(numbers) and self.held.get(rank, set()).issuperset(numbers)

    def hand_in(self, rank: int, numbers: Iterable[int]) -> None:
        """The caller now answers for the numbers, and will `finish`, `free` or `hand_back` them."""
        self.held.get(rank, set()).difference_update(numbers)

    def hand_back(self, rank: int, numbers: Iterable[int]) -> None:
        self.held.setdefault(rank, set()).update(numbers)

    def finish(self, numbers: Iterable[int]) -> None:
        self.done.update(numbers)
        while self.floor in self.done:
            self.done.remove(self.floor)
            self.floor += 1

    def free(self, numbers: Iterable[int]) -> None:
        for number in sorted(numbers):
            heapq.heappush(self.returned, number)

    def release(self, rank: int) -> None:
        self.free(self.held.pop(rank, ()))

    def _peek(self, stripe: int) -> int:
        while (number := self.next_in_stripe[stripe]) < self.floor or number in self.done:  # done before a resume
            self.next_in_stripe[stripe] += len(self.next_in_stripe)
        return number

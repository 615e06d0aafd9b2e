"""The numbers of one `worker.tasks` loop: each is free, held by a rank, part of a committed step, or done.

Numbers lie in stripes, `number % stripes`. With one stripe for each rank, a rank can take its own in any order of
events, which keeps a run repeatable. What is done is kept as ranges of places in each stripe, so it stays small even
while one rank is far behind the others.
"""

import bisect
import heapq
from collections.abc import Iterable

from msgspec import Struct

from paramhub._coordinator.files import Files
from paramhub._protocol.saved import TaskProgress

_LISTED = 16  # While the stripes are at most this many places apart, progress is saved as plain ranges of numbers.


class TaskSet(Struct):
    count: int
    left: int  # the numbers that are not done
    next_place: list[int]  # by stripe: the lowest place that has not been dealt yet
    done: list[list[int]]  # by stripe: the start and the exclusive end of each range of places, in order
    held: dict[int, set[int]] = {}  # by rank
    returned: list[int] = []  # a heap
    gave_back: dict[int, list[int]] = {}  # by rank: the returned numbers that it gets first
    files: Files | None = None  # what the numbers stand for, in a loop of `worker.batches`

    @classmethod
    def new(cls, progress: TaskProgress, stripes: int) -> "TaskSet":
        """Progress that was saved by stripe keeps its number of stripes."""
        stripes = len(progress.stripes) or stripes
        tasks = cls(progress.count, progress.count, [0] * stripes, [[] for _ in range(stripes)])
        for stripe, ranges in enumerate(progress.stripes):
            for start, stop in ranges:
                tasks._mark(stripe, start, stop)
        for start, stop in progress.done:
            for number in range(start, min(stop, start + stripes)):
                tasks._mark(number % stripes, number // stripes, number // stripes + len(range(number, stop, stripes)))
        return tasks

    @property
    def finished(self) -> bool:
        return self.left <= 0

    @property
    def any_free(self) -> bool:
        return bool(self.returned) or min(map(self._peek, range(len(self.done)))) < self.count

    def progress(self) -> TaskProgress:
        stripes, by_stripe = len(self.done), [list(zip(each[::2], each[1::2], strict=True)) for each in self.done]
        if stripes == 1:
            return TaskProgress(self.count, by_stripe[0])
        low = min(each[1] if each[:1] == [0] else 0 for each in self.done)
        high = max(each[-1] if each else 0 for each in self.done)
        if high - low > _LISTED:
            return TaskProgress(self.count, [], by_stripe)
        ranges = [(0, low * stripes)] if low else []
        for number in range(low * stripes, high * stripes):
            if bisect.bisect_right(self.done[number % stripes], number // stripes) % 2:
                start = ranges.pop()[0] if ranges and ranges[-1][1] == number else number
                ranges.append((start, number + 1))
        return TaskProgress(self.count, ranges)

    def deal(self, rank: int, from_others: bool) -> int | None:
        """A free number for a rank, if there is one in its own stripe or, with `from_others`, anywhere."""
        stripes = len(self.done)
        own = self.gave_back.get(rank, [])
        own[:] = [number for number in own if number in self.returned]
        if own:
            self.returned.remove(number := own.pop(0))
            heapq.heapify(self.returned)
        elif from_others and self.returned:
            number = heapq.heappop(self.returned)
        else:
            number = self._peek(rank) if rank < stripes else self.count
            if from_others and number >= self.count:
                number = min(map(self._peek, range(stripes)))
            if number >= self.count:
                return None
            self.next_place[number % stripes] += 1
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
        for number in numbers:
            place, stripe = divmod(number, len(self.done))
            self._mark(stripe, place, place + 1)
            if self.files:
                self.files.advance(number)

    def free(self, numbers: Iterable[int]) -> None:
        for number in sorted(numbers):
            heapq.heappush(self.returned, number)

    def release(self, rank: int, kept: Iterable[int] = ()) -> None:
        """A rank has decoded the row groups that it gives back, so it gets those again if no other has taken them."""
        held = self.held.pop(rank, set())
        self.free(released := held.difference(kept))
        if held - released:
            self.held[rank] = held - released
        if self.files and released:
            self.gave_back[rank] = sorted(released)

    def _mark(self, stripe: int, start: int, stop: int) -> None:
        """Adds a range of places that were not done. It joins the ranges that it touches."""
        edges = self.done[stripe]
        low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, stop)
        edges[low:high] = [start] * (1 - low % 2) + [stop] * (1 - high % 2)
        self.left -= stop - start

    def _peek(self, stripe: int) -> int:
        edges = self.done[stripe]
        if (after := bisect.bisect_right(edges, self.next_place[stripe])) % 2:  # It was done before a resume.
            self.next_place[stripe] = edges[after]
        return self.next_place[stripe] * len(self.done) + stripe

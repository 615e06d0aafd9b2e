"""What the job's counters must be after each entry of the log, worked out with dictionaries from the documented rules.

The log only says whose turn it is. What that process meant to do comes from the job, not from any message.
"""

import bisect
from dataclasses import dataclass, field

from paramhub._messages import entries
from simulation.scheduler import Violation

TOTAL = "total"  # The tensor's name, and its key beside the ids of the table "ledger".


@dataclass
class Intent:
    """A "step", "assign", "delete", "double" or "declare" that a process has begun."""

    kind: str
    amounts: dict = field(default_factory=dict)
    tasks: tuple = ()
    position: int = 0  # In the log, once it has taken effect.


class Reference:
    def __init__(self, min_count, expire_after):
        self.intents = {}  # The latest of each member.
        self.values, self.done = {}, set()
        self.position = 0
        self._min_count, self._expire_after = min_count, expire_after
        self._round, self._counts, self._written = 0, {}, {}
        self._positions, self._history = [0], [({}, set())]

    def follow(self, entry):
        self.position += 1
        if isinstance(entry, entries.Round):
            self._apply_round([self._take(member) for (member, _), _, _ in entry.steps])
        elif isinstance(entry, entries.Perform):
            self._perform(self._take(entry.key[0]))
        else:
            return
        self._positions.append(self.position)
        self._history.append((dict(self.values), set(self.done)))

    def at(self, position):
        """The values, and the tasks that are done."""
        return self._history[bisect.bisect_right(self._positions, position) - 1]

    def check_read(self, keys, found, since):
        """Each value must be one that its key has had at the position `since`, or later."""
        states = self._history[bisect.bisect_right(self._positions, since) - 1 :]
        for key, value in zip(keys, found, strict=True):
            if value not in (allowed := [values.get(key, 0) for values, _ in states]):
                raise Violation(f"a pull gave {value} for {key!r}, which has been {allowed} since position {since}")

    def _take(self, member):
        intent = self.intents[member]
        if intent.position:
            raise Violation(f"the log repeats {intent} at position {self.position}")
        intent.position = self.position
        return intent

    def _apply_round(self, steps):
        sums = {}
        for step in steps:
            if self.done.intersection(step.tasks):
                raise Violation(f"one of the tasks {step.tasks} is done twice")
            self.done.update(step.tasks)
            for key, amount in step.amounts.items():
                sums[key] = sums.get(key, 0) + amount
        if TOTAL in sums:
            self.values[TOTAL] = self.values.get(TOTAL, 0) + sums.pop(TOTAL)
        self._round += bool(sums)
        for key, amount in sums.items():
            self._written[key], self._counts[key] = self._round, self._counts.get(key, 0) + 1
            if key in self.values or self._counts[key] >= self._min_count:
                self.values[key] = self.values.get(key, 0) + amount
        if self._expire_after:
            self._remove([key for key, round in self._written.items() if round + self._expire_after <= self._round])

    def _perform(self, action):
        if action.kind == "assign":
            self.values |= action.amounts
            self._written |= {key: self._round for key in action.amounts if key != TOTAL}
        elif action.kind == "delete":
            self._remove(action.amounts)
        elif action.kind == "double":
            self.values |= {key: 2 * value for key, value in self.values.items() if key != TOTAL}

    def _remove(self, keys):
        for key in keys:
            for each in (self.values, self._counts, self._written):
                each.pop(key, None)

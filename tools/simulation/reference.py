"""What the job's counters must be after each entry of the log, worked out with dictionaries from the documented rules.

The log only says whose turn it is. What that process meant to do comes from the job, not from any message.
"""

import bisect
import copy
from dataclasses import dataclass, field

from paramhub._messages import entries
from simulation.scheduler import Violation

DRIVER = 1  # As a member.
TOTAL = "total"  # The tensor's name, and its key beside the ids of the table "ledger".


@dataclass
class Intent:
    """What a process has begun: a "step", "assign", "delete", "double", "limits", "load", or any "other" change."""

    kind: str
    amounts: dict = field(default_factory=dict)
    tasks: tuple = ()
    position: int = 0  # In the log, once it has taken effect.


@dataclass
class Counters:
    """The table "ledger", the tensor "total" and the tasks, at one position of the log."""

    min_count: int
    expire_after: int | None
    values: dict = field(default_factory=dict)
    done: set = field(default_factory=set)
    round: int = 0
    pushes: dict = field(default_factory=dict)  # For each id that is not stored yet, the rounds that have pushed it.
    written: dict = field(default_factory=dict)  # For each id, the last round that has written it.

    def copy(self):
        return Counters(*map(copy.copy, vars(self).values()))

    def apply_round(self, steps):
        sums = {}
        for step in steps:
            if self.done.intersection(step.tasks):
                raise Violation(f"one of the tasks {step.tasks} is done twice")
            self.done.update(step.tasks)
            for key, amount in step.amounts.items():
                sums[key] = sums.get(key, 0) + amount
        if TOTAL in sums:
            self.values[TOTAL] = self.values.get(TOTAL, 0) + sums.pop(TOTAL)
        self.round += bool(sums)
        for key, amount in sums.items():
            self.written[key], self.pushes[key] = self.round, self.pushes.get(key, 0) + 1
            if key in self.values or self.pushes[key] >= self.min_count:
                self.values[key] = self.values.get(key, 0) + amount
        self._expire()

    def perform(self, action):
        amounts = action.amounts
        if action.kind == "assign":
            self.values |= amounts
            self.written |= {key: self.round for key in amounts if key != TOTAL}
        elif action.kind == "delete":
            self._remove(amounts)
        elif action.kind == "double":
            self.values |= {key: 2 * value for key, value in self.values.items() if key != TOTAL}
        elif action.kind == "limits":
            if not self.expire_after:
                self.written = dict.fromkeys(self.written, self.round)
            self.min_count, self.expire_after = amounts["min_count"], amounts["expire_after"]
            if self.min_count == 1:
                self._remove(self.written.keys() - self.values.keys())
            self._expire()

    def _expire(self):
        if self.expire_after:
            self._remove([key for key, round in self.written.items() if round + self.expire_after <= self.round])

    def _remove(self, keys):
        for key in keys:
            for each in (self.values, self.pushes, self.written):
                each.pop(key, None)


class Reference:
    def __init__(self, min_count, expire_after):
        self.intents = {}  # The latest of each member.
        self.position, self.now = 0, Counters(min_count, expire_after)
        self._positions, self._history = [0], [self.now]

    def follow(self, entry):
        self.position += 1
        if isinstance(entry, entries.Round):
            self._next().apply_round([self._take(member) for (member, _), _, _ in entry.steps])
        elif isinstance(entry, entries.Perform | entries.Alter):
            self._next().perform(self._take(entry.key[0] if isinstance(entry, entries.Perform) else DRIVER))
        elif isinstance(entry, entries.Install):
            saved = self.at(self._take(DRIVER).amounts["position"]).copy()
            vars(self._next()).update(vars(saved), done=self.now.done)

    def at(self, position):
        return self._history[bisect.bisect_right(self._positions, position) - 1]

    def check_read(self, keys, found, since):
        """Each value must be one that its key has had at the position `since`, or later."""
        states = self._history[bisect.bisect_right(self._positions, since) - 1 :]
        for key, value in zip(keys, found, strict=True):
            if value not in (allowed := [each.values.get(key, 0) for each in states]):
                raise Violation(f"a pull gave {value} for {key!r}, which has been {allowed} since position {since}")

    def _take(self, member):
        intent = self.intents[member]
        if intent.position:
            raise Violation(f"the log repeats {intent} at position {self.position}")
        intent.position = self.position
        return intent

    def _next(self):
        self.now = self.now.copy()
        self._positions.append(self.position)
        self._history.append(self.now)
        return self.now

"""What the job's counters must be after each entry of the log, worked out with dictionaries from the documented rules.

The log only says whose turn it is. What that process meant to do comes from the job, not from any message.
"""

import bisect
import copy
from dataclasses import dataclass, field

from paramhub._protocol import entries
from simulation.scheduler import Violation, world

DRIVER = 1  # As a member.
TOTAL = "total"  # The tensor's name, and its key beside the ids of the table "ledger".


def whole(value):
    """A counter's value. It must be exact, except in a secure job, whose masked sums may be off by a little."""
    return round(value, 1) if world.run_under_way.job.secure else value


@dataclass
class Intent:
    """What a process has begun: a "step", "assign", "delete", "double", "limits", "load", or any "other" change."""

    kind: str
    amounts: dict = field(default_factory=dict)
    work: tuple = ()  # What a step must do exactly once: a task's name and number, or a rank and its step.
    set_up: tuple = ()  # Before a process's first step: its rank, what identifies the call, and the rank's steps.
    position: int = 0  # In the log, once it has taken effect.


@dataclass
class Counters:
    """The table "ledger", the tensor "total" and the work that is done, at one position of the log."""

    min_count: int
    expire_after: int | None
    values: dict = field(default_factory=dict)
    done: set = field(default_factory=set)
    round: int = 0
    pushes: dict = field(default_factory=dict)  # For each id that is not stored yet, the rounds that have pushed it.
    written: dict = field(default_factory=dict)  # For each id, the last round that has written it.
    set_up: set = field(default_factory=set)  # Of the changes that have been made.

    def copy(self):
        return Counters(*map(copy.copy, vars(self).values()))

    def apply_round(self, steps):
        sums = {}
        for step in steps:
            if step.work in self.done:
                raise Violation(f"{step.work} is done twice")
            self.done.add(step.work)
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
        self.set_up |= {action.set_up} if action.set_up else set()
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
    def __init__(self, first, resumes):
        self.intents = {}  # The latest of each member.
        self.position, self.now, self._resumes = 0, first, resumes
        self._positions, self._history = [0], [self.now]

    @property
    def last_change(self):
        return self._positions[-1]

    def follow(self, entry):
        self.position += 1
        if isinstance(entry, entries.Round):
            self._next().apply_round([self._take(member) for (member, _), _, _ in entry.steps])
        elif isinstance(entry, entries.Perform | entries.Alter):
            self._next().perform(self._take(entry.key[0] if isinstance(entry, entries.Perform) else DRIVER))
        elif isinstance(entry, entries.Install) and self._resumes:
            self._resumes = False
        elif isinstance(entry, entries.Install) and entry.wanted:
            saved = self.at(self._take(DRIVER).amounts["position"]).copy()
            vars(self._next()).update(vars(saved), done=self.now.done, set_up=self.now.set_up)

    def at(self, position):
        return self._history[bisect.bisect_right(self._positions, position) - 1]

    def states_since(self, position):
        return self._history[bisect.bisect_right(self._positions, position) - 1 :]

    def check_read(self, keys, found, since):
        """Each value must be one that its key has had at the position `since`, or later."""
        states = self.states_since(since)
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

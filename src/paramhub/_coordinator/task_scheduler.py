"""Dealing tasks to the ranks of a run.

In lockstep, a rank takes from another's stripe only while all active ranks wait. Those moments do not depend on timing,
so neither does who gets which number.
"""

from collections.abc import Callable, Mapping

from paramhub._coordinator.files import Files
from paramhub._coordinator.ranks import CommittedStep, Rank, RunState
from paramhub._coordinator.rounds import Outcome, Rounds
from paramhub._coordinator.saves import Progress
from paramhub._coordinator.tasks import TaskSet
from paramhub._core.settings import ClusterConfig
from paramhub._protocol import control
from paramhub._protocol.saved import TaskProgress


class TaskScheduler:
    def __init__(self, run: RunState, config: ClusterConfig, rounds: Rounds[CommittedStep]) -> None:
        self._run, self._rounds, self._lockstep = run, rounds, config.in_lockstep
        self._stripes = config.workers if config.in_lockstep else 1
        self._seed = config.seed

    def restore(self, progress: Progress) -> None:
        self._run.tasks = {name: TaskSet.new(each, self._stripes) for name, each in progress.tasks.items()}
        for each in progress.batches:
            self._run.tasks |= {name: self._of_files(Files.restore(each)) for name in each.names}

    def open(self, command: control.TakeTask) -> None:
        name, count = command.name, command.count
        if name not in self._run.tasks:
            self._run.tasks[name] = TaskSet.new(TaskProgress(count or 0, []), self._stripes)
        if ((tasks := self._run.tasks[name]).files is None) == (count is None):
            raise ValueError(f"{name!r} is the name of both tasks and batches; give each its own")
        if count is not None and tasks.count != count:
            raise ValueError(f"the tasks {name!r} have count={tasks.count} in this run, not {count}")
        if count:
            self._run.found_done.setdefault(name, tasks.finished)

    def open_files(self, command: control.OpenFiles) -> bool:
        """Returns whether any of the files has rows that are not done."""
        tasks = self._run.tasks.setdefault(command.name, self._of_files(Files()))
        if tasks.files is None:
            raise ValueError(f"{command.name!r} is the name of both tasks and batches; give each its own")
        added = tasks.files.add(command, self._seed)
        tasks.count, tasks.left = tasks.count + added, tasks.left + added
        if added or command.name not in self._run.found_done:
            self._run.found_done[command.name] = tasks.finished
        return any(key in tasks.files.sizes for key, _ in command.files)

    def hand_in(self, rank: int, numbers: Mapping[str, list[int]]) -> None:
        for name, its in numbers.items():
            if name not in self._run.tasks or not self._run.tasks[name].holds(rank, its):
                raise ValueError(f"worker {rank} does not hold all of {its!r:.80} in the tasks {name!r}")
        for name, its in numbers.items():
            self._run.tasks[name].hand_in(rank, its)

    def hand_back(self, step: CommittedStep) -> None:
        for name, numbers in numbers_in(step.commit).items():
            self._run.tasks[name].hand_back(step.rank, numbers)

    def settle(self, numbers: Mapping[str, list[int]], done: bool) -> None:
        for name, its in numbers.items():
            (self._run.tasks[name].finish if done else self._run.tasks[name].free)(its)

    def settle_step(self, step: CommittedStep, applied: bool) -> None:
        """A row group that the step has done in part goes back to its worker, unless that is gone."""
        for name, rows in step.commit.advanced.items():
            tasks = self._run.tasks[name]
            for number in rows if applied and tasks.files else ():
                tasks.files.advance(number, rows[number])  # type: ignore[union-attr]
            if self._run.ranks[step.rank].member == step.call[0]:
                tasks.hand_back(step.rank, rows)
            else:
                tasks.free(rows)
        self.settle(step.commit.done, applied)

    def release(self, rank: int, kept: Mapping[str, list[int]]) -> None:
        self._run.takers.pop(rank, None)
        for name, tasks in self._run.tasks.items():
            tasks.release(rank, kept.get(name, ()))

    def replenish(self, steps: list[CommittedStep]) -> dict[int, dict[str, control.Dealt]]:
        """Gives each step's rank as many numbers as it handed in, so that its next step needs no further call."""
        dealt = {
            step.rank: {name: control.Dealt([], self._run.tasks[name].finished) for name in step.commit.done}
            for step in steps
        }
        for from_others in (False, True) if self._lockstep else (True,):
            for step in steps:
                for name, done in step.commit.done.items():
                    numbers = dealt[step.rank][name].numbers
                    while (
                        len(numbers) < len(done)
                        and (new := self._run.tasks[name].deal(step.rank, from_others)) is not None
                    ):
                        numbers.append(new)
        return {rank: {name: self._described(name, each) for name, each in its.items()} for rank, its in dealt.items()}

    def serve(self, answer: Callable[[Rank, str, control.Dealt], None]) -> Outcome[CommittedStep] | None:
        """Answers the ranks that wait for a task, if it can. If one must leave the rounds, it returns the outcome."""
        run = self._run
        active = self._rounds.active
        all_wait = all(run.ranks[rank].waiting for rank in active)
        deadlocked = not active and run.rounds.suspended <= run.takers.keys()
        for rank, name in sorted(run.takers.items()):
            tasks = run.tasks[name]
            number = tasks.deal(rank, from_others=all_wait or not self._lockstep)
            if number is not None or (not tasks.any_free and (tasks.finished or tasks.held.get(rank))):
                self._end_wait(rank, answer, control.Dealt([] if number is None else [number], tasks.finished))
                deadlocked = False
        if deadlocked:  # each holds what another waits for, in loops that they have left
            for rank in sorted(run.takers):
                self._end_wait(rank, answer, control.Dealt([]))
        for rank, name in sorted(run.takers.items()):
            if rank in active and not run.tasks[name].any_free:
                return self._rounds.suspend(rank)
        return None

    def _end_wait(self, rank: int, answer: Callable[[Rank, str, control.Dealt], None], dealt: control.Dealt) -> None:
        self._rounds.enter(rank)
        answer(self._run.ranks[rank], name := self._run.takers.pop(rank), self._described(name, dealt))

    def _described(self, name: str, dealt: control.Dealt) -> control.Dealt:
        files = self._run.tasks[name].files
        return control.Dealt(dealt.numbers, dealt.finished, list(map(files.piece, dealt.numbers))) if files else dealt

    def _of_files(self, files: Files) -> TaskSet:
        tasks = TaskSet.new(TaskProgress(0, []), self._stripes)
        tasks.files = files
        return tasks


def numbers_in(commit: control.Commit) -> dict[str, list[int]]:
    """The tasks that a step has done, wholly or in part."""
    return commit.done | {name: [*commit.done.get(name, ()), *rows] for name, rows in commit.advanced.items()}

"""One run: which process has each rank, and what becomes of the steps that they commit."""

from msgspec import structs

from paramhub._coordinator.barriers import Barriers
from paramhub._coordinator.clipping import clip_factor, clips_of
from paramhub._coordinator.log import PendingEntry
from paramhub._coordinator.members import Member
from paramhub._coordinator.purposes import Purposes
from paramhub._coordinator.ranks import CommittedStep, Rank, RunState
from paramhub._coordinator.rounds import Outcome, Rounds
from paramhub._coordinator.saves import Saves
from paramhub._coordinator.secure import SecureRounds
from paramhub._coordinator.set_up import SetUpRecord
from paramhub._coordinator.shared import Shared
from paramhub._coordinator.task_scheduler import TaskScheduler, numbers_in
from paramhub._core.errors import ClusterLost, Failure, RankTaken
from paramhub._core.spec import Change
from paramhub._protocol import control, entries
from paramhub._protocol.control import CallId
from paramhub._protocol.secure import Unmasking


class Run:
    def __init__(self, state: RunState, shared: Shared, set_up: SetUpRecord, saves: Saves) -> None:
        self.state, self.launched, self._saves = state, state.restarts is not None, saves
        self._config, self._outbox, self._members, self._log = shared.config, shared.outbox, shared.members, shared.log
        self._groups, self._catalog, self._tally = shared.groups, shared.catalog, shared.tally
        self._rounds = Rounds(shared.config, state.rounds)
        self._barriers, self._set_up = Barriers(state.barriers, self._rounds), set_up
        self._purposes = Purposes(state, shared, set_up)
        self._secure = SecureRounds(state, shared, self._rounds, self._answer)
        self.scheduler = TaskScheduler(state, shared.config, self._rounds)

    @property
    def occupied(self) -> bool:
        return any(rank.member for rank in self.state.ranks)

    @property
    def over(self) -> bool:
        return all(rank.phase == "returned" for rank in self.state.ranks)

    @property
    def is_closing(self) -> bool:
        """Whether a round has closed, and waits to be measured or unmasked."""
        return bool(self.state.measuring) or self._secure.is_revealing

    def processes(self) -> list[control.Process]:
        return [structs.replace(rank.process, alive=bool(rank.member)) for rank in self.state.ranks]

    def has(self, member: Member) -> bool:
        return member.role == "worker" and self.state.ranks[member.rank].member == member.number

    def launch(self, number: int) -> control.Incarnation:
        rank = self.state.ranks[number]
        if member := self._members.expel(rank.member, cause := "its connection was closed"):
            self.died(member, cause, lingers=False)
        elif rank.incarnation:
            self._depart(rank, "")
        if rank.failed:
            return control.Incarnation(0, rank.cause if rank.lingered else "")
        if rank.launches:
            self._outbox.warnings.append(
                f"worker {number} died ({rank.cause or 'before it joined'}), and is started again"
            )
        self.state.last_incarnation += 1
        rank.phase, rank.waited, rank.launches, rank.incarnation = (
            "expected",
            0,
            rank.launches + 1,
            self.state.last_incarnation,
        )
        return control.Incarnation(rank.incarnation)

    def join(self, join: control.Join, may_resume: bool) -> Member:
        rank = self._free_rank(join)
        first = rank.process.pid is None
        rank.restarted |= not first and (rank.process, rank.interpreter) != (join.process, join.interpreter)
        rank.member, rank.process, rank.interpreter = join.member, join.process, join.interpreter
        rank.phase, rank.repeats_set_up = "present", rank.restarted
        self._rounds.enter(rank.number)
        self._barriers.join(rank.number, first, rank.restarted, rank.committed)
        joined = control.Joined(self._config, rank.number, rank.committed, self._log.state.position, rank.restarted)
        restartable = may_resume or bool(self.state.restarts)
        return self._members.add(join, structs.replace(joined, restartable=restartable, drops=self._log.state.drops))

    def is_due(self, member: Member, call: control.SetUpCall) -> bool:
        """Whether a change that a worker makes before its first step is to be performed."""
        rank = self.state.ranks[member.rank]
        return self._set_up.is_due(call, rank.number, rank.committed, rank.restarted, self._log.state.round)

    def begin(self, member: Member) -> None:
        self._rounds.begin(member.rank)

    def commit(self, member: Member, call: CallId, commit: control.Commit) -> None:
        rank, step = self._idle_rank(member), CommittedStep(member.rank, call, commit)
        if commit.done or commit.advanced:
            self.scheduler.hand_in(rank.number, numbers_in(commit))
        if rank.repeats_set_up:
            rank.repeats_set_up = False
            self._barriers.end_set_up(rank.number)
            self._set_up.end(rank.number, rank.committed)
        rank.waiting, rank.unsettled, member.prefetches = call, rank.unsettled + 1, commit.prefetches
        if self.state.halted:
            self.state.parked.append(step)
        else:
            self._carry_out(self._rounds.commit(rank.number, step))

    def secure_step(
        self, member: Member, call: CallId, command: control.Advertise | control.Deal | control.Reveal
    ) -> None:
        outcome: Outcome[CommittedStep] = Outcome()
        if isinstance(command, control.Reveal):
            self._secure.reveal(self.state.ranks[member.rank], call, command)
        else:
            (rank := self._idle_rank(member)).waiting = call
            if isinstance(command, control.Deal):
                self._secure.deal(rank, command)
            elif not self.state.halted:
                outcome = self._secure.advertise(rank.number, command.advert)
        if not self.state.halted:
            self._carry_out(outcome)

    def barrier(self, member: Member, call: CallId, barrier: control.Barrier) -> None:
        rank = self._idle_rank(member)
        is_repeat = self._barriers.arrive(rank.number, barrier.point, joins=bool(barrier.purpose))
        rank.waiting, rank.changes, rank.purpose = call, barrier.changes, barrier.purpose
        self.scheduler.release(rank.number, barrier.kept)
        if is_repeat:  # The rank stays in the rounds, so that none closes without it.
            self._pass_barrier([rank.number], barrier.point, is_late=not barrier.point)
        if not self.state.halted:
            self._carry_out(Outcome() if is_repeat else self._rounds.barrier(rank.number))

    def meet(self, member: Member, call: CallId, meet: control.Meet) -> None:
        rank = self._idle_rank(member)
        rank.waiting, self.state.meeting[rank.number] = call, meet.offers
        self._carry_out(self._rounds.suspend(rank.number) if meet.everyone and not self.state.halted else Outcome())

    def measured(self, pending: PendingEntry) -> None:
        """Applies the round whose gradient the servers have measured, and goes on with what waited behind it."""
        if pending.position != self.state.measuring:
            return  # Its run has ended.
        steps, self.state.measuring = self.state.outcomes[0].rounds.pop(0), 0
        self._apply(steps, clip_factor(steps, pending))
        self._saves.after_rounds(1)
        self._carry_out(None)

    def open_files(self, command: control.OpenFiles) -> bool:
        has_work = self.scheduler.open_files(command)
        self._carry_out(Outcome())
        return has_work

    def loaded(self, call: CallId | None) -> None:
        self._purposes.loaded(call)
        self.names_added()

    def take_task(self, member: Member, call: CallId, command: control.TakeTask) -> None:
        rank = self._idle_rank(member)
        self.scheduler.open(command)
        rank.waiting, self.state.takers[rank.number] = call, command.name
        self._carry_out(Outcome())

    def return_tasks(self, member: Member, numbers: dict[str, list[int]]) -> None:
        self.scheduler.hand_in(member.rank, numbers)
        self.scheduler.settle(numbers, done=False)
        self._carry_out(Outcome())

    def await_name(self, member: Member, call: CallId, name: str) -> None:
        self._idle_rank(member).waiting, self.state.awaited[member.rank] = call, name
        self._carry_out(Outcome())

    def names_added(self) -> None:
        for rank, name in list(self.state.awaited.items()):
            if spec := self._catalog.specs.get(name):
                del self.state.awaited[rank]
                self._catalog.claim(name)
                self._answer(self.state.ranks[rank], control.Opened(self._log.state.position, spec))

    def leave(self, member: Member, leave: control.Leave) -> None:
        rank = self.state.ranks[member.rank]
        member.prefetches = False
        self._tally.log(self._log.state.round, leave.metrics)
        if leave.failed:
            rank.failed = self.launched  # an exception is never retried
            self._depart(rank, "it raised an exception")
        else:
            self._catalog.configure(leave.changes)
            self._vacate(rank, returned=self.launched or not leave.unfinished)

    def died(self, member: Member, cause: str, lingers: bool) -> None:
        if self.has(member):
            if not self._members.lost:
                self._tally.mark("death", member.name, self._log.state.round)
                if not self.launched and any(each.role == "driver" for each in self._members.alive.values()):
                    self._outbox.warnings.append(f"{member.name} is gone: {cause}")
            # Even the same process would now run its set-up again, unlike a notebook's next cell after an exception.
            self.state.ranks[member.rank].restarted = True
            self._depart(self.state.ranks[member.rank], cause, lingers)

    def end(self, failed: bool) -> None:
        self.state.halted |= failed
        for rank in self.state.ranks:
            member = rank.member
            self._vacate(rank, returned=True)
            self._members.expel(member, "the run has ended")
        for step in self._unsettled() + self.state.parked:
            self._discard(step)
        self.state.outcomes, self.state.measuring = [], 0
        self._secure.end_attempt()
        self._groups.level()

    def withdraw(self) -> list[control.Call] | None:
        """Takes back the commits that wait for their round, unless a dead worker could not stage its own again."""
        if self.is_closing:
            return None
        if self.state.halted:
            return []
        if any(self.state.ranks[step.rank].member != step.call[0] for step in self._rounds.unsettled()):
            return None
        for step in (steps := self._rounds.withdraw()):
            self.state.ranks[step.rank].waiting = None
            self.state.ranks[step.rank].unsettled -= 1
            self.scheduler.hand_back(step)
        return [control.Call(step.call, step.commit) for step in steps]

    def tick(self) -> None:
        config, ranks = self._config, self.state.ranks
        most_ticks, stuck = config.startup_ticks if self.launched else config.timeout_ticks + 1, False
        for rank in ranks:
            rank.waited += bool(rank.waiting) or rank.phase == "expected"
            stuck |= (
                bool(rank.waiting) and rank.waited == config.timeout_ticks + 3 and rank.number not in self.state.takers
            )
            if rank.phase == "expected" and rank.waited > most_ticks:
                cause = f"it did not join within {(most_ticks + 1) * config.tick:.0f} s"
                self._outbox.warnings.append(f"worker {rank.number} is not waited for any longer: {cause}")
                self._depart(rank, cause, lingers=True)
        for rank in ranks if self._rounds.lacks_workers and not (self.launched or self.is_closing) else ():
            if rank.waiting and rank.waited > config.timeout_ticks + 1:
                text = f"fewer than min_workers workers are left, and none has come back within {config.timeout:g} s"
                self._answer(rank, Failure.of(ClusterLost(text)))
        awaited = list(self._rounds.live) if stuck and not self.state.halted else []
        if late := [f"worker {rank}" for rank in sorted(awaited) if not ranks[rank].waiting]:
            more = f" and {len(late) - 10} more" if len(late) > 10 else ""
            self._outbox.warnings.append(
                f"others have waited over {config.timeout:g} s for {', '.join(late[:10])}{more}"
            )

    def _free_rank(self, join: control.Join) -> Rank:
        if self.launched and not join.incarnation:
            raise ValueError("cannot connect during cluster.run(), whose workers hold all the ranks")
        if join.rank is not None and join.rank >= self._config.workers:
            raise ValueError(f"rank must be below the cluster's workers={self._config.workers}, not {join.rank}")
        for rank in self.state.ranks if join.rank is None else [self.state.ranks[join.rank]]:
            if join.incarnation != rank.incarnation:
                raise ClusterLost(f"worker {rank.number} was declared dead before it joined")
            if not rank.member:
                return rank
        raise RankTaken(
            f"all {self._config.workers} ranks are taken" if join.rank is None else f"rank {join.rank} is taken"
        )

    def _idle_rank(self, member: Member) -> Rank:
        rank = self.state.ranks[member.rank]
        if rank.waiting:
            raise ValueError("this worker is waiting already, in another thread")
        rank.waited = 0
        return rank

    def _answer(self, rank: Rank, answer: control.Answer) -> None:
        call, rank.waiting, rank.revealing = rank.revealing or rank.waiting, None, None
        if call:  # Workers that leave a lost cluster close rounds, which no server will apply.
            self._members.answer(call, Failure.of(ClusterLost(lost)) if (lost := self._members.lost) else answer)

    def _depart(self, rank: Rank, cause: str, lingers: bool = False) -> None:
        """A rank's process died, or never came."""
        if lingers and rank.incarnation:
            self.state.evicted.append(rank.incarnation)
            self._members.broadcast(control.Evicted(rank.incarnation), "driver")
        rank.cause, rank.lingered, rank.incarnation = cause, lingers, 0
        rank.failed |= self.state.restarts is not None and rank.launches > self.state.restarts
        self.state.halted |= rank.failed
        self._vacate(rank, returned=False)
        if self.state.halted and self._secure.is_revealing:  # Its round is never applied, so no call may wait for that.
            self._secure.end_attempt()

    def _vacate(self, rank: Rank, returned: bool) -> None:
        member, rank.member, rank.waiting, rank.phase = rank.member, 0, None, "returned" if returned else "gone"
        rank.revealing = None
        self._secure.leave(rank.number)
        self.state.awaited.pop(rank.number, None)
        self.state.meeting.pop(rank.number, None)
        self._barriers.leave(rank.number)
        self.scheduler.release(rank.number, {})
        if member:
            steps = self._unsettled() if rank.unsettled else []
            self._log.append(entries.Forget(member, [step.commit.stage for step in steps if step.call[0] == member]))
        if not self.state.halted:
            self._carry_out(self._rounds.leave(rank.number, self.launched and not returned, died=not returned))

    def _unsettled(self) -> list[CommittedStep]:
        behind = [step for each in self.state.outcomes for steps in (*each.rounds, each.dropped) for step in steps]
        return self._rounds.unsettled() + behind

    def _carry_out(self, outcome: Outcome[CommittedStep] | None) -> None:
        queue = self.state.outcomes
        queue += [outcome] if outcome else []
        while queue and not self.state.measuring:
            outcome, closed = queue[0], 0
            while self._secure.is_ready(outcome) and outcome.rounds and not clips_of(outcome.rounds[0]):
                self._apply(outcome.rounds.pop(0))
                closed += 1
            if outcome.rounds:
                if closed:
                    self._saves.after_rounds(closed)
                if not self._secure.is_revealing:
                    round = _round_of(outcome.rounds[0], self.state.secure.unmasking)
                    self.state.measuring = self._log.append_pending(entries.Measure(round), "clip")
                break
            del queue[0]
            for step in outcome.dropped:
                self._discard(step)
                self._settle(step, applied=False)
            if closed:
                self._saves.after_rounds(closed)
            if outcome.released or outcome.dropped:
                self._release(outcome)
            if self.state.barriers.waiting and not queue and not self.state.halted:
                self._open_barrier()
            serves = self.state.takers and not queue and not self.state.halted
            if serves and (outcome := self.scheduler.serve(self._answer_taker)):
                queue.append(outcome)
        if (self.state.secure.cohort or self.state.secure.waiting) and not queue and not self.state.halted:
            self._secure.advance()
        waits = (self.state.meeting or self.state.awaited) and not queue and not self.state.halted
        if not waits or any(map(self._is_computing, self.state.ranks)):
            return
        if offers := self.state.meeting:
            self.state.meeting, reached = {}, structs.replace(self._log.reached(), offers=offers)
            for rank in sorted(offers):
                self._rounds.enter(rank)
                self._answer(self.state.ranks[rank], reached)
        else:
            for rank, name in sorted(self.state.awaited.items()):
                text = f"there is no parameter {name!r}, and no worker is left that could create it"
                self._answer(self.state.ranks[rank], Failure.of(KeyError(text)))
            self.state.awaited.clear()

    def _apply(self, steps: list[CommittedStep], factor: float = 1.0) -> None:
        self._log.state.round, self._log.state.round_time = self._log.state.round + 1, self._tally.now
        self._tally.rounds += 1
        for step in steps:
            self._settle(step, applied=True)
        if changes := [step.commit.changes for step in steps if step.commit.changes]:
            self._catalog.configure(_merged(changes))
        self._log.append(_round_of(steps, self.state.secure.unmasking, factor))
        self.state.secure.unmasking = None
        self._groups.after_round(steps[0].rank)

    def _settle(self, step: CommittedStep, applied: bool) -> None:
        rank, commit = self.state.ranks[step.rank], step.commit
        rank.unsettled, rank.steps = rank.unsettled - 1, rank.steps + 1
        self._tally.count_step(step.rank, applied)
        if commit.metrics:
            self._tally.log(self._log.state.round, commit.metrics)
        if commit.done or commit.advanced:
            self.scheduler.settle_step(step, applied)

    def _discard(self, step: CommittedStep) -> None:
        self._log.append(entries.Discard((step.call[0], step.commit.stage)))

    def _release(self, outcome: Outcome[CommittedStep]) -> None:
        ranks = self.state.ranks
        for applied, all_steps in ((True, outcome.released), (False, outcome.dropped)):
            steps, reached = (
                [step for step in all_steps if ranks[step.rank].waiting == step.call],
                self._log.reached(applied),
            )
            dealt = self.scheduler.replenish(steps) if self.state.tasks else None
            for step in steps:
                self._answer(ranks[step.rank], structs.replace(reached, tasks=dealt[step.rank]) if dealt else reached)

    def _open_barrier(self) -> None:
        ranks, point, failure = self._barriers.open()
        for rank in ranks:
            self._rounds.enter(rank)
        if ranks:
            self._pass_barrier(ranks, point, failure)

    def _pass_barrier(
        self, numbers: list[int], point: control.Point, failure: Failure | None = None, is_late: bool = False
    ) -> None:
        ranks = [self.state.ranks[number] for number in numbers]
        self._catalog.configure(_merged([rank.changes for rank in ranks]))
        self._catalog.pass_barrier()
        self._groups.level()
        is_late |= self._barriers.go_on_from(point) and len(ranks) < self._config.workers
        answer = failure or self._purposes.fulfil(ranks, point, is_late)
        for rank in ranks:
            rank.purpose = None
            if answer:
                self._answer(rank, answer)

    def _answer_taker(self, rank: Rank, name: str, dealt: control.Dealt) -> None:
        self._answer(rank, structs.replace(self._log.reached(), tasks={name: dealt}))

    def _is_computing(self, rank: Rank) -> bool:
        """Whether the rank runs its own code, or soon will."""
        coming = rank.phase == "expected" or (self.launched and rank.phase == "gone")
        return coming or (rank.phase == "present" and not rank.waiting)


def _round_of(steps: list[CommittedStep], unmasking: list[Unmasking] | None, factor: float = 1.0) -> entries.Round:
    keys = [((step.call[0], step.commit.stage), step.commit.weight, bool(step.commit.names)) for step in steps]
    names: dict[str, None] = {}
    for step in steps:
        names |= dict.fromkeys(step.commit.names)
    clipped = dict.fromkeys(name for clip in clips_of(steps) for name in clip.names)
    return entries.Round(steps[0].rank, keys, tuple(names), tuple(clipped), factor, unmasking or [])


def _merged(by_rank: list[dict[str, Change]]) -> dict[str, Change]:
    """The lowest rank wins."""
    merged: dict[str, Change] = {}
    for changes in reversed(by_rank):
        for name, change in changes.items():
            merged[name] = merged[name].then(change) if name in merged else change
    return merged

"""The coordinator as a state machine: it hands each input to the part that it concerns, and fills an outbox."""

from msgspec import structs

from paramhub._checkpoint import folder
from paramhub._coordinator import disk
from paramhub._coordinator.barriers import BarriersState
from paramhub._coordinator.catalog import Catalog
from paramhub._coordinator.changes import Changes
from paramhub._coordinator.disk_queue import DiskQueue
from paramhub._coordinator.events import (
    Called,
    Events,
    MapSwitched,
    ParametersLoaded,
    Polled,
    SaveFirst,
    SendStats,
    ServerLost,
)
from paramhub._coordinator.groups import ServerGroups
from paramhub._coordinator.loads import Loads
from paramhub._coordinator.log import Log, PendingEntry
from paramhub._coordinator.members import Member, Members
from paramhub._coordinator.migration import Migration
from paramhub._coordinator.outbox import Outbox
from paramhub._coordinator.ranks import Rank, RunState
from paramhub._coordinator.rounds import RoundsState
from paramhub._coordinator.run import Run
from paramhub._coordinator.saves import Saves
from paramhub._coordinator.servers import Servers
from paramhub._coordinator.set_up import SetUpRecord
from paramhub._coordinator.shared import Shared
from paramhub._coordinator.state import DeltaDue, Gone, Input, Journalled, Reported, Started, State, Tick
from paramhub._core.errors import AuthenticationError, ClusterLost, Error, Failure, JournalFull
from paramhub._protocol import control, entries
from paramhub._protocol.control import Answer, CallId

# These calls may change a parameter, or close a round, so they wait while a migration pauses the cluster.
_CHANGES = (
    *(control.Commit, control.Barrier, control.Meet, control.Leave, control.TakeTask, control.Declare, control.Act),
    *(control.Set, control.SetOptions, control.LoadModel, control.DropParameter, entries.Publish, control.EndRun),
    *(control.OpenFiles, control.UseSaved, control.Advertise),
)
# These calls are refused while there is no journal.
_WRITES = (
    *(control.Commit, control.Declare, control.Act, control.Set, control.SetOptions),
    *(control.LoadModel, control.DropParameter, control.UseSaved),
)


def _refusal(journal_failure: str) -> str:
    return f"{journal_failure}. The servers keep the model, and no step or change is applied until there is room"


class Coordinator:
    """The same inputs always lead to the same state, and any input may come twice."""

    def __init__(self, state: State) -> None:
        self.state, self.outbox, self._events, config = state, Outbox(), Events(), state.config
        self.members, self.log = Members(state.members, self.outbox, self._events), Log(state.log, self.outbox)
        self._groups = ServerGroups(state.groups, config, self.log)
        self._catalog = Catalog(state.catalog, config, self.log)
        self._disk = DiskQueue(state.disk, config, self.outbox)
        parts = self.members, self.log, self._groups, self._catalog, state.tally, self._disk
        self._shared = shared = Shared(config, self.outbox, self._events, *parts)
        self._servers = Servers(state.servers, shared)
        self._migration = Migration(state.migration, shared, self._servers)
        self._changes, self._loads = Changes(shared, self._servers), Loads(state.loads, shared)
        self._saves = Saves(state.saves, shared, self._servers, self._loads, state.progress)
        self._set_up = SetUpRecord(state.set_up)
        self._run = state.run and Run(state.run, shared, self._set_up, self._saves)

    def status(self) -> control.Status:
        state = self.state
        workers = self._run.processes() if self._run else [control.NO_PROCESS] * state.config.workers
        copies = self._servers.map.replicas if state.servers.ready else 0
        return control.Status(state.log.round, self._servers.processes(), workers, copies, state.process)

    def summary(self, now: float) -> control.Summary:
        return self.state.tally.summary(self.status(), now, self._saves.unsaved)

    def handle(self, input: Input, now: float) -> Answer | None:
        """`now` is the wall-clock time. Only a `Join` or a refused `Follow` is answered by the result."""
        self.state.tally.now, result = now, None
        if type(input) is control.Call:
            if self.members.is_new(input.id):
                self._call(input)
        else:
            try:
                result = self._handle(input)
            except (Error, ValueError) as error:
                if not isinstance(input, control.Join | control.Follow):
                    raise
                result = Failure.of(error)
        self._advance()
        return result

    def _advance(self) -> None:
        """Delivers the parts' events, and advances pending entries, migrations, held calls and saves."""
        state, going = self.state, True
        while going:
            before = state.log.position, state.disk.last_job, len(state.saves.saves)
            self._deliver_events()
            settled = self.log.take_settled(all_lost=bool(state.members.lost)) if state.log.pending else ()
            for pending in settled:
                self._answered(pending)
                self._deliver_events()
            if not state.members.lost:
                self._migration.advance()
                if self._migration.wants_pause and self._try_pause():
                    self._migration.pause()
            while state.members.lost and state.migration.resizes:
                self.members.fail(state.migration.resizes.pop()[0], ClusterLost(state.members.lost))
            while state.held and not self._must_wait(state.held[0].command):
                self._call(state.held.pop(0))
            if state.saves.saves:
                self._saves.advance()
            after = state.log.position, state.disk.last_job, len(state.saves.saves)
            going = bool(settled or self._events) or before != after

    def _deliver_events(self) -> None:
        while self._events:
            match event := self._events.popleft():
                case ServerLost():
                    self._migration.server_lost(*event)
                case MapSwitched():
                    self._saves.map_switched()
                case ParametersLoaded() if self._run:
                    self._run.loaded(event.call)
                case Called():
                    self.state.held.append(event.call)
                case Polled(then=SendStats()):
                    self.members.answer(event.call, control.Pong(0, self.state.tally.record()))
                case Polled(then=SaveFirst()):
                    self._groups.level()
                    self._saves.checkpoint(event.call)
                case Polled(then=control.Unreachable() as report):
                    self._servers.report_unreachable(event.call, report, polled=True)
                case Polled():
                    self.members.answer(event.call, event.then)  # type: ignore[arg-type]

    def _handle(self, input: Input) -> Answer | None:
        match input:
            case control.Join():
                return self._join(input)
            case control.Follow():
                if (member := self.members.living(input.member)).role != "server":
                    raise ValueError("only a server follows the log")
                self.log.after(input.position)
                self._servers.follow(member, input.position)
            case Reported() if input.member in self.members.alive:
                member = self.members.alive[input.member]
                if isinstance(input.report, control.Pong):
                    self.state.tally.add_record(member.name, input.report.record)
                    self.members.answered(member.number, input.report.serial)
                elif member.role == "server":
                    self.log.answered(member.rank, input.report)
            case Gone():
                if dead := self.members.expel(input.member, input.cause):
                    self._died(dead, input.cause, input.lingers)
            case Tick():
                self._tick()
            case DeltaDue():
                self._saves.delta_due()
            case disk.DiskDone() if self.state.disk.jobs.pop(input.number, None):
                self._saves.disk_done(input)
                self._loads.disk_done(input)
            case Journalled():
                self._journalled(input.failure)
            case Started():
                self._started(input)
        return None

    def _started(self, started: Started) -> None:
        state = self.state
        state.epoch, state.process = state.epoch + 1, started.process
        self._disk.start_again()
        if state.epoch > 1:
            state.tally.mark("death", "coordinator", state.log.round)
        elif started.resume:
            source, model = started.resume
            self._loads.resume(source, model, track=self._saves.continues_deltas(model))
            self._saves.resumed(model)
            self._set_up.restore(model.set_up if model.steps else {})

    def _journalled(self, failure: str) -> None:
        """With no journal, the coordinator's death would end the job. So the model stands still, and is saved."""
        self.state.journal_failure = failure
        self.outbox.warnings.append(_refusal(failure) if failure else "the coordinator writes its journal again")
        if failure and self._run:
            self.state.held += self._run.withdraw() or []
        if failure and self._saves.unsaved:
            self._saves.checkpoint()

    def _tick(self) -> None:
        state = self.state
        self._servers.tick()
        self._migration.tick()
        self.members.tick()
        if self._run and state.servers.ready:
            self._run.tick()
        self._disk.tick()

    def _join(self, join: control.Join) -> control.Joined:
        if self.members.lost or join.again or self.members.find(join.member):
            member = self.members.living(join.member)
        elif join.role == "worker":
            member = self._run_for(join).join(join, may_resume=bool(self._saves.policy))
        elif join.role == "server":
            member = self._servers.join(join)
        else:
            for earlier in [each for each in self.members.alive.values() if each.role == join.role == "driver"]:
                self.members.expel(earlier.number, "another `paramhub serve` took its place")
            member = self.members.add(join, control.Joined(self.state.config, position=self.log.state.position))
        # Events may have been lost with an earlier connection, so each one that still matters is sent again.
        if self.state.servers.ready:
            self.members.send(member.number, self._servers.map)
        self.members.repeat_pings(member.number)
        if member.role == "server":
            self._saves.repeat_writes(member.rank)
        elif member.role == "driver":
            self.members.send(member.number, self._servers.roster())
            for incarnation in self._run.state.evicted if self._run else ():
                self.members.send(member.number, control.Evicted(incarnation))
        return structs.replace(member.joined, epoch=self.state.epoch, persistent=self.state.persistent)

    def _run_for(self, join: control.Join) -> Run:
        run = self._run
        if run and (join.incarnation or not run.over or (self._saves.policy and not run.launched)):
            return run
        return self._start_run(None)

    def _start_run(self, restarts: int | None) -> Run:
        if self._run:
            if self._run.occupied or (self._run.launched and not self._run.over):
                raise ValueError("cannot start a run while workers of another are connected")
            if self._saves.policy:
                raise ValueError("a cluster with checkpoints allows one run; start a new Cluster to go on")
            self._run.end(failed=False)
            self._set_up.restore({})
        last_incarnation = self._run.state.last_incarnation if self._run else 0
        self._run = self.state.run = None  # The new run's steps count from the start, or from the checkpoint.
        resumed = bool(self.state.loads.resume and self.state.loads.resume.steps)
        progress = self.state.progress()
        ranks = [Rank(number, count, resumed) for number, count in enumerate(progress.steps)]
        self.state.run = RunState(restarts, ranks, RoundsState(), BarriersState(), last_incarnation=last_incarnation)
        self._run = Run(self.state.run, self._shared, self._set_up, self._saves)
        self._run.scheduler.restore(progress)
        self._catalog.begin_run()
        return self._run

    def _must_wait(self, command: control.Command) -> bool:
        """Nothing may get ahead of a round that has closed."""
        if self._run and self._run.is_closing:
            return isinstance(command, (*_CHANGES, control.Begin)) and not self.members.lost
        return self._migration.paused and isinstance(command, _CHANGES) and not self.members.lost

    def _call(self, call: control.Call) -> None:
        command = call.command
        if self._must_wait(command):
            self.state.held.append(call)
            return
        try:
            if self.state.journal_failure and isinstance(command, _WRITES):
                raise JournalFull(_refusal(self.state.journal_failure))
            if isinstance(command, control.VisitorCommand):
                answer = self._serve_visitor(call.id, command)
            elif isinstance(command, control.UseSaved):
                self._use_saved(call.id, command)
                return
            elif isinstance(command, control.WorkerCommand):
                answer = self._serve_worker(call.id, self.members.living(call.id[0]), command)
            elif isinstance(command, control.DriverCommand):
                if (member := self.members.find(call.id[0])) is None or member.role != "driver":
                    raise AuthenticationError(f"only the driver may ask for {type(command).__name__}")
                self.members.living(member.number)
                answer = self._serve_driver(call.id, command)
            elif isinstance(command, control.ChangeCommand):
                member = self.members.living(call.id[0])
                run = None if member.role == "driver" else self._run_of(member)
                answer = self._changes.make(call.id, member, command, run)
                if self._run and isinstance(command, control.Declare):
                    self._run.names_added()
            else:
                answer = self._serve_member(call.id, self.members.living(call.id[0]), command)
        except (Error, ValueError, KeyError) as error:
            answer = Failure.of(error)
        if answer:
            self.members.answer(call.id, answer)

    def _use_saved(self, call: CallId, command: control.UseSaved) -> None:
        if not (policy := self._saves.policy):
            raise ValueError(
                f"worker.{'load' if command.load else 'save'} keeps models in the cluster's folder of checkpoints, and "
                "this cluster has none; give it checkpoints=ph.Checkpoints(path)"
            )
        if self.members.lost:
            raise ClusterLost(self.members.lost)
        path = folder.saved_path(policy.root, command.name)
        self._loads.load(call, control.LoadModel(path)) if command.load else self._saves.save(call, path)

    def _run_of(self, member: Member) -> Run:
        if not (self._run and self._run.has(member)):  # the servers have forgotten it, and what it staged
            raise ClusterLost(f"{member.name} has no part in the run")
        return self._run

    def _serve_visitor(self, call: CallId, command: control.VisitorCommand) -> Answer | None:
        if isinstance(command, control.GetStatus):
            return self.status()
        if isinstance(command, control.Resize):
            self._migration.resize(call, command.servers)
        elif self.members.lost or not self.state.servers.ready:
            return control.Pong(0, self.state.tally.record())
        else:
            self.log.append_pending(entries.Confirm(), "stats", call)
        return None

    def _serve_worker(self, call: CallId, member: Member, command: control.WorkerCommand) -> Answer | None:
        run = self._run_of(member)
        match command:
            case control.Commit():
                if command.names and command.epoch != self._servers.map.epoch:
                    return control.Restage()
                self._catalog.require(command.names)
                run.commit(member, call, command)
            case control.Advertise() | control.Deal() | control.Reveal():
                run.secure_step(member, call, command)
            case control.Barrier():
                run.barrier(member, call, command)
            case control.Meet():
                run.meet(member, call, command)
            case control.OpenFiles():
                return self.log.reached(applied=run.open_files(command))
            case control.TakeTask():
                run.take_task(member, call, command)
            case control.ReturnTasks():
                run.return_tasks(member, command.numbers)
                return self.log.reached()
            case control.Leave():
                run.leave(member, command)
                if not (command.failed or run.occupied or (run.launched and not run.over)):
                    self._report_idle_resume(run)
                last = not (run.launched or command.failed or run.occupied)
                # The worker stays a member until it hangs up, as it may have to ask a new coordinator again.
                self.members.poll([member], call, SaveFirst() if last else control.Reached(0))
        return None

    def _report_idle_resume(self, run: Run) -> None:
        """A job that was meant to start afresh, but was given an earlier job's folder, would seem to succeed."""
        found, policy = run.state.found_done, self._saves.policy
        if policy and found and all(found.values()):
            names = ", ".join(map(repr, list(found)[:3])) + (", ..." if len(found) > 3 else "")
            self.outbox.warnings.append(
                f"this job had nothing to do: it resumed from {folder.shown(policy.root)}, where all its tasks "
                f"({names}) are done already; for new work, give the tasks other names or the job another folder"
            )
            found.clear()

    def _serve_member(self, call: CallId, member: Member, command: control.MemberCommand) -> Answer | None:
        run = self._run_of(member) if member.role == "worker" else None
        match command:
            case control.Begin() if run:
                run.begin(member)
            case control.Open() if run and command.wait and command.name not in self._catalog.specs:
                run.await_name(member, call, command.name)
                return None
            case control.Open():
                self._catalog.require([command.name] if command.wait else [])
                return self._changes.opened(member, command)
            case control.ListNames():
                return control.Names(self._catalog.names(command.unclaimed))
            case control.Unreachable():
                self._servers.report_unreachable(call, command)
                return None
            case control.Checkpoint():
                (self._saves.flush if command.delta else self._saves.checkpoint)(call)
                return None
        return self.log.reached()

    def _serve_driver(self, call: CallId, command: control.DriverCommand) -> Answer | None:
        run = self._run
        match command:
            case control.Launch() if run and command.rank < self.state.config.workers:
                return run.launch(command.rank)
            case control.SaveModel():
                self._saves.save(call, command.path)
                return None
            case control.LoadModel():
                # With a step there is a round, so a script that follows the advice is never refused.
                if self.state.loads.resume and any(self.state.progress().steps) and not (run and run.over):
                    raise ValueError(
                        "this cluster has resumed from a checkpoint, whose training a load would undo; "
                        "to load only at the first start, write `if not cluster.status().round: cluster.load(path)`"
                    )
                self._loads.load(call, command)
                return None
            case control.DropParameter():
                self._changes.drop(call, command.name)
                self._set_up.forget(command.name)
                return None
            case control.AwaitResume():
                self._loads.await_resume(call)
                return None
            case control.EndRun() if run:
                run.end(command.failed)
                if not command.failed:
                    self._saves.checkpoint(call)
                    return None
            case control.StartRun():
                self._start_run(command.restarts)
            case control.ServerEnded():
                if (
                    server := self.state.servers.servers.get(command.index)
                ) and server.incarnation == command.incarnation:
                    self._servers.lose(command.index, command.cause, command.no_room)
            case control.Shutdown():
                self.members.lose_cluster(command.cause)
            case entries.Publish():
                self._migration.publish(command)
        return self.log.reached()

    def _died(self, member: Member, cause: str, lingers: bool) -> None:
        if member.role == "worker" and self._run:
            self._run.died(member, cause, lingers)
        elif (server := self.state.servers.servers.get(member.rank)) and server.member == member.number:
            self._servers.lose(member.rank, cause)

    def _answered(self, pending: PendingEntry) -> None:
        if pending.purpose == "save":
            self._saves.answered(pending)
        elif pending.purpose in ("load", "resume"):
            self._loads.answered(pending)
        elif pending.purpose == "clip":
            if self._run:
                self._run.measured(pending)
        elif pending.purpose == "migration":
            self._migration.answered(pending)
        elif pending.purpose == "stats" and pending.call:
            asked = [
                member for member in self.members.alive.values() if member.role != "reader" and not self.members.lost
            ]
            self.members.poll(asked, pending.call, SendStats())
        elif call := pending.call:
            failure = pending.failure or self._servers.compare_outcomes(pending)
            if self.members.lost:
                self.members.fail(call, ClusterLost(self.members.lost))
                return
            # The caller returns only once no worker can use what it prefetched before the change.
            others = [each for each in self.members.alive.values() if each.prefetches and each.number != call[0]]
            self.members.poll(others, call, failure or pending.answer or self.log.reached(), pending.position)

    def _try_pause(self) -> bool:
        """Holds back the commits that wait for their round, and returns False if another change is under way."""
        if self._loads.busy or any(each.results_stage > each.collected for each in self.members.alive.values()):
            return False
        if (withdrawn := self._run.withdraw() if self._run else []) is None:
            return False
        self.state.held += withdrawn
        return True

"""One run of a job: a driver that starts processes and replaces them, and a watch on the coordinator."""

import collections
import contextlib
import os
import tempfile

import msgspec

import paramhub as ph
from paramhub._cluster.state import file_in_memory
from paramhub._coordinator import service
from paramhub._coordinator.coordinator import Coordinator
from paramhub._coordinator.saves import CheckpointPolicy
from paramhub._coordinator.state import Started, State
from paramhub._core.errors import BarrierInDoubt, JournalFull
from paramhub._core.settings import ClusterConfig, MemorySettings
from paramhub._protocol import control, entries
from paramhub._server.service import Server
from paramhub._transport.credentials import Credentials
from paramhub._transport.endpoint import Endpoint
from paramhub._transport.membership import Membership
from simulation import checks, system
from simulation.actors import Bug, Operator, Trainer
from simulation.disk import Disk
from simulation.network import Listener
from simulation.reference import Counters, Reference
from simulation.scheduler import Violation, sleep, world

TIMEOUT = 2.0
ENDPOINT = Endpoint("coordinator:1", Credentials("a simulated cluster's token"), 60.0)
_OPENED = contextlib.ExitStack()
_JOURNAL = file_in_memory(_OPENED), file_in_memory(_OPENED)
_entries = msgspec.msgpack.Decoder(entries.Entry)


class WatchedCoordinator(Coordinator):
    serving = False  # It has replayed its journal.

    def handle(self, input, now):
        run = world.run_under_way
        if type(input) is Started and input.process.pid == world.process.pid:
            if run.coordinator and self.state != run.coordinator.state:
                raise Violation("the journal gives another state than the last coordinator had")
            run.coordinator, self.serving = self, True
        result = super().handle(input, now)
        if self.serving:
            run.watch(input, self.outbox)
        return result


class Run:
    def __init__(self, job, earlier=None):
        """It resumes from the checkpoints of an `earlier` run of the job, if that has left any."""
        self.job, world.run_under_way = job, self
        system.use_small_pieces(job.in_pieces)
        memory = MemorySettings(job.memory_limit, tempfile.gettempdir() if job.memory_limit else None)
        arguments = job.workers, job.servers, job.sync, job.seed, "tcp", TIMEOUT, None, job.replicas
        self.config = ClusterConfig(*arguments, memory=memory)
        self.number, self.disk = earlier.number + 1 if earlier else 0, Disk(self, earlier and earlier.disk)
        self.resume, first = self.disk.to_resume() or (None, Counters(job.min_count, job.expire_after))
        self.reference, self.last_action = Reference(first, bool(self.resume)), 0
        self.coordinator = self.model = None
        self.counts = collections.Counter({"resumes": bool(self.resume)})
        self.stopping = False  # The job has failed or is being closed, so its run will not finish.
        self.trainers, self.joined = {}, {}  # By rank: the latest, and the pid of each process that has joined.
        self.furthest = {}  # By rank, the highest point of a barrier that it has come to.
        self.out_of_step = ""  # How a barrier without a point was matched wrongly, which must end in an error.
        self._meetings = set()  # The calls that a meeting has answered.
        self.on_entry = lambda entry: None
        self.training, self.busy = True, 0  # `busy` counts the driver's threads that are at a call.
        self.servers = {}  # The state of each, by its process.
        self._workers, self._launched, self._ranks_left = {}, {}, job.workers
        self.quiet_from = 0.0  # Until then, a fault may still cost a process its membership.
        self.member, self._operator, self._operating = None, None, False
        policy = CheckpointPolicy("/saves", 3, 2, 0.05 if job.saves == "deltas" else None) if job.saves else None
        self._first = msgspec.msgpack.encode(
            State.first(self.config, policy, f"seed {self.number}", job.launches_servers)
        )
        for file in _JOURNAL:
            os.ftruncate(file, 0)
        world.process = self.driver = world.new_process("driver")
        self._listener = Listener(ENDPOINT.address, lasting=True)
        self._start_coordinator()
        self.driver.start(self._drive)

    def process_of(self, server):
        return world.processes.get(self.coordinator.state.servers.servers[server].process.pid)

    def watch(self, input, outbox):
        """Follows each input that the coordinator has handled, before anything is sent."""
        if world.trace and not isinstance(input, service.Tick):
            world.note(input, "->", [answer for _, answer in outbox.answers])
        for data in outbox.entries:
            self.reference.follow(entry := _entries.decode(data[4:]))
            world.note("log", self.reference.position, entry)
            if isinstance(entry, entries.Switch):
                self.counts["switches of the map" if entry.map else "moves given up"] += 1
            self.on_entry(entry)
        if type(input) is control.Join and input.role == "worker" and input.member in self.coordinator.members.alive:
            pids = self.joined.setdefault(input.rank, [])
            pids += [] if input.member in pids else [input.member]
        if met := {call for call, answer in outbox.answers if getattr(answer, "offers", None)} - self._meetings:
            self._meetings |= met
            for trainer in self.trainers.values():
                if trainer.is_live and not trainer.waits:
                    raise Violation(f"a meeting ended while {trainer.process} was computing")
        # A killed server 0 may join after its successor, and take that one's place. That cannot happen for real,
        # as the kill of its `serve` also ends the coordinator.
        late_join = isinstance(input, control.Join) and input.rank == 0 and not world.processes[input.member].alive
        for number in () if late_join and input.role == "server" else outbox.expelled:
            process, verdict = world.processes[number], self.coordinator.members.find(number).verdict
            if (
                process.alive
                and not (process.struck or process.leaves)
                and verdict != control.RETIRED
                and not self._is_lost()
            ):
                raise Violation(f"no fault has hit {process}, but {verdict}")

    def note_failure(self, error, began):
        """Raises unless a fault explains why a call was refused. `began` is the position of the last change before."""
        if isinstance(error, ph.OutOfMemory) and any(each.no_memory_until for each in world.processes.values()):
            self.counts["calls refused for lack of memory"] += 1
        elif isinstance(error, JournalFull) and world.journal_full_until:
            self.counts["calls refused for lack of a journal"] += 1
        else:
            raise error
        if self.job.saves and began is not None and not getattr(error, "__notes__", None):
            self.disk.require(began, f"after {error!r:.40}")

    @contextlib.contextmanager
    def saving(self):
        """A save may fail only if the disk has been full."""
        try:
            yield
        except ph.CheckpointError:
            if not self.disk.full_until:
                raise
            self.counts["calls that met a full disk"] += 1

    def in_driver(self, function, *args, delay=0.0):
        def call():
            with self._expecting_loss():
                function(*args)
            self.busy -= 1

        self.busy += 1
        self.driver.start(call, delay=delay)

    def resize(self, servers):
        if not self.job.launches_servers:
            for _ in range(servers - len(self.coordinator.state.servers.map.servers)):
                self._start_server(None)
            sleep(world.log_uniform(0.01, 0.5))
        try:
            self.member.call(control.Resize(servers), control.Reached)
        except ph.ClusterLost:
            raise
        except (ph.Error, ValueError) as error:
            if self.job.launches_servers and not any(
                each.struck or each.no_memory_until for each in world.processes.values()
            ):
                raise Violation(f"a resize failed with no fault: {error}") from None

    def operate(self):
        if not self._operating and "ledger" in self.coordinator.state.catalog.specs:
            self._operating = True
            self._operator = self._operator or Operator(self)
            with self.saving():
                self._operator.operate()
            self._operating = False

    def _is_lost(self):
        return self.coordinator and self.coordinator.members.lost

    @contextlib.contextmanager
    def _expecting_loss(self):
        try:
            yield
        except ph.Error as error:
            world.note("ends with", repr(error))
            struck = any(each.struck for each in world.processes.values())
            if struck and "a server with its results has left" in str(error):
                return
            if not isinstance(error, ph.ClusterLost) or not (world.process.struck or self._is_lost()):
                raise

    def _start_delay(self):
        return world.log_uniform(1e-3, 0.3) if world.now else world.rng.random() * 0.01

    def _start_coordinator(self):
        process = self.coordinator_process = world.new_process("coordinator")
        process.on_exit, first = self._start_coordinator, msgspec.msgpack.decode(self._first, type=State)
        arguments = self._listener, _JOURNAL, ENDPOINT.credentials, first, self.resume
        process.start(service.coordinate, *arguments, delay=self._start_delay())

    def _start_server(self, index, incarnation=0):
        def serve():
            # Server groups have no place for a spare.
            with contextlib.suppress(ph.ClusterLost, *[ValueError] * (self.config.server_groups > 1)):
                server = Server(ENDPOINT, index, incarnation=incarnation)
                self.servers[process] = server._running.state
                try:
                    server.wait()
                except ph.ClusterLost as lost:
                    world.note("ends with", lost)
                    process.retired = str(lost) == control.RETIRED
            process.end()

        def ended():
            if incarnation:
                self.in_driver(
                    self._call, control.ServerEnded(index, incarnation, "it ended"), delay=self._start_delay()
                )
            elif not (process.retired or self._is_lost()):
                first = self.coordinator and self.coordinator.state.servers.servers.get(0)
                self._start_server(index if first and not first.process.pid else None)

        process = world.new_process("server")
        process.on_exit, process.retired = ended, False
        process.start(serve, delay=self._start_delay())
        return process

    def _start_worker(self, rank, incarnation=0):
        def work():
            with self._expecting_loss():
                try:
                    with self.saving(), ph.Worker(patient, rank, incarnation) as worker:
                        try:
                            Trainer(self, worker).train()
                        except (Bug, BarrierInDoubt):
                            process.deserts = not incarnation  # The rounds go on without it, even before it has ended.
                            raise
                        finally:
                            process.leaves = True
                        process.finished = True
                    sleep(world.log_uniform(1e-3, 0.03))
                    process.returned = True
                except (Bug, BarrierInDoubt) as error:
                    self.counts["barriers in doubt" if isinstance(error, BarrierInDoubt) else "exceptions"] += 1
                    process.halts = bool(incarnation) and not process.struck
            process.end()

        def ended():
            in_order = process.returned or process.halts or process.ended_by_driver
            self.counts["workers lost"] += process.deserts or not in_order
            comes_back = incarnation or (not process.finished and world.rng.random() < 0.5)
            if process.returned or self._is_lost() or self.stopping or not comes_back:
                self._ranks_left -= 1
            elif incarnation:
                self.in_driver(self._launch, rank, delay=self._start_delay())
            else:
                self._start_worker(rank)

        patient = Endpoint(ENDPOINT.address, ENDPOINT.credentials, 60.0, patient=not incarnation)
        process = self._workers[incarnation] = world.new_process("worker")
        process.on_exit = ended
        process.finished = process.returned = process.halts = process.deserts = process.ended_by_driver = False
        process.start(work, delay=self._start_delay())

    def _call(self, command, kind=control.Reached):
        while not self.member:
            sleep(0.01)
        return self.member.call(command, kind)

    def _launch(self, rank):
        self._ranks_left -= 1
        incarnation = 0 if self.stopping else self._call(control.Launch(rank), control.Incarnation).number
        self.stopping |= not incarnation  # An exception is never retried.
        if not self.stopping:
            self._start_worker(rank, incarnation)
            self._ranks_left += 1

    def _on_event(self, event):
        if isinstance(event, control.Roster) and self.job.launches_servers:
            for key in sorted(self._launched.keys() - event.incarnations.items()):
                process = self._launched.pop(key)
                world.after(self._start_delay(), None, lambda process: process.end(crash=True), process)
            for key in sorted(event.incarnations.items() - self._launched.keys()):
                self._launched[key] = self._start_server(*key)
        elif isinstance(event, control.Evicted) and event.incarnation in self._workers:
            world.after(self._start_delay(), None, lambda each: each.end(crash=True), self._workers[event.incarnation])

    def _drive(self):
        job = self.job
        if job.launches_servers:
            self._on_event(control.Roster({index: index + 1 for index in range(job.servers)}))
        else:
            for index in range(job.servers):
                self._start_server(None if index else 0)
        with self._expecting_loss():
            member = self.member = Membership(ENDPOINT, "driver")
            member.watcher.on_silence = lambda: self.coordinator_process.end(crash=True)
            member.view.listen(self._on_event)
            if self._has_model():
                self._train()
                self._check()
        self.training = False
        if self._is_lost():
            if "last copy" not in self._is_lost():
                raise Violation(f"the cluster is lost: {self._is_lost()}")
            self.counts["jobs that lost a last copy"] += 1
            _until(lambda: not (self.busy or world.living("worker") or world.living("server")))
        world.finished = True

    def _has_model(self):
        """A driver that launches the workers first waits for the resume, as `Cluster` does."""
        try:
            if self.resume and self.job.launches_workers:
                self._call(control.AwaitResume())
        except ph.OutOfMemory as error:
            self.note_failure(error, None)
            return False
        return True

    def _train(self):
        if self.job.launches_workers:
            self._call(control.StartRun(1000))
        for rank in range(self.job.workers):
            self._launch(rank) if self.job.launches_workers else self._start_worker(rank)
        _until(lambda: not (self._ranks_left or self.busy) or self._is_lost() or self.stopping)
        self.training = False
        if self.stopping:
            self._close()
            return
        _until(lambda: not self.busy)
        with self.saving():
            self._call(control.EndRun(failed=False))
            if self.job.saves:
                self.disk.require(self.reference.last_change, "after the run")
        if self.out_of_step:
            raise Violation(f"{self.out_of_step}, and the job ended with no error")
        missing = self.job.all_work - self.reference.now.done
        if missing and self.job.launches_workers and (self.job.tasks or not self.job.drops_steps):
            raise Violation(f"the job ended without {missing}")

    def _close(self):
        """Makes the calls of `Cluster.close`. The workers are ended only after the rounds have been halted."""
        for process in world.living("worker"):
            process.ended_by_driver, process.struck = not process.struck, True
            if not any(trainer.process is process for trainer in self.trainers.values()):
                process.ended_by_driver = False  # It may be joining, and then leaves the rounds before they are halted.
                process.end(crash=True)
        self._call(control.EndRun(failed=True))
        for process in world.living("worker"):
            process.end(crash=True)
        began = self.reference.last_change
        with self.saving():
            self._call(control.Checkpoint(delta=True))
            if self.job.saves:
                self.disk.require(began, "after the cluster was closed")
        _until(lambda: not self.busy)

    def _check(self):
        """Waits until the faults have passed and every lost replica is rebuilt."""

        def is_whole():
            state = self.coordinator.state
            if not self.job.launches_servers and len(world.living("server")) < len(state.migration.ring):
                self._start_server(None)
            replicas = [self.process_of(index) for each in state.servers.map.replica_servers for index in each]
            in_doubt = world.now < self.quiet_from or not all(each and each.alive for each in replicas)
            full = state.servers.map.replicas == self.job.replicas and not state.migration.attempt
            return full and not (in_doubt or state.journal_failure) and not state.saves.saves

        position = -1
        while position != self.coordinator.state.log.position or not is_whole():
            _until(lambda: is_whole() or self._is_lost())
            position = self.coordinator.state.log.position + 1
            self._call(control.GetStats(), control.Pong)  # All servers have then applied the log.
            self.member.view.check()
        map = self.coordinator.state.servers.map
        states = {index: self.servers[self.process_of(index)] for each in map.replica_servers for index in each}
        if any(state.has_snapshots or state.copier for state in states.values()):
            raise Violation("a server keeps a snapshot for ever")
        names = {frozenset(each.parameters.by_name) for state in states.values() for each in state.replicas.values()}
        if names != {frozenset(self.coordinator.state.catalog.specs)}:
            raise Violation(f"the servers have the parameters {names}")
        self.model = checks.check_replicas(map, states, self.reference)


def _until(condition):
    while not condition():
        sleep(0.02)

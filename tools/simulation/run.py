"""One run of a job: a driver that starts processes and replaces them, and a watch on the coordinator."""

import collections
import contextlib
import os

import msgspec

import paramhub as ph
from paramhub._cluster.state import file_in_memory
from paramhub._coordinator import service
from paramhub._coordinator.coordinator import Coordinator
from paramhub._coordinator.saves import CheckpointPolicy
from paramhub._coordinator.state import Started, State
from paramhub._messages import control, entries
from paramhub._server.service import Server
from paramhub._settings import ClusterConfig
from paramhub._wire.credentials import Credentials
from paramhub._wire.endpoint import Endpoint
from paramhub._wire.membership import Membership
from simulation import checks
from simulation.job import Operator, Trainer
from simulation.network import Listener
from simulation.reference import Reference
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
    def __init__(self, job):
        self.job, world.run_under_way = job, self
        self.config = ClusterConfig(job.workers, job.servers, job.sync, job.seed, "tcp", TIMEOUT, None, job.replicas)
        self.reference, self.last_action = Reference(job.min_count, job.expire_after), 0
        self.coordinator = self.model = None
        self.saved = None  # The driver's last save, with its position.
        self.files = collections.defaultdict(list)
        self.counts = collections.Counter()
        self.on_entry = lambda entry: None
        self.training, self.busy = True, 0  # `busy` counts the driver's threads that are at a call.
        self.servers = {}  # The state of each, by its process.
        self._workers, self._launched, self._ranks_left = {}, {}, job.workers
        self.quiet_from = 0.0  # Until then, a fault may still cost a process its membership.
        self.member, self._operator, self._operating = None, None, False
        policy = CheckpointPolicy("/saves", 3, 2, 0.05 if job.saves == "deltas" else None) if job.saves else None
        self._first = msgspec.msgpack.encode(State.first(self.config, policy, "seed", job.launches_servers))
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

    def check_save(self, model):
        for save in self.coordinator.state.saves.saves:
            if save.model and save.model.parts == model.parts:
                checks.check_save(model, self.files[model.parts], save.snapshot, self.reference)
                self.counts["saves"] += 1
                self.saved = (model, save.snapshot) if save.kind == "save" else self.saved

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
            if self.job.launches_servers and not any(each.struck for each in world.processes.values()):
                raise Violation(f"a resize failed with no fault: {error}") from None

    def operate(self):
        if not self._operating and "ledger" in self.coordinator.state.catalog.specs:
            self._operating = True
            self._operator = self._operator or Operator(self)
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
        process.start(
            service.coordinate, self._listener, _JOURNAL, ENDPOINT.credentials, first, None, delay=self._start_delay()
        )

    def _start_server(self, index, ticket=0):
        def serve():
            # Server groups have no place for a spare.
            with contextlib.suppress(ph.ClusterLost, *[ValueError] * (self.config.server_groups > 1)):
                server = Server(ENDPOINT, index, ticket=ticket)
                self.servers[process] = server._running.state
                try:
                    server.wait()
                except ph.ClusterLost as lost:
                    world.note("ends with", lost)
                    process.retired = str(lost) == control.RETIRED
            process.end()

        def ended():
            if ticket:
                self.in_driver(self._call, control.ServerEnded(index, ticket, "it ended"), delay=self._start_delay())
            elif not (process.retired or self._is_lost()):
                first = self.coordinator and self.coordinator.state.servers.servers.get(0)
                self._start_server(index if first and not first.process.pid else None)

        process = world.new_process("server")
        process.on_exit, process.retired = ended, False
        process.start(serve, delay=self._start_delay())
        return process

    def _start_worker(self, rank, ticket=0):
        def work():
            with self._expecting_loss():
                with ph.Worker(patient, rank, ticket) as worker:
                    Trainer(self, worker).train()
                    process.leaves = True
                sleep(world.log_uniform(1e-3, 0.03))
                process.returned = True
            process.end()

        def ended():
            self.counts["workers lost"] += not process.returned
            if process.returned or self._is_lost() or not (ticket or (not process.leaves and world.rng.random() < 0.5)):
                self._ranks_left -= 1
            elif ticket:
                self.in_driver(self._launch, rank, delay=self._start_delay())
            else:
                self._start_worker(rank)

        patient = Endpoint(ENDPOINT.address, ENDPOINT.credentials, 60.0, patient=not ticket)
        process = self._workers[ticket] = world.new_process("worker")
        process.on_exit, process.returned = ended, False
        process.start(work, delay=self._start_delay())

    def _call(self, command, kind=control.Reached):
        while not self.member:
            sleep(0.01)
        return self.member.call(command, kind)

    def _launch(self, rank):
        self._ranks_left -= 1
        self._start_worker(rank, self._call(control.Launch(rank), control.Ticket).number)
        self._ranks_left += 1

    def _on_event(self, event):
        if isinstance(event, control.Roster) and self.job.launches_servers:
            for key in sorted(self._launched.keys() - event.tickets.items()):
                process = self._launched.pop(key)
                world.after(self._start_delay(), None, lambda process: process.end(crash=True), process)
            for key in sorted(event.tickets.items() - self._launched.keys()):
                self._launched[key] = self._start_server(*key)
        elif isinstance(event, control.Evicted) and event.ticket in self._workers:
            world.after(self._start_delay(), None, lambda each: each.end(crash=True), self._workers[event.ticket])

    def _drive(self):
        job = self.job
        if job.launches_servers:
            self._on_event(control.Roster({index: index + 1 for index in range(job.servers)}))
        else:
            for index in range(job.servers):
                self._start_server(None if index else 0)
        with self._expecting_loss():
            member = self.member = Membership(ENDPOINT, "driver")
            member.on_silence = lambda: self.coordinator_process.end(crash=True)
            member.listen(self._on_event)
            self._train()
            self._check()
        self.training = False
        if self._is_lost():
            if "last copy" not in self._is_lost():
                raise Violation(f"the cluster is lost: {self._is_lost()}")
            self.counts["jobs that lost a last copy"] += 1
            _until(lambda: not (self.busy or world.living("worker") or world.living("server")))
        world.finished = True

    def _train(self):
        if self.job.launches_workers:
            self._call(control.StartRun(1000))
        for rank in range(self.job.workers):
            self._launch(rank) if self.job.launches_workers else self._start_worker(rank)
        _until(lambda: not (self._ranks_left or self.busy) or self._is_lost())
        self.training = False
        _until(lambda: not self.busy)
        self._call(control.EndRun(failed=False))

    def _check(self):
        """Waits until the faults have passed and every lost replica is rebuilt."""

        def is_whole():
            state = self.coordinator.state
            if not self.job.launches_servers and len(world.living("server")) < len(state.migration.ring):
                self._start_server(None)
            holders = [self.process_of(index) for each in state.servers.map.holders for index in each]
            in_doubt = world.now < self.quiet_from or not all(each and each.alive for each in holders)
            full = state.servers.map.replicas == self.job.replicas and not state.migration.attempt
            return full and not in_doubt and not state.saves.saves

        position = -1
        while position != self.coordinator.state.log.position or not is_whole():
            _until(lambda: is_whole() or self._is_lost())
            position = self.coordinator.state.log.position + 1
            self._call(control.GetStats(), control.Pong)  # All servers have then applied the log.
            self.member.check()
        map = self.coordinator.state.servers.map
        states = {index: self.servers[self.process_of(index)] for each in map.holders for index in each}
        if any(state.has_snapshots or state.filler for state in states.values()):
            raise Violation("a server keeps a snapshot for ever")
        names = {frozenset(each.parameters.by_name) for state in states.values() for each in state.replicas.values()}
        if names != {frozenset(self.coordinator.state.catalog.specs)}:
            raise Violation(f"the servers have the parameters {names}")
        self.model = checks.check_replicas(map, states, self.reference)


def _until(condition):
    while not condition():
        sleep(0.02)

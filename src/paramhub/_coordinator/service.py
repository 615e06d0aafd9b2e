"""The coordinator's process: it hands each message to the part that it concerns."""

import socket
from pathlib import Path

from paramhub._checkpoint.manifest import Model
from paramhub._coordinator.catalog import Catalog
from paramhub._coordinator.log import Log
from paramhub._coordinator.loop import Loop, Peer
from paramhub._coordinator.members import Member, Members, startup_ticks
from paramhub._coordinator.run import Parts, Run, Tally
from paramhub._coordinator.saves import Saves, Then
from paramhub._errors import AuthenticationError, ClusterLost, Error, Failure
from paramhub._messages import control
from paramhub._settings import Checkpoints, ClusterConfig
from paramhub._spec import Change
from paramhub._wire.credentials import Credentials
from paramhub._wire.sockets import Acceptor


def coordinate(
    listener: int,
    credentials: Credentials,
    config: ClusterConfig,
    launched_servers: int,
    checkpoints: Checkpoints | None,
    resume: tuple[Path, Model] | None,
) -> None:
    """Serves on an inherited socket until the process is ended. Servers past `launched_servers` may take their time."""
    loop = Loop()
    coordinator = _Coordinator(loop, config, launched_servers, checkpoints, resume)
    Acceptor(credentials, lambda channel: loop.adopt(channel, coordinator.handle)).open(socket.socket(fileno=listener))
    loop.run(config.tick, coordinator.tick)


class _Coordinator:
    def __init__(
        self,
        loop: Loop,
        config: ClusterConfig,
        launched_servers: int,
        checkpoints: Checkpoints | None,
        resume: tuple[Path, Model] | None,
    ) -> None:
        self._config, self._launched_servers, self._resumed = config, launched_servers, resume is not None
        self._members = Members(config)
        self._log = Log(config, self._members)
        self._catalog = Catalog(config, self._log)
        self._saves = Saves(config, checkpoints, loop, self._log, self._catalog)
        self._parts = Parts(config, self._members, self._log, self._catalog, self._saves, Tally())
        self._run: Run | None = None
        self._ticks = 0
        if resume:
            self._saves.resume(*resume)

    def tick(self) -> None:
        self._members.tick()
        if self._run:
            self._run.tick()
        self._ticks += 1
        if self._ticks == startup_ticks(self._config):
            for index in self._log.absent():
                if index < self._launched_servers:
                    self._log.lose(index, f"it did not join within {self._ticks * self._config.tick:.0f} s")

    def handle(self, peer: Peer, message: control.ToCoordinator) -> None:
        try:
            if isinstance(message, control.Call):
                self._call(peer, message)
            else:
                self._open(peer, message)
        except (Error, ValueError, KeyError) as error:
            peer.send(Failure.of(error))

    def _member(self, number: int) -> Member:
        if self._log.lost:
            raise ClusterLost(self._log.lost)
        return self._members.living(number)

    def _open(self, peer: Peer, message: control.ToCoordinator) -> None:
        if self._log.lost:
            raise ClusterLost(self._log.lost)
        match message:
            case control.Heartbeat():
                self._member(message.member).heartbeat = peer
                peer.send(control.Reached(0))
                peer.stop_reading()
                return
            case control.Follow():
                self._log.follow(peer, self._member(message.member))
                return
            case control.JoinServer():
                peer.send(self._log.join(peer, message))
            case control.JoinWorker():
                peer.send(self._run_for(message).join(peer, message))
            case control.JoinDriver() if peer.privileged:
                peer.send(control.Joined(self._members.add("driver", 0, peer, lambda *_: None).number, self._config))
            case _:
                raise ValueError(f"{type(message).__name__} is out of place")
        if self._log.ready:
            peer.send(self._log.addresses())

    def _run_for(self, hello: control.JoinWorker) -> Run:
        run = self._run
        if run and (hello.ticket or not run.over or (self._saves.checkpoints and not run.launched)):
            return run
        return self._start_run(None)

    def _start_run(self, restarts: int | None) -> Run:
        if self._run:
            if self._run.occupied or (self._run.launched and not self._run.over):
                raise ValueError("cannot start a run while workers of another are connected")
            if self._saves.checkpoints:
                raise ValueError("a cluster with checkpoints allows one run; start a new Cluster to go on")
            self._run.end(failed=False)
            self._saves.steps[:] = [0] * self._config.workers
        self._run = Run(self._parts, restarts, self._resumed)
        return self._run

    def _call(self, peer: Peer, call: control.Call) -> None:
        command = call.command
        if isinstance(command, control.GetStatus):
            absent = [control.Process(None, None, alive=False)] * self._config.workers
            peer.send(
                control.Status(self._log.round, self._log.processes(), self._run.processes() if self._run else absent)
            )
        elif isinstance(command, control.GetStats):
            self._send_stats(peer)
        elif isinstance(command, control.DriverCommand):
            if not peer.privileged:
                raise AuthenticationError(f"only the driver may ask for {type(command).__name__}")
            self._member(call.member)
            self._drive(peer, command)
        else:
            self._serve(peer, self._member(call.member), command)

    def _serve(self, peer: Peer, member: Member, command: control.Command) -> None:
        """The calls of workers, and those that the driver shares with them."""
        run, log, catalog = self._run if self._run and self._run.has(member) else None, self._log, self._catalog
        if not (run or peer.privileged):  # the servers have forgotten it, and what it staged
            raise ClusterLost(f"{member.name} has no part in the run")
        catalog.require(getattr(command, "changes", ()))
        match command:
            case control.Commit() if run:
                catalog.require(command.names)
                return run.commit(member, peer, command)
            case control.Barrier() if run:
                return run.barrier(member, peer, command.changes)
            case control.Leave() if run:
                return run.leave(member, command, self._answering(peer))
            case control.Open() if run and command.wait and command.name not in catalog.specs:
                return run.await_name(member, peer, command.name)
            case control.Open():
                catalog.require([command.name] if command.wait else [])
                return peer.send(self._opened(command.name, member, command.declared))
            case control.Declare():
                return peer.send(self._declare(member, command))
            case control.Begin():
                if run:
                    run.begin(member)
            case control.Run():
                log.level_copies()
                log.append(control.Perform((member.number, command.stage)))
            case control.Abandon():
                log.append(control.Discard((member.number, command.stage)))
            case control.Set():
                catalog.configure(command.changes)
            case _:
                raise ValueError(f"only a worker may ask for {type(command).__name__}")
        return peer.send(control.Reached(log.position))

    def _drive(self, peer: Peer, command: control.DriverCommand) -> None:
        answer = self._answering(peer)
        match command:
            case control.Launch() if self._run:
                return peer.send(self._run.launch(command.rank))
            case control.SaveModel():
                return self._saves.save(Path(command.path), answer)
            case control.LoadModel():
                # With a step there is a round, so a script that follows the advice is never refused.
                if self._resumed and any(self._saves.steps) and not (self._run and self._run.over):
                    raise ValueError(
                        "this cluster has resumed from a checkpoint, whose training a load would undo; "
                        "to load only at the first start, write `if not cluster.status().round: cluster.load(path)`"
                    )
                return self._saves.load(Path(command.path), answer)
            case control.AwaitResume():
                return self._saves.await_resume(answer)
            case control.EndRun() if self._run:
                self._run.end(command.failed)
                if not command.failed:
                    return self._saves.checkpoint(answer)
            case control.StartRun():
                self._start_run(command.restarts)
            case control.ServerEnded():
                self._log.lose(command.index, command.cause)
            case control.Publish():
                self._log.append(command)
        return answer(None)

    def _answering(self, peer: Peer) -> Then:
        return lambda failure: peer.send(failure or control.Reached(self._log.position))

    def _opened(self, name: str, member: Member, declared: Change | None) -> control.Opened:
        spec = self._catalog.specs.get(name)
        news = bool(spec and declared and self._catalog.is_news(name, member.rank, declared))
        return control.Opened(self._log.position, spec, news)

    def _declare(self, member: Member, command: control.Declare) -> control.Opened:
        spec, key = command.spec, (member.number, command.stage)
        if spec.name in self._catalog.specs:
            self._log.append(control.Discard(key))
        else:
            self._catalog.check(spec)
            self._log.append(control.Perform(key))
            self._catalog.add(spec)
        return self._opened(spec.name, member, Change(spec.rule.settings))

    def _send_stats(self, peer: Peer) -> None:
        def send() -> None:
            peer.send(control.Recorded(0, self._members.record() + self._parts.tally.record()))

        if self._log.lost or not self._log.ready:
            send()
        else:
            self._log.ask(control.Confirm(), lambda _: self._members.collect(self._members.alive.values(), send))

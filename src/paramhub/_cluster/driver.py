"""The driver's side of a cluster: it keeps the coordinator and the servers running, sends them code, and stops them."""

import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from msgspec import structs

from paramhub._checkpoint import folder
from paramhub._checkpoint.claim import RENEW_SECONDS
from paramhub._cluster import jobs, signals
from paramhub._cluster.coordinator import CoordinatorProcess
from paramhub._cluster.processes import CLOSED, Processes, Servers
from paramhub._cluster.state import StateFolder, file_in_memory
from paramhub._coordinator.catalog import Catalog
from paramhub._coordinator.log import Log
from paramhub._coordinator.outbox import Outbox
from paramhub._coordinator.saves import CheckpointPolicy
from paramhub._coordinator.state import State
from paramhub._core import code, limits
from paramhub._core.errors import CheckpointError, ClusterLost, Error
from paramhub._core.settings import Checkpoints, ClusterConfig
from paramhub._engines import Engine
from paramhub._protocol import control, entries
from paramhub._protocol.saved import Model, Source
from paramhub._transport.credentials import Credentials
from paramhub._transport.endpoint import Endpoint, call_once
from paramhub._transport.membership import Membership
from paramhub._transport.sockets import bind, join_address, split_address

_A = TypeVar("_A", bound=control.Answer)
_log = logging.getLogger("paramhub.driver")
_CLOSING_SECONDS = 2.0  # A coordinator that takes longer to answer is stopped without a word to the members.


def new_credentials() -> Credentials:
    return Credentials(secrets.token_hex(24), secrets.token_bytes(32))


@dataclass(frozen=True)
class ByHand:
    """For `paramhub serve`, whose servers join by themselves."""

    listen: str
    state: StateFolder | None = None
    init_from: str | None = None
    public_host: str | None = None  # The name in a user's certificate.


class Driver:
    """Starts the coordinator and, unless `by_hand`, the servers. It waits for them only if they resume.

    With `by_hand`, call `await_resume` once the servers have joined.
    """

    def __init__(
        self,
        config: ClusterConfig,
        checkpoints: Checkpoints | None,
        engine: Engine,
        credentials: Credentials,
        by_hand: ByHand | None = None,
    ) -> None:
        self.config, self.engine, self.processes = config, engine, Processes(engine)
        self.on_event: Callable[[control.Evicted | control.Lost], None] = lambda _: None
        self.resumed = False  # From a checkpoint, or from the journal of an earlier `serve`.
        self.loss_raised = False  # Whether training has ended with `ClusterLost`, so that closing need not report it.
        self._pid = os.getpid()
        self._published: dict[str, int] = {}  # The hash of the code that was last sent under each key.
        self._closing = threading.Lock()  # It is taken once, and never released.
        self._run_finished = False
        self._servers: Servers | None = None
        self._claim: folder.Claim | None = None
        self._opened = contextlib.ExitStack()  # It closes in reverse, even if one step is interrupted.
        try:
            _open_standard_streams()
            if checkpoints:
                self._opened.enter_context(signals.sigterm_raising())
            self._opened.callback(self._release_folder)
            self._opened.callback(self.processes.close)
            first = self._start_coordinator(checkpoints, credentials, by_hand)
            if not by_hand:
                incarnations = {index: server.incarnation for index, server in first.servers.servers.items()}
                self._servers = Servers(self.processes, self.public_endpoint, control.Roster(incarnations))
            self._join()
            if not first.persistent:  # Otherwise the members wait for the next `serve`, unless they are told to stop.
                self._opened.callback(self.shut_down, CLOSED)
            code.watch(self._publish_if_open)
            if self.resumed and not by_hand:
                self.await_resume()
        except BaseException:
            self.close()
            raise

    def call(self, command: control.Command, kind: type[_A]) -> _A:
        return self.membership.call(command, kind)

    def await_resume(self) -> None:
        """Waits until the servers have read the newest checkpoint, if there is one."""
        self.call(control.AwaitResume(), control.Reached)

    def serve_metrics(self, address: str) -> None:
        """Serves Prometheus until `close`."""
        from paramhub._cluster import metrics

        bound = self._opened.enter_context(metrics.serving(address, self.endpoint))
        _log.info("metrics are at http://%s/metrics", bound)

    def finish_run(self) -> None:
        """Ends a run whose workers have all returned. That writes its last checkpoint."""
        self.call(control.EndRun(failed=False), control.Reached)
        self._run_finished = True

    def save_last_checkpoint(self, interrupt: BaseException, stop_workers: bool = True) -> None:
        """Ends the run and writes a checkpoint, after a signal has raised `interrupt`. Further signals are ignored.

        Without `stop_workers`, it saves only if no worker is connected, and workers may connect again afterwards.
        Each `with` block that the interrupt leaves may call this: a note on the interrupt shows that it is done.
        """
        if not (root := self._open_folder()):
            return
        note = f"The checkpoints in {root} are up to date."
        if note in getattr(interrupt, "__notes__", ()):
            return
        with signals.ignored_while_saving():
            if stop_workers:  # This halts the rounds, so that none closes with only some of the workers.
                self.call(control.EndRun(failed=True), control.Reached)
            elif any(worker.alive for worker in self.call(control.GetStatus(), control.Status).workers):
                return
            if not self._run_finished:
                self.call(control.EndRun(failed=False), control.Reached)
            self.call(control.Checkpoint(delta=True), control.Reached)  # The driver makes changes outside runs too.
            interrupt.add_note(note)

    def save_before_closing(self, leaving_with: BaseException | None = None) -> None:
        """Ends any run, and returns once the folder of checkpoints holds every applied change, or raises.

        If `leaving_with` is the job's own failure, it is not hidden: the failure to save is only logged.
        """
        try:
            self._save_last_changes(leaving_with)
        except CheckpointError as error:
            if not isinstance(leaving_with, Error):
                raise
            _log.warning("the last changes were not saved: %s", error)

    def publish(self, definition: code.Definition) -> None:
        """Sends a rule or function to the servers, unless they have it as it is now."""
        if definition.built_in:
            return
        from paramhub._cluster import pickling

        try:
            pickled, problem = pickling.dumps(definition), ""
            if len(pickled) > limits.HEADER_BYTES // 2:
                raise ValueError(
                    f"together with the values that it captures, it has {len(pickled):,} bytes, past the limit"
                )
        except Exception as error:  # This is reported only if the definition is used.
            pickled, problem = b"", f"{type(error).__name__}: {error}"
        if self._published.get(definition.key) != hash((pickled, problem)):
            signature = self.endpoint.credentials.sign(definition.key.encode(), pickled, problem.encode())
            self.call(entries.Publish(definition.key, pickled, problem, signature), control.Reached)
            self._published[definition.key] = hash((pickled, problem))

    def shut_down(self, cause: str) -> None:
        """Ends the cluster for every member, so that none waits for a new coordinator."""
        endpoint = self._impatient_endpoint()
        with contextlib.suppress(ClusterLost):
            self.membership.view.check()
            call_once(endpoint, control.GetStatus(), control.Status)  # A member's call would outwait a frozen one.
            with contextlib.suppress(ClusterLost):
                self.call(control.Shutdown(cause), control.Reached)
            call_once(endpoint, control.GetStatus(), control.Status)  # Once it answers, it has told everyone.
        self.membership.close(cause)

    def save_and_close(self) -> None:
        with contextlib.closing(self):
            self.save_before_closing()

    def close(self) -> None:
        if self._pid == os.getpid() and self._closing.acquire(blocking=False):
            self._opened.close()

    def _open_folder(self) -> str | None:
        """The folder of checkpoints as messages show it, unless there is none or this process may not write to it."""
        is_open = not self._closing.locked() and self._pid == os.getpid()
        return folder.shown(self._claim.root) if self._claim and is_open else None

    def _save_last_changes(self, leaving_with: BaseException | None) -> None:
        if not (root := self._open_folder()):
            return
        try:
            if isinstance(leaving_with, signals.INTERRUPTS):
                self.save_last_checkpoint(leaving_with)
            try:
                self.call(control.EndRun(failed=True), control.Reached)  # Workers may still be connected.
                self.call(control.Checkpoint(delta=True), control.Reached)
            except signals.INTERRUPTS as interrupt:
                self.save_last_checkpoint(interrupt)
                raise
        except ClusterLost as lost:
            if not self.loss_raised and self._lacks_changes():
                raise CheckpointError(f"{root} lacks the changes since its last checkpoint, as {lost}") from None

    def _lacks_changes(self) -> bool:
        """Asks the coordinator of a lost cluster. If that is gone too, nobody knows that the folder is up to date."""
        try:
            return call_once(self._impatient_endpoint(), control.GetSummary(), control.Summary).unsaved
        except ClusterLost:
            return True

    def _impatient_endpoint(self) -> Endpoint:
        return replace(self.endpoint, timeout=min(self.config.timeout, _CLOSING_SECONDS))

    def _start_coordinator(
        self, checkpoints: Checkpoints | None, credentials: Credentials, by_hand: ByHand | None
    ) -> State:
        state, policy, resume = by_hand.state if by_hand else None, None, None
        if checkpoints:
            root = folder.absolute(checkpoints.path)
            policy = CheckpointPolicy(root, checkpoints.every, checkpoints.keep, checkpoints.delta_seconds)
        first = State.first(self.config, policy, secrets.token_hex(16), launched=not by_hand, persistent=bool(state))
        listen = by_hand.listen if by_hand else join_address(self.engine.bind_host, 0)
        if state and (last_port := state.recover(first)):
            host, port = split_address(listen)
            self.resumed, listen = True, join_address(host, port or last_port)
        self._claim = folder.Claim(policy.root) if policy else None
        if self._claim and not self.resumed:
            self.resumed = bool(resume := _newest_checkpoint(self._claim, self.config))
        if by_hand and by_hand.init_from and not self.resumed:
            resume = _initial_model(by_hand.init_from)
        for parameter in resume[1].parameters if resume else ():  # Nothing else checks them against this sync mode.
            Catalog(first.catalog, self.config, Log(first.log, Outbox())).check(parameter.spec)

        listener = self._opened.enter_context(bind(listen))
        host, port = listener.getsockname()[:2]
        address = join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
        # `serve` calls the bound address, as the public one may be behind NAT. Its certificate names the latter.
        names = {address: by_hand.public_host} if by_hand and by_hand.public_host else {}
        credentials = replace(credentials, tls_names=names, encrypt=self.config.encrypt)
        self.endpoint = Endpoint(address, credentials, max(self.config.timeout, limits.STARTUP_SECONDS))
        # The driver uses `endpoint`, as it may be unable to reach itself at the address that others use.
        self.public_endpoint = replace(self.endpoint, address=join_address(self.engine.host, port))
        if state:
            state.keep_port(port)
        journal = state.journal if state else (file_in_memory(self._opened), file_in_memory(self._opened))
        job = jobs.pack(jobs.coordinate, listener.fileno(), journal, credentials, first, resume)
        self._coordinator = CoordinatorProcess(listener, journal, job)
        self._opened.callback(self._coordinator.close)
        return first

    def _join(self) -> None:
        try:
            self.membership = membership = Membership(self.endpoint, "driver")
        except ClusterLost as lost:
            raise ClusterLost(self._coordinator.failure or str(lost)) from None
        self._opened.callback(membership.close, CLOSED)
        self._coordinator.on_failure = membership.close
        membership.watcher.on_silence = lambda: self._coordinator.kill(f"it was silent for {self.config.timeout:g} s")
        membership.view.listen(self._hand_on)
        if self._servers:
            _in_thread(self._servers.supervise, membership)
        if self._claim:
            _in_thread(self._watch_folder, self._claim)

    def _hand_on(self, event: control.Event) -> None:
        if isinstance(event, control.Roster | control.Lost) and self._servers:
            self._servers.events.put(event)
        if isinstance(event, control.Evicted | control.Lost):
            self.on_event(event)

    def _watch_folder(self, claim: folder.Claim) -> None:
        """Ends the cluster if another job has taken its folder of checkpoints, as both would write there."""
        try:
            while not self.membership.view.wait_for(lambda: False, RENEW_SECONDS):
                claim.check()
        except CheckpointError as error:
            self.shut_down(str(error))
        except ClusterLost:
            pass

    def _release_folder(self) -> None:
        if self._claim:
            self._claim.close()

    def _publish_if_open(self, definition: code.Definition) -> None:
        with contextlib.suppress(ClusterLost):  # A lost cluster must not make a function's definition fail.
            self.membership.view.check()
            self.publish(definition)


def _in_thread(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, name="paramhub supervisor", daemon=True).start()


def _open_standard_streams() -> None:
    """Opens /dev/null as each of descriptors 0 to 2 that is closed, as they may be in a daemon.

    Otherwise a socket would get that number, and a child process would replace it with its own standard stream.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _newest_checkpoint(claim: folder.Claim, config: ClusterConfig) -> tuple[Source, Model] | None:
    found = claim.newest()
    if found and len(found[1].steps) != config.workers and not (found[1].tasks or found[1].batches):
        raise CheckpointError(
            f"{folder.shown(found[0].path)} holds the steps of {len(found[1].steps)} workers, and cannot resume with "
            f"workers={config.workers}, as its run did not use worker.tasks or batches; to go on from its values, load "
            "it, with another folder for checkpoints"
        )
    return found


def _initial_model(path: str) -> tuple[Source, Model]:
    """A model to resume from, without its progress. That loads it before any worker can declare a parameter."""
    source, model = folder.read(folder.absolute(path))
    return source, structs.replace(model, steps=[], tasks={}, batches=[], lineage=None)

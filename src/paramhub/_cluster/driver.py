"""The driver's side of a cluster: it starts the coordinator and the servers, sends them code, and stops them."""

import contextlib
import functools
import os
import secrets
import threading
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from paramhub import _code, _limits
from paramhub._checkpoint import manifest
from paramhub._cluster import jobs, signals
from paramhub._engines import Engine, Process, Role
from paramhub._engines.local import LocalProcess, ProcessOptions
from paramhub._errors import CheckpointError, ClusterLost
from paramhub._messages import control
from paramhub._settings import Checkpoints, ClusterConfig
from paramhub._wire.credentials import Credentials
from paramhub._wire.membership import Endpoint, Membership
from paramhub._wire.sockets import bind, join_address

_A = TypeVar("_A", bound=control.Answer)


def new_credentials() -> Credentials:
    return Credentials(secrets.token_hex(24), secrets.token_bytes(32))


class Driver:
    """Starts the coordinator and `launched_servers` of the servers, by default all. It does not wait for them.

    If it starts only some, call `await_resume` once the others have joined.
    """

    def __init__(
        self,
        config: ClusterConfig,
        checkpoints: Checkpoints | None,
        engine: Engine,
        credentials: Credentials,
        listen: str | None = None,
        launched_servers: int | None = None,
    ) -> None:
        self.config, self.engine = config, engine
        self._pid = os.getpid()
        self._processes: set[Process] = set()
        self._published: dict[str, int] = {}  # The hash of the code that was last sent under each key.
        self._lock = threading.RLock()
        self._closed = self._run_finished = False
        _open_standard_streams()
        try:
            checkpoints = checkpoints and structs.replace(checkpoints, path=absolute(checkpoints.path))
            self._checkpoints = checkpoints
            resume = checkpoints and _newest_checkpoint(Path(checkpoints.path), config)
            servers = config.servers if launched_servers is None else launched_servers
            with bind(listen or join_address(engine.bind_host, 0)) as listener:
                host, port = listener.getsockname()[:2]
                address = join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
                self.endpoint = Endpoint(address, credentials, max(config.timeout, _limits.STARTUP_SECONDS))
                # The driver uses `endpoint`, as it may be unable to reach itself at the address that others use.
                self.public_endpoint = replace(self.endpoint, address=join_address(engine.host, port))
                job = jobs.pack(jobs.coordinate, listener.fileno(), credentials, config, servers, checkpoints, resume)
                options = ProcessOptions(pass_fds=(listener.fileno(),))
                self._coordinator = LocalProcess("paramhub coordinator", job, options=options)
            started = [
                self.start("server", index, jobs.pack(jobs.serve, self.public_endpoint, index))
                for index in range(servers)
            ]
            self.membership = Membership(self.endpoint, control.JoinDriver())
            for index, process in enumerate(started):
                process.outcome.add_done_callback(functools.partial(self._server_ended, index))
            _code.watch(self._publish_if_open)
            self._resumes = bool(resume)
            if servers == config.servers:
                self.await_resume()
        except BaseException:
            self.close()
            raise

    def call(self, command: control.Command, kind: type[_A]) -> _A:
        return self.membership.call(command, kind)

    def await_resume(self) -> None:
        """Waits until the servers have read the newest checkpoint, if there is one."""
        if self._resumes:
            self.call(control.AwaitResume(), control.Reached)

    def finish_run(self) -> None:
        """Ends a run whose workers have all returned. That writes its last checkpoint."""
        self.call(control.EndRun(failed=False), control.Reached)
        self._run_finished = True

    def save_last_checkpoint(self, interrupt: BaseException, stop_workers: bool = True) -> None:
        """Ends the run and writes a checkpoint, after a signal has raised `interrupt`. Further signals are ignored.

        Without `stop_workers`, it saves only if no worker is connected, and workers may connect again afterwards.
        Each `with` block that the interrupt leaves may call this: a note on the interrupt shows that it is done.
        """
        if not self._checkpoints or self._run_finished or self._closed or self._pid != os.getpid():
            return
        note = f"The checkpoints in {self._checkpoints.path} are up to date."
        if note in getattr(interrupt, "__notes__", ()):
            return
        with signals.ignored_while_saving():
            if stop_workers:  # This halts the rounds, so that none closes with only some of the workers.
                self.call(control.EndRun(failed=True), control.Reached)
            elif any(worker.alive for worker in self.call(control.GetStatus(), control.Status).workers):
                return
            self.call(control.EndRun(failed=False), control.Reached)
            interrupt.add_note(note)

    def start(self, role: Role, index: int, job: bytes) -> Process:
        with self._lock:
            if self._closed:
                raise ClusterLost("the cluster is closed")
            self._processes.add(process := self.engine.start(role, index, job))
        return process

    def stop(self, process: Process, grace: float = 0) -> None:
        process.stop(grace)
        self._processes.discard(process)

    def publish(self, definition: _code.Definition) -> None:
        """Sends a rule or function to the servers, unless they have it as it is now."""
        if definition.built_in:
            return
        from paramhub._cluster import pickling

        try:
            pickled, problem = pickling.dumps(definition), ""
            if len(pickled) > _limits.HEADER_BYTES // 2:
                raise ValueError(f"with the values that it uses it has {len(pickled):,} bytes, past the limit")
        except Exception as error:  # This is reported only if the definition is used.
            pickled, problem = b"", f"{type(error).__name__}: {error}"
        if self._published.get(definition.key) != hash((pickled, problem)):
            signature = self.endpoint.credentials.sign(definition.key.encode(), pickled, problem.encode())
            self.call(control.Publish(definition.key, pickled, problem, signature), control.Reached)
            self._published[definition.key] = hash((pickled, problem))

    def close(self) -> None:
        with self._lock:
            if self._closed or self._pid != os.getpid():
                return
            self._closed = True
        with contextlib.ExitStack() as stopping:  # The steps run in reverse, even if one is interrupted.
            stopping.callback(self.engine.close)
            for process in list(self._processes):
                stopping.callback(process.stop)
            if hasattr(self, "_coordinator"):
                stopping.callback(self._coordinator.stop)
            if hasattr(self, "membership"):
                self.membership.close("the cluster is closed")

    def _publish_if_open(self, definition: _code.Definition) -> None:
        with contextlib.suppress(ClusterLost):  # A lost cluster must not make a function's definition fail.
            self.membership.check()
            self.publish(definition)

    def _server_ended(self, index: int, outcome: Future[bytes | str]) -> None:
        """Tells the coordinator, which cannot see the death of a server that has not joined yet."""
        cause = outcome.result()
        with contextlib.suppress(ClusterLost):
            self.call(control.ServerEnded(index, cause if isinstance(cause, str) else "it stopped"), control.Reached)


def absolute(path: "str | os.PathLike[str]") -> str:
    """Paths are sent as absolute ones, as other processes may have other working directories."""
    if not os.fspath(path):
        raise ValueError("the path is empty")
    return str(Path(path).expanduser().resolve())


def _open_standard_streams() -> None:
    """Opens /dev/null as each of descriptors 0 to 2 that is closed, as they may be in a daemon.

    Otherwise a socket would get that number, and a child process would replace it with its own standard stream.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _newest_checkpoint(folder: Path, config: ClusterConfig) -> tuple[Path, manifest.Model] | None:
    with manifest.naming(folder, "write checkpoints to"):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("Permission denied")
        if (folder / manifest.MANIFEST).exists():  # `ph.load` would open that model and not the newest checkpoint.
            raise CheckpointError(f"cannot write checkpoints to {folder}: it holds a saved model; give another folder")
        if not (found := manifest.checkpoints(folder)):
            return None
    parts, model = manifest.read(found[-1])
    if len(model.steps) != config.workers:
        raise CheckpointError(
            f"{found[-1]} holds the steps of {len(model.steps)} workers, and cannot resume with "
            f"workers={config.workers}; to go on from its values, load it, with another folder for checkpoints"
        )
    return parts, model

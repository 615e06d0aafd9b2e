"""`Cluster`, the driver's public interface."""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from paramhub._checkpoint import folder, reading
from paramhub._cluster import signals
from paramhub._cluster.driver import Driver, new_credentials
from paramhub._cluster.processes import CLOSED
from paramhub._core import limits
from paramhub._core.errors import ClusterLost
from paramhub._core.settings import BSP, BalanceCheck, Checkpoints, ClusterConfig, MemorySettings, Sync
from paramhub._engines import Ray, open_engine
from paramhub._protocol import control
from paramhub._stats import Record, Stats
from paramhub._transport.endpoint import call_once

if TYPE_CHECKING:  # These import Numba, which a driver that only runs and saves does not need.
    from paramhub._client.router import Router
    from paramhub._client.session import Session
    from paramhub._client.worker import Worker

_T = TypeVar("_T")
_A = TypeVar("_A", bound=control.Answer)


class Cluster:
    """Starts a coordinator and `servers` server processes, for `workers` workers. Use it in a `with` block.

    `sync` is how workers wait for each other. `seed` decides the tables' initial rows. `transport="auto"` shares memory
    within a host; "tcp" never does. A process that is silent for `timeout` seconds counts as dead; one that only
    computes for long is not silent. `replicas` servers hold each shard: losing fewer than that loses no step, and a
    lost server or coordinator is replaced. With `checkpoints`, the cluster saves as it goes, when it closes and on
    Ctrl-C or SIGTERM; it resumes by itself, and allows one run. `metrics` is a `HOST:PORT` to serve Prometheus on, over
    plain HTTP and with no token. Connections between hosts use TLS, with nothing to set up; `encrypt=False` saves its
    CPU time on a trusted network.

    `memory_limit` is what each server may use for parameters, in bytes or as in "8GB". By default it is what the system
    allows. Past it, cold rows move to files in `spill_dir` on each server's own disk, which changes no result. Without
    a `spill_dir`, a step that would pass the limit raises `OutOfMemory`.

    `engine` is what starts the processes. "ray" and "spark" use the active session, and leave it running, or else start
    one and end it. Each worker and server takes a slot there, and too few is a `ValueError`. See `Ray` for GPUs.
    """

    def __init__(
        self,
        workers: int = 2,
        servers: int = 1,
        sync: Sync = BSP(),  # noqa: B008
        *,
        engine: Literal["local", "ray", "spark"] | Ray = "local",
        seed: int = 0,
        transport: Literal["auto", "tcp"] = "auto",
        timeout: float = 60.0,
        balance_check: BalanceCheck | None = BalanceCheck(),  # noqa: B008
        replicas: int = 1,
        checkpoints: Checkpoints | None = None,
        metrics: str | None = None,
        encrypt: bool = True,
        memory_limit: int | str | None = None,
        spill_dir: "str | os.PathLike[str] | None" = None,
    ) -> None:
        memory = MemorySettings.of(memory_limit, spill_dir)
        config = ClusterConfig(
            workers, servers, sync, seed, transport, timeout, balance_check, replicas, encrypt, memory
        )
        if engine == "local":
            memory.make_spill_dir()
        if not isinstance(checkpoints, Checkpoints | None):
            raise TypeError(f"checkpoints must be ph.Checkpoints(path) or None, not {checkpoints!r:.80}")
        if not isinstance(metrics, str | None):
            raise TypeError(f'metrics must be "HOST:PORT" or None, not {metrics!r:.80}')
        with contextlib.ExitStack() as opened:
            self._driver = Driver(config, checkpoints, open_engine(engine, config), new_credentials())
            opened.callback(self._driver.close)
            if metrics is not None:
                self._driver.serve_metrics(metrics)
            opened.pop_all()
        self._finalizer = weakref.finalize(self, self._driver.save_and_close)
        self._recorder = self._driver.membership.recorder
        self._client: tuple[Router, Session] | None = None  # made when the driver first opens a parameter
        self._connected: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._record = Record()

    @property
    def address(self) -> str:
        """`HOST:PORT`, for `ph.connect` in another process."""
        return self._driver.public_endpoint.address

    @property
    def token(self) -> str:
        """The secret that `ph.connect` must prove."""
        return self._driver.endpoint.credentials.token

    def run(self, fn: Callable[..., _T], *args: Any, restarts: int = 0, progress: bool = False) -> list[_T]:
        """Calls `fn(worker, *args)` in `workers` new processes, and returns their results by rank.

        `fn` may be a closure or come from a notebook. Parameters outlive a run. A rank whose process dies is started
        again, up to `restarts` times, while the others go on. An exception in `fn` is never retried: it stops the
        others and is raised as `WorkerFailed` or, if it is a `ph.Error`, as it is. With `progress`, a line on standard
        error shows the round, the steps a second and the latest logged values.
        """
        from paramhub._cluster import running

        if not callable(fn):
            raise TypeError(f"run takes a function of the worker, not {fn!r:.80}")
        start = time.perf_counter()
        try:
            return running.run(self._driver, fn, args, limits.whole("restarts", restarts), bool(progress))
        except ClusterLost:
            self._driver.loss_raised = True
            raise
        finally:
            self._recorder.span("driver.fit", start, time.perf_counter())

    def connect(self, rank: int | None = None) -> "Worker":
        """Makes the calling thread a worker, by default with the lowest free rank. Use it in a `with` block.

        A dead worker's rank is free again, with its `steps`. A rank that nobody takes within `timeout` is not waited
        for, and may join later.
        """
        from paramhub._cluster.driver_worker import DriverWorker

        self._driver.membership.view.check()
        self._connected.add(worker := DriverWorker(self._driver, rank))
        return worker

    def __getitem__(self, name: str) -> Any:
        """The `Table` or `Tensor` of this name, to read, assign, configure or compute on, at the latest round."""
        from paramhub._client import editor, inputs, models, reader, router, session

        with self._lock:
            if not self._client:
                new = router.Router(self._driver.membership)
                self._client = new, session.Session(reader.ServerReader(new), editor.Editor(new, self._driver.publish))
        spec = self._client[0].open(control.Open(inputs.name(name), wait=True)).spec
        assert spec
        return models.handle(self._client[1], spec)

    def __contains__(self, name: object) -> bool:
        """Whether a parameter has this name."""
        if not isinstance(name, str) or not 0 < len(name) <= limits.NAME_LENGTH:
            return False
        return self._driver.call(control.Open(name), control.Opened).spec is not None

    def __iter__(self) -> Iterator[str]:
        """The names of the parameters."""
        return iter(self._driver.call(control.ListNames(), control.Names).names)

    def drop(self, name: str) -> None:
        """Removes a parameter, between two rounds, and frees its memory. Its handles then raise `KeyError`."""
        from paramhub._client import inputs

        self._driver.call(control.DropParameter(inputs.name(name)), control.Reached)

    def resize(self, servers: int) -> None:
        """Grows or shrinks to this many servers while training goes on, and returns when the data has moved.

        Another thread may call it during `run`. If it fails, the old servers stay.
        """
        servers = limits.whole("servers", servers, 1, limits.SERVERS)
        self._driver.membership.view.check()
        self._driver.engine.require_room(servers)
        self._driver.call(control.Resize(servers), control.Reached)

    def save(self, path: "str | os.PathLike[str]") -> None:
        """Saves one consistent round, with the optimisers' state, into a folder or URL that all servers can reach.

        Training goes on meanwhile. It replaces a model saved there, at once or not at all. A folder that holds anything
        else is refused.
        """
        self._driver.call(control.SaveModel(folder.absolute(path)), control.Reached)

    def load(
        self,
        path: "str | os.PathLike[str]",
        *,
        names: Iterable[str] | Mapping[str, str] | None = None,
        state: bool = True,
    ) -> None:
        """Loads a model saved on any number of servers, in place of the parameters of the same names.

        `names` is a list of those to load, or a dict from saved name to new name. With `state=False` only the values
        are loaded: the next declaration sets the rule and the options, and the optimiser's state starts at zero.

        If a file is damaged, it raises `CheckpointError` and changes nothing. A cluster that has resumed from a
        checkpoint refuses it until its run is over, as the workers' `steps` would not fit the values.
        """
        self._driver.call(
            control.LoadModel(folder.absolute(path), reading.renames(names), bool(state)), control.Reached
        )

    def stats(self) -> Stats:
        """Where the time and the bytes of all runs went. It works after the cluster is closed or lost, too."""
        with contextlib.suppress(ClusterLost):
            self._record = self._query(control.GetStats(), control.Pong).record
        return Stats(self._record)

    def status(self) -> control.Status:
        """The `Status` now: its `round`, `copies`, `servers`, `workers` and `coordinator`."""
        with contextlib.suppress(ClusterLost):
            self._driver.membership.wait_for_servers()
        return self._query(control.GetStatus(), control.Status)

    def close(self) -> None:
        """Ends every process that the cluster started. Leaving the `with` block does the same.

        With checkpoints, it first saves every applied change that their folder lacks, or raises `CheckpointError`.
        """
        self._close(error if isinstance(error := sys.exception(), signals.INTERRUPTS) else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Cluster stays in the driver's process; workers open parameters through their Worker")

    def __repr__(self) -> str:
        config, map = self._driver.config, self._driver.membership.view.map
        servers = map.shards * config.server_groups if map else config.servers
        return f"<Cluster of {config.workers} workers and {servers} servers, {config.sync}, at {self.address}>"

    def _close(self, leaving_with: BaseException | None) -> None:
        try:
            self._driver.save_before_closing(leaving_with)
            with contextlib.suppress(ClusterLost):  # The last statistics are not worth a long wait.
                if self._finalizer.alive and not self._driver.membership.forked:
                    endpoint = replace(self._driver.endpoint, timeout=min(self._driver.config.timeout, 5.0))
                    self._record = call_once(endpoint, control.GetStats(), control.Pong).record
        finally:
            self._finalizer.detach()
            self._driver.close()
            for worker in list(self._connected):
                worker._member.close(CLOSED)
            if self._client:
                self._client[0].close()

    def _query(self, command: control.GetStatus | control.GetStats, kind: type[_A]) -> _A:
        """Falls back on a new connection, as the coordinator still answers these when a shard is lost."""
        try:
            return self._driver.call(command, kind)
        except ClusterLost as lost:
            if not self._finalizer.alive:
                raise
            try:
                return call_once(replace(self._driver.endpoint, timeout=self._driver.config.tick + 1), command, kind)
            except ClusterLost:
                raise lost from None

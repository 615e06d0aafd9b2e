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
    """A coordinator and its servers, which hold a model for a fixed number of workers. Use it in a `with` block.

    Args:
        workers: The number of workers. Their ranks count from 0.
        servers: The number of server processes that the model is sharded over.
        sync: How the workers wait for each other: `BSP()`, `SSP(...)`, `ASP()` or `Groups(...)`.
        engine: What starts the processes: "local", "ray", `Ray(...)` or "spark". Ray and Spark use your active session
            and leave it running, or else start one and end it.
        seed: Decides the initial rows of the tables.
        transport: "auto" uses shared memory within a host and TCP between hosts. "tcp" always uses TCP.
        timeout: The seconds after which a silent process counts as dead. A worker that computes for long is not silent.
        balance_check: When to report a table whose ids load the servers unevenly. None turns the check off.
        replicas: The number of servers that hold each shard. No step is lost while one of them lives.
        checkpoints: Where and how often to save. The cluster also saves when it closes, and on Ctrl-C or SIGTERM. It
            resumes from the folder by itself, and then allows one run.
        metrics: A `HOST:PORT` on which to serve Prometheus, over plain HTTP and with no token.
        encrypt: Whether connections between hosts use TLS. False saves CPU time on a network that you trust.
        memory_limit: What each server may use for parameters, in bytes or as in "8GB". By default, what the system
            allows.
        spill_dir: A folder on each server's own disk, to which cold rows move once the limit is reached. Without it, a
            step that would pass the limit raises `OutOfMemory`.

    Raises:
        ValueError: The options contradict each other, or Ray or Spark has too few free slots.
        CheckpointError: The folder of checkpoints is damaged, or another job is writing to it.

    Examples:
        >>> def count(worker):
        ...     total = worker.tensor("total", 0, ph.rules.Add())
        ...     total.push(1)
        ...     worker.step()
        ...     return total.pull().item()
        >>> with ph.Cluster(workers=2) as cluster:
        ...     cluster.run(count)
        [2.0, 2.0]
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
        """Calls `fn(worker, *args)` in a new process for each worker. The parameters stay on the servers afterwards.

        Args:
            fn: The training function. It may be a closure, or come from a notebook.
            *args: Further arguments for it.
            restarts: How often a rank whose process dies is started again, while the others go on. An exception in `fn`
                is never retried.
            progress: Whether standard error shows the round, the steps a second and the latest logged values.

        Returns:
            What `fn` returned, in the order of ranks.

        Raises:
            WorkerFailed: `fn` raised an exception, or a worker died with no restart left. A `ph.Error` is raised as it
                is.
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
        """Makes the calling thread a worker. Use the result in a `with` block.

        The rounds wait `timeout` seconds for a rank that nobody has taken, and then go on until it joins.

        Args:
            rank: By default the lowest free one. A dead worker's rank is free again, and keeps its `steps`.

        Returns:
            The worker.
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
        """Removes a parameter between two rounds, and frees its memory. Its handles then raise `KeyError`.

        Args:
            name: The name of a table or tensor.
        """
        from paramhub._client import inputs

        self._driver.call(control.DropParameter(inputs.name(name)), control.Reached)

    def resize(self, servers: int) -> None:
        """Changes the number of servers while training goes on, and returns when the data has moved.

        Another thread may call it during `run`.

        Args:
            servers: The new number.

        Raises:
            Error: The new servers could not be started or filled. The old ones stay.
        """
        servers = limits.whole("servers", servers, 1, limits.SERVERS)
        self._driver.membership.view.check()
        self._driver.engine.require_room(servers)
        self._driver.call(control.Resize(servers), control.Reached)

    def save(self, path: "str | os.PathLike[str]") -> None:
        """Saves the model at one round, with the optimisers' state. Training goes on meanwhile.

        Args:
            path: A folder or URL that all servers can reach. A model that is saved there is replaced atomically.

        Raises:
            CheckpointError: The files cannot be written, or the folder holds something other than a saved model.
        """
        self._driver.call(control.SaveModel(folder.absolute(path)), control.Reached)

    def load(
        self,
        path: "str | os.PathLike[str]",
        *,
        names: Iterable[str] | Mapping[str, str] | None = None,
        state: bool = True,
    ) -> None:
        """Loads a saved model, which replaces the parameters of the same names. Any number of servers may have saved
        it.

        Args:
            path: The folder or URL of a saved model, or a folder of checkpoints.
            names: A list of the parameters to load, or a dict from saved name to new name. By default, all.
            state: With False, only the values are loaded. The next declaration of each parameter then sets its rule and
                its options, and the optimiser's state starts at zero.

        Raises:
            CheckpointError: A file is missing or damaged. Nothing has changed.
            ValueError: A parameter has another shape here, or the cluster has resumed a run that the load would undo.
        """
        self._driver.call(
            control.LoadModel(folder.absolute(path), reading.renames(names), bool(state)), control.Reached
        )

    def stats(self) -> Stats:
        """Gathers the statistics of all runs. It also works after the cluster is closed or lost.

        Returns:
            Where the time and the bytes went, and the logged values.
        """
        with contextlib.suppress(ClusterLost):
            self._record = self._query(control.GetStats(), control.Pong).record
        return Stats(self._record)

    def status(self) -> control.Status:
        """Asks the coordinator how the cluster stands.

        Returns:
            The round, the number of copies of each shard, and which processes are alive.
        """
        with contextlib.suppress(ClusterLost):
            self._driver.membership.wait_for_servers()
        return self._query(control.GetStatus(), control.Status)

    def close(self) -> None:
        """Ends every process that the cluster started, as leaving the `with` block does.

        With checkpoints, it first saves every applied change that their folder lacks.

        Raises:
            CheckpointError: That last checkpoint could not be written.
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

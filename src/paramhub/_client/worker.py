"""`Worker`: one rank of a cluster."""

import atexit
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from paramhub._checkpoint import storage
from paramhub._client import exits, inputs
from paramhub._client.batch import TableBatch
from paramhub._client.declaring import declare
from paramhub._client.editor import Editor, Publisher, Staging
from paramhub._client.plan import ReadPlan, TensorRead
from paramhub._client.reader import ServerReader
from paramhub._client.router import Router
from paramhub._client.session import Session
from paramhub._client.stepper import Stepper
from paramhub._client.table import Table
from paramhub._client.tasks import Tasks
from paramhub._client.tensor import Tensor, setting
from paramhub._core import limits
from paramhub._core.errors import CheckpointError
from paramhub._core.rule import Rule, checked_rule
from paramhub._core.spec import Decay, Placement, Reduce, Spec, TableSpec, TensorSpec
from paramhub._protocol import control, queries
from paramhub._protocol import values as encoding
from paramhub._store.arrays import Floats
from paramhub._transport.endpoint import Endpoint
from paramhub._transport.link import ShardRequest
from paramhub._transport.membership import Membership
from paramhub._transport.memory import NO_IDS, Buffer
from paramhub.init import Zeros, _Initialiser

if TYPE_CHECKING:
    from paramhub._client.batches import Batches

_T = TypeVar("_T")
Read = Tensor | tuple[Table, ArrayLike]
At = int | tuple[int, ...] | None
Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Worker:
    """One rank of a cluster, which pulls, pushes and takes steps. `cluster.run` passes one to its function.

    The rank is live until `close`, or the end of a `with` block. After an exception there, it counts as dead.

    Attributes:
        rank: Its number, from 0.
        size: The number of workers in the cluster.
    """

    _launched: "Worker | None" = None  # the one that `paramhub run` has joined for this process

    def __init__(
        self, endpoint: Endpoint, rank: int | None, incarnation: int = 0, publisher: Publisher | None = None
    ) -> None:
        rank = None if rank is None else limits.whole("rank", rank)
        self._member = member = Membership(endpoint, "worker", rank, incarnation)
        try:
            self._router = Router(member)
            reader, editor = ServerReader(self._router), Editor(self._router, publisher)
            self._stepper = Stepper(reader, editor)
        except BaseException:
            member.close("the worker could not start")
            raise
        self._session = Session(reader, editor, self._stepper)
        self.rank: int = member.joined.rank
        self.size: int = member.config.workers
        self._batch_of = functools.lru_cache(maxsize=256)(TableBatch)
        self._point: tuple[int, ...] = ()  # of its last numbered barrier
        # Whatever started a worker that connected from another process, such as torchrun, may start it again.
        self._warns_of_count = self.size > 1 and (member.joined.restartable or not (incarnation or publisher))
        atexit.register(self._leave_at_exit)

    @property
    def steps(self) -> int:
        """How many steps this rank has taken in this run. It counts dropped ones, and outlives a restart or resume."""
        return self._stepper.steps

    @property
    def restarted(self) -> bool:
        """Whether this process continues a rank that another one began, however that ended, or a job that has resumed.

        Such a worker's declarations change no setting. Before its first step, it does not repeat an assignment, a
        deletion or a writing function that the rank has made with the same arguments before a first step.
        """
        return self._member.joined.resumed

    def table(
        self,
        name: str,
        dim: int | None = None,
        rule: Rule | None = None,
        init: _Initialiser | None = None,
        *,
        reduce: Reduce | None = None,
        placement: Placement | None = None,
        min_count: int | None = None,
        max_rows: int | None = None,
        expire_after: int | None = None,
        decay: Decay | None = None,
        bits: int | None = None,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    ) -> Table:
        """Creates a table, or opens an existing one without changing its values.

        With the name alone, it waits until another worker has created the table.

        Args:
            name: Its name in the cluster and in saved models.
            dim: The length of a row.
            rule: The optimiser that the servers run, such as `ph.rules.Adagrad(lr=0.1)`. On an existing table, other
                settings act like `configure`.
            init: Gives a row its first values. By default, `ph.init.Zeros()`.
            reduce: How a round combines its steps: "mean", by their weights, or "sum". The default is "sum" for the
                rule `Add`, and otherwise "mean".
            placement: How an id's server is chosen: "hash", the default, or "modulo" for the id modulo the servers.
            min_count: An id is stored only once this many rounds have pushed it.
            max_rows: Past this number, which is split evenly over the servers, the rows updated longest ago are
                evicted.
            expire_after: A row is evicted this many of the table's rounds after it was last pushed or assigned.
            decay: Shrinks every stored row in each of the table's rounds, also the rows that no step uses.
            bits: The number of bits sent for each value: 32, 16 or 8. It may differ from the last declaration's.
            dtype: The type in which rows are stored and saved: "float32", "bfloat16" or "float16". Pulls and the
                optimiser's state stay float32.

        Returns:
            The table.

        Raises:
            ValueError: The table exists with another `dim`, kind of rule or option.

        Examples:
            >>> items = worker.table("items", dim=2, rule=ph.rules.SGD(lr=0.5))
            >>> items.push([7], [[2, -4]])
            >>> worker.step()
            True
            >>> items.pull([7, 8]).tolist()
            [[-1.0, 2.0], [0.0, 0.0]]
        """
        name = inputs.name(name)
        stated: dict[str, Any] = _stated(
            reduce=None if reduce is None else limits.one_of("reduce", reduce, "mean", "sum"),
            dim=None if dim is None else limits.whole("dim", dim, 1, limits.DIM),
            placement=None if placement is None else limits.one_of("placement", placement, "hash", "modulo"),
            min_count=inputs.limit("min_count", min_count),
            max_rows=inputs.limit("max_rows", max_rows),
            expire_after=inputs.limit("expire_after", expire_after),
            decay=inputs.decay(decay),
            bits=inputs.bits(bits, "a table", 32, 16, 8),
            dtype=inputs.dtype(dtype),
        )
        if not isinstance(init, _Initialiser | None):
            raise TypeError(f"init must be one of ph.init, such as ph.init.Normal(std=0.01), not {init!r:.80}")

        rule = None if rule is None else checked_rule(rule)

        def creation(loaded: TableSpec | None) -> tuple[Spec, Staging]:
            if rule is None or (dim is None and not loaded):
                raise TypeError(
                    f"table {name!r} does not exist yet, so it needs both dim and rule, as in "
                    "dim=16, rule=ph.rules.Adagrad(); for rows that you only assign, take ph.rules.Add()"
                )
            kept = {"dim": loaded.dim, "placement": loaded.placement} if loaded else {}
            options: dict[str, Any] = {"reduce": rule._kind.traits.reduce} | kept | stated
            seed = self._member.config.seed
            spec = TableSpec(name, rule=rule._spec, init=(init or Zeros())._spec(), seed=seed, **options)
            nothing = (NO_IDS, Buffer(np.empty(0, np.float32)))
            return spec, lambda _, shards: [
                ShardRequest(shard, queries.Create(spec), nothing) for shard in range(shards)
            ]

        return Table(self._session, declare(self._session, self._router, TableSpec, name, rule, stated, creation))

    def tensor(
        self,
        name: str,
        initial: ArrayLike | None = None,
        rule: Rule | None = None,
        *,
        reduce: Reduce | None = None,
        bits: int | None = None,
        secure: bool | None = None,
        secure_range: float | None = None,
    ) -> Tensor:
        """Creates a tensor, or opens an existing one without changing its values.

        With the name alone, it waits until another worker has created the tensor.

        Args:
            name: Its name in the cluster and in saved models.
            initial: An array with its shape and its first values.
            rule: The optimiser that the servers run. On an existing tensor, other settings act like `configure`.
            reduce: As for `table`.
            bits: The number of bits sent for each value: 32, 16 or 8. Under BSP also 4, 2 or 1, unless the rule is
                `Replace`.
            secure: Masks the pushes, so that the servers learn only each round's sum. It needs BSP and at least two
                workers.
            secure_range: The largest absolute value that a secure push may have. By default, 8.

        Returns:
            The tensor.

        Raises:
            ValueError: The tensor exists with another shape, kind of rule or option.

        Examples:
            >>> bias = worker.tensor("bias", [1, 2], ph.rules.Add())
            >>> bias.push([10, 10])
            >>> worker.step()
            True
            >>> bias.pull().tolist()
            [11.0, 12.0]
        """
        name = inputs.name(name)
        values = None if initial is None else inputs.numbers(initial, "the values of", name)
        stated: dict[str, Any] = _stated(
            shape=None if values is None else values.shape,
            reduce=None if reduce is None else limits.one_of("reduce", reduce, "mean", "sum"),
            bits=inputs.bits(bits, "a tensor", 32, 16, 8, 4, 2, 1),
            secure_range=inputs.secure_range(secure, secure_range),
        )
        rule = None if rule is None else checked_rule(rule)

        def creation(loaded: TensorSpec | None) -> tuple[Spec, Staging]:
            first = Tensor(self._session, loaded).pull() if loaded else values
            if rule is None or first is None:
                raise TypeError(f"tensor {name!r} does not exist yet, so it needs both initial values and a rule")
            options: dict[str, Any] = {"reduce": rule._kind.traits.reduce, "shape": first.shape} | stated
            spec = TensorSpec(name, rule=rule._spec, **options)
            return spec, setting(queries.Create(spec), [(spec, first)])

        return Tensor(self._session, declare(self._session, self._router, TensorSpec, name, rule, stated, creation))

    def pull(self, *reads: Read) -> list[Floats]:
        """Reads any number of tables and tensors, with one request to each server.

        Args:
            *reads: Each is a `Tensor`, or a pair `(Table, ids)`.

        Returns:
            For each read, what its own `pull` would give.
        """
        plans, tensors, arrays = self._plan(reads, hint=False)
        self._stepper.pull(plans, tensors)
        return arrays

    def prefetch(self, *reads: Read, stale: bool = False) -> None:
        """Says what the next step will pull, so that the values arrive with the reply to this step.

        Call it before `step`. It changes no result, so a wrong or unused hint only costs time.

        Args:
            *reads: As for `pull`.
            stale: Reads the values now, in the background. They then miss this step's round.
        """
        plans, tensors, _ = self._plan(reads, hint=True)
        self._stepper.prefetch(plans, tensors, bool(stale))

    def log(self, /, **values: Any) -> None:
        """Records numbers for `stats.metrics` and the report. They travel with the next step.

        Args:
            **values: Named numbers, such as `loss=0.31`.
        """
        self._stepper.log(values)

    def tasks(self, name: str, count: int) -> Tasks:
        """Deals numbered pieces of work over the workers, so that each is done in exactly one applied step.

        Make the same call on every worker. A number is dealt again if its step is dropped or discarded, or if its
        worker dies, leaves or reaches a barrier first.

        Args:
            name: The name under which progress is kept, also in checkpoints. Use a new one for each epoch.
            count: The numbers are `range(count)`.

        Returns:
            An iterator over this worker's numbers.

        Examples:
            >>> for number in (work := worker.tasks("epoch 0", count=3)):
            ...     work.done(number)  # A real job pulls, computes and pushes here too.
            ...     print(number, worker.step())
            0 True
            1 True
            2 True
        """
        return self._stepper.tasks.open(inputs.name(name, "tasks"), limits.whole("count", count, 0, limits.TASKS))

    def batches(
        self, name: str, files: Files, batch_size: int, *, columns: Iterable[str] | None = None, shuffle: bool = False
    ) -> "Batches":
        """Deals the rows of Parquet files over the workers, so that each row is in exactly one applied step.

        Make the same call on every worker. A step counts all batches that were taken since the last one.

        Args:
            name: The name under which progress is kept for each file. Use a new one for each epoch. New or changed
                files under an old name are new work.
            files: Paths, folders, globs or URLs.
            batch_size: The rows in a batch. A worker's last batch may have fewer.
            columns: The columns to read. By default, all.
            shuffle: Whether the row groups, and the rows within each, come in a random order.

        Returns:
            An iterator over dicts of NumPy arrays. A list column is `(values, offsets)`, as `EmbeddingBag` takes it.

        Raises:
            ValueError: A file is damaged, or has other columns. The message names it.
            FileNotFoundError: A path or a glob matches nothing.

        Examples:
            >>> import pyarrow as pa, pyarrow.parquet as pq
            >>> pq.write_table(pa.table({"user": [4, 5, 6]}), "day.parquet")
            >>> for batch in worker.batches("day 1", "day.parquet", batch_size=2):
            ...     print(batch["user"], worker.step())
            [4 5] True
            [6] True
        """
        from paramhub._client.batches import Request

        paths = [files] if isinstance(files, str | os.PathLike) else list(files)
        names = None if columns is None else list(dict.fromkeys([columns] if isinstance(columns, str) else columns))
        if not paths or names == []:
            raise ValueError(f"{'columns' if paths else 'files'} is empty")
        patterns = [storage.absolute(path, resolve=False) for path in paths]
        request = Request(
            patterns, limits.whole("batch_size", batch_size, 1, limits.IDS_PER_CALL), names, bool(shuffle)
        )
        with self._stepper.timer.outside_compute():
            return self._stepper.tasks.open_batches(inputs.name(name, "batches"), request, self._stepper.open_files)

    def step(self, weight: float = 1.0) -> bool:
        """Ends a step, whose pushes then count on all servers or on none. It waits as the sync mode asks.

        Args:
            weight: This step's share in the round's mean, usually the size of its batch. With 0, its pushes are
                ignored.

        Returns:
            True if the step was applied, and False if it was dropped: as late, or with a secure round that lost too
            many workers.

        Raises:
            ValueError: A push has NaN or infinity, or cannot be masked. The step is discarded, and training can go on.
            OutOfMemory: A server has no room for the new rows. The step is discarded.
            ClusterLost: The cluster is gone, or has declared this worker dead.
        """
        return self._stepper.step(limits.real("weight", weight, 0, 1e308))

    def barrier(self, at: At = None) -> None:
        """Waits for all live workers. Afterwards, pulls see all earlier steps.

        A worker at a barrier holds up no round, so a barrier after each epoch is safe even if the workers have unequal
        numbers of batches.

        Args:
            at: A point that grows from call to call, such as `epoch` or `(epoch, 0)`. The barrier waits until every
                live rank has reached that point or a later one, so a restarted rank may skip or repeat barriers.
                Without it, barriers are matched by their count.

        Raises:
            Error: `at` is missing, and a restart or a resume has left the count in doubt.
        """
        self._at(at, self._stepper.barrier, stacklevel=3)

    def all_gather(self, array: ArrayLike, *, at: At = None) -> list[np.ndarray] | None:
        """A barrier at which every worker gets the arrays of all live workers. Nothing is stored.

        Args:
            array: This worker's numbers or strings, in any shape. All workers' arrays may have 32 MiB together.
            at: As for `barrier`. A rank that has already gone past this point is left out.

        Returns:
            The arrays in the order of ranks, or None if the others have gone on without this rank.
        """
        return self._gather(control.Gather(_encoded(array, self.size)), at)

    def broadcast(self, array: ArrayLike | None, rank: int = 0, *, at: At = None) -> np.ndarray | None:
        """A barrier at which every worker gets the array of one rank.

        Args:
            array: The array, of at most 32 MiB. Other ranks may pass None.
            rank: The rank whose array counts.
            at: As for `barrier`.

        Returns:
            The array. It is None if that rank is gone or has gone past `at`, or if the others have gone on without this
            rank.
        """
        rank = limits.whole("rank", rank, 0, self.size - 1)
        arrays = self._gather(control.Gather(_encoded(array, 1) if rank == self.rank else None, rank), at)
        return arrays[0] if arrays else None

    def save(self, name: str, *, at: At = None) -> bool | None:
        """A barrier at which the servers save the whole model, with the optimiser's state.

        Args:
            name: The model goes to `saved/NAME` in the cluster's folder of checkpoints, and replaces what is there.
            at: As for `barrier`.

        Returns:
            True once the model is written, or None if the others have gone on without this rank.

        Raises:
            ValueError: The cluster has no folder of checkpoints, or the name is a path.
            CheckpointError: The files cannot be written.
        """
        return self._use_saved(name, False, at)

    def load(self, name: str, *, at: At = None) -> bool | None:
        """A barrier at which the servers restore a model that `save` has kept.

        `steps`, tasks and batches are not rolled back. A PyTorch model gets the dense weights too, and its optimiser
        keeps its present settings.

        Args:
            name: As given to `save`.
            at: As for `barrier`.

        Returns:
            True, or None if the load is not made again. That happens to a rank that comes too late, and to workers that
            repeat the call after a resume, before their first step.

        Raises:
            CheckpointError: There is no such model, or it is damaged. Nothing has changed.
        """
        return self._use_saved(name, True, at)

    def close(self) -> None:
        """Leaves the cluster, so that the others go on without this rank. Pending pushes are discarded."""
        self._leave(failed=False, unfinished=_is_failure(sys.exception()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._leave(failed=_is_failure(error))

    def __repr__(self) -> str:
        return f"<Worker {self.rank} of {self.size}>"

    def _at(self, at: At, barrier: Callable[[control.Point], _T], stacklevel: int = 4) -> _T:
        if at is None:
            if self._warns_of_count and self.steps > self._member.joined.steps:
                self._warns_of_count = False
                text = (
                    "this job can be restarted, and a barrier without `at` may then raise an error; give each barrier "
                    "a point that grows, as in worker.barrier(at=(epoch, 0))"
                )
                warnings.warn(text, RuntimeWarning, stacklevel=stacklevel)
            return barrier(())
        if (point := inputs.point(at)) <= self._point:
            raise ValueError(f"a barrier's point must grow from call to call, but {point} follows {self._point}")
        try:
            result, self._point = barrier(point), point
        except (CheckpointError, ValueError):  # The ranks have met, though their call has failed.
            self._point = point
            raise
        return result

    def _gather(self, gather: control.Gather, at: At) -> list[np.ndarray] | None:
        reached = self._at(at, lambda point: self._stepper.barrier(point, gather))
        return (
            [encoding.decode(np.frombuffer(each, np.uint8)) for each in reached.gathered] if reached.applied else None
        )

    def _use_saved(self, name: str, load: bool, at: At) -> bool | None:
        try:
            command = control.UseSaved(msgspec.convert(inputs.name(name, "a saved model"), control.SavedName), load)
        except msgspec.ValidationError:
            raise ValueError(
                "give the model a name, not a path: up to 100 letters, digits, blanks and any of . _ - =, "
                f"which {name!r:.120} is not"
            ) from None
        return self._at(at, lambda point: self._stepper.use_saved(point, command)) or None

    def _leave(self, failed: bool, unfinished: bool = False) -> None:
        atexit.unregister(self._leave_at_exit)
        self._stepper.leave(failed, unfinished)

    def _leave_at_exit(self) -> None:
        self._stepper.leave(failed=self._member.view.lost is not None or exits.is_failing())

    def _plan(self, reads: tuple[Read, ...], hint: bool) -> tuple[list[ReadPlan], list[TensorRead], list[Floats]]:
        """Lays the reads out, with the arrays that they will fill."""
        tables, given, shapes, count, values = [], [], [], 0, 0
        for number, read in enumerate(reads):
            parameter = read[0] if isinstance(read, tuple | list) and len(read) == 2 else read
            if not isinstance(parameter, Tensor if parameter is read else Table):
                raise TypeError(f"a read is a Tensor or a (Table, ids) pair, not {read!r:.80}")
            if parameter._session is not self._session:
                raise ValueError(f"{parameter!r} is not this worker's; open it with worker.table or worker.tensor")
            if isinstance(parameter, Table):
                its, size = inputs.unflattened(read[1])  # type: ignore[index]
                count, values = count + size, values + size * parameter._spec.dim
                tables.append(parameter)
                given.append((number, its))
        inputs.check_total(count, values)  # before anything is copied or allocated
        all_ids, tensors, arrays = [], [], list[Any]()
        for table, (number, its) in zip(tables, given, strict=True):
            ids, shape = inputs.ids(its, table._spec.dim)
            all_ids.append(ids)
            shapes.append((number, len(ids) * table._spec.dim, (*shape, table._spec.dim)))
        for read in reads:
            arrays.append(np.empty(0 if hint else read._spec.shape, np.float32) if isinstance(read, Tensor) else None)
            if isinstance(read, Tensor):
                tensors.append((read._layout, arrays[-1].reshape(-1)))
        if not tables:
            return [], tensors, arrays
        plan = self._batch_of(tuple(tables)).plan(np.concatenate(all_ids), [len(ids) for ids in all_ids])
        start = 0
        for number, size, shape in () if hint else shapes:
            arrays[number] = plan.out[start : start + size].reshape(shape)
            start += size
        return [plan], tensors, arrays


def _encoded(array: ArrayLike | None, workers: int) -> bytes:
    """These bytes pass through the coordinator, which bounds them."""
    given, most = inputs.as_array(array), limits.GATHERED_BYTES // workers
    if given.dtype.hasobject:
        raise TypeError(f"workers can share arrays of numbers or strings, not {array!r:.80}")
    if given.nbytes > most:
        raise ValueError(f"an array of {given.nbytes:,} bytes is past the limit of {most:,}; send a summary, or parts")
    return encoding.encode(given).tobytes()


def _is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _stated(**options: Any) -> dict[str, Any]:
    return {option: value for option, value in options.items() if value is not None}


def connect(
    address: str | None = None,
    token: str | None = None,
    *,
    rank: int | None = None,
    tls_ca: "str | os.PathLike[str] | None" = None,
    timeout: float = limits.HANDSHAKE_SECONDS,
) -> Worker:
    """Joins a running cluster as a worker. Use the result in a `with` block.

    Under `paramhub run`, a call with no arguments returns this process's worker.

    Args:
        address: The coordinator's `HOST:PORT`. By default, `PARAMHUB_ADDRESS`.
        token: The cluster's secret. By default, `PARAMHUB_TOKEN`.
        rank: By default `RANK`, as torchrun sets it, or else the lowest free rank.
        tls_ca: The certificate to trust, if the cluster has certificates of your own. By default, `PARAMHUB_TLS_CA`.
        timeout: The seconds for which it keeps trying, while the cluster is not there or the rank is not free.

    Returns:
        The worker.

    Raises:
        ClusterLost: The cluster could not be reached in time.
        AuthenticationError: The token or the certificate is wrong.
    """
    if address is None and Worker._launched:
        return Worker._launched
    if rank is None and (text := os.environ.get("RANK", "").strip()):
        if not text.isdecimal():
            raise ValueError(f"RANK must be a whole number, not {text!r}")
        rank = int(text)
    worker = Worker(Endpoint.given(address, token, tls_ca, timeout), rank)
    exits.watch()
    if (world := os.environ.get("WORLD_SIZE", "").strip()) not in ("", str(worker.size)):
        text = f"WORLD_SIZE is {world}, but the cluster has workers={worker.size}"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    return worker

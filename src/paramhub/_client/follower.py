"""`follow`: the values in a folder of checkpoints, kept up to date in this process."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from paramhub._checkpoint import folder, layout, parts, reading
from paramhub._client.local import LocalReader
from paramhub._client.models import ReadOnlyModel
from paramhub._client.overlay import Overlay
from paramhub._client.plan import ReadPlan, TensorRead
from paramhub._client.router import RequestBuilder
from paramhub._client.saved import ServedDtype, read_whole, served_dtype
from paramhub._client.session import Session
from paramhub._client.shared_lock import SharedLock
from paramhub._core import limits
from paramhub._core.errors import CheckpointError
from paramhub._core.spec import TableSpec
from paramhub._protocol import queries
from paramhub._protocol.saved import Lineage, Model, Source
from paramhub._store.shard import Part
from paramhub._store.shards import AnyShard
from paramhub._store.table import TableShard
from paramhub._transport.link import Response, ShardRequest

_log = logging.getLogger("paramhub.follower")
_POLL_SECONDS = 0.05  # between two looks for the next delta
_REMOTE_POLL_SECONDS = 0.2  # Object storage charges for each request.
_POLLS_PER_SURVEY = 5  # The look at the checkpoints costs more, and is less urgent.
_LONGEST_PAUSE = 5.0  # seconds, after failures


def follow(path: "str | os.PathLike[str]", *, dtype: ServedDtype | None = None) -> "Follower":
    """Keeps the newest values of a folder of checkpoints in this process. It needs no cluster and no token.

    Args:
        path: The folder or its URL. If it is a symbolic link, the follower goes wherever the link leads.
        dtype: Holds the tables as "bfloat16", or as "int8" with a scale for each row.

    Returns:
        The follower. Use it in a `with` block, or call its `close`.
    """
    return Follower(path, served_dtype(dtype))


class FollowerStatus(NamedTuple):
    """How a follower is doing.

    Attributes:
        round: The round that it serves, or None before the first checkpoint.
        age: The seconds since that round was applied, by the trainer's clock and this host's.
        error: Why it cannot keep up, or None.
        ids_read: For each table, how many ids were pulled.
        ids_unknown: For each table, how many of those were not stored.
    """

    round: int | None
    age: float | None
    error: str | None
    ids_read: dict[str, int]
    ids_unknown: dict[str, int]


class _Undeclared(CheckpointError):
    """A state from before the first round lacks a parameter, which a later one may have."""


class Subscriber(NamedTuple):
    """Keeps a copy of a part of the model. It `checks` a new state, and `takes` it before any read of that."""

    checks: Callable[[ReadOnlyModel], object]
    takes: Callable[[ReadOnlyModel], object]


class Follower:
    """What `ph.follow` returns. It serves its last round for as long as the folder is unreachable or damaged."""

    def __init__(
        self, path: "str | os.PathLike[str]", dtype: ServedDtype | None, subscriber: Subscriber | None = None
    ) -> None:
        self._path = folder.absolute(path, resolve=False)  # A symbolic link in it may come to lead elsewhere.
        self._root, self._dtype, self._pid = folder.absolute(self._path), dtype, os.getpid()
        self._subscriber, self._taken, self._taking = subscriber, 0, threading.RLock()
        self._is_handing_over = False
        self._working = threading.Lock()  # Whoever has it may change the shards, and what says where they stand.
        self._time: float | None = None
        self._counts: dict[str, list[int]] = {}  # by table: those of its reads that its present shard lacks
        self._lock, self._closed = SharedLock(), threading.Event()
        self._shards: dict[str, AnyShard] = {}
        self._reader = _FollowedReader(self)
        self._model = ReadOnlyModel(Session(self._reader))
        self._loaded = False  # Whether it has found a first checkpoint.
        self._problem: Exception | None = None
        self._awaits_declarations = False  # Its problem is only that the trainer has yet to declare the whole model.
        self._news = threading.Condition()  # Notified when `_loaded`, `_problem` or `_closed` may have changed.
        # Where the shards stand in the folder.
        self._state: Lineage | None = None
        self._passed: dict[str, int] = {}  # The last position reached in each history since the last full load.
        self._checkpoint = ""  # The parts folder of the newest checkpoint that the shards are known to include.
        self._checkpoint_round = 0
        self._last_number, self._last_parts = 0, ""  # Of the last delta that was applied or passed over.
        self._thread = threading.Thread(target=self._keep_up, name="paramhub follower", daemon=True)
        self._thread.start()

    def read(self, timeout: float | None = None) -> "_Read":
        """Opens the model for a `with` block, in which every parameter is at one round.

        Many threads may read at once. No delta is applied while a block is open, so keep blocks short.

        Args:
            timeout: The seconds to wait for the folder's first checkpoint. By default, there is no limit.

        Returns:
            A context manager that gives a mapping like that of `ph.load`.

        Raises:
            TimeoutError: No checkpoint came in that time.
            CheckpointError: The folder cannot be read, and no round has been loaded yet.
        """
        return _Read(self, None if timeout is None else limits.real("timeout", timeout, 0, threading.TIMEOUT_MAX))

    def status(self) -> FollowerStatus:
        """Tells how the follower is doing, for a health check or for metrics.

        Returns:
            Its round, how old that is, any error, and the counts of each table's reads.
        """
        with self._lock.reading():
            round, time_applied = self._reader.latest_round() if self._loaded else None, self._time
            counts = {name: self._reads_of(name) for name, each in self._shards.items() if isinstance(each, TableShard)}
        age = None if time_applied is None else max(time.time() - time_applied, 0)
        read, unknown = ({name: each[at] for name, each in counts.items()} for at in range(2))
        return FollowerStatus(round, age, str(self._problem) if self._problem else None, read, unknown)

    def switch(self, path: "str | os.PathLike[str]") -> None:
        """Serves another folder with no gap, and returns once it does. Meanwhile it needs memory for both models.

        Args:
            path: The folder or its URL.

        Raises:
            CheckpointError: That folder has no checkpoint, or cannot be read. The follower goes on as before.
        """
        path = folder.absolute(path, resolve=False)
        if self._closed.is_set() or self._pid != os.getpid():
            raise ValueError("the follower is closed")
        if self._lock.is_reading():
            raise RuntimeError("a switch waits for all `read` blocks, so it cannot be made inside one")
        with self._working:
            self._reload(folder.absolute(path))
            self._path, self._problem = path, None
        self._announce()

    def close(self) -> None:
        """Stops following. Blocks that are open finish with their round."""
        if self._pid == os.getpid():
            self._closed.set()
            self._lock.wake()
            self._announce()
            self._thread.join(_LONGEST_PAUSE)  # A read from a stalled store must not keep the process from ending.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        at = f"at round {self._reader.latest_round():,}" if self._loaded else "waiting for a checkpoint"
        return f"<follower of {folder.shown(self._root)}, {'closed' if self._closed.is_set() else at}>"

    @property
    def _failure(self) -> Exception | None:
        return None if self._awaits_declarations else self._problem

    def _enter(self, key: object, timeout: float | None, even_closed: bool = False) -> ReadOnlyModel:
        if self._pid != os.getpid():
            raise RuntimeError("a follower's thread does not survive a fork; call ph.follow in each process")
        while (even_closed and self._loaded) or not self._closed.is_set():
            self._lock.enter(key)
            if self._loaded:
                if self._subscriber and self._taken != self._reader.states:
                    self._hand_over(key, self._subscriber)
                return self._model
            self._lock.leave(key)
            with self._news:
                if not self._news.wait_for(lambda: self._loaded or self._failure or self._closed.is_set(), timeout):
                    raise TimeoutError(f"no checkpoint of {folder.shown(self._root)} was loaded within {timeout:g} s")
                if (problem := self._failure) and not self._loaded:
                    raise CheckpointError(str(problem) or repr(problem))
        raise ValueError("the follower is closed")

    def _hand_over(self, key: object, subscriber: Subscriber) -> None:
        """The first reader of a state gives it to the subscriber, and the others wait. Its own reads pass through."""
        with self._taking:
            if self._taken != self._reader.states and not self._is_handing_over:
                self._is_handing_over = True
                try:
                    subscriber.takes(self._model)
                    self._taken = self._reader.states
                except BaseException:
                    self._lock.leave(key)
                    raise
                finally:
                    self._is_handing_over = False

    def _await_present_state(self) -> None:
        """Returns at once if the folder has no checkpoint yet."""
        if reading.newest(self._root):
            with self._news:
                self._news.wait_for(lambda: self._loaded or self._problem)
            if self._loaded or self._failure:
                with self.read():
                    pass

    def _reads_of(self, name: str) -> list[int]:
        counts, shard = self._counts.get(name, [0, 0]), self._shards.get(name)
        own = shard.descriptor[["ids_read", "ids_unknown"]].item() if isinstance(shard, TableShard) else (0, 0)
        return [counts[0] + own[0], counts[1] + own[1]]

    def _announce(self) -> None:
        with self._news:
            self._news.notify_all()

    def _keep_up(self) -> None:
        pause, next_survey = 0.0, 0.0
        while not self._closed.wait(pause):
            started, interval = time.monotonic(), _REMOTE_POLL_SECONDS if folder.is_url(self._root) else _POLL_SECONDS
            try:
                with self._working:
                    if started >= next_survey or self._problem or not self._loaded:
                        next_survey = started + _POLLS_PER_SURVEY * interval
                        self._survey()
                    else:
                        self._apply_deltas()
                self._problem, pause = None, interval
            except Exception as error:
                if str(error) != str(self._problem):
                    _log.warning("%r cannot keep up, and will try again: %s", self, error)
                self._awaits_declarations = isinstance(error, _Undeclared)
                self._problem = CheckpointError(str(error) or repr(error))  # A traceback would keep half a model alive.
                pause = max(min(2 * pause, _LONGEST_PAUSE), interval, time.monotonic() - started)
            self._announce()

    def _survey(self) -> None:
        """Catches up, and loads the folder anew if its deltas do not lead to what a resume would start from."""
        root = folder.absolute(self._path)
        if not (newest := reading.newest(root)) and not (self._loaded and root != self._root):
            return
        has_gone_back = not newest or newest.model.round < self._checkpoint_round
        if newest and self._loaded and root == self._root and not has_gone_back and self._last_delta_stands(newest):
            try:
                self._apply_deltas()
            except reading.BrokenChain:
                self._reload(root)
                return
            except CheckpointError:
                if self._includes(newest):  # A new load would meet the same damaged delta.
                    raise
            if self._includes(newest):
                return
        self._reload(root)

    def _includes(self, checkpoint: reading.Save) -> bool:
        lineage = checkpoint.model.lineage
        if lineage and self._passed.get(lineage.history, -1) >= lineage.position:
            self._checkpoint, self._checkpoint_round = checkpoint.model.parts, checkpoint.model.round
        return self._checkpoint == checkpoint.model.parts

    def _last_delta_stands(self, checkpoint: reading.Save) -> bool:
        """False if a resume has gone back behind the last delta that this follower saw."""
        lineage = checkpoint.model.lineage
        if not (lineage and self._last_parts) or self._last_number <= lineage.deltas:  # It may have been pruned.
            return True
        delta = reading.read_delta(self._root, self._last_number)
        return delta is not None and delta.model.parts == self._last_parts

    def _apply_deltas(self) -> None:
        self._reader.merge()  # The last merge may have run out of memory.
        while self._state and not self._closed.is_set():
            if not (save := reading.read_delta(self._root, self._last_number + 1)):
                return
            if reading.applies(save, self._state):
                self._apply(save)
            self._last_number, self._last_parts = self._last_number + 1, save.model.parts
            self._reader.merge()

    def _apply(self, delta: reading.Save) -> None:
        overlays: dict[str, Overlay] = {}

        def note(table: TableShard, part: Part) -> None:
            if table.spec.name not in overlays:
                overlays[table.spec.name] = Overlay(table)
            overlays[table.spec.name].add(part)

        shards = parts.read_delta(Source("", "", state=False, dtype=self._dtype), delta, self._shards, note)
        for name, overlay in overlays.items():
            overlay.seal(_decay_rounds(delta.model).get(name, 0))
        self._install(shards, overlays, delta.model, delta.model.lineage)

    def _reload(self, root: str) -> None:
        source, model, shards = read_whole(root, None, False, self._dtype)
        self._install(shards, {}, model, state := model.lineage if source.root else None)
        self._root, self._passed = root, {state.history: state.position} if state else {}
        self._checkpoint_round = layout.round_of(source.path)
        self._checkpoint, self._last_number, self._last_parts = source.parts, source.last_delta, source.last_parts

    def _install(
        self, shards: dict[str, AnyShard], overlays: dict[str, Overlay], model: Model, state: Lineage | None
    ) -> None:
        try:
            if self._subscriber:
                self._subscriber.checks(ReadOnlyModel(Session(LocalReader(shards, model.round))))
        except (KeyError, ValueError) as error:
            kind = _Undeclared if isinstance(error, KeyError) and not model.round else CheckpointError
            raise kind(f"the state of round {model.round:,} does not fit: {error.args[0]}") from None
        earlier = self._shards
        with self._lock.writing(self._closed.is_set) as allowed:
            if not allowed:
                return
            self._counts |= {name: self._reads_of(name) for name in earlier if earlier[name] is not shards.get(name)}
            for name, rounds in _decay_rounds(model).items():
                shards[name].t = rounds
            self._reader.replace(shards, model.round)
            self._reader.overlays, self._loaded, self._shards, self._time = overlays, True, shards, model.time
        self._state = state
        del earlier  # This frees the old shards, which readers need not wait for.
        if state:
            self._passed[state.history] = state.position
        if self._subscriber:
            self._enter(key := object(), None, even_closed=True)
            self._lock.leave(key)


class _FollowedReader(LocalReader):
    """A handle may outlive its `read` block, as in a torch module, so each of its calls keeps deltas out by itself."""

    def __init__(self, follower: Follower) -> None:
        super().__init__({}, 0)
        self.overlays: dict[str, Overlay] = {}  # By table, until they are merged.
        self._follower = follower
        self._merging = threading.Lock()
        # While there are overlays, this keeps calls and the pieces of a merge apart. `read` blocks do not hold it.
        self._memory = SharedLock()

    def pull(self, plans: Sequence[ReadPlan], tensors: Sequence[TensorRead]) -> None:
        try:
            self._follower._enter(key := object(), None, True)
            if not (overlays := self.overlays):
                super().pull(plans, tensors)
                return
            with self._memory.reading():
                super().pull(plans, tensors)
                for name, zeros, ids, out in (table for plan in plans for table in plan.by_table()):
                    if overlay := overlays.get(name):
                        more_unknown = overlay.correct_rows(ids, zeros, out)
                        self._follower._counts.setdefault(name, [0, 0])[1] += more_unknown
        finally:
            self._follower._lock.leave(key)

    def query(self, build: RequestBuilder, state: bool = False) -> list[Response]:
        try:
            self._follower._enter(key := object(), None, True)
            requests = build(1)
            for request in requests if (overlays := self.overlays) else ():
                if not isinstance(request.query, queries.CountRows | queries.Contains):
                    self.merge()  # Such a query goes through a whole parameter, which takes longer than this.
                elif overlay := overlays.get(request.query.name):
                    with self._memory.reading():
                        return [_count_or_find(request, overlay)]
            return super().query(lambda _: requests, state)
        finally:
            self._follower._lock.leave(key)

    def merge(self) -> None:
        """Returns once the overlays are in their tables. Any thread may call it."""
        with self._merging:
            for overlay in self.overlays.values():
                overlay.merge(lambda: self._memory.writing(lambda: False))
            self.overlays = {}


def _decay_rounds(model: Model) -> dict[str, int]:
    """The round that each decaying table's rows are to be read at."""
    tables = (each for each in model.parameters if isinstance(each.spec, TableSpec) and each.spec.decay)
    return {each.spec.name: each.rounds for each in tables}


def _count_or_find(request: ShardRequest, overlay: Overlay) -> Response:
    if isinstance(request.query, queries.CountRows):
        return queries.Reply(queries.RowCount(overlay.rows_after)), []
    return queries.Reply(), [overlay.contains(request.inputs[0].array).view(np.uint8)]


class _Read:
    """A context manager, written as a class since a generator would cost a tenth of a small read."""

    def __init__(self, follower: Follower, timeout: float | None) -> None:
        self._follower, self._timeout = follower, timeout

    def __enter__(self) -> ReadOnlyModel:
        return self._follower._enter(self, self._timeout)

    def __exit__(self, *_: object) -> None:
        self._follower._lock.leave(self)

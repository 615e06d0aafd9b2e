"""Refuses a step or another action that the server has no memory for, when it is staged and has changed nothing yet.

Once a round is in the log, a server must apply it or stop. So a server keeps enough memory to apply all that it has
staged, and to save its shards afterwards.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from paramhub._core import memory
from paramhub._core.errors import OutOfMemory
from paramhub._core.spec import TableSpec
from paramhub._protocol import queries
from paramhub._server.groups import ServerGroup
from paramhub._server.parameters import ParameterStore
from paramhub._stats.units import size
from paramhub._store.arrays import Bytes, Ids
from paramhub._store.formats import RowFormat
from paramhub._store.pager import Pager
from paramhub._store.placement import tensor_range
from paramhub._store.shards import AnyShard
from paramhub._store.table import TableShard

# A measurement of the free memory serves until other processes might have filled it at this rate, within these bounds.
_BYTES_A_SECOND, _LEAST_SECONDS, _MOST_SECONDS = 16e9, 0.05, 1.0
_LEAST_RESERVE, _FOR_SAVING = 16 << 20, 128 << 20  # A save holds a few of its files in memory at a time.
_STACKS = 48 << 20  # A save's threads take these addresses, of which they touch little.
_BY_ID = 80  # A round needs about this many bytes for each pushed id.
_CURES = (
    "Nothing of this step or call is applied. Delete rows, bound a table with max_rows, expire_after or min_count, "
    "or save the model and go on with more servers or more memory, or with a spill_dir"
)
_BY_INDEX = ", though cold rows are on the disk: tensors and the tables' indexes must stay in memory"
_DISK_CURES = "Nothing of this step or call is applied, and no row is lost. Make room on that disk, or save the model"
_NEARLY_FULL = 0.8
_log = logging.getLogger("paramhub.server")

Claim = tuple[int, int, int]  # a member, its number for the stage, and the partition


class _Need(NamedTuple):
    """The bytes that an action adds to a parameter, and those that it takes only while it is applied."""

    name: str
    held: int
    lasting: int
    passing: int = 0
    once: bool = False  # A round needs this once, however many of its steps name the parameter.


class Room:
    """Far from every limit, an action costs one comparison with an allowance. Near one, its new rows are counted."""

    def __init__(self, server: int, on_host: Callable[[], int], group: ServerGroup | None, pager: Pager) -> None:
        """`on_host` gives the number of servers that share this host's memory, and so grow at the same time."""
        self._server, self._on_host, self._group = server, on_host, group
        self._pager, self._given_limit, self._warned = pager, pager.limit, False
        self._claims: dict[Claim, float] = {}  # the bytes that each staged action may still take
        self._allowance = self._until = 0.0
        self._expansion = 1.0  # the most bytes that one byte of an action can take
        self._lock = threading.Lock()

    def admit_quickly(self, claim: Claim, nbytes: int) -> bool:
        """Admits an action with this many bytes of arrays if the last measurement leaves no doubt that it fits."""
        most = nbytes * self._expansion
        if most >= self._allowance or time.monotonic() > self._until or self._pager.failure:
            return False
        self._allowance -= most
        self._claims[claim] = most
        return True

    def admit(
        self,
        claim: Claim,
        action: queries.Action,
        inputs: list[Bytes],
        held: Mapping[int, ParameterStore],
        settled: Mapping[int, int],
    ) -> None:
        """Measures the memory anew, and raises `OutOfMemory` unless the action fits."""
        with self._lock:
            for each in [each for each in self._claims.copy() if each[1] <= settled.get(each[0], 0) or each == claim]:
                del self._claims[each]
            shards = [shard for parameters in held.values() for shard in parameters.by_name.values()]
            staged, (lasting, passing) = sum(self._claims.copy().values()), self.measure()
            self._warn_if_nearly_full(shards, lasting)
            if self._pager.failure and not isinstance(action, queries.Delete):
                raise OutOfMemory(f"server {self._server} is out of memory: it {self._pager.failure}. {_DISK_CURES}")
            if self._group and isinstance(action, queries.Step):
                lasting = lasting._replace(bytes=self._group.own_share(lasting.bytes))
            own = memory.Spare(
                self._pager.spare(), "its memory_limit" if self._given_limit < math.inf else lasting.limit
            )
            self._expansion = max(map(_expansion, shards), default=1.0)
            allowance = min(
                _without_jumps(shards, lasting.bytes) / 4 - staged, _own_allowance(shards, own.bytes) * self._expansion
            )
            self._allowance = 0 if type(action) is queries.Create else allowance
            self._until = time.monotonic() + min(max(lasting.bytes / _BYTES_A_SECOND, _LEAST_SECONDS), _MOST_SECONDS)
            if self.admit_quickly(claim, sum(map(len, inputs))):
                return
            needs = list(self._needs(action, inputs, held[claim[2]], int(staged)))
            growth, sums = sum(need.lasting for need in needs), sum(need.passing for need in needs)
            if growth and growth + sums + staged > lasting.bytes:
                raise self._refusal([need for need in needs if need.lasting], lasting)
            if growth > max(own.bytes, 0):
                raise self._refusal([need for need in needs if need.lasting], own)
            if sums > max(passing.bytes, 0):
                raise self._refusal(needs, passing)
            self._claims[claim] = sum(need.lasting + need.passing for need in needs if not need.once)

    def explain(self, action: queries.Action, error: MemoryError) -> OutOfMemory:
        """The error for an action that has met a limit while it was received or checked."""
        names = ", ".join(map(repr, _names(action)[:5]))
        return OutOfMemory(f"server {self._server} is out of memory for {names}: {error}. {_CURES}")

    def measure(self) -> tuple[memory.Spare, memory.Spare]:
        """Returns what the system lets the parameters grow by, and what may be taken for a moment.

        With a spill_dir, it also sets the pager's limit, which keeps clear of the system's.
        """
        resident, mapped, on_host = memory.resident(), memory.addresses()[0], self._on_host()
        reserve = _LEAST_RESERVE + min(held := self._pager.held(), _FOR_SAVING)
        share = resident._replace(bytes=resident.bytes / on_host)
        # Growing arrays map up to an eighth of the spare addresses ahead of their use.
        to_map = mapped._replace(bytes=(mapped.bytes - reserve - _STACKS) * 7 / 8)
        lasting = min(share._replace(bytes=share.bytes - reserve), to_map)
        if self._pager.folder:
            self._pager.limit = min(self._given_limit, _NEARLY_FULL * (held + lasting.bytes))
        return lasting, min(share, mapped)

    def _warn_if_nearly_full(self, shards: list[AnyShard], lasting: memory.Spare) -> None:
        held = sum(shard.nbytes for shard in shards)
        room, limit = min(
            memory.Spare(self._given_limit, "its memory_limit"), lasting._replace(bytes=held + lasting.bytes)
        )
        is_full = not self._pager.folder and held > _NEARLY_FULL * room * (0.9 if self._warned else 1) > 0
        if is_full and not self._warned:
            largest = sorted(shards, key=lambda shard: -shard.nbytes)[:3]
            _log.warning(
                "server %d uses %d %% of the %s that %s leaves for parameters; the largest are %s. "
                "Bound a table, store it in 16 bits, add servers, or give the cluster a spill_dir",
                *(self._server, 100 * held // room, size(room), limit),
                ", ".join(f"{shard.spec.name!r} ({size(shard.nbytes)})" for shard in largest),
            )
        self._warned = is_full

    def _needs(self, action: queries.Action, inputs: list[Bytes], held: ParameterStore, staged: int) -> Iterator[_Need]:
        if isinstance(action, queries.Create):
            yield _to_create(action, inputs, held)
            return
        stepping = isinstance(action, queries.Step)
        for name, ids in _written(action, inputs):
            if isinstance(shard := held.get(name), TableShard):
                passing = len(ids) * _BY_ID * stepping
                yield _Need(name, shard.nbytes, shard.growth(ids, staged), passing)
            elif stepping:  # A tensor's state takes no memory until its first round writes to it.
                untouched = 0 if shard.t else shard.state.nbytes
                yield _Need(name, shard.nbytes, untouched, shard.values.nbytes * shard.spec.rule.whole, once=True)

    def _refusal(self, needs: list[_Need], spare: memory.Spare) -> OutOfMemory:
        largest = sorted(needs, key=lambda need: -need.held - need.lasting)[:3]
        which = ", ".join(f"{need.name!r} (which has {size(need.held)} there)" for need in largest)
        return OutOfMemory(
            f"server {self._server} is out of memory for {which}: it needs "
            f"{size(sum(need.lasting + need.passing for need in needs))} more, and {spare.limit} leaves no room for "
            f"that{_BY_INDEX if self._pager.folder else ''}. {_CURES}"
        )


def _without_jumps(shards: list[AnyShard], spare: float) -> float:
    """What is left of the spare bytes if each index makes the jumps that a quarter of them could cause."""
    stores = [shard.rows for shard in shards if isinstance(shard, TableShard)] if 0 < spare < math.inf else []
    jumps = sum(
        min(rows.index.growth(rows.index.end + int(spare / 4 / rows.bytes_a_row)), rows.index.nbytes) for rows in stores
    )
    return spare - jumps


def _own_allowance(shards: list[AnyShard], spare: float) -> float:
    """The bytes of actions that surely fit under the server's own limit, for which only lasting memory counts."""
    most = max((_expansion(shard, lasting=True) for shard in shards), default=1.0)
    return _without_jumps(shards, spare) / 4 / most


def _expansion(shard: AnyShard, lasting: bool = False) -> float:
    """The bytes of memory that a push may take for each of its own."""
    if isinstance(shard, TableShard):
        passing = _BY_ID + 4 * shard.spec.dim + (4 * shard.rows.width if shard.rows.settle else 0)
        return (shard.rows.bytes_a_row + (0 if lasting else passing)) / (8 + shard.spec.dim * shard.spec.bits / 8)
    return (1 + len(shard.state) / max(len(shard.values), 1)) * 32 / shard.spec.bits


def _to_create(action: queries.Create, inputs: list[Bytes], held: ParameterStore) -> _Need:
    spec, earlier = action.spec, held.by_name.get(action.spec.name)
    had = 0 if earlier is None else earlier.nbytes
    if isinstance(spec, TableSpec):
        format, rows = RowFormat(spec.dim, spec.dtype, False, spec.decay), sum(map(len, inputs[:1])) // 8
        width, given = format.words + spec.rule.state_width(spec.dim), rows
        if isinstance(earlier, TableShard):  # Its rows are copied if they stay, and have no room for the new state.
            rows += len(earlier) * (
                not earlier.spec.rule.code or (action.keep and (earlier.format, earlier.rows.width) != (format, width))
            )
        if held.pager.folder:  # Only the rows that are given pass through memory all at once.
            return _Need(spec.name, had, rows * _BY_ID // 2, given * 4 * width)
        return _Need(spec.name, had, rows * (4 * width + _BY_ID))
    start, stop = tensor_range(spec, held.shard, held.shards)
    values = stop - start + spec.state_before(stop) - spec.state_before(start)
    return _Need(spec.name, had, 4 * values)


def _written(action: queries.Action, inputs: list[Bytes]) -> Iterator[tuple[str, Ids]]:
    """Each parameter that the action may add to, with the ids that it names."""
    match action:
        case queries.Step():
            for section, ids in zip(action.sections, inputs[::2], strict=True):
                parts = np.split(ids.view(np.int64), np.cumsum(section.count_array())[:-1])
                yield from zip(section.names, parts, strict=True)
        case queries.Assign():
            yield from zip(action.names, (ids.view(np.int64) for ids in inputs[::2]), strict=True)
        case queries.Restore():
            yield from zip(_names(action), (ids.view(np.int64) for ids in inputs[::3]), strict=True)


def _names(action: queries.Action) -> list[str]:
    match action:
        case queries.Step():
            return [name for section in action.sections for name in section.names]
        case queries.Assign():
            return action.names
        case queries.Restore():
            return [name for name, _, _ in action.parts]
        case queries.Create():
            return [action.spec.name]
    return [action.name]
